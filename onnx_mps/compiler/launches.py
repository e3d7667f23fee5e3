"""A launch of a generated shader while it is being filled, and the shader and arguments that it comes to."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnx_mps.compiler.symbols import Scale, Shape, Size, Symbols, Unsupported, example
from onnx_mps.compiler.values import Buffer, Formula, Stored, Value
from onnx_mps.mps.kernels.generated.lookups import LOOKUPS
from onnx_mps.mps.kernels.generated.shader import (
    GROUP,
    INTEGERS,
    SIMD_WIDTH,
    Access,
    Geometry,
    Shader,
    ShaderPart,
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

# An axis of a part: its size, and each walk's stride along it.
_Axis = tuple[Size, tuple[Size, ...]]


class Output(NamedTuple):
    """A value that a launch computes, and where it goes. With `blocks`, the sums of so many blocks of its rows do."""

    value: Value
    place: Stored
    blocks: Size = None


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
    def blocks(self) -> Size:
        return next((output.blocks for output in self.outputs if output.blocks), None)

    def is_related(self, other: Piece) -> bool:
        """Whether computing the two together saves work, and is possible."""
        if self.blocks and other.blocks and self.blocks != other.blocks:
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
        """Whether the piece needs none of this launch's results, and fits within Metal's limits beside them."""
        pieces = [*self.pieces, piece]
        if not self.written.isdisjoint(piece.read) or self._layout_bound(pieces) > _LONGEST_LAYOUT:
            return False
        return self._bound(pieces) < _MOST_BUFFERS - _SPARE_BUFFERS

    def has_room(self, buffers: int) -> bool:
        return self._bound(self.pieces) + buffers <= _MOST_BUFFERS

    def _layout_bound(self, pieces: list[Piece]) -> int:
        """About how many integers the layout of these pieces has."""
        return sum(3 + (len(each.loads) + len(each.outputs)) * max(len(each.shape) - 1, 2) for each in pieces)

    def _bound(self, pieces: list[Piece]) -> int:
        """How many buffers a launch of these pieces binds."""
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
        self.numbers: list[Any] = []  # floats, and the symbols of scales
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

    def finish(self) -> tuple[ShaderPart, Geometry]:
        terms = [self._term(output.value) for output in self.piece.outputs]
        stores = tuple(map(self._store, terms, self.piece.outputs))
        self.walks = self.walks or [(0,) * len(self.piece.shape)]
        reduced = next((each.reduced_axes for each in self.piece.formulas if each.reduces), ())
        rows, columns = self._rows_and_columns(reduced or ((-1,) if self.piece.blocks else ()))
        if len(rows) > _MOST_AXES:
            raise Unsupported
        shape, strides = [size for size, _ in rows + columns], list(zip(*(walks for _, walks in rows + columns)))
        column_strides = tuple(1 if walk[-1] == 1 else None if any(walk[len(rows) :]) else 0 for walk in strides)
        lanes, batch, loops = self._share_of_a_thread(shape[-1], bool(reduced), len(columns))
        part = ShaderPart(len(rows), len(columns), column_strides, tuple(self.terms), stores, lanes, batch, loops)
        return part, Geometry(shape, strides, self.integers, self.piece.blocks)

    def _share_of_a_thread(self, length: Size, reduces: bool, column_axes: int) -> tuple[int, int, bool]:
        """The `lanes`, `batch` and `loops` of a part with rows of this length."""
        if any(term.expression == "convolved_at" for term in self.terms):
            # An element takes a loop of its own, so the work is spread over as many threads as there can be.
            lanes = GROUP if example(length) > 2 * SIMD_WIDTH else SIMD_WIDTH
            return lanes if reduces else 0, 1, reduces
        if not reduces:
            return 0, _BATCH, False
        if column_axes == 1 and type(length) is int and length <= LONGEST_HELD_ROW:
            lanes = SIMD_WIDTH if length <= SIMD_WIDTH * 24 else GROUP
            return lanes, -(-length // (lanes * _BATCH)) * _BATCH, False
        # One shader serves rows of any length.
        return GROUP if column_axes > 1 or example(length) >= 8 * GROUP else SIMD_WIDTH, _BATCH, True

    def _store(self, term: int, output: Output) -> Store:
        if output.blocks is None:
            return Store(term, self._access(output.place))
        return Store(term, Access(self._bind(output.place), 0, False), is_summed=True)

    def _rows_and_columns(self, along_rows: tuple[int, ...]) -> tuple[list[_Axis], list[_Axis]]:
        """The axes that number the rows, and those that number the columns. Unless told, the last one does that."""
        rows = self._merged([axis for axis in range(-len(self.piece.shape), 0) if axis not in along_rows])
        rows, columns = (rows, self._merged(along_rows)) if along_rows else (rows[:-1], rows[-1:])
        return rows, columns or [(1, (1,) * len(self.walks))]

    def _merged(self, axes: Sequence[int]) -> list[_Axis]:
        """These axes without those of size 1, and with neighbours joined where all walks allow."""
        merged: list[_Axis] = []
        for axis in (axis for axis in axes if self.piece.shape[axis] != 1):
            size, strides = self.symbols.resolve(self.piece.shape[axis]), tuple(walk[axis] for walk in self.walks)
            if merged and all(self.symbols.same(a, size * b) for a, b in zip(merged[-1][1], strides)):
                size *= merged.pop()[0]
            merged.append((size, strides))
        return merged

    def _bind(self, x: Stored) -> int | None:
        return None if x.buffer is None else self.arguments.bind(x.buffer)

    def _walk(self, x: Stored) -> tuple[Size, ...]:
        strides = (0 if size == 1 else self.symbols.resolve(stride) for size, stride in zip(x.shape, x.strides))
        return (*[0] * len(self.piece.shape), *strides)[len(x.shape) :]

    def _access(self, x: Stored) -> Access:
        if (walk := self._walk(x)) not in self.walks:
            self.walks.append(walk)
        if x.offset != 0:
            self.integers.append(x.offset)
        return Access(self._bind(x), self.walks.index(walk), x.offset != 0)

    def _term(self, value: Any, beside_integers: bool = False) -> int:
        if isinstance(value, Scale):
            self.arguments.numbers.append(value.symbol)
            self.terms.append(Term("scalar"))
            return len(self.terms) - 1
        if not isinstance(value, Value):
            is_integer = type(value) is not float and (beside_integers or type(value) not in (int, bool))
            if is_integer:
                self.integers.append(int(value) if type(value) is bool else value)
            else:
                self.arguments.numbers.append(float(value))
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
