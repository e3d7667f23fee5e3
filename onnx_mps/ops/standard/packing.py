"""Pack and Unpack: small codes to and from a little-endian stream of bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.operators import Attributes
from onnx_mps.ops.registry import Int, op
from onnx_mps.ops.standard.movement import filled_like


def _ambiguous_spelling(attributes: Attributes, input_types: Sequence[int | None]) -> str | None:
    given = {name for name in ("bits", "radix", "group_size") if attributes.get(name) is not None}
    return None if given in ({"bits"}, {"radix", "group_size"}) else "it needs either bits, or radix and group_size"


def _grouping(bits: int, radix: int, group_size: int) -> tuple[int, int]:
    """The radix, and the bits that one group of codes takes."""
    radix = radix or 2**bits
    return radix, (radix**group_size - 1).bit_length()


def _in_groups(x: Tensor, size: int) -> Tensor:
    """Split the last axis, filling the last group with zeros."""
    groups = (x.shape[-1] + size - 1) // size
    return torch.cat([x, filled_like(x, -1, groups * size - x.shape[-1])], -1).unflatten(-1, (groups, size))


def _from_digits(digits: Tensor, radix: int) -> Tensor:
    number = digits[..., -1].long()
    for place in reversed(range(digits.shape[-1] - 1)):
        number = digits[..., place].add(number, alpha=radix)
    return number


def _to_digits(numbers: Tensor, radix: int, count: int) -> Tensor:
    digits = [(numbers // radix**place % radix).to(torch.uint8) for place in range(count)]
    return torch.stack(digits, -1).flatten(-2)


@op("Pack", refuse=_ambiguous_spelling)
def pack(
    x: Tensor,
    *,
    axis: int = -1,
    bits: int = 0,
    radix: int = 0,
    group_size: int = 1,
    output_type: Literal[2, 12] = 2,
) -> Tensor:
    radix, width = _grouping(bits, radix, group_size)
    dtype = TORCH_TYPES[output_type]
    stream = _to_digits(_from_digits(_in_groups(x.movedim(axis, -1), group_size), radix), 2, width)
    return _from_digits(_in_groups(stream, 8 * dtype.itemsize), 2).to(dtype).movedim(-1, axis)


@op("Unpack", refuse=_ambiguous_spelling)
def unpack(x: Tensor, count: Int, *, axis: int = -1, bits: int = 0, radix: int = 0, group_size: int = 1) -> Tensor:
    radix, width = _grouping(bits, radix, group_size)
    groups, word_bits = (count + group_size - 1) // group_size, 8 * x.element_size()
    expected = (groups * width + word_bits - 1) // word_bits
    if x.shape[axis] != expected:
        raise ValueError(f"{count} codes take {expected} words, but axis {axis} has {x.shape[axis]}")
    stream = _to_digits(x.movedim(axis, -1).long(), 2, word_bits)[..., : groups * width]
    numbers = _from_digits(stream.unflatten(-1, (groups, width)), 2)
    return _to_digits(numbers, radix, group_size)[..., :count].movedim(-1, axis)
