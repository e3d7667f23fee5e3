"""Computing in float32 what half precision is too coarse for, such as sums and logarithms."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """`x` as float32 if it is in half precision, and otherwise unchanged."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def widest_float(x: Tensor) -> torch.dtype:
    """The type in which integers on the device of `x` meet a fraction or a logarithm."""
    return torch.float32 if x.is_mps else torch.float64
