"""Graphs without their matrices, small enough to take to a machine that cannot download the zoo."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

_LARGEST_KEPT = 8192


def strip(source: Path, target: Path) -> None:
    """Each big matrix leaves only its standard deviation, in its doc string."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and math.prod(tensor.dims) > _LARGEST_KEPT:
            tensor.doc_string = f"{numpy_helper.to_array(tensor).std(dtype=np.float64):.6g}"
            tensor.ClearField("raw_data")
    onnx.save(model, target)


def refill(source: Path, target: Path) -> None:
    """A matrix and its stored transpose get the same values again, so tied weights stay tied."""
    model = onnx.load(source)
    for tensor in model.graph.initializer:
        if tensor.doc_string and not tensor.raw_data:
            shape, generator = tuple(tensor.dims), np.random.default_rng(list(tensor.doc_string.encode()))
            is_wide = len(shape) == 2 and shape[0] < shape[1]
            values = generator.standard_normal(shape[::-1] if is_wide else shape, np.float32)
            tensor.raw_data = ((values.T if is_wide else values) * np.float32(tensor.doc_string)).tobytes()
    onnx.save(model, target)
