"""The standard operators on 8-bit integers, and their forms that end in floats."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS, TORCH_TYPES
from onnx_mps.ir.facts import Shape, Shapes, Symbol
from onnx_mps.ir.graph import Node
from onnx_mps.mps.kernels.dynamic_quantize import dynamic_quantize
from onnx_mps.mps.workarounds.matmul import matmul
from onnx_mps.ops.helpers.integer_sums import (
    conv_terms,
    float_sum,
    integer_sum,
    matmul_sum,
    matmul_terms,
    per_channel,
    per_row,
)
from onnx_mps.ops.helpers.narrow_floats import decode, decode_if_coded, encode
from onnx_mps.ops.helpers.shapes import InputFacts, always, keeping, like, matrix_product
from onnx_mps.ops.registry import op, with_attributes_of
from onnx_mps.ops.standard.integer_codes import per_column, round_to_codes


@op("DynamicQuantizeLinear", since=11, outputs=3, shader="dynamic_quantize", rounds=True, axes="dynamic_scale")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return dynamic_quantize(x.detach())


@op("MatMulInteger", since=10, rounds=True, axes="matmul")
def matmul_integer(
    a: Tensor, b: Tensor, a_zero_point: Tensor | None = None, b_zero_point: Tensor | None = None
) -> Tensor:
    return matmul_sum(a, b, a_zero_point, b_zero_point)


@op("ConvInteger", since=10, rounds=True, axes="windows")
@with_attributes_of(conv_terms)
def conv_integer(
    x: Tensor, w: Tensor, x_zero_point: Tensor | None = None, w_zero_point: Tensor | None = None, **window: Any
) -> Tensor:
    return integer_sum(conv_terms(x, w, x_zero_point, w_zero_point, **window))


@op("QLinearMatMul", since=10, rounds=True, axes="matmul", operands=("a", "b"))
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    input_types: InputFacts = (None,) * 8,
) -> Tensor:
    a_type, b_type, y_type = input_types[0], input_types[3], input_types[7]
    if a_type in CODED_FLOATS or b_type in CODED_FLOATS:
        left = _as_float(a, a_type) - per_row(_as_float(a_zero_point, a_type))
        product = matmul(left, _as_float(b, b_type) - per_column(_as_float(b_zero_point, b_type))).float()
    else:
        product = float_sum(matmul_terms, a, b, a_zero_point, b_zero_point)
    steps = product * multiplier(per_row(a_scale), per_column(b_scale), per_row(y_scale))
    if y_type in CODED_FLOATS:
        return encode(steps + per_row(decode(y_zero_point, y_type)), y_type, True)
    return round_to_codes(steps, per_row(y_zero_point))


def _as_float(codes: Tensor, onnx_type: int | None) -> Tensor:
    return decode_if_coded(codes, onnx_type).float()


def multiplier(a_scale: Tensor, b_scale: Tensor, y_scale: Tensor | None = None) -> Tensor:
    """The size of a product's step, in steps of `y_scale` if that is given. Half precision would underflow."""
    size = a_scale.float() * b_scale.float()
    return (size if y_scale is None else size / y_scale.float()).detach()


@op("QLinearConv", since=10, rounds=True, axes="windows")
@op("QLinearConv", domain="com.microsoft", types=like(7), ranks=like(3), rounds=True, axes="windows", shapes=keeping(1))
@with_attributes_of(conv_terms)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero_point: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    b: Tensor | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Tensor:
    rank = w.dim() - 2
    terms = partial(conv_terms, **window)
    bias = None if b is None else per_channel(b, rank)
    product = float_sum(terms, x.movedim(-1, 1) if channels_last else x, w, x_zero_point, w_zero_point, bias)
    y = round_to_codes(product * multiplier(x_scale, per_channel(w_scale, rank), y_scale), y_zero_point)
    return y.movedim(1, -1) if channels_last else y


def _integer_product_shapes(node: Node, a: Shape, b: Shape, *others: Shape | None) -> Shapes:
    """The shape of a scaled integer product, unless a bias or a scale adds axes."""
    if any(shape is not None and len(shape) > len(a) for shape in others):
        return []
    return [(a[0], b[0], *(Symbol() for _ in a[2:])) if node.attributes["convolve"] else matrix_product(a, b)]


@op(
    "ScaledIntegerProduct",
    domain="onnx_mps",
    types=always(TensorProto.FLOAT),
    rounds=True,
    axes="integer_product",
    shapes=_integer_product_shapes,
)
def scaled_integer_product(
    a: Tensor,
    b: Tensor,
    a_zero_point: Tensor | None = None,
    b_zero_point: Tensor | None = None,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    second_scale: Tensor | None = None,
    *,
    convolve: int,
    torch_types: Mapping[int, torch.dtype] = TORCH_TYPES,
    **window: Any,
) -> Tensor:
    """MatMulInteger or ConvInteger, plus an integer bias, cast to float and scaled."""
    y = float_sum(partial(conv_terms, **window) if convolve else matmul_terms, a, b, a_zero_point, b_zero_point, bias)
    if scale is not None:
        y = y * (scale if second_scale is None else scale.float() * second_scale.float())
    return y.to(torch_types[TensorProto.FLOAT])
