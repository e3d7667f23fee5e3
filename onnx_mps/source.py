"""What a module keeps of its file, so that it can be saved after the file is gone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnx_mps.graph import Slot
from onnx_mps.reading.files import ModelFile
from onnx_mps.reading.protos import stored_tensors
from onnx_mps.reading.tensors import tensor_bytes

_PAYLOAD_FIELDS = (
    "raw_data",
    "float_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "double_data",
    "external_data",
    "data_location",
)


@dataclass(frozen=True)
class Source:
    """Never changed, so copies of a module share it.

    skeleton: the serialised model, without the bytes of the tensors in `ledger` and `kept`.
    ledger: each weight's path in the module, and its place in the file. A shared weight has several paths.
    kept: by site, the raw bytes of the big tensors that are not weights of the module.
    """

    skeleton: bytes
    ledger: tuple[tuple[str, Slot], ...]
    kept: dict[int, np.ndarray]

    def __deepcopy__(self, memo: object) -> Source:
        return self


def keep_source(file: ModelFile, ledger: Sequence[tuple[str, Slot]]) -> Source:
    """Empties the tensors of `file.proto`."""
    weights, kept = {slot.site for _, slot in ledger}, {}
    for site, tensor in enumerate(stored_tensors(file.proto)):
        if site not in weights and tensor.data_location != TensorProto.EXTERNAL:
            continue
        if site not in weights:
            kept[site] = tensor_bytes(tensor, file).numpy()
        for field in _PAYLOAD_FIELDS:
            tensor.ClearField(field)
    return Source(file.proto.SerializeToString(), tuple(ledger), kept)
