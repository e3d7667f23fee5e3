"""Reductions that keep MPSGraph from an axis outside the last four, on which it can abort the process."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.empty import unless_empty

SAFE_RANK = 4


def along_axis(function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int) -> Tensor:
    """Call a function such as softmax, whose result has the shape and dtype of `x`."""
    if not (faults.LEADING_AXIS_REDUCTION.present and x.is_mps):
        return function(x, axis)
    if x.dim() <= SAFE_RANK:
        return unless_empty(function, x, axis)
    axis = range(x.dim())[axis]
    folded = x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))
    return unless_empty(function, folded, 1).reshape(x.shape)


def reduced_shape(x: Tensor, axes: Sequence[int], keepdims: bool) -> list[int]:
    """The shape of a reduction of `x` over `axes`, which are not negative."""
    return [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdims or axis not in axes]


def as_rows(x: Tensor, axes: Sequence[int]) -> Tensor:
    """A matrix with one row for each element of the reduction over `axes`, which are not negative."""
    kept = [axis for axis in range(x.dim()) if axis not in axes]
    return x.permute(*kept, *axes).reshape([math.prod([x.shape[axis] for axis in part]) for part in (kept, axes)])


def row_products(rows: Tensor) -> Tensor:
    """The product of each row.

    Halving the rows keeps mps on its elementwise kernels, which are exact for integers and take empty tensors.
    """
    if not (faults.LEADING_AXIS_REDUCTION.present and rows.is_mps):
        return rows.prod(1, dtype=rows.dtype)
    while rows.shape[1] != 1:
        padding = 2 if rows.shape[1] == 0 else rows.shape[1] % 2
        if padding:
            rows = torch.cat([rows, rows.new_ones(rows.shape[0], padding)], 1)
        rows = rows[:, ::2] * rows[:, 1::2]
    return rows[:, 0]
