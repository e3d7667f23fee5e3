"""Depthwise convolutions with large kernels, as sums of convolutions with smaller ones.

MPSGraph keeps a tile of the input in threadgroup memory without checking that it fits. The figures here are those of
`ATen/native/mps/kernels/Convolution.h` in torch 2.16, which has a guard of its own.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from onnx_mps.mps.workarounds.pad import pad_constant

_TILE_BYTES = 65536
_MAX_STRIDE = 2
_MAX_TAPS = 1024
# The most output columns, output rows and images that one threadgroup is given.
_TILES = ((2, 2, 32), (4, 2, 31), (2, 4, 31), (16, 2, 16), (2, 16, 16))


def overflows_tile(x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int) -> bool:
    """Whether MPSGraph may get this convolution wrong. A batch of one is reported to be right."""
    if groups == 1 or weight.shape[1] != 1 or weight.dim() > 4 or max(dilation) > 1 or max(stride) > _MAX_STRIDE:
        return False
    height, width = (1, *weight.shape[2:])[-2:]
    down, across = (1, *stride)[-2:]
    if height * width * down * across > _MAX_TAPS:
        return False
    largest = max(((columns - 1) * across + width) * ((rows - 1) * down + height) * n for columns, rows, n in _TILES)
    return largest * x.element_size() >= _TILE_BYTES and x.shape[0] > 1


def convolve_by_halves(
    convolve: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Cut the kernel across its longest axis, and add what `convolve` gives for each half."""
    sides = list(weight.shape[2:])
    axis = 2 + sides.index(max(sides))
    first, second = weight.chunk(2, axis)
    x = pad_constant(x, padding, padding)
    length, skipped = x.shape[axis], first.shape[axis]
    geometry = stride, [0] * len(sides), [1] * len(sides), groups
    near = convolve(x.narrow(axis, 0, length - second.shape[axis]), first, bias, *geometry)
    return near + convolve(x.narrow(axis, skipped, length - skipped), second, None, *geometry)
