"""Straight-through gradients for quantised tensors.

An integer tensor has no gradient. So while one is being recorded, the integers (the codes) travel in a float32 tensor
of exactly the same values, which depends on the floats that they were rounded from. Otherwise they stay integers.
The quantised operators take either form, and `passes.quantized.gradients` connects them.
"""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.mps.kernels.granularity import align
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.ops.helpers.shapes import like
from onnx_mps.ops.registry import op


def straight_through(exact: Tensor, smooth: Tensor) -> Tensor:
    """The values of `exact` with the gradient of `smooth`, which must be finite."""
    return exact + (smooth - smooth.detach())


def per_column(parameter: Tensor) -> Tensor:
    """A scale or zero point for each column. A lone one becomes a scalar, so that its axis cannot reach the result."""
    return parameter.reshape(()) if parameter.dim() and parameter.numel() == 1 else parameter


def centered(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    return codes.float() if zero_point is None else codes - per_column(zero_point).float()


def real_values(codes: Tensor, scale: Tensor, zero_point: Tensor | None) -> Tensor:
    return centered(codes, zero_point) * per_column(scale).detach().float()


def round_to_codes(steps: Tensor, zero_point: Tensor) -> Tensor:
    """Round, shift, and saturate to the type of the zero point."""
    limits = torch.iinfo(zero_point.dtype)
    codes = (steps.detach().round() + zero_point).clamp(limits.min, limits.max)
    if wants_gradient(steps):
        return straight_through(codes, (steps + zero_point).clamp(limits.min, limits.max))
    return codes.to(zero_point.dtype)


@op("CodesWithGradient", domain="onnx_mps", ranks=like(0))
def codes_with_gradient(
    codes: Tensor,
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    lowest: float = -(2.0**31),
    highest: float = 2.0**31,
) -> Tensor:
    """Give `codes`, which are `x` quantised, a straight-through gradient.

    None passes where they saturate, since quantisers fold Relu and Clip into that.
    """
    if not wants_gradient(x):
        return codes
    parameters = [scale.detach().float()] + ([] if zero_point is None else [zero_point.float()])
    values, scales, *zeros = align(x.float(), parameters, axis % max(x.dim(), 1), block_size)
    smooth = sum(zeros, values / scales).clamp(lowest, highest)
    return straight_through(codes.float(), smooth.reshape(x.shape))


@op("ValuesWithGradient", domain="onnx_mps", ranks=like(0))
def values_with_gradient(values: Tensor, codes: Tensor, scale: Tensor, *, axis: int = 1, block_size: int = 0) -> Tensor:
    """Give `values`, which are `codes` dequantised, the gradient that leads back to the codes."""
    if not wants_gradient(codes):
        return values
    steps, scales = align(codes, [scale.detach().float()], axis % max(codes.dim(), 1), block_size)
    return straight_through(values, (steps * scales).reshape(codes.shape)).to(values.dtype)


@op("PlainCodes", domain="onnx_mps", ranks=like(0))
def plain_codes(codes: Tensor, *, to: int) -> Tensor:
    return codes.to(TORCH_TYPES[to])
