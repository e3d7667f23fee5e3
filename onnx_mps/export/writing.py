"""Writes a model so that whatever was at its path stays whole until the new one is.

A data file is never reused, since other models may refer to it. So the one rename of the model replaces both.
"""

from __future__ import annotations

import copy
import itertools
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from onnx_mps.errors import SaveError
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import byte_count
from onnx_mps.importer.wire import varint
from onnx_mps.importer.writer import raw_bytes, write
from onnx_mps.ir.graph import Model

LARGEST_SINGLE_FILE = 2**31 - 2**24  # protobuf's limit, less room for the tensors' headers
_SMALLEST_EXTERNAL = 1024  # bytes; shape inference must be able to read the small tensors
_ALIGNMENT = 4096  # so that runtimes can map the tensors into memory
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of those fields in a model, a graph and a tensor


class Draft(NamedTuple):
    """A model that is ready to be written. `payloads` has, by site, the bytes that the tensors of `skeleton` lack."""

    skeleton: ModelProto
    payloads: dict[int, Callable[[], np.ndarray]]

    @classmethod
    def of(cls, model: Model) -> Draft:
        """The draft of a model, which loses its tensors to it.

        A graph has cycles, and would keep the weights until Python collects it.
        """
        skeleton, pending = write(model)
        contents = {id(tensor): leaf.data for tensor, leaf in pending}
        for leaf in (*model.stored, *model.graph.leaves()):
            leaf.data = None
        found = ((site, contents.get(id(tensor))) for site, tensor in enumerate(stored_tensors(skeleton)))
        return cls(skeleton, {site: partial(raw_bytes, data) for site, data in found if data})

    @property
    def size(self) -> int:
        """The bytes of the whole model as one file, less a few for each tensor."""
        tensors = stored_tensors(self.skeleton)
        return self.skeleton.ByteSize() + sum(byte_count(tensors[site]) for site in self.payloads)

    def fill(self, store: Callable[[TensorProto, np.ndarray], None]) -> ModelProto:
        """A copy of the model, with `store` called for each tensor that lacks its bytes."""
        model = copy.deepcopy(self.skeleton)
        for site, tensor in enumerate(stored_tensors(model)):
            if site in self.payloads:
                store(tensor, self.payloads[site]())
        return model

    def write_to(self, file: BinaryIO) -> None:
        """Write the model as one file.

        protobuf would hold every weight twice more, so the initializers are written one by one.
        """
        count = len(self.skeleton.graph.initializer)
        others = {site: read for site, read in self.payloads.items() if site >= count}
        model = Draft(self.skeleton, others).fill(_embed)
        tensors, frames = list(model.graph.initializer), []
        for site, tensor in enumerate(tensors):
            length = byte_count(tensor) if site in self.payloads else 0
            start = tensor.SerializeToString() + (_field(_RAW_DATA, length) if site in self.payloads else b"")
            frames.append((_field(_INITIALIZER, len(start) + length) + start, length))
        model.graph.ClearField("initializer")
        graph = model.graph.SerializeToString()
        model.ClearField("graph")
        # The opsets come last, as in any model, so that a file that was cut off is seen to be so.
        opsets = ModelProto(opset_import=model.opset_import).SerializeToString()
        model.ClearField("opset_import")

        file.write(model.SerializeToString())
        file.write(_field(_GRAPH, len(graph) + sum(len(start) + length for start, length in frames)))
        file.write(graph)
        for site, (start, length) in enumerate(frames):
            file.write(start)
            if site in self.payloads and file.write(self.payloads[site]().data) != length:
                raise SaveError(f"The weight {tensors[site].name!r} does not have the size of its place in the file.")
        file.write(opsets)


def _field(number: int, length: int) -> bytes:
    """What precedes the contents of a field that has a length."""
    return varint(number << 3 | 2) + varint(length)


def _embed(tensor: TensorProto, payload: np.ndarray) -> None:
    tensor.raw_data = payload.tobytes()


def check_target(path: Path, overwrite: bool) -> None:
    if os.path.exists(path) and not path.is_file():
        raise SaveError(f"{str(path)!r} is not a regular file. Pass the path of the .onnx file to write.")
    if os.path.lexists(path) and not overwrite:
        raise SaveError(f"{str(path)!r} already exists. Pass overwrite=True to replace it.")


def write_model(draft: Draft, path: Path, overwrite: bool, check: Callable[[Path], None] | None = None) -> None:
    """Write the model aside, let `check` refuse it there, and move it to `path`.

    A link at `path` is replaced, not followed: it may lead into a cache.
    """
    staged = path.parent / f".onnx_mps-{secrets.token_hex(8)}.tmp"
    created: list[Path] = []
    try:
        if draft.size > LARGEST_SINGLE_FILE:
            with _new_file(_free_data_path(path), path, created) as data:
                draft = Draft(draft.fill(partial(store_beside, data)), {})
        with _new_file(staged, path, created) as file:
            draft.write_to(file)
        if check:
            check(staged)
        check_target(path, overwrite)
        os.replace(staged, path)
    except BaseException as error:
        # An interrupt may come just after the rename, when the data file is already in use.
        for unfinished in created if staged not in created or staged.exists() else ():
            unfinished.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise SaveError(f"Cannot write {str(path)!r}: {error.strerror or error}. Nothing was changed.") from error
        raise


def _free_data_path(model: Path) -> Path:
    names = (f"{model.name}.{number}.data" if number else f"{model.name}.data" for number in itertools.count())
    return next(model.parent / name for name in names if not os.path.lexists(model.parent / name))


@contextmanager
def _new_file(path: Path, replaced: Path, created: list[Path]) -> Iterator[BinaryIO]:
    with path.open("xb") as file:
        created.append(path)
        if replaced.exists():  # a private model stays private
            shutil.copymode(replaced, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def store_beside(data: BinaryIO, tensor: TensorProto, payload: np.ndarray) -> None:
    """Append a tensor's bytes to the open data file of its model. A small tensor holds them itself."""
    if payload.nbytes < _SMALLEST_EXTERNAL:
        _embed(tensor, payload)
        return
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", Path(data.name).name), ("offset", data.tell()), ("length", payload.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    data.write(payload.data)
