"""Operators that write elements by index into a copy."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.scatter import scatter_reduce
from onnx_mps.mps.workarounds.unsigned import from_bits, from_ordered, on_bits, to_bits, to_ordered
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import op
from onnx_mps.ops.standard.gather import from_the_front

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]

_TORCH_NAMES = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}


@op("Scatter", axes="scatter_elements")
@op("ScatterElements", axes="scatter_elements")
def scatter_elements(
    data: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: Reduction = "none"
) -> Tensor:
    return _scatter(data, axis, from_the_front(indices, data.shape[axis]), updates, reduction)


@op("ScatterND", axes="scatter_nd")
def scatter_nd(data: Tensor, indices: Tensor, updates: Tensor, *, reduction: Reduction = "none") -> Tensor:
    depth = indices.shape[-1]
    coordinates = indices[None].long().unbind(-1)
    if reduction == "none" and depth:
        return from_bits(to_bits(data).index_put(coordinates, to_bits(updates.to(data.dtype))[None]), data.dtype)
    slices, width, count = (math.prod(sizes) for sizes in (data.shape[:depth], data.shape[depth:], indices.shape[:-1]))
    # Looking up the slices' numbers, rather than computing them, checks the bounds of every coordinate.
    targets = torch.arange(slices, device=data.device).reshape(data.shape[:depth])[coordinates]
    targets = targets.reshape(-1, 1).expand(count, width)
    return _scatter(data.reshape(slices, width), 0, targets, updates.reshape(count, width), reduction).reshape(
        data.shape
    )


@op("TensorScatter")
@on_bits
def tensor_scatter(
    past_cache: Tensor,
    update: Tensor,
    write_indices: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Tensor:
    axis %= update.dim()
    positions = torch.arange(update.shape[axis], device=update.device)[(..., *[None] * (update.dim() - 1 - axis))]
    if write_indices is not None:
        positions = positions + write_indices[(..., *[None] * (update.dim() - 1))]
    if mode == "circular":
        positions = positions % past_cache.shape[axis]
    return _scatter(past_cache, axis, positions.expand_as(update), update, "none")


def _scatter(data: Tensor, axis: int, indices: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    if indices.numel() == 0:
        return data
    if reduction == "none":
        return from_bits(to_bits(data).scatter(axis, indices, to_bits(updates.to(data.dtype))), data.dtype)
    if data.dtype == torch.bool:
        as_logic: Reduction = "max" if reduction in ("add", "max") else "min"
        return _scatter(data.int(), axis, indices, updates.int(), as_logic).bool()
    if data.is_floating_point():
        wide = widen(data)
        name = _TORCH_NAMES.get(reduction, reduction)
        return wide.scatter_reduce(axis, indices, updates.to(wide.dtype), name).to(data.dtype)
    if reduction in ("add", "mul"):
        result = scatter_reduce(to_bits(data), axis, indices, to_bits(updates), _TORCH_NAMES[reduction])
        return from_bits(result, data.dtype)
    ordered = to_ordered(data)
    if reduction == "mean":
        result = _integer_mean(ordered.long(), axis, indices, to_ordered(updates).long()).to(ordered.dtype)
    else:
        result = scatter_reduce(ordered, axis, indices, to_ordered(updates), _TORCH_NAMES[reduction])
    return from_ordered(result, data.dtype)


def _integer_mean(data: Tensor, axis: int, indices: Tensor, updates: Tensor) -> Tensor:
    """Scatter integers by their mean, rounded down.

    Quotients and remainders are summed apart, so that nothing overflows.
    """
    counts = torch.ones_like(data).scatter_add(axis, indices, torch.ones_like(updates))
    divisors = counts.gather(axis, indices)
    quotients = (data // counts).scatter_add(axis, indices, updates // divisors)
    remainders = (data % counts).scatter_add(axis, indices, updates % divisors)
    return quotients + remainders // counts
