"""Quantised integers as the shaders read them (integers.h), and the same reading in torch operators."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

RUN = 8
# Apple's GPUs take up to 1024 threads a group, but fewer for a shader that needs many registers.
GROUP = 256
_SPREAD = 8


def spread_threads(elements: int) -> int:
    """The threads of spread.h for a tensor, in whole threadgroups."""
    return (elements + _SPREAD * GROUP - 1) // (_SPREAD * GROUP) * GROUP


def runs(elements: int) -> int:
    return (elements + RUN - 1) // RUN


def describe(integers: Tensor | None, bits: int, signed: bool) -> tuple[int, int]:
    """The `IntegerType` of integers.h for a tensor.

    `bits` is 2 or 4 for bytes that hold several elements; 0 leaves the width to the dtype.
    """
    if integers is None:
        return 0, 0
    bits = bits or 8 * integers.element_size()
    return bits, 1 << (bits - 1) if signed and bits < 32 else 0


def unpack(packed: Tensor, bits: int, signed: bool) -> Tensor:
    """Unpack bytes that hold several elements along the last axis, the first in the lowest bits, to one a byte."""
    if bits == 8:
        return packed.view(torch.int8) if signed else packed
    # Each byte is widened to a word and shifted until every element has a byte of its own: no strided pass.
    word, shifts, mask = (torch.int16, (4,), 0x0F0F) if bits == 4 else (torch.int32, (12, 6), 0x03030303)
    spread = packed.to(word, memory_format=torch.contiguous_format)
    for shift in shifts:
        spread = spread | (spread << shift)
    elements = (spread & mask).view(torch.int8 if signed else torch.uint8)
    sign = 1 << (bits - 1)
    return (elements ^ sign) - sign if signed else elements


def unpack_like(integers: Tensor, shape: Sequence[int], bits: int, signed: bool) -> Tensor:
    """A tensor of `shape`, from flat bytes of packed elements, or from plain integers if `bits` is 0."""
    return (unpack(integers, bits, signed)[: math.prod(shape)] if bits else integers).reshape(shape)


def random_integers(shape: tuple[int, ...], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    limits = torch.iinfo(dtype)
    return torch.randint(max(limits.min, -(2**20)), min(limits.max, 2**20) + 1, shape, generator=generator).to(dtype)


def random_packed(elements: int, bits: int, generator: torch.Generator) -> Tensor:
    return random_integers(((elements * bits + 7) // 8,), torch.uint8, generator)


def random_scales(shape: tuple[int, ...], size: float, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    return ((torch.rand(shape, generator=generator) + 0.5) * size).to(dtype)
