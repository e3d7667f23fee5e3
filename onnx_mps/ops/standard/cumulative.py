"""Running sums and products along an axis."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.reductions import along_axis
from onnx_mps.mps.workarounds.unsigned import on_bits
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import Int, op, row
from onnx_mps.ops.standard.movement import filled_like, flip


def _running(name: str, function: Callable[[Tensor, int], Tensor], neutral: int) -> Callable[..., Tensor]:
    @on_bits
    def apply(x: Tensor, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        terms = flip(x, axis) if reverse else x
        if exclusive:
            terms = torch.cat([filled_like(x, axis, 1, neutral), terms], axis).narrow(axis, 0, x.shape[axis])
        result = along_axis(function, widen(terms), axis).to(x.dtype)
        return flip(result, axis) if reverse else result

    return row(name, apply, reduces=True, axes="along")


cum_sum = _running("CumSum", torch.cumsum, neutral=0)
cum_prod = _running("CumProd", torch.cumprod, neutral=1)


@op("LogCumSumExp", axes="along")
def log_cum_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    return along_axis(torch.logcumsumexp, widen(x), axis).to(x.dtype)
