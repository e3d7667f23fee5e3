"""The description of a generated shader, and the layout that tells a launch of it its sizes.

A shader has one or more *parts*, which run side by side in one launch. A part goes over a table of rows. For each
element it loads some operands, computes some formulas and stores some results. A formula may sum over the row, which
is how norms are written, and a result may be summed over a block of rows, which is how the gradient of a bias starts.
Rows and columns may each be numbered by several axes: a BatchNorm has a row for each channel, of all its pixels.

The description holds no size, number or name of a model, so all layers that work alike share one compiled shader.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch

from onnx_mps.mps.kernels.generated.expressions import Expression
from onnx_mps.mps.kernels.library import METAL_TYPES

#: Threads in a threadgroup: a size that every Apple GPU takes, however many registers a shader needs.
GROUP = 256
SIMD_WIDTH = 32
ROW_REDUCTIONS = ("row_sum", "row_max")
INTEGERS = {torch.int64: "long", torch.int32: "int", torch.int16: "short", torch.int8: "char", torch.uint8: "uchar"}
ELEMENT_TYPES = METAL_TYPES | {torch.bool: "bool"} | INTEGERS

# A size is an int in a probe, and may be symbolic in the compiler.
Count = Any


class Access(NamedTuple):
    """Where an operand's or a result's elements lie.

    buffer: its number in the launch. With None, an element's value is its own position.
    walk: the number of its strides among those of the part.
    """

    buffer: int | None
    walk: int
    has_offset: bool


class Term(NamedTuple):
    """One value that a part has for each element. It is held as a `long` if `is_integer`, and otherwise as a `float`.

    kind: a "scalar" is an argument of the launch. For a "reduction" and a "lookup", `expression` names the function.
    operands: for each variable, the number of an earlier term.
    tables: the buffers that a lookup reads.
    """

    kind: Literal["load", "scalar", "formula", "reduction", "lookup"]
    is_integer: bool = False
    access: Access | None = None
    expression: Expression = None
    operands: tuple[tuple[str, int], ...] = ()
    tables: tuple[int, ...] = ()


class Store(NamedTuple):
    """A result that a part writes.

    One that is summed over each block of rows has no walk: its buffer holds a row for each block.
    """

    term: int
    access: Access
    is_summed: bool = False


class ShaderPart(NamedTuple):
    """One table of rows and the work on it.

    axes, column_axes: how many axes the rows are numbered by, and how many the columns.
    column_strides: for each walk, 0 if it stays in place along a row, 1 if its last stride is, or else None.
    lanes: the threads that share a row, if the part sums along rows. Otherwise 0, and there are as many as a row needs.
    batch: the elements that a thread loads before it computes any, since it would otherwise wait for memory for each.
    loops: a thread takes several batches of its row, one after the other.
    """

    axes: int
    column_axes: int
    column_strides: tuple[int | None, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    lanes: int
    batch: int
    loops: bool

    @property
    def has_blocks(self) -> bool:
        return any(store.is_summed for store in self.stores)


class Shader(NamedTuple):
    """The description of a generated shader: its buffers' dtypes, and its parts."""

    buffers: tuple[torch.dtype, ...]
    parts: tuple[ShaderPart, ...]


class Geometry(NamedTuple):
    """The sizes of one part in one launch.

    shape, strides: over the axes of the rows and then those of the columns; the strides are those of each walk.
    integers: in the order of the terms and then the stores, each one's offset, integer scalar or lookup settings.
    blocks: how many blocks of rows it sums, if it does.
    """

    shape: Sequence[Count]
    strides: Sequence[Sequence[Count]]
    integers: Sequence[Count]
    blocks: Count = None


def layout_of(
    shader: Shader, geometries: Sequence[Geometry], divide_up: Callable[[Count, Count], Count]
) -> tuple[list[Count], Count]:
    """The integers that a launch takes, in the order in which `source.py` reads them, and its number of threads."""
    layout: list[Count] = []
    threads: Count = 0
    for part, (shape, strides, integers, blocks) in zip(shader.parts, geometries):
        sizes, column_sizes = shape[: part.axes], shape[part.axes :]
        rows, length = math.prod(sizes), math.prod(column_sizes)
        height, blocks = (divide_up(rows, blocks), blocks) if part.has_blocks else (1, rows)
        threads = threads + divide_up(blocks * (part.lanes or divide_up(length, part.batch)), GROUP) * GROUP
        layout += [threads, rows, length, *[height] * part.has_blocks, *_spans(sizes), *_spans(column_sizes)]
        for walk, column_stride in zip(strides, part.column_strides):
            layout += _factors(sizes, walk[: part.axes])
            if column_stride != 0:
                *outer, last = _factors(column_sizes, walk[part.axes :])
                layout += [*outer, last] if column_stride is None else outer
        layout += integers
    return layout, threads


def _spans(sizes: Sequence[Count]) -> list[Count]:
    """For each axis but the last, how many elements one step along it covers."""
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes) - 1)]


def _factors(sizes: Sequence[Count], strides: Sequence[Count]) -> list[Count]:
    """The place of element `i` is the sum over the axes of `i // span` times these.

    The index along an axis is `i // span - size * (i // outer_span)`. Gathering the terms of each quotient gives one
    factor for it. That needs no `(x / A) % B`, which Apple's compiler gets wrong. A factor may be negative; the
    shader's unsigned arithmetic wraps around.
    """
    covered = [*(size * stride for size, stride in zip(sizes[1:], strides[1:])), 0]
    return [stride - each for stride, each in zip(strides, covered)]
