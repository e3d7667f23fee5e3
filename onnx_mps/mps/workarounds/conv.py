"""Convolutions over 1 to 3 spatial axes that are safe on mps.

Operands are made contiguous. Where the length of a result's axes is limited, long inputs are split as well, since
their gradient is such a result. A depthwise convolution with a large kernel becomes a sum of smaller ones.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.pad import pad_constant

MAX_AXIS = 65536

# For a depthwise convolution MPSGraph keeps a tile of the input in threadgroup memory, without checking that it fits.
# These figures are those of `ATen/native/mps/kernels/Convolution.h` in torch 2.16, which has a guard of its own.
_TILE_BYTES = 65536
_MAX_STRIDE = 2
_MAX_TAPS = 1024
# The most output columns, output rows and images that one threadgroup is given.
_TILES = ((2, 2, 32), (4, 2, 31), (2, 4, 31), (16, 2, 16), (2, 16, 16))
# The side of a kernel whose tile fits at any stride.
_SURELY_SMALL_KERNEL = 13

_FORWARD: dict[int, Callable[..., Tensor]] = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}
_TRANSPOSED: dict[int, Callable[..., Tensor]] = {3: F.conv_transpose1d, 4: F.conv_transpose2d, 5: F.conv_transpose3d}


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    """`F.conv1d`, `F.conv2d` or `F.conv3d`, with one stride, padding and dilation per spatial axis."""
    kernel = _FORWARD[weight.dim()]
    if not (x.is_mps or x.numel() == 0):
        return kernel(x, weight, bias, stride, padding, dilation, groups)
    if x.dim() == weight.dim() and x.numel() > 0:
        if faults.LARGE_DEPTHWISE_KERNEL.present and _overflows_tile(x, weight, stride, dilation, groups):
            return _convolve_by_halves(x, weight, bias, stride, padding, groups)
        if not (faults.LONG_CONVOLUTION.present and _may_be_too_long(x, weight, padding)):
            return kernel(x.contiguous(), weight.contiguous(), bias, stride, padding, dilation, groups)

    extents = _extents(x, weight, dilation)
    sizes = [(n + 2 * p - extent) // s + 1 for n, p, extent, s in zip(x.shape[2:], padding, extents, stride)]
    shape = (x.shape[0], weight.shape[0], *sizes)
    if x.numel() == 0:
        return _bias_alone(shape, x, weight, bias)
    if _too_long(*shape, *x.shape):
        if _too_long(*shape[:2]):
            parts, axis = _halves(x, weight, bias, groups, weight_axis=0)
            return torch.cat([convolve(h, w, b, stride, padding, dilation, g) for h, w, b, g in parts], axis)
        for i, (extent, step) in enumerate(zip(extents, stride)):
            per_chunk = max((MAX_AXIS - extent) // step + 1, 1)
            if _too_long(x.shape[i + 2], sizes[i]) and sizes[i] > per_chunk:
                x, unpadded = pad_constant(x, padding, padding), [0] * len(sizes)
                span = (per_chunk - 1) * step + extent
                chunks = (_slice(x, i + 2, first * step, span) for first in range(0, sizes[i], per_chunk))
                return torch.cat([convolve(c, weight, bias, stride, unpadded, dilation, groups) for c in chunks], i + 2)
    return kernel(x.contiguous(), weight.contiguous(), bias, stride, padding, dilation, groups)


def convolve_transposed(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
    dilation: Sequence[int],
) -> Tensor:
    """`F.conv_transpose1d`, `2d` or `3d`, with one stride, padding and dilation per spatial axis."""
    kernel = _TRANSPOSED[weight.dim()]
    if not (x.is_mps or x.numel() == 0):
        return kernel(x, weight, bias, stride, padding, output_padding, groups, dilation)

    extents = _extents(x, weight, dilation)
    geometry = zip(x.shape[2:], stride, extents, padding, output_padding)
    sizes = [(n - 1) * s + extent - 2 * p + extra for n, s, extent, p, extra in geometry]
    shape = (x.shape[0], weight.shape[1] * groups, *sizes)
    if x.numel() == 0:
        return _bias_alone(shape, x, weight, bias)
    if _too_long(*shape[:2]):
        parts, axis = _halves(x, weight, bias, groups, weight_axis=1)
        halves = [convolve_transposed(h, w, b, stride, padding, output_padding, g, dilation) for h, w, b, g in parts]
        return torch.cat(halves, axis)
    if _too_long(*sizes, *x.shape[2:]) and (full := _overlap_add(x, weight, stride, groups, dilation)) is not None:
        y = pad_constant(full, [-p for p in padding], [extra - p for p, extra in zip(padding, output_padding)])
        return add_bias(y, bias)

    x, weight = x.contiguous(), weight.contiguous()
    if x.dim() < 5:
        return kernel(x, weight, bias, stride, padding, output_padding, groups, dilation)
    with torch.autocast("mps", enabled=False):
        bias = None if bias is None else bias.float()
        return kernel(x.float(), weight.float(), bias, stride, padding, output_padding, groups, dilation).to(x.dtype)


def needs_no_workaround(weight: Sequence[int], sizes: Sequence[Any], is_at_most: Callable[[Any, int], bool]) -> bool:
    """Whether torch's kernels are right as they are, for a weight of this shape and tensors with these sizes."""
    if faults.LARGE_DEPTHWISE_KERNEL.present and weight[1] == 1 and max(weight[2:]) > _SURELY_SMALL_KERNEL:
        return False
    return not faults.LONG_CONVOLUTION.present or all(is_at_most(size, MAX_AXIS // 2) for size in sizes)


def add_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Add one value per channel."""
    return y if bias is None else y + bias.to(y.dtype).reshape(-1, *[1] * (y.dim() - 2))


def _overflows_tile(x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int) -> bool:
    """Whether MPSGraph may get this convolution wrong. A batch of one is reported to be right."""
    if groups == 1 or weight.shape[1] != 1 or weight.dim() > 4 or max(dilation) > 1 or max(stride) > _MAX_STRIDE:
        return False
    height, width = (1, *weight.shape[2:])[-2:]
    down, across = (1, *stride)[-2:]
    if height * width * down * across > _MAX_TAPS:
        return False
    largest = max(((columns - 1) * across + width) * ((rows - 1) * down + height) * n for columns, rows, n in _TILES)
    return largest * x.element_size() >= _TILE_BYTES and x.shape[0] > 1


def _convolve_by_halves(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Sequence[int], padding: Sequence[int], groups: int
) -> Tensor:
    """Cut the kernel across its longest axis, and add the convolutions with each half."""
    sides = list(weight.shape[2:])
    axis = 2 + sides.index(max(sides))
    first, second = weight.chunk(2, axis)
    x = pad_constant(x, padding, padding)
    length, skipped = x.shape[axis], first.shape[axis]
    geometry = stride, [0] * len(sides), [1] * len(sides), groups
    near = convolve(x.narrow(axis, 0, length - second.shape[axis]), first, bias, *geometry)
    return near + convolve(x.narrow(axis, skipped, length - skipped), second, None, *geometry)


def _too_long(*sizes: int) -> bool:
    """Whether a size is beyond what mps convolves correctly.

    It does not use `max`, whose comparisons a tracer would keep as conditions on the order of the sizes.
    """
    return faults.LONG_CONVOLUTION.present and any(size > MAX_AXIS for size in sizes)


def _may_be_too_long(x: Tensor, weight: Tensor, padding: Sequence[int]) -> bool:
    """Whether an axis of the result could be too long.

    This quick bound spares most calls the arithmetic of the result's shape.
    """
    room = MAX_AXIS - 2 * max(padding)
    return weight.shape[0] > MAX_AXIS or any(size > room for size in x.shape)


def _extents(x: Tensor, weight: Tensor, dilation: Sequence[int]) -> list[int]:
    if x.dim() != weight.dim():
        raise ValueError(f"the input has rank {x.dim()} but the weight has rank {weight.dim()}")
    return [(k - 1) * d + 1 for k, d in zip(weight.shape[2:], dilation)]


def _bias_alone(shape: Sequence[int], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The result for an input without elements, which padding can still give some."""
    return add_bias(zeros_from([max(n, 0) for n in shape], x, weight), bias)


def _slice(x: Tensor, axis: int, start: int, length: int) -> Tensor:
    return x.narrow(axis, start, min(length, x.shape[axis] - start))


def _halves(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, weight_axis: int
) -> tuple[list[tuple[Tensor, Tensor, Tensor | None, int]], int]:
    """Two convolutions with a smaller batch or fewer output channels, and the axis that joins their results."""
    if x.shape[0] > MAX_AXIS:
        return [(half, weight, bias, groups) for half in x.chunk(2)], 0
    if groups == 1:
        biases = (None, None) if bias is None else bias.chunk(2)
        return [(x, half, b, 1) for half, b in zip(weight.chunk(2, weight_axis), biases)], 1
    counts = (groups // 2, groups - groups // 2)

    def by_group(tensor: Tensor, axis: int) -> Sequence[Tensor]:
        return tensor.split([tensor.shape[axis] // groups * count for count in counts], axis)

    group_biases = (None, None) if bias is None else by_group(bias, 0)
    return list(zip(by_group(x, 1), by_group(weight, 0), group_biases, counts)), 1


def _overlap_add(
    x: Tensor, weight: Tensor, stride: Sequence[int], groups: int, dilation: Sequence[int]
) -> Tensor | None:
    """The uncropped transposed convolution, from two halves of its longest axis. None if no axis can be halved."""
    lengths = [(n - 1) * s for n, s in zip(x.shape[2:], stride)]
    if not any(lengths):
        return None
    i, zeros = lengths.index(max(lengths)), [0] * len(lengths)
    halves = x.chunk(2, i + 2)
    first, second = (convolve_transposed(half, weight, None, stride, zeros, zeros, groups, dilation) for half in halves)
    before, after = ([half.shape[i + 2] * stride[i], *zeros[i + 1 :]] for half in halves)
    return pad_constant(first, zeros[i:], after) + pad_constant(second, before, zeros[i:])
