"""Seeded ways to spoil one node, constant or weight of a model, each only just enough to matter."""

import copy
from typing import NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper

from onnx_mps.importer.protos import all_nodes, stored_tensors
from tests.support.graphs import run_onnxruntime

SWAPS = {
    "Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Relu": "Softplus", "Sigmoid": "HardSigmoid",
    "Tanh": "Softsign", "Erf": "Tanh", "Sin": "Cos", "Sqrt": "Abs", "GlobalAveragePool": "GlobalMaxPool",
    "ReduceMean": "ReduceMax", "Softmax": "LogSoftmax",
}  # fmt: skip
# Tried in turn, so that the mildest one that matters is used.
STRENGTHS = (0.012, 0.03, 0.1, 0.5, -2)


class Mutant(NamedTuple):
    model: onnx.ModelProto
    change: str
    effect: float


def effect(results, expected, whole):
    """The most that an output moves, over its own scale.

    That is its worst element over its standard deviation, or with `whole`, which suits models whose every element
    carries rounding, the norm of the change over its norm.
    """
    effects = [0.0]
    for ours, theirs in zip(results, expected):
        if ours.shape != theirs.shape or not np.isfinite(ours).all():
            return np.inf
        gap, theirs = abs(ours.astype(float) - theirs), theirs.astype(float)
        scale = np.linalg.norm(theirs) if whole or theirs.size < 8 else theirs.std()
        effects.append((np.linalg.norm(gap) if whole else gap.max()) / scale)
    return max(effects)


def spoil_node(model, rng, strength):
    nodes = [node for node in all_nodes(model) if node.op_type in SWAPS]
    node = nodes[rng.integers(len(nodes))]
    node.op_type = SWAPS[node.op_type]
    return f"{node.output[0]} from {node.op_type}"


def spoil_tensor(model, rng, strength, wants_constant):
    """The whole tensor, one slice of it, or one element."""
    floats = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    tensors = [
        tensor
        for tensor in stored_tensors(model)
        if (tensor.data_type in floats or (tensor.data_type == onnx.TensorProto.INT8 and len(tensor.dims) > 1))
        and (np.prod(tensor.dims) == 1) == wants_constant
        and np.prod(tensor.dims) > 0
    ]
    if not tensors:
        return None
    tensor = tensors[site := rng.integers(len(tensors))]
    values = numpy_helper.to_array(tensor)
    part = tuple(int(rng.integers(size)) for size in values.shape[: rng.choice([0, 1, values.ndim])])
    spoilt = values.astype(float)
    spoilt[part] *= 1 + strength
    spoilt = spoilt.round().clip(-127, 127) if values.dtype == np.int8 else spoilt
    tensor.CopyFrom(numpy_helper.from_array(spoilt.astype(values.dtype), tensor.name))
    return f"{tensor.name or site}{list(part)} times {1 + strength:g}"


def mutants(model, feeds, whole):
    """Without end: those that onnxruntime runs, and that move an output by over 1% of its scale there."""
    expected = run_onnxruntime(model, feeds)
    for seed in range(10**6):
        kind = ("node", "constant", "weight", "weight")[seed % 4]
        for strength in STRENGTHS[: 1 if kind == "node" else None]:
            spoilt, rng = copy.deepcopy(model), np.random.default_rng(seed)
            if kind == "node":
                change = spoil_node(spoilt, rng, strength)
            elif not (change := spoil_tensor(spoilt, rng, strength, kind == "constant")):
                break
            try:
                moved = effect(run_onnxruntime(spoilt, feeds), expected, whole)
            except Exception:  # onnxruntime's errors share no base class
                break
            if moved > 0.01:
                yield Mutant(spoilt, change, moved)
                break
