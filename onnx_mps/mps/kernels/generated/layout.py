"""Where a generated shader finds each operand's elements, whatever its strides and however it is broadcast."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from onnx_mps.mps.kernels.kernel import TOO_MANY_ELEMENTS

# Keeps the layout within the constants that a launch can carry.
_MOST_OUTER_AXES = 6


class _Axis(NamedTuple):
    size: int
    strides: list[int]  # of each operand


def broadcast_shape(shapes: Sequence[Sequence[int]]) -> tuple[int, ...] | None:
    """None if the shapes do not fit together."""
    common = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if common[axis] == 1:
                common[axis] = shape[axis]
            elif shape[axis] not in (1, common[axis]):
                return None
    return tuple(common)


def describe_layout(shape: Sequence[int], operands: Sequence[Tensor], row_axes: int | None = None) -> list[int] | None:
    """The `layout` of chain.h, for a contiguous result of this shape. None if a shader cannot serve it.

    A row spans the last `row_axes` axes, or by default as many as the operands' strides allow.
    """
    reaches = [sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) for x in operands]
    if not 0 < math.prod(shape) < TOO_MANY_ELEMENTS or max(reaches, default=0) >= TOO_MANY_ELEMENTS:
        return None
    axes = [_Axis(shape[axis], [_stride(x, axis) for x in operands]) for axis in range(-len(shape), 0)]
    if row_axes is None:
        outer = _merged(axes)
        inner = [outer.pop()] if outer else []
    else:
        outer, inner = _merged(axes[:-row_axes]), _merged(axes[-row_axes:])
    if len(inner) > 1 or len(outer) > _MOST_OUTER_AXES:
        return None
    row = inner[0] if inner else _Axis(1, [0] * len(operands))
    layout = [row.size, len(outer), *row.strides]

    # The index along an axis is `row // span - size * (row // outer_span)`, where `outer_span` belongs to the axis
    # outside it. Gathering the terms of each quotient gives one factor for it. That needs no `(x / A) % B`, which
    # Apple's compiler gets wrong. A factor may be negative; the shader's unsigned arithmetic wraps around.
    span, within = 1, [0] * len(operands)
    for axis in reversed(outer):
        layout += [span, *(stride - covered for stride, covered in zip(axis.strides, within))]
        span, within = span * axis.size, [axis.size * stride for stride in axis.strides]
    return layout


def _stride(x: Tensor, axis: int) -> int:
    """`axis` counts from the end. A broadcast axis has stride 0."""
    return x.stride(axis) if -axis <= x.dim() and x.shape[axis] > 1 else 0


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """Without the axes of size 1, and with neighbours joined where every operand steps through both alike."""
    merged: list[_Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == [axis.size * stride for stride in axis.strides]:
            axis = _Axis(merged.pop().size * axis.size, axis.strides)
        merged.append(axis)
    return merged
