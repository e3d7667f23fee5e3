"""Resampling of two neighbouring axes, for the Resize modes that `F.interpolate` does not match."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Axis(NamedTuple):
    """Output `i` samples the input at `(step * i + start) / denominator`: integers, so ties and long axes are exact.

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
    """A triangle, or with `cubic` Keys' kernel. With `extrapolate`, positions beyond the input give `fill`."""

    cubic: bool = False
    exclude_outside: bool = False
    extrapolate: bool = False
    cubic_a: float = -0.75
    fill: float = 0.0


def _nearest(axis: Axis, outputs: Tensor, lower: Tensor, remainder: Tensor) -> Tensor:
    if not axis.scale:
        return lower + (2 * remainder > axis.round_above)
    shifted = outputs.float() + axis.shift
    # Dividing by a number would multiply by its reciprocal on some devices.
    position = shifted / torch.full_like(shifted, axis.scale) + axis.offset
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
    """From `[outer, length, inner]` to `[outer, axis.size, inner]`."""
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


def resample(x: Tensor, rows: Axis | None, columns: Axis, shape: Filter) -> Tensor:
    """From `[outer, height, width, inner]` to `[outer, rows.size, columns.size, inner]`; None keeps the height."""
    outer, height, width, inner = x.shape
    y = x.to(torch.promote_types(x.dtype, torch.float32)) if columns.radius else x
    y = _resample_axis(y.reshape(outer * height, width, inner), columns, shape)
    if rows is not None:
        y, height = _resample_axis(y.reshape(outer, height, columns.size * inner), rows, shape), rows.size
    return y.reshape(outer, height, columns.size, inner).to(x.dtype)
