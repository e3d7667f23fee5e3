"""Which scale belongs to which element (granularity.h).

One scale serves the whole tensor. Otherwise there is one for each index along `axis` if `block` is 0, and else the
scales have the tensor's shape, with one for every `block` elements along `axis`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

# Shapes of the tensor and its scales, axis and block: with tails, and runs that cross from one scale to the next.
PROBE_LAYOUTS = (
    ((3, 7), (), 0, 0),
    ((2, 3, 19), (3,), 1, 0),
    ((4, 5), (5,), 1, 0),
    ((3, 37), (3, 3), 1, 16),
    ((2, 5, 3), (2, 3, 3), 1, 2),
)


def describe_granularity(shape: Sequence[int], scale: Tensor, axis: int, block: int) -> tuple[int, int, int]:
    return (0, 0, 0) if scale.numel() == 1 else (shape[axis], math.prod(shape[axis + 1 :]), block)


def align(x: Tensor, parameters: Sequence[Tensor], axis: int, block: int) -> list[Tensor]:
    """`x` and its scales or zero points, shaped to broadcast against each other."""
    if parameters[0].numel() == 1:
        return [x, *(parameter.reshape(()) for parameter in parameters)]
    if not block:
        return [x, *(parameter.reshape(-1, *[1] * (x.dim() - axis - 1)) for parameter in parameters)]
    blocks, length = parameters[0].shape[axis], x.shape[axis]
    columns = [parameter.unsqueeze(axis + 1) for parameter in parameters]
    if blocks * block == length:
        return [x.unflatten(axis, (blocks, block)), *columns]
    sizes = [*x.shape[:axis], blocks, min(block, length), *x.shape[axis + 1 :]]
    return [x, *(column.expand(sizes).flatten(axis, axis + 1).narrow(axis, 0, length) for column in columns)]
