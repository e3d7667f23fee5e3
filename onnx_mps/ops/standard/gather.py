"""Operators that read elements by index or by mask."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.unsigned import on_bits, to_bits
from onnx_mps.ops.registry import TensorOrNumber, op

_COUNTS_ELEMENTS = "the size of its result depends on the data"


def from_the_front(indices: Tensor, length: int) -> Tensor:
    """Make int64 indices, with the negative ones wrapped once, so that those out of range stay errors."""
    return indices.long().add(indices < 0, alpha=length)


@op("Gather", weights=("data",), moves=("data",), axes="gather")
@on_bits
def gather(data: Tensor, indices: TensorOrNumber, *, axis: int = 0) -> Tensor:
    if not isinstance(indices, Tensor):
        return data.select(axis, indices)  # type: ignore[arg-type]
    if indices.dim() == 0:
        # As a subscript, a 0-dim tensor would be read on the host.
        return gather(data, indices[None], axis=axis).squeeze(axis)
    return data[(slice(None),) * range(data.dim())[axis] + (indices,)]


@op("GatherElements", moves=("data",), axes="gather_elements")
@on_bits
def gather_elements(data: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return data.gather(axis, from_the_front(indices, data.shape[axis]))


@op("GatherND", moves=("data",), axes="gather_nd")
@on_bits
def gather_nd(data: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    batches = [
        torch.arange(indices.shape[axis], device=data.device)[(..., *[None] * (indices.dim() - 2 - axis))]
        for axis in range(batch_dims)
    ]
    return data[(*batches, *indices[None].long().unbind(-1))][0]


@op("Compress", waits=_COUNTS_ELEMENTS)
@on_bits
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    return gather(x.flatten() if axis is None else x, condition.nonzero()[:, 0], axis=axis or 0)


@op("NonZero", waits=_COUNTS_ELEMENTS)
def non_zero(x: Tensor) -> Tensor:
    return to_bits(x).nonzero().t()
