"""Graphs without their matrices, small enough to take to a machine that cannot download the zoo."""

from __future__ import annotations

import math
import shutil
import zlib
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_mps.analysis.kinds import ROUNDING

_LARGEST_KEPT, _SAMPLE = 8192, 1024
_SAMPLED = "sampled"


def strip(source: Path, target: Path) -> None:
    """Copy a folder of the zoo. Each big tensor leaves only a random sample of its elements."""
    target.mkdir(parents=True, exist_ok=True)
    model = onnx.load(source / "model.onnx")
    # Random weights would amplify each flipped rounding step, so a file that rounds its activations stays whole.
    rounds = any(node.op_type in ROUNDING for node in model.graph.node)
    for tensor in () if rounds else model.graph.initializer:
        if math.prod(tensor.dims) > _LARGEST_KEPT:
            sample = np.random.default_rng(0).choice(numpy_helper.to_array(tensor).ravel(), _SAMPLE)
            stub = onnx.TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
            stub.raw_data, stub.doc_string = sample.tobytes(), _SAMPLED
            tensor.CopyFrom(stub)
    onnx.save(model, target / "model.onnx")
    for config in source.glob("*genai_config.json"):
        shutil.copy(config, target)


def refill(source: Path, target: Path) -> None:
    """Copy a stripped folder, with each tensor drawn anew from its sample."""
    shutil.copytree(source, target)
    model = onnx.load(source / "model.onnx")
    for tensor in model.graph.initializer:
        if tensor.doc_string == _SAMPLED:
            sample = np.frombuffer(tensor.raw_data, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
            generator = np.random.default_rng(zlib.crc32(tensor.name.encode()))
            tensor.raw_data = sample[generator.integers(_SAMPLE, size=math.prod(tensor.dims), dtype=np.int16)].tobytes()
    onnx.save(model, target / "model.onnx")
