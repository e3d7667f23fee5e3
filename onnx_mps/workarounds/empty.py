"""Operators that reach MPSGraph may refuse empty tensors: https://github.com/pytorch/pytorch/issues/188808"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor


def is_empty_on_mps(x: Tensor) -> bool:
    return x.is_mps and x.numel() == 0


def unless_empty(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Call a function whose result has the shape and dtype of `x`."""
    return x if x.is_mps and x.numel() == 0 else function(x, *arguments)
