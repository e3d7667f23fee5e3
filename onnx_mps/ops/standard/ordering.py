"""Operators that rank elements."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.unsigned import from_ordered, to_ordered
from onnx_mps.ops.registry import Int, op, row
from onnx_mps.ops.standard.gather import gather
from onnx_mps.ops.standard.movement import flip


def _position_of_extreme(name: str, function: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def apply(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return data.shape[axis] - 1 - function(flip(to_ordered(data), axis), axis, bool(keepdims))
        return function(to_ordered(data), axis, bool(keepdims))

    return row(name, apply, reduces=True, axes="along")


arg_max = _position_of_extreme("ArgMax", torch.argmax)
arg_min = _position_of_extreme("ArgMin", torch.argmin)


@op("TopK", outputs=2, axes="top_k")
def top_k(x: Tensor, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    # Ties go to the lowest index, which a stable sort promises and torch.topk does not.
    values, indices = to_ordered(x).sort(dim=axis, descending=bool(largest), stable=True)
    return from_ordered(values.narrow(axis, 0, k), x.dtype), indices.narrow(axis, 0, k)


@op("Unique", outputs=4, waits="the size of its result depends on the data")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if axis is None:
        x, axis = x.flatten(), 0
    keys = to_ordered(x.detach()).movedim(axis, 0)
    if x.numel() == 0:
        inverse = x.new_zeros(len(keys), dtype=torch.int64)
        counts = torch.full_like(inverse[:1], len(keys))
    else:
        _, inverse, counts = keys.unique(return_inverse=True, return_counts=True, dim=0 if x.dim() > 1 else None)
    first = inverse.argsort(stable=True)[counts.cumsum(0) - counts]
    if not sorted:
        first, order = first.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return gather(x, first, axis=axis), first, inverse, counts
