"""The order of a pass's work: calls of torch, and launches that store lazy values when something needs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from onnx_mps.compiler.graph import mapped
from onnx_mps.compiler.launches import Launch, Output, Piece
from onnx_mps.compiler.symbols import Shape, Size, Symbols, Unsupported, example
from onnx_mps.compiler.values import (
    Buffer,
    Called,
    Formula,
    Joined,
    Opaque,
    Reshaped,
    Stored,
    Value,
    dense_strides,
    zeros,
)

# Metal numbers threads in 32 bits. Half of that is left for the buffers that only a backward pass has.
_TOO_MANY_ELEMENTS = 2**30
# A row of a product is filled up to one of this many sizes between two powers of two, but by at least this many rows.
_SIZES_PER_OCTAVE, _LEAST_STEP = 16, 64


@dataclass(eq=False)
class Call:
    """A call of a function, whose arguments hold stored values and sizes.

    results: what it returns: one variable, or a list of them for a tuple. fills: the new buffers that it writes to.
    is_made_dense: its result is made contiguous, since how torch lays one out depends on the device and the operands.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]
    results: Buffer | Opaque | list[Buffer | Opaque] | None
    fills: Sequence[Buffer] = ()
    is_made_dense: bool = False


def padded_rows(rows: int) -> int:
    """Round a matrix's number of rows up to one of a few sizes.

    MPSGraph compiles a product for each shape and keeps it for good.
    """
    step = max(_LEAST_STEP, (1 << rows.bit_length()) // (2 * _SIZES_PER_OCTAVE))
    return -(-rows // step) * step


class Schedule:
    """The steps of one pass.

    stored: where each lazy value lies that has been stored.
    saved: in a backward pass, the buffers of the forward pass that it has. It computes others again from their recipes.
    """

    def __init__(self, symbols: Symbols, saved: Sequence[Buffer] | None = None) -> None:
        self.symbols, self.saved = symbols, saved
        self.steps: list[Call | Launch] = []
        self.stored: dict[Value, Stored] = {}
        self._present: set[Buffer] = set(saved or ())
        self._writers: dict[Buffer, Launch] = {}
        self._computed: dict[Value, tuple[Launch, Piece]] = {}

    def new(self, shape: Sequence[Size], dtype: torch.dtype) -> Stored:
        """A new contiguous tensor, for a step to fill or to return."""
        if not self.symbols.is_final and not self.symbols.holds(math.prod(shape), "<", _TOO_MANY_ELEMENTS):
            raise Unsupported
        return self.receive(Buffer(dtype, tuple(shape)))

    def receive(self, buffer: Buffer) -> Stored:
        """Make it known that this pass has the buffer."""
        self._present.add(buffer)
        return buffer.whole()

    def call(self, function: Callable[..., Any], /, *arguments: Any, gives: Any = None, **keywords: Any) -> Any:
        """Add a call, and return `gives`: the values that stand for its result, which come from `new` or are opaque."""
        results = [_variable(each) for each in gives] if isinstance(gives, list) else gives and _variable(gives)
        arguments, keywords = mapped((arguments, keywords), self.in_memory)
        self.steps.append(Call(function, arguments, keywords, results))
        return gives

    def call_dense(self, function: Callable[..., Any], /, *arguments: Any, like: Value, **keywords: Any) -> Stored:
        """Add a call that gives one tensor of a known shape and dtype, in whatever layout, and give its result."""
        result = self.new(like.shape, like.dtype)
        arguments, keywords = mapped((arguments, keywords), self.in_memory)
        self.steps.append(Call(function, arguments, keywords, result.buffer, is_made_dense=True))
        return result

    def in_memory(self, argument: Any) -> Any:
        """An argument as a call of torch takes it: a lazy value is stored first."""
        if isinstance(argument, Value):
            stored = self.store(argument)
            stored = stored if stored.buffer else self.copy(stored)
            if stored.buffer in self._writers and self.is_whole(stored):
                stored.buffer.shape = stored.shape  # it spares the host a view
            return stored
        return argument

    # Storing.

    def store(self, value: Value) -> Stored:
        """Put the value in memory unless it is there, and give it with any strides."""
        if isinstance(value, Stored):
            if value.buffer is None or value.buffer in self._present:
                return value
            assert value.buffer.recipe, "the backward pass reads a tensor that was not kept"
            again = self.store(value.buffer.recipe)
            return Stored(value.shape, value.dtype, again.buffer, value.strides, value.offset)
        if value not in self.stored:
            if isinstance(value, Called):
                stored = value.emit(self)
            elif isinstance(value, Reshaped):
                stored = self.dense(value.inner).viewed(value.shape)
            else:
                stored = self.copy(value)
            self.stored[value] = stored
            if stored.buffer and not stored.buffer.is_given and self.is_whole(stored):
                inner = value.inner if isinstance(value, Reshaped) else None
                if inner is None or not (isinstance(inner, Stored) and inner.buffer is stored.buffer):
                    stored.buffer.recipe = stored.buffer.recipe or value
        return self.stored[value]

    def dense(self, value: Value) -> Stored:
        """Put the value in contiguous memory unless it is there, and give that."""
        stored = self.store(value)
        return stored if stored.buffer and self.is_dense(stored) else self.copy(stored)

    def copy(self, value: Value) -> Stored:
        """Write the value to a new buffer, and give that."""
        result = self.new(value.shape, value.dtype)
        self.write(value, result)
        return result

    def matrix(self, value: Value, *, padded: bool) -> Stored:
        """The value as a contiguous matrix with its last axis as the columns, and maybe with rows added."""
        x, rows, width = self.dense(value), math.prod(value.shape[:-1]), value.shape[-1]
        if not padded:
            return x.viewed((rows, width))
        assert x.buffer
        if not (x.buffer.rows and x.offset == 0 and all(map(self.symbols.same, x.buffer.rows, (rows, width)))):
            if not (x.buffer in self._writers and self.is_whole(x) and not x.buffer.rows):
                x = self.copy(x)
            assert x.buffer
            all_rows = self.padded(rows)
            x.buffer.shape, x.buffer.rows = (all_rows, width), (rows, width)
            if not self.symbols.same(all_rows, rows):
                rest = zeros([(all_rows - rows) * width], x.dtype)
                place = x.viewed(rest.shape, shift=rows * width)
                self._writers[x.buffer].pieces.append(Piece(rest.shape, [Output(rest, place)], {rest}))
        return x.viewed((self.padded(rows), width))

    def padded(self, rows: Size) -> Size:
        return self.symbols.compute(padded_rows, rows)

    def write(self, value: Value, place: Stored) -> None:
        """Have a launch write the value to a view of a new buffer."""
        is_lazy = value not in self.stored
        if isinstance(value, Joined) and is_lazy:
            start = 0
            for part in value.parts:
                self.write(part, place.viewed(part.shape, place.strides, start * place.strides[value.axis]))
                start += part.shape[value.axis]
        elif isinstance(value, Reshaped) and is_lazy and (view := self.view_as(place, value.inner.shape)):
            self.write(value.inner, view)
        else:
            self.emit(Output(value if isinstance(value, Formula) else self.store(value), place))

    def emit(self, output: Output) -> None:
        """Have a launch compute an output, whose value is a formula or is stored."""
        assert output.place.buffer
        if output.value in self._computed and not output.blocks and self._can_add_to(output):
            launch, piece = self._computed[output.value]
            piece.outputs.append(output)
        else:
            launch = self._launch_for(output)
        self._writers.setdefault(output.place.buffer, launch)
        launch.written.add(output.place.buffer)

    def _can_add_to(self, output: Output) -> bool:
        """Whether the launch that has computed a value on its way can store it too."""
        launch, _ = self._computed[output.value]
        return launch.has_room(1) and self._writers.get(output.place.buffer, launch) is launch  # type: ignore[arg-type]

    def _launch_for(self, output: Output) -> Launch:
        """Put the output into the latest launch if nothing stands between them, and otherwise into a new one."""
        while misfit := self._misfit(output.value, self.contents(output.value)[0], output.blocks):
            self.store(misfit)
        launch = self.steps[-1] if self.steps else None
        self._store_shared(output.value, set(), but=launch)
        if isinstance(launch, Launch):
            for known in reversed(launch.pieces):
                piece = self._piece(output, known)
                if (
                    self.symbols.same_shape(piece.shape, known.shape)
                    and known.is_related(piece)
                    and not self._misfit(output.value, known.formulas | piece.formulas, known.blocks or piece.blocks)
                    and launch.takes(piece)
                ):
                    known.absorb(piece)
                    return self._note(launch, known)
        self._store_shared(output.value, set(), but=None)
        piece = self._piece(output, None)
        launch = self.steps[-1] if self.steps else None
        if not (isinstance(launch, Launch) and launch.takes(piece)):
            self.steps.append(launch := Launch())
        launch.pieces.append(piece)
        return self._note(launch, piece)

    def _misfit(self, value: Value, formulas: Iterable[Formula], blocks: Size) -> Formula | None:
        """A reduction among the formulas that cannot be computed on the way to the value, if there is one.

        A piece has one kind of row. So its reductions go over the same axes of one shape, and the value has that shape
        or theirs. Blocks are of rows along the last axis.
        """
        same, first = self.symbols.same_shape, None
        for each in (each for each in formulas if each.reduces):
            first = first or each
            is_alike = each.reduced_axes == ((-1,) if blocks else first.reduced_axes) and same(each.span, first.span)
            if not (is_alike and (same(value.shape, each.span) or (not blocks and same(value.shape, each.shape)))):
                return each
        return None

    def _note(self, launch: Launch, piece: Piece) -> Launch:
        full = math.prod(map(example, piece.shape))
        self._computed |= {each: (launch, piece) for each in piece.formulas if each.example_size == full}
        return launch

    def _piece(self, output: Output, beside: Piece | None) -> Piece:
        """The work for an output. Beside another piece, it shares that one's formulas."""
        formulas, loads = self.contents(output.value, beside.formulas if beside else ())
        shape = next((each.span for each in formulas if each.reduces), output.value.shape)
        tables = {x: self.store(x) for each in formulas for x in each.tables}
        return Piece(shape, [output], set(formulas), loads | tables)

    def _store_shared(self, value: Value, seen: set[Value], but: object) -> None:
        """Have earlier launches store what they have computed of a value, where that beats computing it again."""
        if not isinstance(value, Formula) or value in self.stored or value in seen:
            return
        seen.add(value)
        launch, _ = self._computed.get(value, (None, None))
        if launch and launch is not but and launch.has_room(1) and not self.is_light(value):
            self.store(value)
            return
        for operand in value.operands:
            self._store_shared(operand, seen, but)

    def is_light(self, value: Formula) -> bool:
        """Whether computing a formula costs no more than loading it would."""
        formulas, loads = self.contents(value)
        large = {x.buffer for x in loads.values() if x.example_elements * 2 > value.example_size}
        return len(large) <= 1 and not any(each.is_heavy for each in formulas)

    def contents(self, value: Value, inlined: Container[Value] = ()) -> tuple[list[Formula], dict[Value, Stored]]:
        """The formulas that computing a value takes now, and what they load. `inlined` count even if stored."""
        formulas: dict[Formula, None] = {}
        loads: dict[Value, Stored] = {}
        waiting = [value]
        while waiting:
            x = waiting.pop()
            if isinstance(x, Formula) and (x not in self.stored or x in inlined):
                if x not in formulas:
                    formulas[x] = None
                    waiting += x.operands
            elif x not in loads and (x is not value or isinstance(x, Stored | Formula)):
                loads[x] = self.store(x)
        return list(formulas), loads

    # Strides.

    def is_dense(self, x: Stored) -> bool:
        pairs = zip(x.shape, x.strides, dense_strides(x.shape))
        return all(size == 1 or self.symbols.same(stride, dense) for size, stride, dense in pairs)

    def is_whole(self, x: Stored) -> bool:
        """Whether the view has all the elements of a contiguous buffer, in their order."""
        if x.buffer is None or x.buffer.strides or x.offset != 0:
            return False
        return self.is_dense(x) and self.symbols.same(x.size, math.prod(x.buffer.shape))

    def broadcast(self, x: Stored, shape: Shape) -> Stored:
        strides = [0 if size == 1 else stride for size, stride in zip(x.shape, x.strides)]
        return x.viewed(shape, [0] * (len(shape) - len(strides)) + strides)

    def view_as(self, x: Stored, shape: Shape) -> Stored | None:
        """The value in another shape of the same size, or None if that would take a copy."""
        runs: list[tuple[Size, Size]] = []
        for size, stride in zip(x.shape, x.strides):
            if size != 1 and runs and self.symbols.same(runs[-1][1], size * stride):
                runs[-1] = runs[-1][0] * size, stride
            elif size != 1:
                runs.append((size, stride))
        if len(runs) <= 1:
            return x.viewed(shape, [stride * (runs[0][1] if runs else 1) for stride in dense_strides(shape)])
        strides, covered = [], 1
        for size in reversed(shape):
            strides.append(covered * runs[-1][1] if runs else 1)
            covered *= size
            if runs and example(covered) >= example(runs[-1][0]):
                if not self.symbols.agree(covered, runs.pop()[0]):
                    return None
                covered = 1
        return x.viewed(shape, strides[::-1])


def _variable(result: Stored | Opaque) -> Any:
    return result.buffer if isinstance(result, Stored) else result
