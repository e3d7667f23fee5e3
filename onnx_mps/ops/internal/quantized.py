"""The operators that quantised layers become, and those that round without making integers. No file contains them.

`format` is a `WeightFormat`. The other attributes are those of `Product` and `Window`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.ir.dtypes import TORCH_TYPES, Packed
from onnx_mps.ir.facts import Shape, Shapes, Symbol
from onnx_mps.ir.graph import Node
from onnx_mps.mps.kernels.dynamic_quantize import dynamic_quantize
from onnx_mps.mps.kernels.fake_quantize import fake_quantize
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.ops.contrib.block_quantized import gather_block_quantized
from onnx_mps.ops.helpers.quantized_products import Product, Window, quantized_product
from onnx_mps.ops.helpers.quantized_weights import WeightFormat, dequantized, nbits_rows
from onnx_mps.ops.helpers.shapes import first_shape
from onnx_mps.ops.registry import MaybePacked, op
from onnx_mps.ops.standard.integer_codes import straight_through
from onnx_mps.ops.standard.quantize import dequantize_linear, unpacked


def _quantized_linear_shapes(node: Node, x: Shape, *_: Any) -> Shapes:
    return [(*x[:-1], node.attributes["format"].layer_shape[0])]


@op(
    "QuantizedLinear",
    domain="onnx_mps",
    weights=("bias",),
    quantized=True,
    axes="rows",
    shapes=_quantized_linear_shapes,
)
def quantized_linear(
    x: Tensor,
    codes: MaybePacked,
    scale: Tensor,
    zero_point: MaybePacked | None = None,
    bias: Tensor | None = None,
    bias_scale: Tensor | None = None,
    bias_zero_point: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    format: Sequence[Any],
    **settings: Any,
) -> Tensor:
    product = Product(WeightFormat(*format), None, **settings)
    return quantized_product(product, x, codes, scale, zero_point, bias, bias_scale, bias_zero_point, groups)


def _quantized_conv_shapes(node: Node, x: Shape | None, *_: Any) -> Shapes:
    weight, window = node.attributes["format"].shape, node.attributes["window"]
    features = weight[0] if window.output_padding is None else weight[1] * window.groups
    return [(x[0] if x else Symbol(), features, *(Symbol() for _ in weight[2:]))]


@op(
    "QuantizedConv", domain="onnx_mps", weights=("bias",), quantized=True, axes="batched", shapes=_quantized_conv_shapes
)
def quantized_conv(
    x: Tensor,
    codes: MaybePacked,
    scale: Tensor,
    zero_point: MaybePacked | None = None,
    bias: Tensor | None = None,
    bias_scale: Tensor | None = None,
    bias_zero_point: Tensor | None = None,
    *,
    format: Sequence[Any],
    window: Sequence[Any],
    **settings: Any,
) -> Tensor:
    product = Product(WeightFormat(*format), Window(*window), **settings)
    return quantized_product(product, x, codes, scale, zero_point, bias, bias_scale, bias_zero_point)


@op(
    "QuantizedEmbedding",
    domain="onnx_mps",
    shader="dequantize_rows",
    quantized=True,
    types=lambda types, attributes: [attributes["to"]],
    shapes=lambda node, indices, *_: [(*indices, node.attributes["format"].shape[1])],
)
def quantized_embedding(
    indices: Tensor,
    codes: MaybePacked,
    scale: Tensor,
    zero_point: MaybePacked | None = None,
    *,
    format: Sequence[Any],
    to: int,
    torch_types: Mapping[int, torch.dtype] = TORCH_TYPES,
) -> Tensor:
    return quantized_rows(WeightFormat(*format), indices, codes, scale, zero_point, torch_types[to])


def quantized_rows(
    format: WeightFormat,
    indices: Tensor,
    codes: Tensor | Packed,
    scale: Tensor,
    zero_point: Tensor | Packed | None,
    dtype: torch.dtype,
) -> Tensor:
    """Look rows up in a quantised table, and dequantise only those."""
    chosen, columns = indices.flatten(), format.shape[1]
    if format.scheme == "nbits":
        zeros = None if zero_point is None else unpacked(zero_point)
        rows = nbits_rows(format, unpacked(codes), scale, zeros, None, dtype, chosen.long())
    elif format.zeros_outside:
        settings = {"block_size": format.block_size, "input_types": (format.onnx_type,)}
        rows = gather_block_quantized(codes, chosen, scale, zero_point, **settings).to(dtype)  # type: ignore[arg-type]
    else:
        if scale.numel() > 1 and (format.block_size or format.axis == 0):
            scale, zero_point = scale[chosen], None if zero_point is None else unpacked(zero_point)[chosen]
        rows = dequantized(format, _chosen_codes(format, codes, chosen), scale, zero_point, None, dtype)
    return rows.reshape(*indices.shape, columns)


def _chosen_codes(format: WeightFormat, codes: Tensor | Packed, chosen: Tensor) -> Tensor | Packed:
    """The codes of a table's chosen rows.

    Packed rows that end with a byte stay packed, and the rest of the table is not touched.
    """
    rows, columns = format.shape
    if not isinstance(codes, Packed) or columns * format.bits % 8:
        return unpacked(codes)[chosen]
    return Packed(codes.data.reshape(rows, -1)[chosen].flatten(), (chosen.shape[0], columns), codes.onnx_type)


@op(
    "FakeQuantize",
    domain="onnx_mps",
    shader="fake_quantize",
    expression="fmin(fmax(rint(x / scale), lowest), highest) * scale",
    rounds=True,
)
def quantize_and_dequantize(x: Tensor, *, scale: float, lowest: float, highest: float) -> Tensor:
    """Round to a multiple of `scale`, from `lowest` to `highest` times it."""
    return fake_quantize(x, scale, lowest, highest)


@op(
    "DynamicFakeQuantize",
    domain="onnx_mps",
    shader="dynamic_quantize",
    rounds=True,
    axes="dynamic_scale",
    shapes=first_shape,
)
def quantize_dynamically_and_dequantize(x: Tensor) -> Tensor:
    """Round to the steps that DynamicQuantizeLinear would choose. The gradient passes straight through."""
    rounded = dequantize_linear(*dynamic_quantize(x.detach())).to(x.dtype)
    return straight_through(rounded, x) if wants_gradient(x) else rounded
