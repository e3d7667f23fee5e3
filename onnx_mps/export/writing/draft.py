"""A model about to be written, whose tensors are converted one at a time as they are needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import BinaryIO, NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from onnx_mps.errors import SaveError
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import byte_count
from onnx_mps.importer.wire import varint
from onnx_mps.importer.writer import raw_bytes, write
from onnx_mps.ir.graph import Model

_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of those fields in a model, a graph and a tensor

# Gives a tensor's raw bytes, as a flat array.
Payload = Callable[[], np.ndarray]


class Draft(NamedTuple):
    """A model that is ready to be written. `payloads` has, by site, the bytes that the tensors of `skeleton` lack."""

    skeleton: ModelProto
    payloads: dict[int, Payload]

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
        model = ModelProto()
        model.CopyFrom(self.skeleton)
        for site, tensor in enumerate(stored_tensors(model)):
            if site in self.payloads:
                store(tensor, self.payloads[site]())
        return model

    def write_to(self, file: BinaryIO) -> None:
        """Write the model as one file.

        protobuf would hold every weight twice more, so the initializers are written one by one.
        """
        count = len(self.skeleton.graph.initializer)
        model = self._replace(payloads={site: read for site, read in self.payloads.items() if site >= count}).fill(
            embed
        )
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


def embed(tensor: TensorProto, payload: np.ndarray) -> None:
    tensor.raw_data = payload.tobytes()
