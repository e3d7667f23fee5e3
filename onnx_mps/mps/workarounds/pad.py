"""Padding that is safe on mps.

Above rank 4, MPSGraph's pads give wrong values once 65536 elements follow the padded axis.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds import faults

_MAX_RANK = 4
# With more axes than this, mps warns and leaves its own kernel.
_MAX_PADDED_AXES = 3


def pad_constant(x: Tensor, begins: Sequence[int], ends: Sequence[int], value: Tensor | float = 0) -> Tensor:
    """Pad the trailing `len(begins)` axes with `value`; negative amounts crop. The result may be a view of `x`."""
    if any(amount < 0 for amount in (*begins, *ends)):
        # Padding comes first, as a crop may reach into what the other end adds.
        grown = pad_constant(x, [max(n, 0) for n in begins], [max(n, 0) for n in ends], value)
        return crop(grown, begins, ends)
    amounts = _innermost_first(begins, ends)
    if not amounts:
        return x
    if isinstance(value, Tensor):
        return _pad_by_concatenation(x, begins, ends, value.reshape(()).to(x.dtype))
    if faults.HIGH_RANK_PAD.present and x.is_mps and not _kernel_is_safe(x, amounts):
        return _pad_by_concatenation(x, begins, ends, x.new_full((), value))
    return torch.constant_pad_nd(x, amounts, value)


def crop(x: Tensor, begins: Sequence[int], ends: Sequence[int]) -> Tensor:
    """Apply only the negative amounts to the trailing axes."""
    for axis, (begin, end) in enumerate(zip(begins, ends), -len(begins)):
        if begin < 0 or end < 0:
            length = x.shape[axis] + min(begin, 0) + min(end, 0)
            if length < 0:
                raise ValueError(f"pads of {begin} and {end} remove more than axis {axis + x.dim()} holds")
            x = x.narrow(axis, max(-begin, 0), length)
    return x


def pad_plane(x: Tensor, begins: Sequence[int], ends: Sequence[int], mode: str) -> Tensor:
    """`F.pad` in mode "reflect" or "replicate" on the last one or two axes of a float tensor of any rank."""
    count = len(begins)
    amounts = [n for pair in zip(reversed(begins), reversed(ends)) for n in pair]
    if x.dim() == count + 2:
        return F.pad(x, amounts, mode)
    padded = F.pad(x.reshape(1, -1, *x.shape[-count:]), amounts, mode)
    return padded.reshape(*x.shape[:-count], *padded.shape[2:])


def _innermost_first(begins: Sequence[int], ends: Sequence[int]) -> list[int]:
    """The amounts in torch's order, without the leading axes that stay as they are."""
    amounts: list[int] = []
    for begin, end in zip(begins, ends):
        # A symbolic amount counts as padding, so that tracing does not specialise on it.
        if amounts or not (isinstance(begin, int) and isinstance(end, int)) or begin or end:
            amounts[:0] = begin, end
    return amounts


def _kernel_is_safe(x: Tensor, amounts: Sequence[int]) -> bool:
    return x.dim() <= _MAX_RANK and len(amounts) <= 2 * _MAX_PADDED_AXES and x.is_floating_point() and x.numel() > 0


def _pad_by_concatenation(x: Tensor, begins: Sequence[int], ends: Sequence[int], value: Tensor) -> Tensor:
    for axis, (begin, end) in enumerate(zip(begins, ends), x.dim() - len(begins)):
        if begin or end:
            before, after = (value.expand(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (begin, end))
            x = torch.cat([before, x, after], axis)
    return x
