"""The product of a quantised layer: a matrix product or a convolution, in floats, with weights that stay packed.

The weights are dequantised for one call and dropped. The backward pass dequantises them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_mps.ir.dtypes import Packed
from onnx_mps.mps.kernels.dequantize_layer import dequantize_layer
from onnx_mps.mps.kernels.integer_layer import integer_layer
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.kernels.matmul_nbits import matmul_nbits
from onnx_mps.mps.workarounds.conv import convolve, convolve_transposed
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.ops.helpers.quantized_weights import WeightFormat, as_stored, dequantized, nbits_matrices
from onnx_mps.ops.standard.integer_codes import real_values

# Each row costs the packed kernel a pass over the weights; dequantising moves the bytes of at least this many passes.
FEW_ROWS = 8


class Window(NamedTuple):
    """A convolution's geometry, in torch's terms. A transposed convolution has an `output_padding`."""

    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    output_padding: Sequence[int] | None = None


class Product(NamedTuple):
    """What a quantised layer does, apart from its tensors.

    window: None for a matrix product.
    dynamic: the input is first rounded to 256 steps that span its range, as by DynamicQuantizeLinear.
    floors_bias: the bias is rounded down to a whole number of the product's steps, as older dynamic files do.
    input_scale: if not 0, the input is codes of this scale, and an int32 bias is in steps of the product.
    result_scale: if not 0, a QLinear operator goes on to round the result to this scale.
    """

    format: WeightFormat
    window: Window | None = None
    dynamic: bool = False
    floors_bias: bool = False
    input_scale: float = 0.0
    result_scale: float = 0.0

    @property
    def rounds_input(self) -> bool:
        """Whether the input is quantised as well as the weights."""
        return bool(self.dynamic or self.input_scale)


def quantized_product(
    product: Product,
    x: Tensor,
    codes: Tensor | Packed,
    scale: Tensor,
    zero_point: Tensor | Packed | None = None,
    bias: Tensor | None = None,
    bias_scale: Tensor | None = None,
    bias_zero_point: Tensor | None = None,
    groups: Tensor | None = None,
) -> Tensor:
    """A quantised layer's matrix product or convolution of `x`, with its bias.

    `bias` is floats, or integers with their own scale and zero point. `groups` is the `g_idx` of MatMulNBits.
    """
    codes = codes.data if isinstance(codes, Packed) else codes
    zero_point = zero_point.data if isinstance(zero_point, Packed) else zero_point
    if torch.is_grad_enabled() and wants_gradient(x, bias) and not wants_gradient(scale, zero_point, bias_scale):
        return _FrozenWeights.apply(product, x, codes, scale, zero_point, bias, bias_scale, bias_zero_point, groups)
    return _compute(product, x, codes, scale, zero_point, bias, bias_scale, bias_zero_point, groups)


def float_weight(
    format: WeightFormat, like: Tensor, codes: Tensor, scale: Tensor, zero_point: Tensor | None, groups: Tensor | None
) -> Tensor:
    """A quantised layer's float weight in the dtype of `like`, from the tensors as its module holds them."""
    if format.is_bytes:
        weight, _ = dequantize_layer(like, codes, scale, zero_point, format.channel_distance, None, scale, None)
        return weight.t() if format.transposed else weight
    if format.scheme != "linear":
        return dequantized(format, codes, scale, zero_point, groups, like.dtype)
    zeros = None if zero_point is None else as_stored(zero_point, tuple(scale.shape), format.onnx_type)
    return dequantized(format, as_stored(codes, format.shape, format.onnx_type), scale, zeros, None, like.dtype)


def float_weight_and_bias(
    format: WeightFormat,
    like: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    bias_scale: Tensor | None,
    bias_zero_point: Tensor | None,
    groups: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """A quantised layer's float weight and bias, in the dtype of `like`.

    Weights in bytes and a bias in int32 take one launch together.
    """
    if format.is_bytes and bias is not None and bias_scale is not None and bias.dtype is torch.int32:
        stored_bias = bias, bias_scale, bias_zero_point
        weight, bias = dequantize_layer(like, codes, scale, zero_point, format.channel_distance, *stored_bias)
        return weight.t() if format.transposed else weight, bias
    weight = float_weight(format, like, codes, scale, zero_point, groups)
    return weight, _real_bias(like, bias, bias_scale, bias_zero_point)


def _real_bias(like: Tensor, bias: Tensor | None, scale: Tensor | None, zero_point: Tensor | None) -> Tensor | None:
    """The bias as floats. Integers without a scale stay as they are, since they count steps of the product."""
    if bias is not None and scale is not None:
        bias = real_values(bias, scale, zero_point)
    if bias is not None and bias.dtype is not like.dtype and bias.is_floating_point():
        return bias.to(like.dtype)
    return bias


def _compute(
    product: Product,
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    bias: Tensor | None,
    bias_scale: Tensor | None,
    bias_zero_point: Tensor | None,
    groups: Tensor | None,
) -> Tensor:
    format, window, dynamic, floors_bias, input_scale, result_scale = product
    if not x.is_floating_point():
        raise ValueError(f"the input must be floats, not {x.dtype}")
    if window is None and x.shape[-1:] != (columns := format.shape[0 if format.transposed else 1],):
        raise ValueError(f"the input has shape {list(x.shape)}, but the weights need a last axis of {columns}")

    if dynamic or input_scale:
        bias = _real_bias(x, bias, bias_scale, bias_zero_point)
        geometry = [] if window is None else [*window.stride, *window.padding, *window.dilation, window.groups]
        settings = format.transposed, geometry, input_scale, result_scale, floors_bias
        return integer_layer(x, codes, scale, zero_point, bias, *settings)
    if format.scheme == "nbits" and groups is None and _has_few_rows(x, format.shape[1]):
        stored = nbits_matrices(format.shape[0], codes, scale, zero_point, x.dtype)
        return matmul_nbits(
            x, *stored, _real_bias(x, bias, bias_scale, bias_zero_point), format.block_size, format.bits
        )

    weight, bias = float_weight_and_bias(format, x, codes, scale, zero_point, bias, bias_scale, bias_zero_point, groups)
    if window is None:
        return linear(x, weight, bias)
    stride, padding, dilation, conv_groups, output_padding = window
    if output_padding is None:
        return convolve(x, weight, bias, stride, padding, dilation, conv_groups)
    return convolve_transposed(x, weight, bias, stride, padding, output_padding, conv_groups, dilation)


def _has_few_rows(x: Tensor, columns: int) -> bool:
    """Whether `x` has few enough rows for the shader that reads packed weights.

    An exported program with a symbolic row count takes the path that suits any.
    """
    elements = x.numel()
    return x.is_mps and isinstance(elements, int) and elements <= FEW_ROWS * columns


class _FrozenWeights(torch.autograd.Function):
    """A quantised product that saves the packed weights for backward.

    Autograd by itself would keep every layer's float weights alive.

    The gradient passes straight through the rounding of a dynamic layer's input.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> Tensor:
        y = _compute(*arguments)
        # Autograd forbids changing a view in place if a Function made it, and a layer's caller may well do so.
        return y.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.product, x, codes, scale, zero_point, _, _, _, groups = inputs
        ctx.input_shape = x.shape
        ctx.save_for_backward(codes, scale, zero_point, groups)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        format, window = ctx.product.format, ctx.product.window
        for_x = for_bias = None
        if ctx.needs_input_grad[1]:
            weight = float_weight(format, upstream.new_empty(0), *ctx.saved_tensors)
            for_x = _input_gradient(upstream, weight, window, ctx.input_shape)
        if ctx.needs_input_grad[5]:
            by_feature = upstream.movedim(-1 if window is None else 1, 0)
            for_bias = by_feature.unsqueeze(-1).flatten(1).sum(1)
        return None, for_x, None, None, None, for_bias, None, None, None


def _input_gradient(upstream: Tensor, weight: Tensor, window: Window | None, shape: Sequence[int]) -> Tensor:
    if window is None:
        return linear(upstream, weight.t())
    stride, padding, dilation, groups, output_padding = window
    if output_padding is not None:
        return convolve(upstream, weight, None, stride, padding, dilation, groups)
    # The last rows of the input, which a stride kept the window from reaching.
    unread = [
        (size + 2 * pad - (taps - 1) * spacing - 1) % step
        for size, pad, taps, spacing, step in zip(shape[2:], padding, weight.shape[2:], dilation, stride)
    ]
    return convolve_transposed(upstream, weight, None, stride, padding, unread, groups, dilation)
