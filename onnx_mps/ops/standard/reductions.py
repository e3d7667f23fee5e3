"""The Reduce operators, and running sums and products."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.empty import is_empty_on_mps
from onnx_mps.mps.workarounds.integers import integer_square_root
from onnx_mps.mps.workarounds.reductions import along_axis, as_rows, reduced_shape, row_products
from onnx_mps.mps.workarounds.unsigned import from_ordered, on_bits, to_ordered
from onnx_mps.ops.helpers.widening import widen, widest_float
from onnx_mps.ops.registry import Int, Ints, op, row
from onnx_mps.ops.standard.arithmetic import div
from onnx_mps.ops.standard.binary import mul
from onnx_mps.ops.standard.movement import filled_like, flip
from onnx_mps.ops.standard.shape import sorted_axes
from onnx_mps.ops.standard.unary import absolute

# From a tensor, at least one axis counted from the front, and whether to keep the axes.
Reducer = Callable[[Tensor, list[int], bool], Tensor]


def _reduction(name: str, reducer: Reducer) -> Callable[..., Tensor]:
    def apply(data: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        rank = data.dim()
        if rank == 0 or (noop_with_empty_axes and not axes):
            # Reducing over no axis still squares, takes the logarithm and so on.
            return reducer(data[None], [0], False)
        if axes and len(axes) == 1 and -rank <= axes[0] < rank:
            return reducer(data, [axes[0] % rank], bool(keepdims))
        return reducer(data, sorted_axes(axes, rank) if axes else list(range(rank)), bool(keepdims))

    return row(name, apply, reduces=True, axes="reduce")


def _count(x: Tensor, axes: list[int]) -> int:
    return math.prod([x.shape[axis] for axis in axes])


@on_bits
def _sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return x.sum(axes, keepdims) if x.is_floating_point() else x.sum(axes, keepdims).to(x.dtype)


def _mean(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if x.is_floating_point():
        return _sum(x, axes, keepdims) / _count(x, axes) if is_empty_on_mps(x) else x.mean(axes, keepdims)
    wide = x if x.dtype == torch.uint64 else x.long()
    return div(_sum(wide, axes, keepdims), max(_count(x, axes), 1)).to(x.dtype)


def _extreme(x: Tensor, axes: list[int], keepdims: bool, largest: bool) -> Tensor:
    if x.dtype == torch.bool:
        return _extreme(x.to(torch.uint8), axes, keepdims, largest).bool()
    ordered = to_ordered(x)
    if x.numel() != 0:
        return from_ordered((torch.amax if largest else torch.amin)(ordered, axes, keepdims), x.dtype)
    if x.is_floating_point():
        neutral = -math.inf if largest else math.inf
    else:
        neutral = torch.iinfo(ordered.dtype).min if largest else torch.iinfo(ordered.dtype).max
    return from_ordered(ordered.new_full(reduced_shape(x, axes, keepdims), neutral), x.dtype)


@on_bits
def _product(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return row_products(as_rows(widen(x), axes)).to(x.dtype).reshape(reduced_shape(x, axes, keepdims))


def _l1(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return _sum(absolute(x), axes, keepdims)


def _sum_of_squares(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    wide = widen(x)
    return _sum(mul(wide, wide), axes, keepdims).to(x.dtype)


def _l2(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if not x.is_floating_point():
        return integer_square_root(_sum_of_squares(x.long(), axes, keepdims)).to(x.dtype)
    if is_empty_on_mps(x):
        return _sum(x, axes, keepdims)
    return torch.linalg.vector_norm(x, 2, axes, keepdims)


def _as_float(x: Tensor) -> Tensor:
    return widen(x) if x.is_floating_point() else x.to(widest_float(x))


def _log_sum(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    return _as_float(x).sum(axes, keepdims).log().to(x.dtype)


def _log_sum_exp(x: Tensor, axes: list[int], keepdims: bool) -> Tensor:
    if x.numel() == 0:
        return _log_sum(x, axes, keepdims)
    return _as_float(x).logsumexp(axes, keepdims).to(x.dtype)


reduce_l1 = _reduction("ReduceL1", _l1)
reduce_l2 = _reduction("ReduceL2", _l2)
reduce_log_sum = _reduction("ReduceLogSum", _log_sum)
reduce_log_sum_exp = _reduction("ReduceLogSumExp", _log_sum_exp)
reduce_max = _reduction("ReduceMax", partial(_extreme, largest=True))
reduce_mean = _reduction("ReduceMean", _mean)
reduce_min = _reduction("ReduceMin", partial(_extreme, largest=False))
reduce_prod = _reduction("ReduceProd", _product)
reduce_sum = _reduction("ReduceSum", _sum)
reduce_sum_square = _reduction("ReduceSumSquare", _sum_of_squares)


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
