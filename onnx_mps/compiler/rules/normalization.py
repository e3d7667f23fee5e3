"""Rules for norms and sums. A norm is a few formulas and sums over rows, so its gradient is derived like theirs."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.launches import LONGEST_HELD_ROW
from onnx_mps.compiler.rules.shapes import axis_of, copied
from onnx_mps.compiler.symbols import Unsupported, example
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Formula, Value
from onnx_mps.ops.standard import activations, normalization, pool, reductions

_WIDE = torch.float32
# One SIMD group takes a row of a softmax, so torch's kernel does better on longer ones.
_LONGEST_SOFTMAX = 4096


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
    text = "x * scale * weight" if weight else "x * scale"
    return t.formula(f"{text} + bias" if bias else text, dtype, x=x, scale=scale, weight=weight, bias=bias)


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


@rule(training_batch_norm)
def _training_batch_norm(t: Translation, x: Any, *arguments: Any) -> Value:
    x, (*vectors, count, momentum, epsilon) = t.floats(x), arguments
    weight, bias, *running = (per_channel(t, each, x) for each in vectors)
    axes, count, forward = [0, *range(2, len(x.shape))], t.tensor(count), t.forward
    size = math.prod(x.shape[axis] for axis in axes)
    if not t.symbols.holds(size, ">", 1) or t.needs_gradient(*running):
        raise Unsupported
    t.work += 3
    if not (isinstance(x, Formula) and forward.is_light(x)):
        forward.store(x)
    # One pass gives both moments. They are taken about a channel's first element, so that they do not cancel.
    first = functools.reduce(lambda each, axis: forward.narrow(each, axis, 0, 1), axes, x)
    shifted = forward.formula("x - first", _WIDE, x=x, first=first)
    sums = [forward.sum_over(each, axes) for each in (shifted, forward.formula("x * x", _WIDE, x=shifted))]
    shift = forward.formula("total / size", _WIDE, total=sums[0], size=size)
    mean = forward.formula("first + shift", _WIDE, first=first, shift=shift)
    variance = forward.formula(
        "larger(total / size - shift * shift, 0.0f)", _WIDE, total=sums[1], size=size, shift=shift
    )
    scale = forward.formula("1.0f / sqrt(variance + epsilon)", _WIDE, variance=variance, epsilon=float(epsilon))
    for each in (mean, scale):
        forward.store(each)
    normalized = forward.formula("(x - mean) * scale", _WIDE, x=x, mean=mean, scale=scale)
    y = forward.formula("x * weight + bias", x.dtype, x=normalized, weight=weight, bias=bias)

    unbiased = forward.formula("variance * size / (size - 1.0f)", _WIDE, variance=variance, size=size)
    for old, new in zip(running, (mean, unbiased)):
        updated = forward.formula("old + share * (latest - old)", old.dtype, old=old, latest=new, share=float(momentum))
        forward.write(updated, forward.store(old))
    forward.write(forward.formula("count + one", count.dtype, count=count, one=1), forward.store(count))

    def pullback(backward: Backward, upstream: Value) -> None:
        of_bias = backward.sum_over(upstream, axes)
        of_weight = backward.sum_over(backward.formula("a * b", _WIDE, a=upstream, b=normalized), axes)
        backward.send(bias, of_bias)
        backward.send(weight, of_weight)
        if t.needs_gradient(x):
            means = [backward.formula("total / size", _WIDE, total=each, size=size) for each in (of_bias, of_weight)]
            variables = {"g": upstream, "x": normalized, "weight": weight, "scale": scale, "a": means[0], "b": means[1]}
            backward.send(x, backward.formula("(g - a - x * b) * (weight * scale)", x.dtype, **variables))

    if t.needs_gradient(x, weight, bias):
        for each in (mean, scale):
            t.keep(each, itself=True)
        for each in (x, normalized, weight):
            t.keep(each)
    t.record([y], [x, weight, bias], pullback)
    return y


@rule(normalization.group_normalization)
def _group_norm(
    t: Translation, x: Any, scale: Any = None, bias: Any = None, *, num_groups: int,
    epsilon: float = normalization.EPSILON, **_: Any,
) -> Value:  # fmt: skip
    x, scale, bias = t.floats(x), t.floats(scale), t.floats(bias)
    if len(x.shape) < 3 or t.fixed(x.shape[1]) % num_groups or not scale.shape == bias.shape == (t.fixed(x.shape[1]),):
        raise Unsupported
    dtype = t.result_dtype(_one_group, x, scale, bias)
    t.work += 1
    if not t.needs_gradient(x, scale, bias):
        settings = {"num_groups": num_groups, "epsilon": epsilon, "gives": t.forward.new(x.shape, dtype)}
        return t.forward.call(normalization.group_normalization, x, scale, bias, **settings)
    t.keep(x, itself=True)
    members = t.fixed(x.shape[1]) // num_groups
    rows = t.reshape(x, [x.shape[0], num_groups, members, math.prod(x.shape[2:])])
    centered = t.formula("x - mean", _WIDE, x=rows, mean=_mean(t, rows, [2, 3], _WIDE))
    variance = _mean(t, t.formula("x * x", _WIDE, x=centered), [2, 3], _WIDE)
    factor = t.formula("1.0f / sqrt(variance + epsilon)", _WIDE, variance=variance, epsilon=float(epsilon))
    weight, offset = (t.reshape(each, [num_groups, members, 1]) for each in (scale, bias))
    y = t.formula("x * factor * weight + offset", dtype, x=centered, factor=factor, weight=weight, offset=offset)
    return t.reshape(y, x.shape)


def _one_group(x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return normalization.group_normalization(x.expand(1, 1, 2), scale, bias, num_groups=1)


def _sum(t: Translation, x: Value, axes: list[int], dtype: torch.dtype) -> Value:
    """Sum over axes, which stay with size 1. A sum over short rows shares a launch with what reads it."""
    t.work += 1
    if all(x.shape[axis] == 1 for axis in axes):
        return copied(t, t.cast(x, dtype))
    if axes == [len(x.shape) - 1] and example(x.shape[-1]) <= _LONGEST_SOFTMAX:
        return t.cast(t.row_sum(x), dtype)
    return t.sum_over(x, axes, dtype)


def _mean(t: Translation, x: Value, axes: list[int], dtype: torch.dtype) -> Value:
    return _sum(t, t.formula("x / count", _WIDE, x=x, count=math.prod(x.shape[axis] for axis in axes)), axes, dtype)


def _length(t: Translation, x: Value, axes: list[int], dtype: torch.dtype) -> Value:
    """The Euclidean norm. At zero its gradient is zero, as torch's is."""
    squares = _sum(t, t.formula("x * x", _WIDE, x=x), axes, _WIDE)
    return t.formula("x == 0.0f ? 0.0f : sqrt(x)", dtype, x=squares)


def softmax(t: Translation, x: Value, dtype: torch.dtype, *, blind_rows_are_zero: bool = False) -> Value:
    """Softmax over the last axis. A row of -inf gives NaN, or zeros with `blind_rows_are_zero`."""
    t.work += 1
    if t.needs_gradient(x):
        t.keep(x)
    peak = t.forward.reduce("row_max", x)
    if blind_rows_are_zero:
        peak = t.forward.formula("larger(peak, lowest)", _WIDE, peak=peak, lowest=torch.finfo(_WIDE).min)
    weights = t.formula("exp(x - peak)", _WIDE, x=x, peak=peak)
    # The largest weight is 1, so only a row of -inf has a smaller total.
    return t.formula("total == 0.0f ? 0.0f : x / total", dtype, x=weights, total=t.row_sum(weights))


@rule(activations.softmax)
def _softmax(t: Translation, x: Any, *, axis: int = -1) -> Value:
    x = t.floats(x)
    if axis_of(x, axis) != len(x.shape) - 1 or not t.symbols.holds(x.shape[-1], "<=", _LONGEST_SOFTMAX):
        raise Unsupported
    return softmax(t, x, t.result_dtype(activations.softmax, x))


@rule(pool.global_average_pool)
def _global_average(t: Translation, x: Any) -> Value:
    x = t.floats(x)
    return _mean(t, x, list(range(2, len(x.shape))), x.dtype) if len(x.shape) > 2 else x


def _reduce(
    function: Any, reduce: Any, t: Translation, data: Any, axes: Any = None, *, keepdims: int = 1, **_: Any
) -> Value:
    x = t.floats(data)
    if not (axes := sorted({axis_of(x, axis) for axis in t.sizes(axes)})):
        raise Unsupported
    result = reduce(t, x, axes, t.result_dtype(function, x))
    return result if keepdims else t.reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


for _function, _way in {
    reductions.reduce_mean: _mean,
    reductions.reduce_sum: _sum,
    reductions.reduce_l2: _length,
}.items():
    rule(_function)(functools.partial(_reduce, _function, _way))
