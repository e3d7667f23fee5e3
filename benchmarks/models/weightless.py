"""Graphs without their matrices, small enough to take to a machine that cannot download or export them."""

from __future__ import annotations

import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

_LARGEST_KEPT, _SAMPLE = 8192, 1024
_SAMPLED = "sampled"


def strip(source: Path, target: Path) -> None:
    """Copy a folder's graphs and configuration. Each big weight leaves only a random sample of its elements."""
    target.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.onnx"):
        model = onnx.load(path)
        for tensor in filter(_is_big_weight, model.graph.initializer):
            sample = np.random.default_rng(0).choice(numpy_helper.to_array(tensor).ravel(), _SAMPLE)
            stub = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            stub.raw_data, stub.doc_string = sample.tobytes(), _SAMPLED
            tensor.CopyFrom(stub)
        onnx.save(model, target / path.name)
    for config in source.glob("*config.json"):
        shutil.copy(config, target)


def refill(source: Path, target: Path) -> None:
    """Copy a stripped folder, with each weight drawn anew from its sample."""
    shutil.copytree(source, target)
    for path in target.glob("*.onnx"):
        model = onnx.load(path)
        for tensor in (tensor for tensor in model.graph.initializer if tensor.doc_string == _SAMPLED):
            sample = np.frombuffer(tensor.raw_data, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            generator = np.random.default_rng(zlib.crc32(tensor.name.encode()))
            tensor.raw_data = sample[generator.integers(_SAMPLE, size=math.prod(tensor.dims), dtype=np.int16)].tobytes()
        onnx.save(model, path)


def _is_big_weight(tensor: TensorProto) -> bool:
    is_table = tensor.name.endswith(("cos_cache", "sin_cache")) or tensor.data_type == TensorProto.INT64
    return math.prod(tensor.dims) > _LARGEST_KEPT and not is_table
