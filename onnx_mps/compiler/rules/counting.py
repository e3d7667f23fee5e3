"""Rules for tensors of positions, from which graphs make their masks and look up their position embeddings.

Positions are a view without a buffer, and stay one when they are shifted or scaled. So the compiler knows which rows
they pick, and whether a mask that compares them is causal.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch

from onnx_mps.compiler.rules.shapes import copied, viewed
from onnx_mps.compiler.symbols import Polynomial, Symbols, Unsupported
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Formula, Stored, Value, dense_strides, positions
from onnx_mps.mps.kernels.generated.expressions import Expression
from onnx_mps.ops.standard import binary, creation, reductions

# A shader counts in 32 bits.
_TOO_FAR = 2**31


def _are_positions(x: Any) -> TypeGuard[Stored]:
    return isinstance(x, Stored) and x.buffer is None


@rule(creation.range_)
def _range(
    t: Translation, start: Any, limit: Any, delta: Any, *, device: Any, input_types: Any, torch_types: Any, **_: Any
) -> Value:
    if device != t.device or torch_types.get(input_types[0]) != torch.int64 or t.size(delta) != 1:
        raise Unsupported
    first, end, holds = t.size(start), t.size(limit), t.symbols.holds
    if not (holds(first, ">=", 0) and holds(first, "<", end) and holds(end, "<", _TOO_FAR)):
        raise Unsupported
    return positions([t.symbols.settle(end - first)], first=first)


@rule(reductions.cum_sum)
def _running_sum(t: Translation, x: Any, axis: Any, **settings: Any) -> Value:
    """The rule for positions that are counted along a mask. It tells their shape, so that the segment can go on."""
    if t.needs_gradient(x := viewed(t, x)):
        raise Unsupported
    return t.forward.call_dense(reductions.cum_sum, x, t.fixed(axis), like=x, **settings)


def moved_positions(t: Translation, function: Callable[..., Any], operands: Sequence[Any]) -> Stored | None:
    """A sum of positions and sizes, or a product of the two, as positions. None for any other call."""
    given = [x for x in operands if _are_positions(x)]
    sizes = [x for x in operands if type(x) in (int, Polynomial)]
    is_linear = function is binary.add or (function is binary.mul and len(sizes) == 1)
    if not is_linear or len(given) + len(sizes) != 2 or not all(t.symbols.holds(size, ">=", 0) for size in sizes):
        return None
    shape = t.forward.broadcast_shape(given)
    strides = [sum(each) for each in zip(*(t.forward.broadcast(x, shape).strides for x in given))]
    first = sum(x.offset for x in given)
    if function is binary.add:
        first += sum(sizes)
    else:
        strides, first = [stride * sizes[0] for stride in strides], first * sizes[0]
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides))
    return positions(shape, strides, first) if t.symbols.holds(last, "<", _TOO_FAR) else None


def without_repeats(x: Value) -> Value:
    """What a value was expanded from. Indices are often the same for every head of every text."""
    if isinstance(x, Stored):
        return x.viewed([1 if stride == 0 else size for size, stride in zip(x.shape, x.strides)], x.strides)
    is_expanded = isinstance(x, Formula) and x.expression == "x" and x.operands and x.operands[0].dtype == x.dtype
    return without_repeats(x.operands[0]) if is_expanded else x


def consecutive_rows(t: Translation, x: Value, indices: Value) -> Value | None:
    """The rows of `x` at these indices, if those are known to follow each other and to be in range. Otherwise None."""
    if not _are_positions(run := without_repeats(indices)):
        return None
    axes = zip(run.shape, run.strides, dense_strides(run.shape))
    if not all(size == 1 or t.symbols.agree(stride, dense) for size, stride, dense in axes):
        return None
    if not t.symbols.holds(run.offset + run.size, "<=", x.shape[0]):
        return None
    rows = t.reshape(t.narrow(x, 0, run.offset, run.size), [*run.shape, *x.shape[1:]])
    t.work += 1
    return copied(t, t.expand(rows, [*indices.shape, *x.shape[1:]]))


def hides_future(symbols: Symbols, mask: Value) -> bool:
    """Whether an additive mask is known to be -inf wherever the key, on its last axis, comes after the query."""
    return _in_future(symbols, "mask", {"mask": mask}) == -math.inf


def _in_future(symbols: Symbols, expression: Expression, variables: Any) -> float | None:
    """The one number that an expression has wherever the key comes after the query, or None if none is known."""
    if isinstance(expression, str):
        x = variables[expression]
        if isinstance(x, Formula):
            return _in_future(symbols, x.expression, x.variables)
        return x if type(x) in (bool, int, float) else None
    if not isinstance(expression, tuple):
        return expression
    name, *operands = expression
    if name == "<=":
        key, query = map(variables.get, operands)
        are_counted = _counts_along(symbols, key, -1) and _counts_along(symbols, query, -2)
        return 0.0 if are_counted and symbols.same(key.offset, query.offset) else None
    if name not in ("&&", "!=", "?"):
        return None
    known = [_in_future(symbols, operand, variables) for operand in operands]
    if name == "?":
        return known[2] if known[0] == 0 else None
    is_false = 0 in known if name == "&&" else known == [0, 0]
    return 0.0 if is_false else None


def _counts_along(symbols: Symbols, x: Any, axis: int) -> bool:
    """Whether these are positions that go up by one along an axis, counted from the end, and along no other."""
    if not _are_positions(x):
        return False
    moving = [each for each in range(-len(x.shape), 0) if x.shape[each] != 1 and x.strides[each] != 0]
    return moving == [axis] and symbols.same(x.strides[axis], 1)
