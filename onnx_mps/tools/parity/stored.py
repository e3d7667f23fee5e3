"""The reference model on disk, where many sessions can share its weights."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.export import Draft
from onnx_mps.export.writing.files import store_beside
from onnx_mps.importer.files import ModelFile, ModelSource, open_model
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import tensor_bytes
from onnx_mps.onnxruntime_internals import RealSession


def draft_of_file(source: ModelSource) -> Draft:
    file, skeleton = open_model(source), ModelProto()
    skeleton.CopyFrom(file.proto)
    payloads = {}
    for site, (original, tensor) in enumerate(zip(stored_tensors(file.proto), stored_tensors(skeleton))):
        if tensor.data_location == TensorProto.EXTERNAL:
            payloads[site] = partial(_payload, original, file)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return Draft(skeleton, payloads)  # type: ignore[arg-type]


def _payload(tensor: TensorProto, file: ModelFile) -> np.ndarray:
    return tensor_bytes(tensor, file).numpy()


class WeightStore:
    """A temporary folder with one data file. A proto whose tensors refer to it is small, and can be cut up freely."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="onnx_mps-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def put(self, tensor: TensorProto, payload: np.ndarray) -> None:
        """Give a tensor without data these bytes."""
        with (self.folder / "weights").open("ab") as data:
            store_beside(data, tensor, payload)

    def embed(self, model: ModelProto) -> None:
        """Make the model whole."""
        for tensor in stored_tensors(model):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = self._read(tensor).tobytes()
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")

    def with_floats_changed(
        self, model: ModelProto, change: Callable[[np.ndarray], np.ndarray]
    ) -> tuple[ModelProto, WeightStore]:
        """A copy of the model with `change` applied to its float tensors, and the new store that holds them."""
        copy, store = ModelProto(), WeightStore()
        copy.CopyFrom(model)
        for tensor in stored_tensors(copy):
            is_external, is_float = tensor.data_location == TensorProto.EXTERNAL, tensor.data_type in FLOATS
            if is_external or is_float:
                values = self._read(tensor) if is_external else numpy_helper.to_array(tensor).ravel()
                if is_float:
                    values = change(values.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)))
                tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
                store.put(tensor, values.view(np.uint8))
        return copy, store

    def open(self, model: ModelProto, options: Any) -> RealSession:
        (path := self.folder / "reference.onnx").write_bytes(model.SerializeToString())
        return RealSession(path, options)

    def _read(self, tensor: TensorProto) -> np.ndarray:
        place = {entry.key: entry.value for entry in tensor.external_data}
        return np.fromfile(self.folder / "weights", np.uint8, int(place["length"]), offset=int(place["offset"]))
