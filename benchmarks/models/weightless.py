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
            tensor.doc_string = str(numpy_helper.to_array(tensor).std())
            tensor.ClearField("raw_data")
    onnx.save(model, target)


def refill(source: Path, target: Path) -> None:
    model, generator = onnx.load(source), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.doc_string and not tensor.raw_data:
            values = generator.standard_normal(math.prod(tensor.dims), np.float32) * np.float32(tensor.doc_string)
            tensor.raw_data = values.tobytes()
    onnx.save(model, target)
