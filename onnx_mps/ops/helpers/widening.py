"""Half precision is too coarse for sums, logarithms and the like, so those compute in float32."""

from __future__ import annotations

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Half precision as float32; anything else as it is."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def widest_float(x: Tensor) -> torch.dtype:
    """The type in which integers on the device of `x` meet a fraction or a logarithm."""
    return torch.float32 if x.is_mps else torch.float64
