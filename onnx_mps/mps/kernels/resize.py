"""Resampling of two neighbouring axes, for the Resize modes that `F.interpolate` does not match."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, divided, normals, widened
from onnx_mps.mps.kernels.library import Library

# As in the shader: the planes that one thread serves, and how many of an Axis's fields are integers and floats.
_PLANES, _WHOLE, _REAL = 4, 6, 5


class Axis(NamedTuple):
    """Where one axis is sampled: output `i` reads the input at `(step * i + start) / denominator`.

    These are integers, so that ties and long axes are exact.

    radius: taps on each side of that position; 0 takes the nearest element.
    round_above: the nearest element is the upper one if twice the division's remainder exceeds this.
    stretch: below 1, widens the filter by its inverse.
    scale: if not 0, the nearest element is found in float32 instead: the position is `(i + shift) / scale + offset`,
        and the upper element is taken if its fraction exceeds `threshold`.
    """

    size: int
    step: int = 1
    start: int = 0
    denominator: int = 1
    radius: int = 0
    round_above: int = 1
    stretch: float = 1.0
    scale: float = 0.0
    shift: float = 0.0
    offset: float = 0.0
    threshold: float = 0.0


class Filter(NamedTuple):
    """The interpolation filter: a triangle, or with `cubic` Keys' kernel.

    With `extrapolate`, positions beyond the input give `fill`.
    """

    cubic: bool = False
    exclude_outside: bool = False
    extrapolate: bool = False
    cubic_a: float = -0.75
    fill: float = 0.0


def _nearest(axis: Axis, outputs: Tensor, lower: Tensor, remainder: Tensor) -> Tensor:
    if not axis.scale:
        return lower + (2 * remainder > axis.round_above)
    position = divided(outputs.float() + axis.shift, axis.scale) + axis.offset
    floor = position.floor()
    return floor.long() + (position - floor > axis.threshold)


def _weights(distance: Tensor, shape: Filter) -> Tensor:
    if not shape.cubic:
        return (1 - distance).clamp(min=0)
    a = shape.cubic_a
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = distance.clamp(max=2)
    return torch.where(distance <= 1, near, a * (far - 1) * (far - 2) * (far - 2))


def _resample_axis(x: Tensor, axis: Axis, shape: Filter) -> Tensor:
    """Resample `[outer, length, inner]` to `[outer, axis.size, inner]`."""
    last = x.shape[1] - 1
    outputs = torch.arange(axis.size, device=x.device)
    numerator = outputs * axis.step + axis.start
    lower = numerator // axis.denominator
    remainder = numerator - lower * axis.denominator
    outside = (numerator < 0) | (numerator > last * axis.denominator) if shape.extrapolate else None
    if axis.radius == 0:
        index = _nearest(axis, outputs, lower, remainder).clamp(0, last)
        if outside is None:
            return x.index_select(1, index)
        # Selecting an appended element works for every dtype; masked_fill does not.
        filled = torch.cat([x, torch.full_like(x[:, :1], shape.fill)], 1)
        return filled.index_select(1, index.masked_fill(outside, last + 1))

    fraction = (remainder.to(x.dtype) / axis.denominator)[:, None]
    if axis.radius == 1:
        y = torch.lerp(x.index_select(1, lower.clamp(0, last)), x.index_select(1, (lower + 1).clamp(0, last)), fraction)
    else:
        taps = torch.arange(1 - axis.radius, 1 + axis.radius, device=x.device)
        index = lower[:, None] + taps
        inside = index.clamp(0, last)
        weights = _weights((taps - fraction).abs() * axis.stretch, shape)
        if shape.exclude_outside:
            weights = weights * (index == inside)
        total = weights.sum(1, keepdim=True)
        weights = weights / total.masked_fill(total == 0, 1)
        y = (x.index_select(1, inside.flatten()).unflatten(1, inside.shape) * weights[:, :, None]).sum(2)
    return y if outside is None else y.masked_fill(outside[:, None], shape.fill)


def _twin(
    x: Tensor,
    whole: list[int],
    real: list[float],
    cubic: bool,
    exclude_outside: bool,
    extrapolate: bool,
    cubic_a: float,
    fill: float,
) -> Tensor:
    shape = Filter(cubic, exclude_outside, extrapolate, cubic_a, fill)
    columns = Axis._make([*whole[-_WHOLE:], *real[-_REAL:]])
    outer, height, width, inner = x.shape
    y = _resample_axis((widened(x) if columns.radius else x).reshape(outer * height, width, inner), columns, shape)
    if len(whole) > _WHOLE:
        rows = Axis._make([*whole[:_WHOLE], *real[:_REAL]])
        y, height = _resample_axis(y.reshape(outer, height, columns.size * inner), rows, shape), rows.size
    return y.reshape(outer, height, columns.size, inner).to(x.dtype)


def _flattened(axes: Sequence[Axis]) -> tuple[list[Any], list[float]]:
    return [n for axis in axes for n in axis[:_WHOLE]], [float(n) for axis in axes for n in axis[_WHOLE:]]


def _launch(library: Library, x: Tensor, whole: list[int], real: list[float], *shape: Any) -> Tensor:
    outer, height, _, inner = x.shape
    if len(whole) == _WHOLE:
        kept_whole, kept_real = _flattened([Axis(height)])
        whole, real = [*kept_whole, *whole], [*kept_real, *real]
    y = x.new_empty(outer, whole[0], whole[_WHOLE], inner)
    threads = (whole[0] * whole[_WHOLE] * inner, (outer + _PLANES - 1) // _PLANES)
    library.resize(y, x, list(x.shape), whole, real, *shape, threads=threads, group_size=(256, 1))
    return y


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    wide = 2**33
    rounded = Axis(11, scale=1.7, shift=0.5, offset=-0.5, threshold=0.5)
    for axes, shape in (
        ([Axis(9, 2, -1, 4, round_above=4), rounded], Filter()),
        ([Axis(8, 3 * wide, -2 * wide, 2 * wide, round_above=0)], Filter(extrapolate=True, fill=2.5)),
        ([Axis(7, 5, 0, 7, 1), Axis(9, 3, -2, 3, 1)], Filter(extrapolate=True, fill=-1.0)),
        ([Axis(2, 10, 3, 4, 3, stretch=0.4)], Filter()),
        ([Axis(8, 10, -3, 16, 2), Axis(3, 14, 4, 6, 5, stretch=3 / 7)], Filter(True, True, cubic_a=-0.5)),
    ):
        yield *normals(dtype, generator, (5, 5, 7, 2)), *_flattened(axes), *shape


resize = built_in_kernel("resize", _launch, _twin, _probe)


def resample(x: Tensor, axes: Sequence[Axis], shape: Filter) -> Tensor:
    """Resample `[outer, height, width, inner]` by an axis for the height and one for the width, or the latter alone."""
    return (resize if x.is_floating_point() else resize.twin)(x, *_flattened(axes), *shape)
