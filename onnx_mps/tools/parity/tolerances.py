"""The limits within which a difference counts as rounding."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch
from onnx import ModelProto, TensorProto

from onnx_mps.analysis.kinds import ROUNDING
from onnx_mps.importer.protos import all_nodes, origin_of, stored_tensors
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.lowering.program import ANCHORS

BY_DTYPE = {torch.float64: 1e-6, torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
FLOAT32 = BY_DTYPE[torch.float32]
# One rounding step of a quantised activation flips, and spreads.
QUANTIZED = 5e-2
# Around zero, onnxruntime's approximations of these and the cancellation in sums leave no relative accuracy.
NOISE = 1e-6
NOISY_AT_ZERO = re.compile(
    r"Sigmoid|Tanh|Softmax|Softplus|Erf|Gelu|Elu|Selu|Celu|Mish|Sin|Cos|Reduce|Pool|Normalization"
)


def coarsest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return max((dtype for dtype in dtypes if dtype in BY_DTYPE), key=BY_DTYPE.__getitem__, default=torch.float32)


def float_type(model: ModelProto, module: torch.nn.Module) -> torch.dtype:
    """The coarsest float type in the file, or in the module after `.half()` or under autocast."""
    codes = {tensor.data_type for tensor in stored_tensors(model)}
    codes |= {port.type.tensor_type.elem_type for port in (*model.graph.input, *model.graph.output)}
    codes |= {attribute.i for node in all_nodes(model) for attribute in node.attribute if attribute.name == "to"}
    dtypes = [TORCH_TYPES.get(code) for code in codes]
    if TensorProto.FLOAT in codes:
        anchor = module.get_buffer(ANCHORS[TensorProto.FLOAT])
        dtypes.append(anchor.dtype)
        if torch.is_autocast_enabled(anchor.device.type):
            dtypes.append(torch.get_autocast_dtype(anchor.device.type))
    return coarsest(dtypes)


def rounds_activations(model: ModelProto) -> bool:
    return any(origin_of(node).op in ROUNDING for node in all_nodes(model))
