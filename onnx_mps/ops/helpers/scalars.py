"""Python numbers that stand in for tensors."""

from __future__ import annotations

import math
from typing import TypeVar

import torch
from torch import Tensor

AnyType = TypeVar("AnyType")

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def fit(value: AnyType, dtype: torch.dtype) -> AnyType | float:
    """Saturate a finite float that `dtype` cannot hold, as the mask values of a model do after `.half()`."""
    if isinstance(value, float) and dtype in _LARGEST and _LARGEST[dtype] < abs(value) < math.inf:
        return math.copysign(_LARGEST[dtype], value)
    return value


def tensor_among(a: Tensor | float, b: Tensor | float) -> Tensor:
    """The first of two operands that is a tensor; one always is."""
    return a if isinstance(a, Tensor) else b  # type: ignore[return-value]


def as_tensors(a: Tensor | float, b: Tensor | float) -> tuple[Tensor, Tensor]:
    like = tensor_among(a, b)
    first, second = (x if isinstance(x, Tensor) else like.new_full((), fit(x, like.dtype)) for x in (a, b))
    return first, second
