"""Rules for norms and means. A norm is a few formulas and sums over rows, so its gradient is derived like theirs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.launches import LONGEST_HELD_ROW
from onnx_mps.compiler.rules.shapes import axis_of
from onnx_mps.compiler.symbols import Unsupported
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Value
from onnx_mps.ops.standard import normalization, pool, reductions

_WIDE = torch.float32


def normalize(
    t: Translation, x: Value, weight: Any, bias: Any, epsilon: float, centers: bool, dtype: torch.dtype
) -> Value:
    """LayerNorm or RMSNorm over the last axis."""
    weight, bias, width = t.optional(weight), t.optional(bias), t.fixed(x.shape[-1])
    if width > LONGEST_HELD_ROW or any(each and each.shape != (width,) for each in (weight, bias)):
        raise Unsupported
    t.work += 2 if t.learns else 1
    # From this one tensor the backward pass gets all the rest again, the result included.
    if t.needs_gradient(x, weight, bias):
        t.keep(x, itself=True)
    if centers:
        x = t.formula("x - total * share", _WIDE, x=x, total=t.row_sum(x), share=1 / width)
    squares = t.row_sum(t.formula("x * x", _WIDE, x=x))
    scale = t.formula(
        "1.0f / sqrt(total * share + epsilon)", _WIDE, total=squares, share=1 / width, epsilon=float(epsilon)
    )
    affine = {name: each for name, each in (("weight", weight), ("bias", bias)) if each}
    return t.formula(
        "x * scale" + " * weight" * bool(weight) + " + bias" * bool(bias), dtype, x=x, scale=scale, **affine
    )


@rule(normalization.layer_normalization)
def _layer_norm(
    t: Translation, x: Any, scale: Any = None, b: Any = None, *, axis: int = -1, epsilon: float = normalization.EPSILON,
    wanted: tuple[bool, ...] = (True,), **_: Any,
) -> list[Value]:  # fmt: skip
    x = t.floats(x)
    if axis_of(x, axis) != len(x.shape) - 1 or True in wanted[1:]:
        raise Unsupported
    dtype = t.result_dtype(_normalized, x, t.optional(scale), t.optional(b))
    return [normalize(t, x, scale, b, epsilon, True, dtype)]


def _normalized(*arguments: Tensor) -> Tensor:
    return normalization.layer_normalization(*arguments)[0]


@rule(normalization.rms_normalization)
def rms_norm(
    t: Translation, x: Any, scale: Any = None, *, axis: int = -1, epsilon: float = normalization.EPSILON, **_: Any
) -> Value:
    x = t.floats(x)
    if axis_of(x, axis) != len(x.shape) - 1:
        raise Unsupported
    dtype = t.result_dtype(normalization.rms_normalization, x, t.optional(scale))
    return normalize(t, x, scale, None, epsilon, False, dtype)


def per_channel(t: Translation, vector: Any, x: Value) -> Value:
    """One number for each channel of `x`, shaped to broadcast."""
    vector = t.floats(vector)
    if len(vector.shape) != 1 or len(x.shape) < 2:
        raise Unsupported
    t.symbols.require(vector.shape[0], x.shape[1])
    return t.reshape(vector, [*vector.shape, *[1] * (len(x.shape) - 2)])


def frozen_batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> Tensor:
    """A BatchNorm in eval mode."""
    return normalization.batch_norm(x, mean, variance, weight, bias, False, 0.0, epsilon)


def training_batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    count: Tensor,
    momentum: float,
    epsilon: float,
) -> Tensor:
    """A BatchNorm in training mode. It updates its statistics and its count of batches."""
    count.add_(1)
    return normalization.batch_norm(x, mean, variance, weight, bias, True, momentum, epsilon)


@rule(frozen_batch_norm)
def _frozen_batch_norm(t: Translation, x: Any, *arguments: Any) -> Value:
    x, (*vectors, epsilon) = t.floats(x), arguments
    variables = {name: per_channel(t, each, x) for name, each in zip(("weight", "bias", "mean", "variance"), vectors)}
    t.work += 1
    return t.formula(
        "(x - mean) * (weight / sqrt(variance + epsilon)) + bias", x.dtype, x=x, epsilon=epsilon, **variables
    )


def _mean(t: Translation, x: Value, axes: list[int], keepdims: bool) -> Value:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    count = math.prod(x.shape[axis] for axis in axes)
    result = t.forward.call(_dense_mean, x, axes, gives=t.forward.new(kept, x.dtype))

    def pullback(backward: Backward, upstream: Value) -> None:
        shares = backward.formula("upstream / count", x.dtype, upstream=upstream, count=count)
        backward.send(x, backward.expand(shares, x.shape))

    t.work += 1
    t.record([result], [x], pullback)
    return result if keepdims else t.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _dense_mean(x: Tensor, axes: list[int]) -> Tensor:
    return x.mean(axes, keepdim=True).contiguous()


@rule(pool.global_average_pool)
def _global_average(t: Translation, x: Any) -> Value:
    x = t.floats(x)
    return _mean(t, x, list(range(2, len(x.shape))), True) if len(x.shape) > 2 else x


@rule(reductions.reduce_mean)
def _reduce_mean(t: Translation, data: Any, axes: Any = None, *, keepdims: int = 1, **_: Any) -> Value:
    x = t.floats(data)
    if not (axes := sorted({axis_of(x, axis) for axis in t.sizes(axes)})):
        raise Unsupported
    return _mean(t, x, axes, bool(keepdims))
