"""A model about to be written, whose tensors are converted one at a time as they are needed."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, TensorProto

from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import byte_count
from onnx_mps.ir.model import Model
from onnx_mps.ir.writer import raw_bytes, write

# Gives a tensor's raw bytes, as a flat array.
Payload = Callable[[], np.ndarray]


class Draft(NamedTuple):
    """`payloads` has, by site, the bytes that the tensors of `skeleton` lack."""

    skeleton: ModelProto
    payloads: dict[int, Payload]

    @classmethod
    def of(cls, model: Model) -> Draft:
        skeleton, pending = write(model)
        contents = {id(tensor): leaf.data for tensor, leaf in pending}
        found = ((site, contents.get(id(tensor))) for site, tensor in enumerate(stored_tensors(skeleton)))
        return cls(skeleton, {site: partial(raw_bytes, data) for site, data in found if data})

    @property
    def size(self) -> int:
        """Of the whole model in one file, less a few bytes a tensor."""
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

    def to_proto(self) -> ModelProto:
        return self.fill(embed)


def embed(tensor: TensorProto, payload: np.ndarray) -> None:
    tensor.raw_data = payload.tobytes()
