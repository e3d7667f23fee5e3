"""The functions of `lookups.h`. Each computes one element of a result from whole tensors, its *tables*."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Example(NamedTuple):
    """Arguments for a probe, and all the elements that they give."""

    tables: Sequence[Tensor]
    settings: Sequence[int]
    elements: Tensor


class Lookup(NamedTuple):
    """What the generator knows of one function of `lookups.h`.

    settings: how many integers it takes.
    example: from a least number of elements, the first table's dtype and a generator.
    is_heavy: it is worth computing an element only once.
    """

    settings: int
    example: Callable[[int, torch.dtype, torch.Generator], Example]
    is_heavy: bool = False


def _shared(count: int, dtype: torch.dtype, generator: torch.Generator) -> Example:
    """An example in which each entry of the table stands for 2 ** settings[0] elements, as a block's scale does."""
    table = torch.randn(count // 4 + 1, generator=generator).to(dtype)
    return Example([table], [2], table.float().repeat_interleave(4))


def _packed(count: int, dtype: torch.dtype, generator: torch.Generator) -> Example:
    """An example like `_shared`, with entries of settings[1] bits, of which 2 ** settings[2] share a byte."""
    table = torch.randint(256, (count // 4 + 1,), generator=generator).to(dtype)
    return Example([table], [1, 4, 1], torch.stack([table & 15, table >> 4], 1).float().repeat_interleave(2))


def _convolved(count: int, dtype: torch.dtype, generator: torch.Generator) -> Example:
    """An example of a convolution over two axes. Its numbers are halves, so that the sums are exact in every dtype."""
    groups = (2, 6)[int(torch.randint(2, (), generator=generator))]
    shapes = (count // 336 + 1, 6, 7, 5), (12, 6 // groups, 3, 2)
    x, weight = (torch.randint(-2, 3, shape, generator=generator) / 2 for shape in shapes)
    geometry = (2, 1), (1, 2), (1, 2)
    y = F.conv2d(x, weight, None, *geometry, groups)
    settings = [*y.shape[1:], *x.shape[1:], 12 // groups, *weight.shape[1:], *(n for pair in geometry for n in pair)]
    return Example([x.to(dtype), weight.to(dtype)], settings, y.flatten())


LOOKUPS = {
    "shared_at": Lookup(1, _shared),
    "packed_at": Lookup(3, _packed),
    "convolved_at": Lookup(16, _convolved, is_heavy=True),
}
