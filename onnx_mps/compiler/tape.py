"""Reverse-mode differentiation. Each operation here also notes how its operands get their gradients.

Gradients are lazy values too, so a backward pass is fused by the same schedule as a forward pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import accumulate
from typing import Any

import torch

from onnx_mps.compiler.symbols import Shape, Size, Symbols, Unsupported
from onnx_mps.compiler.values import COPY, Buffer, Formula, Joined, Stored, Value
from onnx_mps.compiler.views import Views
from onnx_mps.mps.kernels.generated.expressions import (
    UPSTREAM,
    Expression,
    derivative,
    is_differentiable,
    names_in,
    parse,
)

# A value is computed again if that takes at most so many formulas and reads at most so many large tensors.
_MOST_REPEATED_FORMULAS, _MOST_REPEATED_LOADS = 24, 2

#: Given the pass and the gradient of each result, or None for a result without one, it sends gradients to the operands.
Pullback = Callable[..., None]


class Tape:
    """A forward pass, with what its backward pass will need.

    forward: its schedule. Operations on that give values without gradients.
    tracked: the values that need gradients. leaves: those of them that the segment is given.
    of_weights: those whose gradients lead only to weights, by steps that are cheap.
    """

    def __init__(self, symbols: Symbols) -> None:
        self.symbols, self.forward = symbols, Views(symbols)
        self.tracked: set[Value] = set()
        self.of_weights: set[Value] = set()
        self.leaves: list[Stored] = []
        self.entries: list[tuple[Sequence[Value], Pullback]] = []
        self._kept: dict[Buffer | Value, None] = {}

    def watch(self, leaf: Stored) -> None:
        """Have the backward pass give the gradient of an input or a weight."""
        self.leaves.append(leaf)
        self.tracked.add(leaf)
        if leaf.buffer and leaf.buffer.is_weight:
            self.of_weights.add(leaf)
        self.entries.append(((), lambda backward: backward.finish(leaf)))

    def needs_gradient(self, *values: Any) -> bool:
        return any(isinstance(value, Value) and value in self.tracked for value in values)

    def record(self, results: Sequence[Value], operands: Sequence[Any], pullback: Pullback) -> None:
        # An operation may give back a value that is on the tape already, such as the part of a join.
        if self.needs_gradient(*operands) and not self.tracked.issuperset(results):
            self.tracked.update(results)
            self.entries.append((results, pullback))

    def _record_cheap(self, result: Value, operands: Sequence[Any], pullback: Pullback) -> Value:
        if result not in self.tracked:
            self.record([result], operands, pullback)
            if result in self.tracked and all(x in self.of_weights for x in operands if self.needs_gradient(x)):
                self.of_weights.add(result)
        return result

    def _unary(self, result: Value, x: Value, gradient: Callable[[Backward, Value], Value]) -> Value:
        return self._record_cheap(
            result, [x], lambda backward, upstream: backward.send(x, gradient(backward, upstream))
        )

    # What is saved.

    def keep(self, value: Value, *, itself: bool = False) -> None:
        """Make sure that the backward pass can have a value: save it, or what it is cheap to compute from."""
        formulas: set[Value] = set()
        leaves: list[Stored] = []
        self._find_sources(value, formulas, leaves)
        large = [x for x in leaves if x.example_elements * 4 >= value.example_size and x.dtype != torch.bool]
        unsaved = {x.buffer: x for x in large if not self._is_kept(x)}.values()
        is_cheap = len(formulas) <= _MOST_REPEATED_FORMULAS and len({x.buffer for x in large}) <= _MOST_REPEATED_LOADS
        unsaved_bytes = sum(x.example_elements * x.dtype.itemsize for x in unsaved)
        is_small = unsaved_bytes <= value.example_size * value.dtype.itemsize
        if is_cheap and is_small and not itself:
            self._kept.update({x.buffer: None for x in leaves if x.buffer and not self._is_kept(x)})
        elif (kept := value.buffer if isinstance(value, Stored) else value) is not None:
            self._kept[kept] = None

    def _is_kept(self, x: Stored) -> bool:
        return x.buffer in self._kept or (x.buffer is not None and x.buffer.recipe in self._kept)

    def _find_sources(self, value: Value, formulas: set[Value], leaves: list[Stored]) -> None:
        if value in formulas or len(formulas) > 4 * _MOST_REPEATED_FORMULAS:
            return
        if isinstance(value, Stored):
            if value.buffer and value.buffer.recipe and not self._is_kept(value):
                self._find_sources(value.buffer.recipe, formulas, leaves)
            else:
                leaves.append(value)
        elif value in self._kept or (value in self.forward.stored and self._is_kept(self.forward.stored[value])):
            formulas.add(value)
            leaves.append(self.forward.stored.get(value) or Buffer(value.dtype, value.shape, recipe=value).whole())
        else:
            formulas.add(value)
            for operand in (*value.operands, *(value.tables if isinstance(value, Formula) else ())):
                self._find_sources(operand, formulas, leaves)

    def saved(self) -> list[Buffer]:
        """The buffers that the forward pass hands to the backward pass. Call it once that is complete."""
        buffers = (each if isinstance(each, Buffer) else self.forward.store(each).buffer for each in self._kept)
        return [buffer for buffer in dict.fromkeys(buffers) if buffer]

    # Operations.

    def formula(self, expression: Expression, dtype: torch.dtype, /, **variables: Any) -> Value:
        """An elementwise formula. The gradient of each variable is the formula's own derivative."""
        expression = parse(expression) if isinstance(expression, str) else expression
        wanted = [name for name, x in variables.items() if self.needs_gradient(x) and dtype.is_floating_point]
        if wanted and not is_differentiable(expression):
            raise Unsupported
        result = self.forward.formula(expression, dtype, **variables)
        derivatives = {name: found for name in wanted if (found := derivative(expression, name))}
        for name in sorted(frozenset().union(*map(names_in, derivatives.values())) & variables.keys()):
            if isinstance(variables[name], Value):
                self.keep(variables[name])

        def pullback(backward: Backward, upstream: Value) -> None:
            for name, tree in derivatives.items():
                x, read = variables[name], {key: variables[key] for key in sorted(names_in(tree) & variables.keys())}
                kind = x.dtype
                if x.example_size != result.example_size:  # the terms of a sum are not rounded
                    kind = upstream.dtype if tree == UPSTREAM else torch.float32
                backward.send(x, backward.formula(tree, kind, **read, **{UPSTREAM: upstream}))

        return self._record_cheap(result, [variables[name] for name in derivatives], pullback)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return self.formula("x", dtype, x=x)

    def row_sum(self, x: Value) -> Value:
        return self._unary(self.forward.reduce("row_sum", x), x, lambda backward, g: backward.expand(g, x.shape))

    def sum_over(self, x: Value, axes: Sequence[int], dtype: torch.dtype) -> Value:
        return self._unary(self.forward.sum_over(x, axes, dtype), x, lambda backward, g: backward.expand(g, x.shape))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        return self._unary(self.forward.reshape(x, shape), x, lambda backward, g: backward.reshape(g, x.shape))

    def permute(self, x: Value, order: Sequence[int]) -> Value:
        back = [order.index(axis) for axis in range(len(order))]
        return self._unary(self.forward.permute(x, order), x, lambda backward, g: backward.permute(g, back))

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        return self._unary(self.forward.expand(x, shape), x, lambda backward, g: g)

    def narrow(self, x: Value, axis: int, start: Size, length: Size) -> Value:
        rest = self.symbols.resolve(x.shape[axis] - start - length)
        result = self.forward.narrow(x, axis, start, length)
        if isinstance(x, Joined) and not isinstance(result, Joined) and x not in self.forward.stored:
            # A join is a copy, so a slice of it shares neither memory nor a gradient with the part that it came from.
            result = self.forward.formula(COPY, x.dtype, x=result)
        return self._unary(result, x, lambda backward, g: backward.pad(g, axis, start, rest))

    def join(self, parts: Sequence[Value], axis: int) -> Value:
        def pullback(backward: Backward, upstream: Value) -> None:
            for part, start in zip(parts, [0, *accumulate(part.shape[axis] for part in parts)]):
                if self.needs_gradient(part):
                    backward.send(part, backward.narrow(upstream, axis, start, part.shape[axis]))

        return self._record_cheap(self.forward.join(parts, axis), parts, pullback)

    def pad(self, x: Value, axis: int, before: Size, after: Size) -> Value:
        result = self.forward.pad(x, axis, before, after)
        return self._unary(result, x, lambda backward, g: backward.narrow(g, axis, before, x.shape[axis]))


class Backward(Views):
    """The schedule of a backward pass.

    gradients: those of the tape's leaves, once `run` has been called.
    products: for a value, the matrix that a product has sent it as a gradient. Another product may add to that.
    """

    def __init__(self, tape: Tape, saved: Sequence[Buffer]) -> None:
        super().__init__(tape.symbols.for_backward(), saved)
        self.tape = tape
        self.stored = {value: x for value, x in tape.forward.stored.items() if x.buffer in self._present}
        self.gradients: dict[Value, Stored] = {}
        self.products: dict[Value, Stored] = {}
        self._terms: dict[Value, list[Value]] = {}
        self._postponed: list[Callable[[], None]] = []
        self._finished: list[tuple[Stored, Value]] = []
        self._wanted: list[Value] = []

    def run(self) -> None:
        for results, pullback in reversed(self.tape.entries):
            if self.tape.of_weights.issuperset(results):
                self.postpone(partial(self._pull_back, results, pullback))
            else:
                self._pull_back(results, pullback)
        # The first does the work that was postponed, and the second stores the gradients that this has finished.
        self.catch_up()
        self.catch_up()

    def _pull_back(self, results: Sequence[Value], pullback: Pullback) -> None:
        gradients = [self._total(result) for result in results]
        if not results or any(gradients):
            pullback(self, *gradients)

    def send(self, x: Any, gradient: Value) -> None:
        """Add to the gradient of a value. Axes along which it was broadcast are summed."""
        if x in self.tape.tracked:
            self._terms.setdefault(x, []).append(self._sum_to(gradient, x.shape, x.dtype))

    def _total(self, x: Value) -> Value | None:
        terms = self._terms.pop(x, None)
        if terms is None:
            return None
        dtype = x.dtype if all(term.dtype == x.dtype for term in terms) or len(terms) == 1 else torch.float32
        return self.cast(reduce(self.add, (self.cast(term, dtype) for term in terms)), x.dtype)

    def _sum_to(self, gradient: Value, shape: Shape, dtype: torch.dtype) -> Value:
        sizes, rank = (1,) * (len(gradient.shape) - len(shape)) + shape, len(gradient.shape)
        axes = [axis for axis in range(rank) if sizes[axis] == 1 and gradient.shape[axis] != 1]
        if axes == [rank - 1] and rank == len(shape):
            return self.reduce("row_sum", gradient)
        return self.reshape(self.sum_over(gradient, axes, dtype) if axes else gradient, shape)

    # Nothing waits for the gradients of weights, so their work can share the launches of later work.

    def postpone(self, work: Callable[[], None], *wanted: Value) -> None:
        """Leave work to the next `catch_up`, which first stores the values that it wants."""
        self._postponed.append(work)
        self._wanted += wanted

    def soon(self, x: Value, work: Callable[[], None], *wanted: Value) -> None:
        """Do the work that sends `x` a gradient: later if nothing waits for it and that saves a launch."""
        is_ready = wanted and all(
            each in self.stored or (isinstance(each, Stored) and each.buffer in self._present) for each in wanted
        )
        if x in self.tape.of_weights and not is_ready:
            self.postpone(work, *wanted)
        else:
            work()

    def catch_up(self) -> None:
        """Do the postponed work. A rule calls this when it has stored its operands, before its calls of torch."""
        wanted, finished, postponed = self._wanted, self._finished, self._postponed
        self._wanted, self._finished, self._postponed = [], [], []
        for value in wanted:
            self.store(value)
        for leaf, gradient in finished:
            self.gradients[leaf] = self._own(gradient)
        for work in postponed:
            work()

    def finish(self, leaf: Stored) -> None:
        if (gradient := self._total(leaf)) is not None:
            self._finished.append((leaf, gradient))

    def _own(self, gradient: Value) -> Stored:
        """A gradient in memory that no other tensor shares. torch may keep it as `.grad` and add to it in place."""
        x = self.dense(gradient)
        assert x.buffer
        others = (each for each in self.gradients.values() if each.buffer is x.buffer)
        is_foreign = x.buffer.is_given or x.buffer in (self.saved or ())
        return self.copy(x) if is_foreign or any(not self._are_apart(x, other) for other in others) else x

    def _are_apart(self, a: Stored, b: Stored) -> bool:
        gaps = [self.symbols.resolve(gap) for gap in (b.offset - a.offset - a.size, a.offset - b.offset - b.size)]
        return any(type(gap) is int and gap >= 0 for gap in gaps)
