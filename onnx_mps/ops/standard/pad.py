"""Pad, in every mode and at any rank."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.pad import crop, pad_constant, pad_plane
from onnx_mps.mps.workarounds.unsigned import on_bits
from onnx_mps.ops.registry import Ints, TensorOrNumber, op

_TORCH_MODES = {"reflect": "reflect", "edge": "replicate"}


@op("Pad", since=2, moves=("data",), grows=True, axes="pad")
def pad(
    data: Tensor,
    pads: Ints,
    constant_value: TensorOrNumber | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
    value: float = 0,
) -> Tensor:
    begins, ends = _per_axis(data.dim(), pads, axes)
    if mode != "constant":
        data = crop(data, begins, ends)
        return _extend(data, [max(n, 0) for n in begins], [max(n, 0) for n in ends], mode)
    if constant_value is None or (isinstance(constant_value, Tensor) and constant_value.numel() == 0):
        constant_value = value
    return pad_constant(data, begins, ends, constant_value)


def _per_axis(rank: int, pads: Sequence[int], axes: Sequence[int] | None) -> tuple[Sequence[int], Sequence[int]]:
    count = rank if axes is None else len(axes)
    if len(pads) != 2 * count:
        raise ValueError(f"pads has {len(pads)} entries for {count} axes")
    if axes is None:
        return pads[:rank], pads[rank:]
    begins, ends = [0] * rank, [0] * rank
    for axis, begin, end in zip(axes, pads, pads[count:]):
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for rank {rank}")
        begins[axis], ends[axis] = begin, end
    return begins, ends


@on_bits
def _extend(x: Tensor, begins: Sequence[int], ends: Sequence[int], mode: str) -> Tensor:
    """Pad with the tensor's own elements."""
    axes = [axis for axis in range(x.dim()) if begins[axis] or ends[axis]]
    if not axes:
        return x
    if x.numel() == 0:
        shape = [n + begin + end for n, begin, end in zip(x.shape, begins, ends)]
        if 0 not in shape:
            raise ValueError(f"mode {mode!r} cannot pad an axis without elements")
        return zeros_from(shape, x)
    first = axes[0]
    reflects_once = mode != "reflect" or all(max(begins[axis], ends[axis]) < x.shape[axis] for axis in axes)
    if mode in _TORCH_MODES and first >= x.dim() - 2 and reflects_once and x.is_floating_point():
        return pad_plane(x, begins[first:], ends[first:], _TORCH_MODES[mode])
    for axis in axes:
        positions = torch.arange(-begins[axis], x.shape[axis] + ends[axis], device=x.device)
        x = x.index_select(axis, _source(positions, x.shape[axis], mode))
    return x


def _source(positions: Tensor, size: int, mode: str) -> Tensor:
    """Which element of the axis each position repeats."""
    if mode == "wrap":
        return positions % size
    if mode == "edge" or size == 1:
        return positions.clamp(0, size - 1)
    return ((positions + (size - 1)) % (2 * (size - 1)) - (size - 1)).abs()
