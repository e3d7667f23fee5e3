"""A launch of a generated shader while it is being filled, and the shader and arguments that it comes to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx_mps.compiler.symbols import Shape, Size, Symbols, Unsupported, example
from onnx_mps.compiler.values import Buffer, Formula, Stored, Value
from onnx_mps.mps.kernels.generated.lookups import LOOKUPS
from onnx_mps.mps.kernels.generated.shader import (
    GROUP,
    INTEGERS,
    SIMD_WIDTH,
    Access,
    Geometry,
    Part,
    Shader,
    Store,
    Term,
    layout_of,
)

#: A thread holds its share of a row of up to this length in registers.
LONGEST_HELD_ROW = 32 * GROUP
# Metal binds 31 buffers, of which two are the lists. Results that are added afterwards take up to four.
_MOST_BUFFERS, _SPARE_BUFFERS = 29, 4
# These keep the layout within the 4 KB that Metal copies with a launch.
_MOST_AXES, _LONGEST_LAYOUT = 7, 256
_BATCH = 4


class Sums(NamedTuple):
    """How an output is summed, in so many blocks of rows.

    kept: the axes that are not summed over. They come first in the order of the rows, and a block gives one number.
        With None the last axis is kept, and a block gives a row.
    is_split: several blocks share the first of the other axes.
    """

    blocks: Size
    kept: tuple[int, ...] | None = None
    is_split: bool = False


class Output(NamedTuple):
    """A value that a launch computes, and where it or its sums go."""

    value: Value
    place: Stored
    sums: Sums | None = None


@dataclass(eq=False)
class Piece:
    """Outputs that are computed together, element by element over one shape. It becomes a part of a shader.

    formulas: all that it computes. loads: the memory that it reads in the place of any other value.
    """

    shape: Shape
    outputs: list[Output]
    formulas: set[Formula]
    loads: dict[Value, Stored] = field(default_factory=dict)

    @property
    def read(self) -> set[Buffer | None]:
        return {x.buffer for x in self.loads.values()} - {None}

    @property
    def sums(self) -> Sums | None:
        return next((output.sums for output in self.outputs if output.sums), None)

    def is_related(self, other: Piece) -> bool:
        """Whether computing the two together saves work, and is possible."""
        sums, is_heavy = self.sums or other.sums, any(each.is_heavy for each in self.formulas | other.formulas)
        if sums and (sums != (other.sums or sums) or (sums.kept is not None and is_heavy)):
            return False
        if any(each.function in LOOKUPS and each.is_heavy for each in self.formulas ^ other.formulas):
            return not any(each.reduces for each in self.formulas | other.formulas) and self.formulas <= other.formulas
        return bool(self.formulas & other.formulas or self.read & other.read)

    def absorb(self, other: Piece) -> None:
        self.outputs += other.outputs
        self.formulas |= other.formulas
        self.loads = other.loads | self.loads


@dataclass(eq=False)
class Launch:
    """One launch of a generated shader, made of pieces that do not depend on each other."""

    pieces: list[Piece] = field(default_factory=list)
    written: set[Buffer] = field(default_factory=set)

    def takes(self, piece: Piece) -> bool:
        is_independent = self.written.isdisjoint(piece.read)
        return (
            is_independent
            and self._layout_bound([*self.pieces, piece]) <= _LONGEST_LAYOUT
            and self._bound([*self.pieces, piece]) < _MOST_BUFFERS - _SPARE_BUFFERS
        )

    def has_room(self, buffers: int) -> bool:
        return self._bound(self.pieces) + buffers <= _MOST_BUFFERS

    def _layout_bound(self, pieces: list[Piece]) -> int:
        """About how many integers the layout of these pieces has."""
        return sum(3 + (len(each.loads) + len(each.outputs)) * max(len(each.shape) - 1, 2) for each in pieces)

    def _bound(self, pieces: list[Piece]) -> int:
        tables = sum(len(each.tables) for piece in pieces for each in piece.formulas)
        loaded = {x.buffer for piece in pieces for x in piece.loads.values()}
        only_tables = {piece.loads[x].buffer for piece in pieces for each in piece.formulas for x in each.tables}
        return len(self.written | (loaded - only_tables)) + tables


class Arguments:
    """The shader for a launch, and what it is called with.

    bound: for each of the shader's buffers, a buffer of the program, or a view that a lookup reads as a table.
    reused: the buffer whose memory a result takes. Metal forbids binding that twice, so the two are bound as one.
    """

    def __init__(self, launch: Launch, symbols: Symbols, reused: Mapping[Buffer, Buffer]) -> None:
        self.symbols = symbols
        self._successors = {reused[x]: x for x in launch.written if x in reused}
        self.bound: list[Buffer | Stored] = []
        self.numbers: list[float] = []
        described = [_PartBuilder(self, piece).finish() for piece in launch.pieces]
        self.shader = Shader(tuple(each.dtype for each in self.bound), tuple(part for part, _ in described))
        self.layout, self.threads = layout_of(self.shader, [geometry for _, geometry in described], symbols.divide_up)
        if len(self.layout) > 2 * _LONGEST_LAYOUT:
            raise Unsupported
        self.numbers = self.numbers or [0.0]  # Metal cannot bind an empty list

    def bind(self, buffer: Buffer | Stored) -> int:
        buffer = self._successors.get(buffer, buffer) if isinstance(buffer, Buffer) else buffer
        if isinstance(buffer, Stored) or buffer not in self.bound:
            self.bound.append(buffer)
            return len(self.bound) - 1
        return self.bound.index(buffer)


class _PartBuilder:
    def __init__(self, arguments: Arguments, piece: Piece) -> None:
        self.arguments, self.piece, self.symbols = arguments, piece, arguments.symbols
        self.terms: list[Term] = []
        self.integers: list[Size] = []
        self.walks: list[tuple[Size, ...]] = []
        self.numbered: dict[Any, int] = {}

    def finish(self) -> tuple[Part, Geometry]:
        formulas, sums = self.piece.formulas, self.piece.sums
        terms = [self._term(output.value) for output in self.piece.outputs]
        stores = tuple(map(self._store, terms, self.piece.outputs))
        self.walks = self.walks or [(0,) * len(self.piece.shape)]
        reduces, sums_all = any(each.reduces for each in formulas), bool(sums and sums.kept is not None)
        shape, strides = self._merged(self._groups(reduces))
        if len(shape) > _MOST_AXES + 1:
            raise Unsupported
        column_strides = tuple(walk[-1] if walk[-1] in (0, 1) else None for walk in strides)
        length, lanes, batch, loops = shape[-1], 0, _BATCH, False
        if reduces and type(length) is int and length <= LONGEST_HELD_ROW:
            lanes = SIMD_WIDTH if length <= SIMD_WIDTH * 24 else GROUP
            batch = -(-length // (lanes * _BATCH)) * _BATCH
        elif reduces or sums_all:  # one shader serves rows of any length
            lanes, loops = GROUP if sums_all and example(length) >= 8 * GROUP else SIMD_WIDTH, True
        elif lookups := [term for term in self.terms if term.expression in ("convolved_at", "total_at")]:
            # These take a loop: for each element, or once for a row, which a thread had better have more of.
            indices = [self.terms[term.operands[0][1]].access for term in lookups]
            batch = 1 if any(index is None or column_strides[index.walk] != 0 for index in indices) else 2 * _BATCH
        part = Part(len(shape) - 1, column_strides, tuple(self.terms), stores, lanes, batch, loops)
        return part, Geometry(shape, strides, self.integers, sums and sums.blocks)

    def _store(self, term: int, output: Output) -> Store:
        if output.sums is None:
            return Store(term, self._access(output.place))
        return Store(term, Access(self._bind(output.place), 0, False), "columns" if output.sums.kept is None else "all")

    def _groups(self, reduces: bool) -> list[list[int]]:
        """The axes in the order of the work. Only those of one group may be joined, and the last makes the columns."""
        axes, sums = list(range(len(self.piece.shape))), self.piece.sums
        if sums and sums.kept is not None:
            kept = [len(axes) + axis for axis in sums.kept]
            others = [axis for axis in axes if axis not in kept and self.piece.shape[axis] != 1]
            return [kept, others[:1], others[1:]] if sums.is_split else [kept, others]
        return [axes[:-1], axes[-1:]] if reduces or sums else [axes]

    def _merged(self, groups: list[list[int]]) -> tuple[list[Size], list[list[Size]]]:
        """The shape and each walk's strides. Axes of size 1 go, and neighbours are joined where all walks allow."""
        merged: list[tuple[Size, tuple[Size, ...]]] = []
        for group in groups:
            axes: list[tuple[Size, tuple[Size, ...]]] = []
            for axis in (axis for axis in group if self.piece.shape[axis] != 1):
                size, strides = self.symbols.resolve(self.piece.shape[axis]), tuple(walk[axis] for walk in self.walks)
                if axes and all(self.symbols.same(a, size * b) for a, b in zip(axes[-1][1], strides)):
                    size *= axes.pop()[0]
                axes.append((size, strides))
            merged += axes or [(1, (1,) * len(self.walks))] * (group is groups[-1])
        return [size for size, _ in merged], [list(walk) for walk in zip(*(strides for _, strides in merged))]

    def _bind(self, x: Stored) -> int | None:
        return None if x.buffer is None else self.arguments.bind(x.buffer)

    def _walk(self, x: Stored) -> tuple[Size, ...]:
        strides = (0 if size == 1 else self.symbols.resolve(stride) for size, stride in zip(x.shape, x.strides))
        return (*[0] * len(self.piece.shape), *strides)[len(x.shape) :]

    def _access(self, x: Stored) -> Access:
        if (walk := self._walk(x)) not in self.walks:
            self.walks.append(walk)
        self.integers += [x.offset] * (x.offset != 0)
        return Access(self._bind(x), self.walks.index(walk), x.offset != 0)

    def _term(self, value: Any, beside_integers: bool = False) -> int:
        if not isinstance(value, Value):
            is_integer = type(value) is not float and (beside_integers or type(value) not in (int, bool))
            (self.integers if is_integer else self.arguments.numbers).append(value + 0 if is_integer else float(value))
            self.terms.append(Term("scalar", is_integer))
            return len(self.terms) - 1
        x = None if value in self.piece.formulas else self.piece.loads[value]
        key = value if x is None else (x.buffer, x.offset, self._walk(x))
        if key not in self.numbered:
            is_integer = value.dtype in INTEGERS
            self.terms.append(Term("load", is_integer, self._access(x)) if x else self._formula(value, is_integer))
            self.numbered[key] = len(self.terms) - 1
        return self.numbered[key]

    def _formula(self, value: Any, is_integer: bool) -> Term:
        has_integers = any(operand.dtype in INTEGERS for operand in value.operands)
        operands = tuple((name, self._term(meaning, has_integers)) for name, meaning in value.variables.items())
        if value.reduces:
            return Term("reduction", False, None, value.function, operands)
        if value.function in LOOKUPS:
            self.integers += value.settings
            tables = tuple(self.arguments.bind(self.piece.loads[table]) for table in value.tables)
            return Term("lookup", False, None, value.function, operands, tables)
        return Term("formula", is_integer, None, value.expression, operands)
