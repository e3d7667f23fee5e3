"""An edited graph as a file again, for the edits that `load` makes to the model itself and that a saved file shares."""

from __future__ import annotations

import io
from functools import partial

from onnx import TensorProto

from onnx_mps.importer.files import ByteRange, ModelFile
from onnx_mps.importer.tensors import byte_count
from onnx_mps.ir import Data
from onnx_mps.ir.model import Model
from onnx_mps.ir.writer import is_unchanged, raw_bytes, write


def rewrite_file(file: ModelFile, model: Model) -> None:
    """Make `model`, which `import_model` read from `file`, the file's contents. No big tensor is read until needed."""
    written = write(model)
    for tensor, leaf in written.pending:
        assert leaf.data
        if is_unchanged(leaf) and leaf.source and leaf.source.tensor:
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.extend(leaf.source.tensor.external_data)
        else:
            tensor.MergeFrom(file.stand_in(ByteRange(partial(_stream, leaf.data), 0, byte_count(tensor))))
    file.proto = written.proto


def _stream(data: Data) -> io.BytesIO:
    return io.BytesIO(raw_bytes(data).data)
