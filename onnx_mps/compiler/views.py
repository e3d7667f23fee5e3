"""Operations on values that only make other values. They launch nothing unless a lazy operand has to be stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from onnx_mps.compiler.launches import LONGEST_HELD_ROW, Output
from onnx_mps.compiler.schedule import Schedule
from onnx_mps.compiler.symbols import Shape, Size, Unsupported, example
from onnx_mps.compiler.values import Formula, Joined, Reshaped, Stored, Value, is_zero, zeros
from onnx_mps.mps.kernels.generated.expressions import PRIMITIVES, Expression, names_in, parse

# A launch binds at most 31 buffers, and its source grows with each formula.
_MOST_LOADS, _MOST_FORMULAS, _MOST_PARTS = 12, 48, 4
# A threadgroup takes a whole sum if there are so many of them, or if each has at most so many terms.
_ENOUGH_SUMS, _LONGEST_SUM = 256, 1 << 15
# Repeating a formula that calls one of these for each element that it is broadcast to would cost more than a launch.
_COSTLY = frozenset(name for name in PRIMITIVES if name[0].isalpha() and not name.startswith(("to_", "negative")))


class _NoView(Exception):
    """The strides of a stored value do not allow a shape."""


class Views(Schedule):
    """A schedule, with the operations that make lazy values for it."""

    def formula(self, expression: Expression, dtype: torch.dtype, /, **variables: Any) -> Value:
        """An elementwise formula, given as text or as a tree."""
        expression = parse(expression) if isinstance(expression, str) else expression
        variables = {name: self._latest(meaning) for name, meaning in variables.items()}
        operands = [meaning for meaning in variables.values() if isinstance(meaning, Value)]
        shape = self.broadcast_shape(operands)
        used = names_in(expression)
        variables = {name: meaning for name, meaning in variables.items() if name in used}
        same = variables.get(expression)
        if isinstance(same, Value) and (same.shape, same.dtype) == (shape, dtype):
            return same
        if (joined := self._over_parts(expression, dtype, variables, shape)) is not None:
            return joined
        variables = {name: self._as_operand(meaning, shape) for name, meaning in variables.items()}
        result = Formula(shape, dtype, expression, variables)
        formulas, loads = self.contents(result)
        buffers = len({x.buffer for x in loads.values()}) + sum(len(each.tables) for each in formulas)
        if len(formulas) > _MOST_FORMULAS or buffers > _MOST_LOADS:
            for operand in result.operands:
                self.store(operand)
        return result

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return zeros(value.shape, dtype) if is_zero(value) else self.formula("x", dtype, x=value)

    def add(self, a: Value, b: Value) -> Value:
        """The sum of two values of one shape and dtype."""
        if is_zero(a) or is_zero(b):
            return b if is_zero(a) else a
        a, b = self._latest(a), self._latest(b)
        if isinstance(a, Joined) and isinstance(b, Joined) and a.axis == b.axis and (cuts := self._common_cuts(a, b)):
            pairs = (
                [self.narrow(each, a.axis, start, end - start) for each in (a, b)] for start, end in pairwise(cuts)
            )
            return self.join([self.add(*pair) for pair in pairs], a.axis)
        return self.formula("a + b", a.dtype, a=a, b=b)

    def reduce(self, reduction: str, value: Value, axes: Sequence[int] = (-1,)) -> Value:
        """A "row_sum" or "row_max" in float32 over some axes, which stay with size 1."""
        value, axes = self._latest(value), [axis % len(value.shape) for axis in axes]
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
        if shape == value.shape:
            return self.cast(value, torch.float32)
        formulas, _ = self.contents(value)
        if not isinstance(value, Formula) or any(each.is_heavy and not each.reduces for each in formulas):
            self.store(value)
        return Formula(shape, torch.float32, (reduction, "x"), {"x": value})

    def sum_over(self, value: Value, axes: Sequence[int], dtype: torch.dtype = torch.float32) -> Value:
        """The sum over some axes, which stay with size 1. It takes no atomics, so every run gives the same.

        The work on the large operand is scheduled at once, so that the operand can be freed.
        """
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
        summed = [axis for axis in sorted(axes) if value.shape[axis] != 1]
        kept = [axis for axis, size in enumerate(shape) if size != 1]
        if not summed:
            return self.cast(value, dtype)
        if not kept or kept[-1] < summed[-1] or value.shape[-1] == 1:
            # A few long sums would leave most of the device idle, so their first axis waits for a second stage.
            results = math.prod(map(example, shape))
            is_split = len(summed) > 1 and results < _ENOUGH_SUMS and value.example_size > results * _LONGEST_SUM
            self.store(sums := self.reduce("row_sum", value, summed[1:] if is_split else summed))
            return self.cast(self.reduce("row_sum", sums, summed), dtype)
        width = self.symbols.resolve(value.shape[kept[-1]])
        if len(kept) == 1 and type(width) is int and width <= LONGEST_HELD_ROW:
            rows = self.reshape(value, [*value.shape[: kept[0]], width])
            return self.reshape(self._sum_of_columns(rows, dtype), shape)
        value = self.dense(value)
        return self.call(torch.sum, value, summed, keepdim=True, dtype=dtype, gives=self.new(shape, dtype))

    def _sum_of_columns(self, value: Value, dtype: torch.dtype) -> Value:
        rows, width = math.prod(value.shape[:-1]), value.shape[-1]
        blocks = self.symbols.compute(_count_blocks, rows)
        sums = self.new((blocks, width), torch.float32)
        self.emit(Output(value if isinstance(value, Formula) else self.store(value), sums, blocks))
        return self.cast(self.reduce("row_sum", sums, [0]), dtype)

    def join(self, parts: Sequence[Value], axis: int) -> Value:
        parts = [part for part in parts if not self.symbols.same(part.shape[axis], 0)]
        if len(parts) == 1:
            return parts[0]
        for part in parts[1:]:
            for other_axis, (size, other) in enumerate(zip(parts[0].shape, part.shape, strict=True)):
                if other_axis != axis and not self.symbols.is_final:
                    self.symbols.require(size, other)
        shape = _with(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return zeros(shape, parts[0].dtype) if all(map(is_zero, parts)) else Joined(shape, parts[0].dtype, axis, parts)

    def pad(self, value: Value, axis: int, before: Size, after: Size) -> Value:
        """Pad an axis with zeros on both sides."""
        first, last = (zeros(_with(value.shape, axis, size), value.dtype) for size in (before, after))
        return self.join([first, value, last], axis)

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        if list(order) == sorted(order):
            return value
        shape, value = tuple(value.shape[axis] for axis in order), self._latest(value)
        if isinstance(value, Joined):
            return self.join([self.permute(part, order) for part in value.parts], order.index(value.axis))
        return self._view(value, shape, lambda x: x.viewed(shape, [x.strides[axis] for axis in order]))

    def narrow(self, value: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
        if self.symbols.same(length, value.shape[axis]):
            return value
        shape, value = _with(value.shape, axis, length), self._latest(value)
        if isinstance(value, Joined) and value.axis != axis:
            return self.join([self.narrow(part, axis, start, length, step) for part in value.parts], value.axis)
        if isinstance(value, Joined) and step == 1:
            cuts = self._cuts(value)
            ends = [
                i for wanted in (start, start + length) for i, cut in enumerate(cuts) if self.symbols.same(cut, wanted)
            ]
            if len(ends) == 2:
                return self.join(value.parts[ends[0] : ends[1]], axis)
            for part, cut in zip(value.parts, cuts):
                margins = [
                    self.symbols.resolve(each) for each in (start - cut, cut + part.shape[axis] - start - length)
                ]
                if all(type(margin) is int and margin >= 0 for margin in margins):
                    return self.narrow(part, axis, margins[0], length)

        def view(x: Stored) -> Stored:
            return x.viewed(shape, _with(x.strides, axis, x.strides[axis] * step), start * x.strides[axis])

        return self._view(value, shape, view)

    def expand(self, value: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        if len(shape) == len(value.shape) and all(map(self.symbols.same, shape, value.shape)):
            return value
        if isinstance(value := self._latest(value), Stored):
            return self.broadcast(value, shape)
        return Formula(shape, value.dtype, "x", {"x": self._as_operand(value, shape)})

    def reshape(self, value: Value, shape: Sequence[Size]) -> Value:
        shape = tuple(shape)
        if len(shape) == len(value.shape) and all(map(self.symbols.same, shape, value.shape)):
            return value
        value = self._latest(value)
        if isinstance(value, Reshaped):
            return self.reshape(value.inner, shape)
        try:
            if isinstance(value, Stored) or self._passes_views_on(value):
                return self._view(value, shape, partial(self._reshaped, shape=shape))
        except _NoView:
            pass
        return Reshaped(shape, value.dtype, value)

    def _reshaped(self, x: Stored, shape: Shape) -> Stored:
        if (view := self.view_as(x, shape)) is None:
            raise _NoView
        return view

    def _latest(self, value: Any) -> Any:
        """The value, or its stored copy if it is a lazy one that is no formula and is in memory by now."""
        return self.stored.get(value, value) if isinstance(value, Joined | Reshaped) else value

    def broadcast_shape(self, operands: Sequence[Value]) -> Shape:
        common = [1] * max(len(operand.shape) for operand in operands)
        for operand in operands:
            for axis in range(-len(operand.shape), 0):
                size = operand.shape[axis]
                if size == 1 or size == common[axis]:
                    continue
                if common[axis] == 1:
                    common[axis] = size
                elif not (self.symbols.is_final or self.symbols.agree(size, common[axis])):
                    raise Unsupported
        return tuple(common)

    def _as_operand(self, value: Any, shape: Shape) -> Any:
        """The value as an operand of a formula of this shape.

        It is stored, unless the formula does well to compute it again for each element.
        """
        if not isinstance(value, Value) or isinstance(value, Stored):
            return value
        if not isinstance(value, Formula):
            self.store(value)
        elif value.example_size < math.prod(map(example, shape)):
            formulas, _ = self.contents(value)
            spans = [each.span for each in formulas if each.reduces]
            if spans:
                is_cheap = self.symbols.same_shape(spans[0], shape)
            else:
                is_once_a_row = value.shape[-1:] in ((), (1,)) and shape[-1] != 1
                is_costly = not is_once_a_row and any(names_in(each.expression) & _COSTLY for each in formulas)
                is_cheap = not (is_costly or any(each.is_heavy for each in formulas))
            if not is_cheap:
                self.store(value)
        return value

    def _over_parts(
        self, expression: Expression, dtype: torch.dtype, variables: Mapping[str, Any], shape: Shape
    ) -> Any:
        """A formula of a joined value as the join of formulas, which spares storing it. None if that would not pay."""
        operands = [meaning for meaning in variables.values() if isinstance(meaning, Value)]
        joined = next((x for x in operands if isinstance(x, Joined) and len(x.shape) == len(shape)), None)
        if joined is None or len(joined.parts) > _MOST_PARTS or joined.example_size != math.prod(map(example, shape)):
            return None
        if not all(isinstance(x, Stored | Joined) or self._passes_views_on(x) for x in operands):
            return None
        if any(isinstance(part, Reshaped) for part in joined.parts):
            return None
        parts, axis = [], joined.axis - len(shape)
        for part, start in zip(joined.parts, self._cuts(joined)):
            pieces = dict(variables)
            for name, x in variables.items():
                if x is joined:
                    pieces[name] = part
                elif isinstance(x, Value) and len(x.shape) >= -axis and x.shape[axis] != 1:
                    pieces[name] = self.narrow(x, len(x.shape) + axis, start, part.shape[axis])
            parts.append(self.formula(expression, dtype, **pieces))
        return self.join(parts, joined.axis)

    def _cuts(self, value: Joined) -> list[Size]:
        return [0, *accumulate(part.shape[value.axis] for part in value.parts)]

    def _common_cuts(self, a: Joined, b: Joined) -> list[Size] | None:
        ours, theirs = ([self.symbols.resolve(cut) for cut in self._cuts(each)] for each in (a, b))
        if ours == theirs:
            return ours
        return sorted({*ours, *theirs}) if all(type(cut) is int for cut in (*ours, *theirs)) else None

    def _passes_views_on(self, value: Value) -> bool:
        """Whether a view of a formula is best taken as the formula of views. That copies it, so it must be light."""
        return isinstance(value, Formula) and value not in self.stored and self.is_light(value)

    def _view(self, value: Value, shape: Shape, view: Callable[[Stored], Stored]) -> Value:
        if not self._passes_views_on(value):
            return view(self.store(value))
        copies: dict[Value, Value] = {}

        def copied(x: Any) -> Any:
            if isinstance(x, Value) and x not in copies:
                if isinstance(x, Formula) and x not in self.stored:
                    variables = {name: copied(meaning) for name, meaning in x.variables.items()}
                    copies[x] = replace(x, shape=shape, variables=variables)
                else:
                    copies[x] = view(self.broadcast(self.store(x), value.shape))
            return copies[x] if isinstance(x, Value) else x

        return copied(value)


def _count_blocks(rows: int) -> int:
    """How many rows the first stage of a sum of columns leaves.

    A thread goes through a block's rows in turn, so low blocks keep the device busy. High ones leave less to store.
    """
    height = min(2 + rows // 512, 8 + rows // 8192)
    return -(-rows // height)


def _with(sizes: Shape, axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
