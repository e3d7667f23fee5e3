"""Floats as integers in the same order, for tables that are searched or compared with.

Comparing integers is exact on every device, and `.half()` leaves such a table alone. NaN comes after infinity.
"""

from __future__ import annotations

import torch
from torch import Tensor


def order_keys(x: Tensor) -> Tensor:
    """Integers that sort as these floats do: int32, or int64 for float64.

    Neighbouring floats get neighbouring keys, and both zeros get 0.
    """
    signed = torch.int64 if x.dtype == torch.float64 else torch.int32
    top = torch.iinfo(signed).max
    bits = x.detach().to(torch.promote_types(x.dtype, torch.float32)).view(signed)
    keys = (bits & top) * (1 - 2 * (bits < 0).to(signed))
    return keys.masked_fill(x != x, top)
