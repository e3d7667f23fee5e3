"""Sequences, held as lists of tensors that are never changed, and optionals, held as their value or None."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnx_mps.ops.registry import HostTensor, Int, op


def _position(position: int, sequence: list[Tensor], last: int) -> int:
    if not -len(sequence) <= position <= last:
        raise ValueError(f"position {position} is outside a sequence of length {len(sequence)}")
    return position + len(sequence) if position < 0 else position


@op("SequenceEmpty")
def sequence_empty(*, dtype: int | None = None) -> list[Tensor]:
    return []


@op("SequenceConstruct")
def sequence_construct(*inputs: Tensor) -> list[Tensor]:
    return list(inputs)


@op("SequenceLength")
def sequence_length(sequence: list[Tensor], *, device: torch.device) -> Tensor:
    return torch.full((), len(sequence), dtype=torch.int64, device=device)


@op("SequenceAt")
def sequence_at(sequence: list[Tensor], position: Int) -> Tensor:
    return sequence[_position(position, sequence, len(sequence) - 1)]


@op("SequenceInsert")
def sequence_insert(sequence: list[Tensor], tensor: Tensor, position: Int | None = None) -> list[Tensor]:
    at = len(sequence) if position is None else _position(position, sequence, len(sequence))
    return [*sequence[:at], tensor, *sequence[at:]]


@op("SequenceErase")
def sequence_erase(sequence: list[Tensor], position: Int | None = None) -> list[Tensor]:
    at = _position(-1 if position is None else position, sequence, len(sequence) - 1)
    return [*sequence[:at], *sequence[at + 1 :]]


@op("SplitToSequence", axes="split")
def split_to_sequence(x: Tensor, split: HostTensor | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None and not keepdims:
        return list(x.unbind(axis))
    sizes = 1 if split is None else split.tolist()
    return [] if isinstance(sizes, int) and x.shape[axis] == 0 else list(x.split(sizes, axis))


@op("ConcatFromSequence")
def concat_from_sequence(sequence: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return torch.stack(sequence, axis) if new_axis else torch.cat(sequence, axis)


@op("Optional")
def optional(value: Any = None, *, type: Any = None) -> Any:
    return value


@op("OptionalHasElement")
def optional_has_element(value: Any = None, *, device: torch.device) -> Tensor:
    return torch.full((), value is not None, dtype=torch.bool, device=device)


@op("OptionalGetElement")
def optional_get_element(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value
