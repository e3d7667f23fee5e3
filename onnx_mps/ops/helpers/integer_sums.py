"""Products of 8-bit integers, summed exactly on every device.

Not every device has an integer matrix product, and mps has no integer convolution. Float32 then does the work, in
pieces short enough that no sum reaches 2**24. The factors have at most 8 significant bits, which TF32 and bfloat16
kernels also keep.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.workarounds.faults import current_system
from onnx_mps.mps.workarounds.matmul import LONG_SUM, matmul
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.windows import AutoPad, PerAxis, conv_pads, extents
from onnx_mps.ops.standard.integer_codes import centered, per_column, straight_through
from onnx_mps.torch_internals import int_mm

# 256 * 255 * 255 < 2**24
_PIECE = 256
_INT_MM_SINCE = (2, 15)

# From two operands and their zero points, float32 tensors of integers that add up to the product.
Terms = Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Iterator[Tensor]]


def per_row(parameter: Tensor) -> Tensor:
    """A left operand's scale or zero point, shaped to broadcast against it and against the product."""
    return parameter[:, None] if parameter.dim() == 1 and parameter.numel() > 1 else per_column(parameter)


def per_channel(parameter: Tensor, axes_after: int) -> Tensor:
    return parameter.reshape(-1, *[1] * axes_after)


def _pieces(a: Tensor, b: Tensor) -> Iterator[Tensor]:
    summed = max(b.dim() - 2, 0)
    if a.shape[-1] != b.shape[summed]:
        raise ValueError(f"cannot multiply matrices of shapes {list(a.shape)} and {list(b.shape)}")
    for left, right in zip(a.split(_PIECE, -1), b.split(_PIECE, summed)):
        with torch.autocast(a.device.type, enabled=False):
            product = matmul(left, right)
        yield product


def matmul_terms(a: Tensor, b: Tensor, a_zero_point: Tensor | None, b_zero_point: Tensor | None) -> Iterator[Tensor]:
    a = centered(a, None if a_zero_point is None else per_row(a_zero_point))
    return _pieces(a, centered(b, b_zero_point))


def conv_terms(
    x: Tensor,
    w: Tensor,
    x_zero_point: Tensor | None,
    w_zero_point: Tensor | None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Iterator[Tensor]:
    """The terms of an integer convolution, as matrix products over patches.

    A backend's own convolution may be Winograd's or an FFT, which round.
    """
    if x.dim() != w.dim() or x.shape[1] != w.shape[1] * group:
        raise ValueError(f"weights of shape {list(w.shape)} in {group} groups do not fit the input {list(x.shape)}")
    kernel = w.shape[2:]
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    patches = pad_constant(
        centered(x, x_zero_point), *conv_pads(x.shape[2:], kernel, strides, dilations, auto_pad, pads)
    )
    for axis, (extent, stride, dilation) in enumerate(zip(extents(kernel, dilations), strides, dilations), 2):
        patches = patches.unfold(axis, extent, stride)[..., ::dilation]
    shape = (x.shape[0], w.shape[0], *patches.shape[2 : 2 + rank])
    # [batch, group, channel, *kernel, *position]
    patches = patches.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank)).unflatten(1, (group, -1))
    filters = centered(w, None if w_zero_point is None else per_channel(w_zero_point, rank + 1))
    # Only a few channels' patches are copied out at a time.
    channels = max(_PIECE // math.prod(kernel), 1)
    for taps, columns in zip(filters.unflatten(0, (group, -1)).split(channels, 2), patches.split(channels, 2)):
        taps = taps.flatten(2)
        for product in _pieces(taps, columns.reshape(x.shape[0], group, taps.shape[2], math.prod(shape[2:]))):
            yield product.reshape(shape)


def integer_sum(terms: Iterator[Tensor]) -> Tensor:
    return reduce(torch.add, (term.int() for term in terms))


def matmul_sum(a: Tensor, b: Tensor, a_zero_point: Tensor | None, b_zero_point: Tensor | None) -> Tensor:
    """The int32 product of two matrices of codes.

    Where mps has a product for bytes, the zero points are taken out of it afterwards.
    """
    has_kernel = a.is_mps and current_system().torch >= _INT_MM_SINCE and b.dtype is torch.int8 and b.dim() == 2
    fits = has_kernel and a.dim() > 1 and a.element_size() == 1 and a.numel() and b.numel() and len(b) < LONG_SUM
    if int_mm is None or not fits:
        return integer_sum(matmul_terms(a, b, a_zero_point, b_zero_point))
    total = int_mm(a.flatten(0, -2).contiguous(), b.contiguous()).unflatten(0, a.shape[:-1])
    row_sums = None if b_zero_point is None else a.sum(-1, keepdim=True, dtype=torch.int32)
    if a_zero_point is not None:
        a_zeros = per_row(a_zero_point).int()
        total = total - a_zeros * b.sum(0, dtype=torch.int32)
        row_sums = None if row_sums is None else row_sums.sub(a_zeros, alpha=b.shape[0])
    return total if row_sums is None or b_zero_point is None else total - row_sums * per_column(b_zero_point)


def float_sum(
    terms: Terms,
    a: Tensor,
    b: Tensor,
    a_zero_point: Tensor | None,
    b_zero_point: Tensor | None,
    bias: Tensor | None = None,
) -> Tensor:
    """The int32 product plus an int32 bias, rounded once to float32, with a gradient for codes that have one."""
    operands = a, b, a_zero_point, b_zero_point
    if wants_gradient(a, b):
        # The backward pass unpacks the weights anew, so that no float copy outlives the call.
        return checkpoint(_tracked_sum, terms, bias, *operands, use_reentrant=False, preserve_rng_state=False)
    total = matmul_sum(*operands) if terms is matmul_terms else integer_sum(terms(*operands))
    return (total if bias is None else total + bias).float()


def _tracked_sum(terms: Terms, bias: Tensor | None, *operands: Any) -> Tensor:
    pieces = terms(*operands)
    smooth = next(pieces)
    exact = smooth.int() if bias is None else smooth.int() + bias
    for piece in pieces:
        exact, smooth = exact + piece.int(), smooth + piece
    return straight_through(exact, smooth)
