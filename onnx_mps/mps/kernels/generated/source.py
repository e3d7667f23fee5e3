"""Writes the Metal source of a generated shader.

The text comes from this file, from its headers and from the formulas that operators declare. A model decides which
formulas follow each other, and nothing else: its names never get here, and its numbers and sizes are arguments.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import count
from pathlib import Path

import torch

from onnx_mps.mps.kernels.generated.expressions import in_metal
from onnx_mps.mps.kernels.generated.lookups import LOOKUPS
from onnx_mps.mps.kernels.generated.shader import ELEMENT_TYPES, Access, Shader, ShaderPart, Term
from onnx_mps.mps.kernels.library import read_source, specialise


def name_of(shader: Shader) -> str:
    """The name of a shader's function, which profiles and counts of launches show."""
    terms = [term for part in shader.parts for term in part.terms]
    if any(term.expression == "convolved_at" for term in terms):
        return "strided_convolution"
    return "strided_rows" if any(part.lanes for part in shader.parts) else "strided_pointwise"


def source_of(shader: Shader) -> str:
    written = {store.access.buffer for part in shader.parts for store in part.stores}
    lines = [f"kernel void {name_of(shader)}("]
    lines += ["    constant long* layout [[buffer(0)]],", "    constant float* numbers [[buffer(1)]],"]
    for index, dtype in enumerate(shader.buffers):
        qualifier = "device" if index in written else "device const"
        lines.append(f"    {qualifier} {ELEMENT_TYPES[dtype]}* buffer{index} [[buffer({index + 2})]],")
    lines += ["    uint position [[thread_position_in_grid]]) {", "  threadgroup float shared[8];", "  uint begin = 0;"]
    integers, numbers = count(), count()
    for part in shader.parts:
        lines += _indented(_PartWriter(shader, part, integers, numbers).lines())
    return specialise("\n".join([_headers(), *lines, "}", ""]), torch.float32)


@cache
def _headers() -> str:
    return "".join(read_source(Path(__file__).with_name(name)) for name in ("formulas.h", "lookups.h"))


def _indented(lines: Iterable[str]) -> list[str]:
    return [line if line.startswith("#") else f"  {line}" for line in lines]


def _block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *_indented(lines), "}"]


class _PartWriter:
    """Writes one part. `integers` and `numbers` count the entries of the launch's two lists that are taken."""

    def __init__(self, shader: Shader, part: ShaderPart, integers: Iterator[int], numbers: Iterator[int]) -> None:
        self.shader, self.part, self.integers, self.numbers = shader, part, integers, numbers
        self.end, self.rows, self.length = self._size(), self._size(), self._size()
        self.height = self._size() if part.has_blocks else "1"
        of_row, of_column = self._quotients("row", part.axes), self._quotients("column", part.column_axes)
        self.starts, self.steps = [], []
        for stride in part.column_strides:
            self.starts.append(" + ".join(f"{quotient} * {self._size()}" for quotient in of_row) or "0")
            scaled = [] if stride == 0 else of_column[:-1] if stride == 1 else of_column
            steps = [f" + {quotient} * {self._size()}" for quotient in scaled]
            self.steps.append("".join(steps) + " + column" * (stride == 1))
        self.values = [self._value(term) for term in part.terms]
        # A term that is the same all along a row is computed once for it.
        self.of_row: list[bool] = []
        # How many passes over the row come before a term is known.
        self.passes: list[int] = []
        for term in part.terms:
            moves = term.access is not None and part.column_strides[term.access.walk] != 0
            self.of_row.append(
                term.kind == "reduction" or (not moves and all(self.of_row[i] for _, i in term.operands))
            )
            self.passes.append(max((self.passes[i] for _, i in term.operands), default=0) + (term.kind == "reduction"))
        self.places = [self._place(store.access) for store in part.stores]

    def _size(self) -> str:
        return f"uint(layout[{next(self.integers)}])"

    def _quotients(self, index: str, axes: int) -> list[str]:
        return [*(f"{index} / {self._size()}" for _ in range(axes - 1)), index][:axes]

    def _place(self, access: Access) -> str:
        offset = f" + {self._size()}" if access.has_offset else ""
        return f"start{access.walk}{self.steps[access.walk]}{offset}"

    def _value(self, term: Term) -> str:
        operands = {name: f"term{index}" for name, index in term.operands}
        if term.access:
            place = self._place(term.access)
            return place if term.access.buffer is None else f"buffer{term.access.buffer}[{place}]"
        if term.kind == "scalar":
            return f"layout[{next(self.integers)}]" if term.is_integer else f"numbers[{next(self.numbers)}]"
        if term.kind == "lookup":
            settings = [next(self.integers) for _ in range(LOOKUPS[term.expression].settings)]
            tables = ", ".join(f"buffer{table}" for table in term.tables)
            return f"{term.expression}({tables}, layout + {settings[0]}, uint({operands['index']}))"
        return in_metal(term.expression, operands) if term.kind == "formula" else ""

    def lines(self) -> list[str]:
        part = self.part
        summed = [index for index, store in enumerate(part.stores) if store.is_summed]
        lanes = part.lanes or f"(length + {part.batch - 1}) / {part.batch}"
        body = [
            f"const uint rows = {self.rows}, length = {self.length}, height = {self.height}, lanes = {lanes};",
            "const uint block = (position - begin) / lanes, lane = position - begin - block * lanes;",
            "if (block * height >= rows) return;",
            *(f"float total{index}[{part.batch}] = {{}};" for index in summed),
        ]
        if part.has_blocks:
            body += _block(
                "for (uint row = block * height; row < min(block * height + height, rows); ++row)", self._row()
            )
        else:
            body += ["const uint row = block;", *self._row()]
        if summed:
            stores = [self._assignment(index, "block * length + column", f"total{index}[i]") for index in summed]
            body += self._each_batch(self._each_element(_block("if (inside)", stores)))
        return [*_block(f"if (position < {self.end})", [*body, "return;"]), f"begin = {self.end};"]

    def _row(self) -> list[str]:
        part, stores = self.part, list(enumerate(self.part.stores))
        lines = [f"const uint start{walk} = {start};" for walk, start in enumerate(self.starts)]
        for passes in range(max(self.passes) + 1):
            known = [index for index, each in enumerate(self.passes) if each == passes and self.of_row[index]]
            reductions = [index for index in known if part.terms[index].kind == "reduction"]
            lines += self._reductions(reductions) if reductions else []
            lines += [self._definition(index) for index in known if index not in reductions]
        # All results are computed before any is stored, since a load cannot move ahead of a store.
        batch = [f"{_held_as(part.terms[store.term])} result{index}[{part.batch}];" for index, store in stores]
        computed = self._terms(store.term for _, store in stores)
        batch += self._each_element([*computed, *(f"result{index}[i] = term{store.term};" for index, store in stores)])
        batch += self._each_element(_block("if (inside)", [self._store(index) for index, _ in stores]))
        return lines + self._each_batch(batch)

    def _reductions(self, indices: list[int]) -> list[str]:
        """The lines of one pass that reduces the row for all these terms.

        Where a thread has one batch, the compiler keeps it in registers for the next pass.
        """
        starts, operands, steps, ends = [], [], [], []
        for index in indices:
            term, name = self.part.terms[index], f"term{index}"
            ((_, x),), is_sum = term.operands, term.expression == "row_sum"
            starts.append(f"float {name} = {'0.0f' if is_sum else '-INFINITY'};")
            operands.append(x)
            steps.append(f"{name} += inside ? term{x} : 0.0f;" if is_sum else f"{name} = larger({name}, term{x});")
            ends.append(f"{name} = {term.expression}<{self.part.lanes}>({name}, shared, lane);")
        return [*starts, *self._each_batch(self._each_element([*self._terms(operands), *steps])), *ends]

    def _terms(self, wanted: Iterable[int]) -> list[str]:
        """The definitions of these terms and of all that they need, apart from those of the whole row."""
        terms, needed = self.part.terms, set(wanted)
        for index in reversed(range(len(terms))):
            if index in needed and not self.of_row[index]:
                needed.update(operand for _, operand in terms[index].operands)
        return [self._definition(index) for index in sorted(needed) if not self.of_row[index]]

    def _definition(self, index: int) -> str:
        kind = _held_as(self.part.terms[index])
        return f"const {kind} term{index} = {kind}({self.values[index]});"

    def _store(self, index: int) -> str:
        store = self.part.stores[index]
        if store.is_summed:
            return f"total{index}[i] += result{index}[i];"
        is_one_a_row = self.part.column_strides[store.access.walk] == 0
        return "if (column == 0) " * is_one_a_row + self._assignment(index, self.places[index], f"result{index}[i]")

    def _assignment(self, index: int, place: str, value: str) -> str:
        buffer = self.part.stores[index].access.buffer or 0
        return f"buffer{buffer}[{place}] = {ELEMENT_TYPES[self.shader.buffers[buffer]]}({value});"

    def _each_batch(self, lines: list[str]) -> list[str]:
        if self.part.loops:
            return _block(f"for (uint first = lane; first < length; first += lanes * {self.part.batch})", lines)
        return _block("", ["const uint first = lane;", *lines])

    def _each_element(self, lines: list[str]) -> list[str]:
        """Wrap lines in a loop over a thread's columns.

        Those lie `lanes` apart, so that neighbouring threads read neighbouring elements.
        """
        column = [
            "const bool inside = first + i * lanes < length;",
            "const uint column = inside ? first + i * lanes : 0;",
        ]
        return ["#pragma unroll", *_block(f"for (uint i = 0; i < {self.part.batch}; ++i)", column + lines)]


def _held_as(term: Term) -> str:
    return "long" if term.is_integer else "float"
