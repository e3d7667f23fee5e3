"""Results without elements, built without a kernel.

MPSGraph raises "Placeholder tensor is empty!": https://github.com/pytorch/pytorch/issues/188808
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


def hollow(shape: Sequence[int], first: Tensor, *others: Tensor) -> Tensor:
    """A tensor of `shape`, which holds a zero, typed like `first`. Backward through it gives the sources zeros."""
    return torch.cat([source.flatten()[:0].to(first.dtype) for source in (first, *others)]).reshape(shape)
