"""The results of operators whose operands have no elements.

MPSGraph raises "Placeholder tensor is empty!": https://github.com/pytorch/pytorch/issues/188808
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def hollow(shape: Sequence[int], first: Tensor, *others: Tensor) -> Tensor:
    """Zeros of `shape`, typed like `first`. Backward through them works, and gives the sources zeros."""
    nothing = [source.flatten()[:0].to(first.dtype) for source in (first, *others)]
    return torch.cat([*nothing, first.new_zeros(math.prod(shape))]).reshape(shape)
