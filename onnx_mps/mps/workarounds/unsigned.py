"""Computing with uint16, uint32 and uint64, which torch can store but has few kernels for.

The signed type of the same width stands in. Wrapping arithmetic and data movement need only the same bits;
comparisons need the top bit flipped, which keeps the order.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor])

SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def to_bits(x: Tensor) -> Tensor:
    return x.view(SIGNED[x.dtype]) if x.dtype in SIGNED else x


def from_bits(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.view(dtype) if dtype in SIGNED else x


def to_ordered(x: Tensor) -> Tensor:
    return _flip_top_bit(to_bits(x)) if x.dtype in SIGNED else x


def from_ordered(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _flip_top_bit(x).view(dtype) if dtype in SIGNED else x


def _flip_top_bit(x: Tensor) -> Tensor:
    return x ^ torch.iinfo(x.dtype).min


def on_bits(function: Function) -> Function:
    """Let a function take the wide unsigned types, by running it on their bits as signed integers.

    It suits a function that moves data or wraps around, and whose result has the dtype of its first input.
    """

    @functools.wraps(function)
    def on_any_dtype(first: Tensor, *others: Any, **attributes: Any) -> Tensor:
        if first.dtype not in SIGNED:
            return function(first, *others, **attributes)
        inputs = (to_bits(x) if isinstance(x, Tensor) else x for x in (first, *others))
        return function(*inputs, **attributes).view(first.dtype)

    return cast(Function, on_any_dtype)


def divide_unsigned(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != torch.uint64:
        return torch.div(a.long(), b.long(), rounding_mode="trunc").to(a.dtype)
    dividend, divisor = to_bits(a), to_bits(b)
    # Half of the dividend fits in int64; doubling its quotient falls short by at most one.
    half = (dividend >> 1) & torch.iinfo(torch.int64).max
    quotient = torch.div(half, divisor, rounding_mode="trunc").masked_fill(divisor < 0, 0) << 1
    short = _flip_top_bit(dividend - quotient * divisor) >= _flip_top_bit(divisor)
    return (quotient + short).view(torch.uint64)
