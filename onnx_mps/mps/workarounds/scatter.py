"""Scatter reductions of int64. Metal has no 64-bit atomic product, and a minimum and maximum only on newer Macs."""

from __future__ import annotations

import torch
from torch import Tensor

_WITHOUT_ATOMICS = {"prod": torch.mul, "amax": torch.maximum, "amin": torch.minimum}


def scatter_reduce(data: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: str) -> Tensor:
    """`torch.scatter_reduce`, also for int64 on mps."""
    if not (data.is_mps and data.dtype == torch.int64 and reduction in _WITHOUT_ATOMICS):
        return data.scatter_reduce(axis, indices, updates, reduction)
    combine = _WITHOUT_ATOMICS[reduction]
    data, indices, updates = (x.movedim(axis, 0) for x in (data, indices, updates))
    indices, order = indices.sort(0)
    updates = updates.gather(0, order)
    # After this scan the last of each run of equal indices holds the whole run; the others go to a spare row.
    reach = 1
    while reach < len(indices):
        same_run = indices[reach:] == indices[:-reach]
        combined = torch.where(same_run, combine(updates[reach:], updates[:-reach]), updates[reach:])
        updates = torch.cat([updates[:reach], combined])
        reach *= 2
    totals = combine(data.gather(0, indices), updates)
    is_last = torch.cat([indices[1:] != indices[:-1], torch.ones_like(indices[:1], dtype=torch.bool)])
    spare_row = data.new_zeros(1, *data.shape[1:])
    result = torch.cat([data, spare_row]).scatter(0, indices.masked_fill(~is_last, len(data)), totals)
    return result[:-1].movedim(0, axis)
