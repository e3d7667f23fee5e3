"""DeformConv's sampling: the columns that its weights then multiply."""

from __future__ import annotations

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, normals, widened
from onnx_mps.mps.kernels.library import Library

# As in the shader: the channels that one thread serves, and the most spatial axes.
_CHANNELS = 8
MAX_SAMPLED_RANK = 3


def _along(count: int, step: int, axis: int, shape: list[int], device: torch.device) -> Tensor:
    """For each element of a flattened `shape`, its index on `axis` times `step`."""
    return (
        (torch.arange(count, device=device) * step).reshape(-1, *[1] * (len(shape) - 1 - axis)).expand(shape).flatten()
    )


def _twin(
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    kernel: list[int],
    strides: list[int],
    pads: list[int],
    dilations: list[int],
) -> Tensor:
    """The sampled columns, `[batch, channels, taps, outputs]`. `pads` are those before each axis.

    `grid_sample` would round whole positions to either side, and with them the gradient of an offset of zero.
    """
    batch, channels, *lengths = x.shape
    rank, taps, sizes = len(lengths), math.prod(kernel), list(offset.shape[2:])
    groups = offset.shape[1] // (taps * rank)
    shifts = widened(offset).reshape(batch * groups, taps, rank, -1)
    sides = []
    for axis, shift in enumerate(shifts.unbind(2)):
        tap = _along(kernel[axis], dilations[axis], axis, kernel, x.device) - pads[axis]
        whole = shift.detach().floor()
        lower = whole.clamp(-1e9, 1e9).long() + tap[:, None] + _along(sizes[axis], strides[axis], axis, sizes, x.device)
        sides.append([(lower, 1 - (shift - whole)), (lower + 1, shift - whole)])

    # Taps outside the input read an appended zero.
    planes = F.pad(widened(x).reshape(batch * groups, channels // groups, -1), (0, 1))
    factor = shifts.new_ones(()) if mask is None else mask.reshape(batch * groups, taps, -1).to(shifts.dtype)
    columns = None
    for corner in itertools.product(*sides):
        (index, weight), *others = corner
        outside = (index < 0) | (index >= lengths[0])
        for (at, share), length in zip(others, lengths[1:]):
            index, weight, outside = index * length + at, weight * share, outside | (at < 0) | (at >= length)
        index = index.masked_fill(outside, math.prod(lengths)).flatten(1)[:, None].expand(-1, planes.shape[1], -1)
        values, weight = planes.gather(2, index), (weight * factor).flatten(1)[:, None]
        columns = values * weight if columns is None else columns.addcmul(values, weight)
    assert columns is not None
    return columns.reshape(batch, channels, taps, -1).to(x.dtype)


def _launch(
    library: Library,
    x: Tensor,
    offset: Tensor,
    mask: Tensor | None,
    kernel: list[int],
    strides: list[int],
    pads: list[int],
    dilations: list[int],
) -> Tensor:
    batch, channels, *lengths = x.shape
    taps, outputs = math.prod(kernel), math.prod(offset.shape[2:])
    groups = offset.shape[1] // (taps * len(lengths))
    columns = x.new_empty(batch, channels, taps, outputs)
    library.deform_sample(
        columns,
        x,
        offset.to(x.dtype),
        x if mask is None else mask.to(x.dtype),
        [len(lengths), channels // groups, math.prod(lengths), taps, outputs],
        [n for axis in zip(lengths, offset.shape[2:], kernel, strides, pads, dilations) for n in axis],
        mask is not None,
        threads=(outputs, taps * ((channels // groups + _CHANNELS - 1) // _CHANNELS), batch * groups),
        group_size=(128, 1, 1),
    )
    return columns


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for rank in range(1, MAX_SAMPLED_RANK + 1):
        lengths, sizes, kernel = (5, 4, 3)[:rank], (3, 2, 2)[:rank], [2, 3, 1][:rank]
        taps = 2 * math.prod(kernel)
        shapes = (2, 2 * _CHANNELS + 2, *lengths), (2, taps * rank, *sizes), (2, taps, *sizes)
        x, offset, mask = normals(dtype, generator, *shapes)
        yield x, offset, mask if rank > 1 else None, kernel, [2, 1, 1][:rank], [1, 0, 1][:rank], [2, 1, 1][:rank]


deform_sample = built_in_kernel("deform_sample", _launch, _twin, _probe)
