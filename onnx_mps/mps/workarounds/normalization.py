"""Batch normalisation that is safe on mps.

Where MPSGraph computes it, the input is made contiguous, folded to rank 4 at most, and widened to float32.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds import faults


def batch_norm(
    x: Tensor,
    mean: Tensor | None,
    var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """`F.batch_norm` at any rank from 2: in training it updates `mean` and `var` in place."""
    if x.dim() > 5:  # beyond cuDNN too
        return batch_norm(x.flatten(2), mean, var, weight, bias, training, momentum, eps).reshape(x.shape)
    # After `.half()`, a variance too large for float16 is still float32.
    mixed = var is not None and mean is not None and var.dtype != mean.dtype
    if not (mixed or (faults.BATCH_NORM.present and x.is_mps)):
        return _torchs(x, mean, var, weight, bias, training, momentum, eps)
    if x.numel() == 0:
        return x
    if x.dim() <= 4 and all(t is None or t.dtype == torch.float32 for t in (x, mean, var, weight, bias)):
        return _torchs(x.contiguous(), mean, var, weight, bias, training, momentum, eps)
    folded = x.flatten(2) if x.dim() > 4 else x
    wide_mean, wide_var, weight, bias = (None if t is None else t.float() for t in (mean, var, weight, bias))
    y = _torchs(folded.float().contiguous(), wide_mean, wide_var, weight, bias, training, momentum, eps)
    if training:
        with torch.no_grad():
            for running, wide in ((mean, wide_mean), (var, wide_var)):
                if running is not None and wide is not None and running is not wide:
                    running.copy_(wide)
    return y.to(x.dtype).reshape(x.shape)


def _torchs(*arguments: Any) -> Tensor:
    """torch's own batch norm.

    In 2.14 and 2.16 its CPU kernel misreads the gradient of one sample that comes back through a transpose. On its way
    back through a flat tensor, that gradient becomes contiguous.
    """
    y = F.batch_norm(*arguments)
    is_at_risk = y.requires_grad and not torch.compiler.is_compiling() and len(y) == 1
    return y.flatten().view(y.shape) if is_at_risk else y
