"""Matrix products with 8-bit weights."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.operators import Attributes
from onnx_mps.ops.helpers.integer_sums import float_sum, matmul_terms
from onnx_mps.ops.helpers.shapes import InputFacts, always, like, product_rank
from onnx_mps.ops.registry import contrib_op
from onnx_mps.ops.standard.integer import dynamic_quantize_linear, multiplier
from onnx_mps.ops.standard.integer_codes import codes_with_gradient, per_column, round_to_codes


@contrib_op("MatMulIntegerToFloat", weights=("bias",), types=like(2), ranks=product_rank, rounds=True, axes="matmul")
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    torch_types: Mapping[int, torch.dtype] = TORCH_TYPES,
) -> Tensor:
    # The optimiser cannot tell which scale is whose, so either may be the one per column.
    y = float_sum(matmul_terms, a, b, a_zero_point, b_zero_point) * multiplier(per_column(a_scale), per_column(b_scale))
    dtype = min(a_scale.dtype, b_scale.dtype, torch_types[TensorProto.FLOAT], key=lambda dtype: dtype.itemsize)
    return (y if bias is None else y + bias).to(dtype)


@contrib_op(
    "DynamicQuantizeMatMul",
    weights=("bias",),
    ranks=product_rank,
    shader="dynamic_quantize",
    rounds=True,
    axes="matmul",
)
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero_point: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, scale, zero_point = dynamic_quantize_linear(a)
    codes = codes_with_gradient(codes, a, scale)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero_point, b_zero_point, bias).to(a.dtype)


def _gemm_type(types: InputFacts, attributes: Attributes) -> InputFacts:
    return [types[8] if len(types) > 8 else TensorProto.FLOAT]


@contrib_op("QGemm", types=_gemm_type, ranks=always(2), rounds=True, axes="matmul", operands=("a", "b", "c"))
def quantized_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    torch_types: Mapping[int, torch.dtype] = TORCH_TYPES,
) -> Tensor:
    if (y_scale is None) != (y_zero_point is None):
        raise ValueError("y_scale and y_zero_point must come together")
    product = float_sum(matmul_terms, a.mT if transA else a, b.mT if transB else b, a_zero_point, b_zero_point, c)
    y = product * multiplier(a_scale if alpha == 1 else a_scale.float() * alpha, b_scale, y_scale)
    return y.to(torch_types[TensorProto.FLOAT]) if y_zero_point is None else round_to_codes(y, y_zero_point)
