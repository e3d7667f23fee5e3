"""Rules for arithmetic on sizes, and for the operators that only view or join tensors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.symbols import Size, Unsupported, exact_quotient, example
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import COPY, Opaque, Stored, Value, positions
from onnx_mps.mps.kernels.library import METAL_TYPES
from onnx_mps.ops import runtime
from onnx_mps.ops.internal import fused, layers
from onnx_mps.ops.standard import creation, movement, pad, shape, unary


def viewed(t: Translation, x: Any) -> Value:
    """The operand of a view, as a value.

    A view of what an opaque call gave stays an opaque call too, which spares ending the segment.
    """
    if isinstance(x, Opaque) and not x.is_given:
        raise Unsupported
    return t.tensor(x)


def axis_of(x: Value, axis: Any, rank: int | None = None) -> int:
    rank = len(x.shape) if rank is None else rank
    if type(axis) is not int or not -rank <= axis < rank:
        raise Unsupported
    return axis % rank


# Sizes.


@rule(getattr)
def _attribute(t: Translation, x: Any, name: str) -> Any:
    if name != "shape" or (isinstance(x, Opaque) and not x.is_given):
        raise Unsupported
    return t.tensor(x, may_be_empty=True).shape


@rule(operator.getitem)
def _item(t: Translation, items: Any, index: Any) -> Any:
    if type(index) is int and isinstance(items, list | tuple) and -len(items) <= index < len(items):
        return items[index]
    if type(index) is int and isinstance(items, Opaque) and items.slot is not None:
        found = t.example(items)
        if isinstance(found, tuple) and -len(found) <= index < len(found) and type(found[index]) is int:
            t.symbols.check(f"isinstance(values[{items.slot}], tuple) and len(values[{items.slot}]) == {len(found)}")
            return t.integer(f"values[{items.slot}][{index}]", found[index])
    raise Unsupported


def _on_sizes(function: Callable[..., Any], t: Translation, *arguments: Any) -> Any:
    if any(isinstance(x, Opaque) and not x.is_given for x in arguments):
        raise Unsupported
    return function(t.symbols, *t.sizes(arguments))


def _quotient(symbols: Any, a: Size, b: Size) -> Size:
    if not (symbols.holds(a, ">=", 0) and symbols.holds(b, ">", 0)):
        raise Unsupported
    return symbols.divide_down(a, b)


_SIZE_ARITHMETIC: dict[Callable[..., Any], Callable[..., Any]] = {
    operator.add: lambda symbols, a, b: a + b,
    operator.sub: lambda symbols, a, b: a - b,
    operator.mul: lambda symbols, a, b: a * b,
    operator.neg: lambda symbols, a: -a,
    operator.floordiv: _quotient,
    runtime.divide_toward_zero: _quotient,
    operator.mod: lambda symbols, a, b: a - b * _quotient(symbols, a, b),
    operator.eq: lambda symbols, a, b: symbols.holds(a, "==", b),
    operator.lt: lambda symbols, a, b: symbols.holds(a, "<", b),
    operator.le: lambda symbols, a, b: symbols.holds(a, "<=", b),
    operator.gt: lambda symbols, a, b: symbols.holds(a, ">", b),
    operator.ge: lambda symbols, a, b: symbols.holds(a, ">=", b),
    runtime.smaller: lambda symbols, a, b: a if symbols.holds(a, "<=", b) else b,
    runtime.larger: lambda symbols, a, b: a if symbols.holds(a, ">=", b) else b,
}
for _function, _meaning in _SIZE_ARITHMETIC.items():
    rule(_function)(partial(_on_sizes, _meaning))


@rule(runtime.choose)
def _choose(t: Translation, condition: Any, if_true: Any, if_false: Any) -> Any:
    if type(condition) is not bool:
        raise Unsupported
    return if_true if condition else if_false


@rule(creation.constant_of_shape)
def _constant(t: Translation, sizes: Any, *, value: Any = None, device: Any, **types: Any) -> Value:
    sizes = [t.symbols.settle(size) for size in t.sizes(sizes)]
    if device != t.device or not isinstance(value, Tensor | None) or any(example(size) <= 0 for size in sizes):
        raise Unsupported
    sample = creation.constant_of_shape([], value=value, device=torch.device("cpu"), **types)
    if sample.dtype not in (torch.int64, *METAL_TYPES):
        raise Unsupported
    return t.formula("zeros + x", sample.dtype, zeros=positions(sizes, [0] * len(sizes)), x=sample.item())


# Views.


@rule(unary.identity)
def _identity(t: Translation, x: Any) -> Any:
    return x


@rule(runtime.move)
def _move(t: Translation, x: Any, device: Any, dtype: Any) -> Any:
    """An input that is in place already is passed on. Nothing else of it becomes a condition."""
    if not (isinstance(x, Opaque) and x.slot is not None and device == t.device and isinstance(dtype, torch.dtype)):
        raise Unsupported
    found, text = t.example(x), f"values[{x.slot}]"
    is_in_place = isinstance(found, Tensor) and found.is_mps and found.dtype is dtype
    t.symbols.check(f"(isinstance({text}, Tensor) and {text}.is_mps and {text}.dtype is {dtype}) is {is_in_place}")
    if not is_in_place:
        raise Unsupported
    return x


@rule(shape.reshape)
def reshape(t: Translation, data: Any, sizes: Any, *, allowzero: int = 0) -> Value:
    x, sizes = viewed(t, data), t.sizes(sizes)
    for axis, size in enumerate(sizes):
        if example(size) <= 0:
            size = t.fixed(size)
            sizes[axis] = x.shape[axis] if size == 0 and not allowzero and axis < len(x.shape) else size
        elif axis < len(x.shape) and type(size) is not int:
            t.symbols.agree(size, x.shape[axis])
    if sizes.count(-1) == 1 and all(example(size) > 0 for size in sizes if size != -1):
        rest = -math.prod(sizes)
        inferred = exact_quotient(t.symbols.resolve(x.size), t.symbols.resolve(rest))
        sizes[sizes.index(-1)] = t.symbols.divide_down(x.size, rest) if inferred is None else inferred
    if any(example(size) <= 0 for size in sizes):
        raise Unsupported
    sizes = [t.symbols.settle(size) for size in sizes]
    t.symbols.require(math.prod(sizes), x.size)
    return t.reshape(x, sizes)


@rule(shape.flatten)
def _flatten(t: Translation, x: Any, *, axis: int = 1) -> Value:
    x = viewed(t, x)
    return t.reshape(x, [math.prod(x.shape[:axis]), math.prod(x.shape[axis:])])


@rule(shape.squeeze)
def _squeeze(t: Translation, data: Any, axes: Any = None) -> Value:
    x = viewed(t, data)
    dropped = {axis_of(x, axis) for axis in t.sizes(axes)}
    if not dropped or any(x.shape[axis] != 1 for axis in dropped):
        raise Unsupported
    return t.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in dropped])


@rule(shape.unsqueeze)
def _unsqueeze(t: Translation, data: Any, axes: Any) -> Value:
    x, axes = viewed(t, data), t.sizes(axes)
    sizes = list(x.shape)
    for axis in sorted({axis_of(x, axis, len(x.shape) + len(axes)) for axis in axes}):
        sizes.insert(axis, 1)
    # One value for all layers, so that they share what is made of it.
    return t.once((x, tuple(sizes)), lambda: t.reshape(x, sizes))


@rule(shape.transpose)
def _transpose(t: Translation, data: Any, *, perm: Sequence[int] | None = None) -> Value:
    x = viewed(t, data)
    order = [axis_of(x, axis) for axis in perm or reversed(range(len(x.shape)))]
    if sorted(order) != list(range(len(x.shape))):
        raise Unsupported
    return t.permute(x, order)


@rule(layers.swap_axes)
def swap_axes(t: Translation, x: Any, *, first: int, second: int) -> Value:
    x = viewed(t, x)
    order, first, second = list(range(len(x.shape))), axis_of(x, first), axis_of(x, second)
    order[first], order[second] = second, first
    return t.permute(x, order)


@rule(shape.expand)
def _expand(t: Translation, x: Any, sizes: Any) -> Value:
    x, sizes = viewed(t, x), t.sizes(sizes)
    if any(example(size) <= 0 for size in sizes):
        raise Unsupported
    sizes = [1] * (len(x.shape) - len(sizes)) + [t.symbols.settle(size) for size in sizes]
    for axis in range(-len(x.shape), 0):
        if sizes[axis] != 1 and x.shape[axis] != 1:
            t.symbols.require(sizes[axis], x.shape[axis])
        sizes[axis] = x.shape[axis] if sizes[axis] == 1 else sizes[axis]
    return t.expand(x, sizes)


@rule(movement.tile)
def _tile(t: Translation, x: Any, repeats: Any) -> Value:
    x, repeats = viewed(t, x), [t.symbols.settle(count) for count in t.sizes(repeats)]
    if len(repeats) != len(x.shape) or any(example(count) <= 0 for count in repeats):
        raise Unsupported
    # Each axis gets one before it, along which it is repeated.
    pairs = list(zip(repeats, x.shape))
    single = t.reshape(x, [each for count, size in pairs for each in [1] * (count != 1) + [size]])
    repeated = t.expand(single, [each for count, size in pairs for each in [count] * (count != 1) + [size]])
    return t.reshape(copied(t, repeated), [count * size for count, size in pairs])


@rule(pad.pad)
def _pad(t: Translation, data: Any, pads: Any, fill: Any = None, axes: Any = None, **settings: Any) -> Value:
    x, pads = t.floats(viewed(t, data)), [t.symbols.settle(size) for size in t.sizes(pads)]
    axes = range(len(x.shape)) if axes is None else [axis_of(x, axis) for axis in t.sizes(axes)]
    is_zero = type(fill) in (int, float, type(None)) and not fill and not settings.get("value")
    if not is_zero or settings.get("mode", "constant") != "constant" or len(pads) != 2 * len(axes):
        raise Unsupported
    if any(example(size) < 0 for size in pads):
        raise Unsupported
    for axis, before, after in zip(axes, pads, pads[len(axes) :]):
        x = t.pad(x, axis, before, after)
    t.work += 1
    return copied(t, x) if isinstance(x, Stored) else x


def on_its_own(t: Translation, x: Value) -> Value:
    """The value, copied if it is an input or part of a larger tensor, which a cache would then keep in memory."""
    is_shared = isinstance(x, Stored) and x.buffer and (x.buffer.is_given or x.is_part)
    return copied(t, t.floats(x)) if is_shared else x


def copied(t: Translation, x: Value) -> Value:
    """The value as a tensor of its own, which shares no memory with an input."""
    return t.formula(COPY, x.dtype, x=x)


@rule(movement.slice_)
def _slice(t: Translation, data: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Value:
    x, starts, ends = viewed(t, data), t.sizes(starts), t.sizes(ends)
    steps = [t.fixed(step) for step in t.sizes(steps or [1] * len(starts))]
    for axis, start, end, step in zip(t.sizes(axes or list(range(len(starts)))), starts, ends, steps):
        axis = axis_of(x, axis)
        start, end = (_bounded(t, index, x.shape[axis]) for index in (start, end))
        if step < 1:
            raise Unsupported
        if not t.symbols.holds(start, "<", end):
            x = _nothing_of(t, x, axis)
        elif step == 1:
            x = t.narrow(x, axis, start, t.symbols.settle(end - start))
        else:
            x = _every(t, x, axis, start, t.symbols.settle(t.symbols.divide_up(end - start, step)), step)
    return x


def _nothing_of(t: Translation, x: Value, axis: int) -> Value:
    """An empty slice. No shader can write one, so it is only of use to a Concat, which leaves it out."""
    if not all(user.function is movement.concat for user in t.node.users) or 0 in x.shape:
        raise Unsupported
    return t.forward.store(x).viewed([0 if each == axis else size for each, size in enumerate(x.shape)])


def _every(t: Translation, x: Value, axis: int, start: Size, length: Size, step: int) -> Value:
    """A slice with a step. To have a gradient, it is taken as one column of a matrix that is `step` wide."""
    if not t.needs_gradient(x):
        return t.forward.narrow(x, axis, start, length, step)
    column, (before, after) = t.fixed(start) % step, (x.shape[:axis], x.shape[axis + 1 :])
    if not t.symbols.holds(start - column + length * step, "<=", x.shape[axis]):
        raise Unsupported
    t.symbols.agree(length * step, x.shape[axis])
    matrix = t.reshape(t.narrow(x, axis, start - column, length * step), [*before, length, step, *after])
    return t.reshape(t.narrow(matrix, axis + 1, column, 1), [*before, length, *after])


def _bounded(t: Translation, index: Size, length: Size) -> Size:
    """An index counted from the front, within the axis."""
    if t.symbols.holds(index, "<", 0):
        return index + length if t.symbols.holds(index + length, ">=", 0) else 0
    return index if t.symbols.holds(index, "<=", length) else length


def cut(t: Translation, x: Value, axis: int, lengths: Sequence[Size]) -> list[Value]:
    """Cut a value into consecutive parts along an axis."""
    if any(example(length) <= 0 for length in lengths):
        raise Unsupported
    t.symbols.require(sum(lengths), x.shape[axis])
    return [t.narrow(x, axis, sum(lengths[:index]), t.symbols.settle(length)) for index, length in enumerate(lengths)]


@rule(movement.split)
def _split(
    t: Translation, x: Any, split: Any = None, *, axis: int = 0, num_outputs: int | None = None, wanted: Any
) -> Any:
    x, parts = viewed(t, x), num_outputs or len(wanted)
    axis = axis_of(x, axis)
    if split:
        return cut(t, x, axis, t.sizes(split))
    size = t.symbols.divide_up(x.shape[axis], parts)
    return cut(t, x, axis, [*[size] * (parts - 1), x.shape[axis] - size * (parts - 1)])


def split_heads(t: Translation, x: Value, heads: int) -> Value:
    """View [batch, tokens, heads × size] as [batch, heads, tokens, size]."""
    if len(x.shape) != 3 or not heads or t.fixed(x.shape[2]) % heads:
        raise Unsupported
    return t.permute(t.reshape(x, [*x.shape[:2], heads, t.fixed(x.shape[2]) // heads]), [0, 2, 1, 3])


def merge_heads(t: Translation, x: Value) -> Value:
    batch, heads, tokens, size = x.shape
    return t.reshape(t.permute(x, [0, 2, 1, 3]), [batch, tokens, heads * size])


@rule(layers.split_heads)
def _split_packed_heads(t: Translation, x: Any, *, parts: int, heads: int) -> list[Value]:
    x = viewed(t, x)
    return [split_heads(t, part, heads) for part in cut(t, x, 2, [t.fixed(x.shape[2]) // parts] * parts)]


@rule(movement.concat)
def _concat(t: Translation, *inputs: Any, axis: int) -> Value:
    given = [t.tensor(x, may_be_empty=True) for x in inputs]
    axis = axis_of(given[0], axis)
    if len({(x.dtype, len(x.shape)) for x in given}) > 1:
        raise Unsupported
    parts = [t.tensor(x) for x in given if x.shape[axis] != 0]
    if len(parts) > 1:
        t.work += 1
        return t.join(parts, axis)
    if not parts:
        return given[0]
    return on_its_own(t, parts[0])


@rule(fused.negate_first_half)
def _negate_first_half(t: Translation, x: Any) -> Value:
    x = t.floats(x)
    half = t.fixed(x.shape[-1]) // 2
    return t.formula("column < middle ? -x : x", x.dtype, x=x, column=positions([2 * half]), middle=half)
