"""Results for empty tensors, which the operators that reach MPSGraph refuse."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.workarounds import faults


def is_empty_on_mps(x: Tensor) -> bool:
    """Whether `x` must be kept from an operator other than a matrix product or a convolution."""
    return faults.EMPTY_TENSOR.present and x.is_mps and x.numel() == 0


def unless_empty(function: Callable[..., Tensor], x: Tensor, *arguments: Any) -> Tensor:
    """Call a function whose result has the shape and dtype of `x`."""
    return x if is_empty_on_mps(x) else function(x, *arguments)


def zeros_from(shape: Sequence[int], first: Tensor, *others: Tensor) -> Tensor:
    """Zeros of `shape`, typed like `first`. Backward through them works, and gives the sources zeros."""
    nothing = [source.flatten()[:0].to(first.dtype) for source in (first, *others)]
    return torch.cat([*nothing, first.new_zeros(math.prod(shape))]).reshape(shape)
