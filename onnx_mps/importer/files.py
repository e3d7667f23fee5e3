"""Opening a model: its proto without the big tensors' bytes, and where those bytes are."""

from __future__ import annotations

import io
import mmap
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import ModelProto, StringStringEntryProto, TensorProto

from onnx_mps.errors import ModelFileError
from onnx_mps.importer import wire
from onnx_mps.importer.protos import copy_fields

ModelSource = str | os.PathLike[str] | bytes | bytearray | memoryview | ModelProto

_REGION_KEY = "onnx_mps.region"
_SHARED_BLOBS_MARKER = ".huggingface-shared-blobs"

DAMAGED = "Download or export it again."
_TRUNCATED = "is truncated: it ends in the middle of the model."
_TOO_DEEP = "has subgraphs nested too deeply: protobuf reads about 30 levels. Flatten the control flow."

_EXPORT = "Load it with its own library and export it to ONNX, for PyTorch with torch.onnx.export."
# What a file is that starts so, as the end of a sentence.
_OTHER_FORMATS = [
    (rb"\Z", f"is empty. {DAMAGED}"),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the file itself. Run `git lfs pull` to fetch it."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml|!--)",
        "is an HTML page, not the file itself. Download the raw link (on Hugging Face /resolve/, not /blob/).",
    ),
    (rb"(?s).{4}ORTM", "is in onnxruntime's own .ort format. Use the .onnx file that it was made from."),
    (rb"(?s).{4}TFL3", "is a TensorFlow Lite model. Convert it to ONNX first, for example with tf2onnx."),
    (
        rb"(?s)PK\x03\x04.*(data\.pkl|/data/|/version|\.format_version)|\x80[\x02-\x05]",
        f"is a PyTorch checkpoint or a pickle. {_EXPORT}",
    ),
    (
        rb"PK\x03\x04",
        "is a zip archive. Unpack it and pass the .onnx file; a PyTorch checkpoint must be exported to ONNX.",
    ),
    (rb"\x1f\x8b\x08", "is compressed with gzip. Unpack it and pass the .onnx file."),
    (rb'(?s).{4}\0{4}\{"', f"is a safetensors file, which has weights but no graph. {_EXPORT}"),
    (rb"GGUF", "is a GGUF file. Look for an ONNX export of the model."),
    (rb'\s*\{\s*"', "is JSON, not a model. Pass the .onnx file."),
]


class ByteRange(NamedTuple):
    open: Callable[[], BinaryIO]
    offset: int
    length: int


@dataclass
class ModelFile:
    """An ONNX model that is open for reading.

    `proto` is our own copy. Tensors marked external in it are found with `locate`.
    """

    path: Path | None = None
    proto: ModelProto = field(default_factory=ModelProto)
    regions: list[ByteRange] = field(default_factory=list)

    def stand_in(self, region: ByteRange) -> TensorProto:
        self.regions.append(region)
        entry = StringStringEntryProto(key=_REGION_KEY, value=str(len(self.regions) - 1))
        return TensorProto(data_location=TensorProto.EXTERNAL, external_data=[entry])

    def locate(self, tensor: TensorProto, length: int) -> ByteRange:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        try:
            if _REGION_KEY in entries:
                return self.regions[int(entries[_REGION_KEY])]
            location, offset = entries["location"], int(entries.get("offset", 0))
            length = int(entries.get("length", 0)) or length
            path = self._data_path(tensor.name, location)
        except (IndexError, KeyError, ValueError):
            raise ModelFileError(f"Tensor {tensor.name!r} does not say properly where its data is. {DAMAGED}") from None
        size = path.stat().st_size
        if offset < 0 or offset + length > size:
            with path.open("rb") as file:
                cause = (
                    _other_format(file.read(512)) or "is too short; its download was probably cut off. Fetch it again."
                )
            raise ModelFileError(
                f"The external data file {location!r} {cause} Tensor {tensor.name!r} needs {length:,} bytes "
                f"at offset {offset:,}, and the file has {size:,}."
            )
        return ByteRange(partial(_open, path), offset, length)

    def _data_path(self, tensor: str, location: str) -> Path:
        if self.path is None:
            raise ModelFileError(
                f"Tensor {tensor!r} is in the external data file {location!r}, which cannot be found from bytes or a "
                "ModelProto. Pass the model's path."
            )
        # If the model is a link, its data may be beside the link or beside the file that the link leads to.
        folders = [self.path.parent.resolve(), self.path.resolve().parent]
        candidates = [(folder / location).resolve() for folder in folders]
        path = next((candidate for candidate in candidates if candidate.is_file()), candidates[0])
        if not any(path.is_relative_to(folder) for folder in folders) and not _links_to_hub_blob(folders, location):
            raise ModelFileError(
                f"The external data path {location!r} of tensor {tensor!r} leads outside the model's folder, so it is "
                "not read. Put the data file itself beside the model."
            )
        if not path.is_file():
            raise ModelFileError(
                f"The external data file {location!r}, which holds tensor {tensor!r}, is missing. "
                f"Download it too and put it in {str(folders[0])!r}."
            )
        return path


def _links_to_hub_blob(folders: list[Path], location: str) -> bool:
    """Whether `location` is a link in the model's folder that leads to a blob of the Hugging Face cache it lies in.

    A blob is in `REPOSITORY/blobs/`, or in `CACHE/blobs/XX/` if the cache's repositories share it.
    """
    link = folders[0] / location
    blobs = link.resolve().parent
    if blobs.name == "blobs":
        cache = blobs.parent / "snapshots"
    elif blobs.parent.name == "blobs" and (blobs.parent / _SHARED_BLOBS_MARKER).is_file():
        cache = blobs.parents[1]
    else:
        return False
    return link.parent.resolve().is_relative_to(folders[0]) and any(each.is_relative_to(cache) for each in folders)


def open_model(source: ModelSource | ModelFile) -> ModelFile:
    if isinstance(source, ModelFile):  # its opener has edited it
        return source
    if isinstance(source, ModelProto):
        file = _from_proto(source)
        label = "The ModelProto"
    elif isinstance(source, bytes | bytearray | memoryview):
        contents, label = bytes(source), "The data"
        file = _parse(ModelFile(), label, contents, partial(io.BytesIO, contents))
    elif isinstance(source, str | os.PathLike):
        path = Path(os.path.expanduser(source)).absolute()  # unlike Path's method, it accepts "~model.onnx"
        label = repr(os.fspath(source))
        with _open(path) as handle:
            mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        file = _parse(ModelFile(path), label, mapped, partial(_open, path))
    else:
        raise ModelFileError(
            f"Expected the path of an ONNX file, its bytes or a ModelProto, not {type(source).__name__}."
        )
    if not file.proto.graph.output:
        raise ModelFileError(f"{label} holds no graph with outputs: it is truncated or not an ONNX model. {DAMAGED}")
    return file


def _open(path: Path) -> BinaryIO:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise ModelFileError(f"{str(path)!r} does not exist (no such file). Check the path.") from None
    except OSError as error:
        raise ModelFileError(f"Cannot read {str(path)!r}: {error.strerror}. Pass the path of a .onnx file.") from None


def _parse(file: ModelFile, label: str, buffer: Any, opener: Callable[[], BinaryIO]) -> ModelFile:
    if cause := _other_format(buffer[:512]):
        raise ModelFileError(f"{label} {cause}")
    try:
        skeleton = wire.without_payloads(
            buffer, lambda *span: file.stand_in(ByteRange(opener, *span)).SerializeToString()
        )
        file.proto.ParseFromString(skeleton)
    except (DecodeError, RecursionError) as error:
        if isinstance(error, RecursionError) or "depth" in str(error).lower():
            raise ModelFileError(f"{label} {_TOO_DEEP}") from None
        # Every model starts with its ir_version.
        truncated = isinstance(error, wire.TruncatedError) and buffer[:1] == b"\x08"
        raise ModelFileError(
            f"{label} {_TRUNCATED if truncated else 'is not an ONNX model, or is corrupt.'} {DAMAGED}"
        ) from None
    wire.mend_text(file.proto)
    return file


def _other_format(head: bytes) -> str | None:
    """Say what a file that starts with `head` is, as the end of a sentence. None if it may be a model."""
    return next((cause for pattern, cause in _OTHER_FORMATS if re.match(pattern, head)), None)


def _from_proto(model: ModelProto) -> ModelFile:
    """Open a ModelProto. The caller's proto is left alone, and its weights, which may pass 2 GB, are not copied."""
    file = ModelFile()
    copy_fields(model, file.proto, but=["graph"])
    copy_fields(model.graph, file.proto.graph, but=["initializer"])
    for tensor in model.graph.initializer:
        if (length := len(tensor.raw_data)) < wire.BIG:
            file.proto.graph.initializer.append(tensor)
            continue
        skeleton = file.stand_in(ByteRange(partial(_raw_data, tensor), 0, length))
        copy_fields(tensor, skeleton, but=["raw_data"])
        skeleton.data_location = TensorProto.EXTERNAL
        file.proto.graph.initializer.append(skeleton)
    return file


def _raw_data(tensor: TensorProto) -> BinaryIO:
    return io.BytesIO(tensor.raw_data)
