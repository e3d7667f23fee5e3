"""How much error is rounding."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from onnx import ModelProto, TensorProto

from onnx_mps.importer.protos import all_nodes, stored_tensors
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.lowering.program import ANCHORS

BY_DTYPE = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# One rounding step of a quantised activation flips, and spreads.
QUANTIZED = 5e-2
# Around zero, onnxruntime's approximations of these and the cancellation in sums leave no relative accuracy.
NOISE = 1e-6
NOISY_AT_ZERO = re.compile(
    r"Sigmoid|Tanh|Softmax|Softplus|Erf|Gelu|Elu|Selu|Celu|Mish|Sin|Cos|Reduce|Pool|Normalization"
)

_ROUNDS_ACTIVATIONS = re.compile(r"(?<!De)Quantize(?!d)|QLinear|QAttention|QGemm|Integer")


def rounds_activations(op: str) -> bool:
    return bool(_ROUNDS_ACTIVATIONS.search(op))


def of_dtypes(dtypes: Iterable[torch.dtype | None]) -> float:
    return max((BY_DTYPE[dtype] for dtype in dtypes if dtype in BY_DTYPE), default=BY_DTYPE[torch.float32])


def of_model(model: ModelProto, module: torch.nn.Module) -> float:
    """That of the coarsest arithmetic in the file, or in the module after `.half()`."""
    nodes = list(all_nodes(model))
    if any(rounds_activations(node.op_type) for node in nodes):
        return QUANTIZED
    codes = {tensor.data_type for tensor in stored_tensors(model)}
    codes |= {port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)}
    codes |= {attribute.i for node in nodes for attribute in node.attribute if attribute.name == "to"}
    now: dict[int, torch.dtype] = {TensorProto.FLOAT: module.get_buffer(ANCHORS[TensorProto.FLOAT]).dtype}
    return of_dtypes(dtype for code in codes for dtype in (TORCH_TYPES.get(code), now.get(code)))
