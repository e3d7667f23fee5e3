"""Integer functions that mps would route through float32, which is exact only up to 2**24."""

from __future__ import annotations

import torch
from torch import Tensor

_EXPONENT_BITS = 6


def integer_power(base: Tensor, exponent: Tensor) -> Tensor:
    """An integer power, truncated towards zero where the int64 `exponent` is negative."""
    if not base.is_mps:
        return torch.pow(base.long(), exponent).to(base.dtype)
    # Larger exponents overflow unless the base is 0 or ±1, and then only their parity counts.
    magnitude = torch.minimum(exponent.abs(), 2**_EXPONENT_BITS - 2 + (exponent & 1))
    result, square = torch.ones_like(base), base
    for bit in range(_EXPONENT_BITS):
        result = result * square.masked_fill((magnitude & (1 << bit)) == 0, 1)
        square = square * square
    return result.masked_fill((exponent < 0) & (base.abs() != 1), 0)


def integer_square_root(x: Tensor) -> Tensor:
    """The square root, rounded down, of an int64 tensor that is not negative."""
    root = x.float().sqrt().long().clamp(min=1)
    # From a float32 estimate, one Newton step lands on the root or just above it.
    root = (root + torch.div(x, root, rounding_mode="trunc")) >> 1
    return root - (root * root - x > 0).long()
