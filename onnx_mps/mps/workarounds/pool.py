"""torch's pools over 1 to 3 spatial axes, safe on mps.

Where MPSGraph may compute them, inputs are made contiguous, and averages use ceil mode, which has a Metal kernel.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds import faults

_MAX: dict[int, Callable[..., Any]] = {1: F.max_pool1d, 2: F.max_pool2d, 3: F.max_pool3d}
_AVERAGE: dict[int, Callable[..., Tensor]] = {1: F.avg_pool1d, 2: F.avg_pool2d, 3: F.avg_pool3d}


def max_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """`F.max_pool1d`, `2d` or `3d`."""
    if faults.POOLING.present and x.is_mps:
        x = x.contiguous()
    return _MAX[len(kernel)](x, kernel, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices)


def average_pool(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Tensor:
    """`F.avg_pool1d`, `2d` or `3d`."""
    pool = _AVERAGE[len(kernel)]
    if not (faults.POOLING.present and x.is_mps):
        return pool(x, kernel, stride, padding, ceil_mode, count_include_pad)
    y = pool(x.contiguous(), kernel, stride, padding, True, count_include_pad)
    if not ceil_mode:
        # Ceil mode only appends windows.
        for axis, (k, s, p) in enumerate(zip(kernel, stride, padding), 2):
            count = (x.shape[axis] + 2 * p - k) // s + 1
            if count < y.shape[axis]:
                y = y.narrow(axis, 0, count)
    return y
