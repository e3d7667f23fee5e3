"""Pools over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from onnx_mps.mps.workarounds import pool
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.shapes import window_shape
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.helpers.windows import AutoPad, PerAxis, conv_pads, extents, symmetric
from onnx_mps.ops.registry import Ints, op, with_attributes_of

# torch has kernels up to this many spatial axes.
_MAX_RANK = 3


class _PoolGeometry(NamedTuple):
    """How a pool slides over one input; one entry per spatial axis."""

    kernel: Sequence[int]
    strides: Sequence[int]
    dilations: Sequence[int]
    begins: Sequence[int]
    ends: Sequence[int]
    ceil_mode: bool
    counts: Sequence[int]
    # `ends`, and how far the last window hangs over them in ceil mode.
    reaches: Sequence[int]

    def torch_can_pad(self) -> bool:
        return (
            len(self.kernel) <= _MAX_RANK
            and symmetric(self.begins, self.ends)
            and all(2 * begin <= k for begin, k in zip(self.begins, self.kernel))
        )

    def along(self, x: Tensor, i: int) -> Tensor:
        """The windows along spatial axis `i` of a padded input, with their elements on a new last axis."""
        extent = extents(self.kernel, self.dilations)[i]
        return x.unfold(i + 2, extent, self.strides[i])[..., :: self.dilations[i]]


def pool_geometry(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> _PoolGeometry:
    rank, sizes = len(kernel_shape), x.shape[2:]
    if len(sizes) != rank:
        raise ValueError(f"kernel_shape has {rank} axes but the input has {len(sizes)} spatial axes")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    begins, ends = conv_pads(sizes, kernel_shape, strides, dilations, auto_pad, pads)
    # With auto_pad, the specification's formulas for the two modes give the same size.
    ceil = bool(ceil_mode) and auto_pad in ("NOTSET", "")
    counts, reaches = [], []
    for n, extent, s, begin, end in zip(sizes, extents(kernel_shape, dilations), strides, begins, ends):
        # In ceil mode the last window may overhang, but must not start beyond the input.
        last_start = n + begin + (min(end - extent + s - 1, -1) if ceil else end - extent)
        counts.append(last_start // s + 1)
        reaches.append(last_start // s * s + extent - n - begin if ceil else end)
    return _PoolGeometry(kernel_shape, strides, dilations, begins, ends, ceil, counts, reaches)


def _empty_result(x: Tensor, window: _PoolGeometry) -> Tensor | None:
    if x.shape[0] == 0 or x.shape[1] == 0 or any(count <= 0 for count in window.counts):
        return zeros_from((*x.shape[:2], *(max(count, 0) for count in window.counts)), x)
    return None


@op("MaxPool", outputs=2, axes="pool", shapes=window_shape)
@with_attributes_of(pool_geometry)
def max_pool(
    x: Tensor, *, storage_order: Literal[0, 1] = 0, wanted: tuple[bool, ...] = (True,), **window: Any
) -> tuple[Tensor, ...]:
    w = pool_geometry(x, **window)
    with_indices = True in wanted[1:]
    if (empty := _empty_result(x, w)) is not None:
        return empty, torch.empty_like(empty, dtype=torch.int64)
    if x.is_floating_point() and not with_indices and w.torch_can_pad():
        return (pool.max_pool(x, w.kernel, w.strides, w.begins, w.dilations, w.ceil_mode),)

    # mps pools only floats, and float32 holds the 8-bit integers exactly.
    padded = pad_constant(x if x.is_floating_point() else x.float(), w.begins, w.reaches, -math.inf)
    y, places = _max_of_padded(padded, w)
    if not x.is_floating_point():
        y = y.clamp(min=torch.iinfo(x.dtype).min).to(x.dtype)
    return (y, _tensor_indices(places, x.shape, w, storage_order)) if with_indices else (y,)


def _max_of_padded(x: Tensor, w: _PoolGeometry) -> tuple[Tensor, Tensor]:
    """The maxima, and the flat place of each within its padded plane."""
    rank = len(w.kernel)
    if rank <= _MAX_RANK:
        return pool.max_pool(x, w.kernel, w.strides, [0] * rank, w.dilations, return_indices=True)
    places = torch.arange(math.prod(x.shape[2:]), device=x.device).reshape(x.shape[2:]).expand(x.shape)
    # Innermost first, so that the first of equal maxima in row-major order wins.
    for i in reversed(range(rank)):
        x, choice = w.along(x, i).max(-1)
        places = w.along(places, i).gather(-1, choice[..., None]).squeeze(-1)
    return x, places


def _tensor_indices(places: Tensor, shape: Sequence[int], w: _PoolGeometry, storage_order: int) -> Tensor:
    """MaxPool's indices, from places within the padded planes.

    ONNX counts over the whole unpadded tensor, with the spatial axes reversed for `storage_order` 1.
    """
    sizes = shape[2:]
    planes = torch.arange(shape[0] * shape[1], device=places.device).reshape(*shape[:2], *[1] * len(sizes))
    table = places.new_zeros(())
    for i, (n, begin, reach) in enumerate(zip(sizes, w.begins, w.reaches)):
        step = math.prod(sizes[:i] if storage_order else sizes[i + 1 :])
        table = table[..., None] + torch.arange(-begin, n + reach, device=places.device).clamp(0, n - 1) * step
    return table.flatten()[places] + planes * math.prod(sizes)


@op("AveragePool", axes="pool", shapes=window_shape)
@with_attributes_of(pool_geometry)
def average_pool(x: Tensor, *, count_include_pad: int = 0, **window: Any) -> Tensor:
    w = pool_geometry(x, **window)
    if (empty := _empty_result(x, w)) is not None:
        return empty
    # torch's 3-D kernel refuses half precision on the CPU, and inputs smaller than the window.
    if len(w.kernel) < _MAX_RANK and max(w.dilations) == 1 and w.torch_can_pad():
        return pool.average_pool(x, w.kernel, w.strides, w.begins, w.ceil_mode, bool(count_include_pad))

    means = _mean_with_padding(widen(x), w)
    if w.ceil_mode or not (count_include_pad or symmetric([*w.begins, *w.ends], [0] * 2 * len(w.kernel))):
        counted = means.new_ones(1, 1, *x.shape[2:])
        if count_include_pad:
            counted = pad_constant(counted, w.begins, w.ends, 1)
            w = w._replace(begins=[0] * len(w.kernel), reaches=[r - end for r, end in zip(w.reaches, w.ends)])
        # A dilated window can miss the input altogether; its mean is then zero.
        means = means / _mean_with_padding(counted, w).clamp(min=0.5 / math.prod(w.kernel))
    return means.to(x.dtype)


def _mean_with_padding(x: Tensor, w: _PoolGeometry) -> Tensor:
    """The mean of each whole window, with zeros wherever it leaves the input."""
    rank = len(w.kernel)
    x = pad_constant(x, w.begins, w.reaches)
    if rank <= _MAX_RANK and max(w.dilations) == 1:
        return pool.average_pool(x, w.kernel, w.strides, [0] * rank)
    for i in range(rank):
        x = w.along(x, i).mean(-1)
    return x


@op("LpPool", since=2, axes="pool")
@with_attributes_of(pool_geometry)
def lp_pool(x: Tensor, *, p: int = 2, **window: Any) -> Tensor:
    w = pool_geometry(x, **window)
    if (empty := _empty_result(x, w)) is not None:
        return empty
    return _root(_mean_with_padding(widen(x).abs() ** p, w) * math.prod(w.kernel), p).to(x.dtype)


def _root(total: Tensor, p: int) -> Tensor:
    """The p-th root, with a zero gradient at zero."""
    zero = total == 0
    return (total.masked_fill(zero, 1) ** (1 / p)).masked_fill(zero, 0)


@op("GlobalAveragePool", axes="batched")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@op("GlobalMaxPool", axes="batched")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


@op("GlobalLpPool", since=2, axes="batched")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    if x.dim() <= 2:
        return x.abs()
    return _root((widen(x).abs() ** p).sum(tuple(range(2, x.dim())), keepdim=True), p).to(x.dtype)


@op("MaxUnpool", since=9, axes="unpool")
def max_unpool(
    x: Tensor,
    i: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    if output_shape is None:
        strides = strides or [1] * len(kernel_shape)
        begins, ends = conv_pads(x.shape[2:], kernel_shape, strides, None, "NOTSET", pads)
        axes = zip(x.shape[2:], strides, kernel_shape, begins, ends, strict=True)
        output_shape = [*x.shape[:2], *((n - 1) * s + k - begin - end for n, s, k, begin, end in axes)]
    size, targets = math.prod(output_shape), i.flatten()
    # Of values with the same index the last one stays; a plain scatter on a GPU keeps any.
    order = torch.arange(x.numel(), dtype=torch.int32, device=x.device)
    last = order.new_zeros(size).scatter_reduce(0, targets, order, "amax")
    values = x.flatten().masked_fill(last.gather(0, targets) != order, 0)
    return x.new_zeros(size).scatter_add(0, targets, values).reshape(output_shape)
