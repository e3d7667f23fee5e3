"""The description of a generated shader, and the layout that tells a launch of it its sizes.

A shader has one or more *parts*, which run side by side in one launch. A part goes over a table of rows. For each
element it loads some operands, computes some formulas and stores some results. A formula may sum over the row, which
is how norms are written, and a result may be summed over a block of rows, which is how the gradient of a bias starts.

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

    One that is summed over each block of rows has no walk: its buffer holds block after block.

    sums: "columns" gives a row for each block, and "all" gives one number.
    """

    term: int
    access: Access
    sums: Literal["columns", "all"] | None = None


class Part(NamedTuple):
    """One table of rows and the work on it.

    axes: how many axes the rows are numbered by.
    column_strides: for each walk, 0 or 1, or None if the layout tells.
    lanes: the threads that share a row, if the part sums along rows. Otherwise 0, and there are as many as a row needs.
    batch: the elements that a thread loads before it computes any, since it would otherwise wait for memory for each.
    loops: a thread takes several batches of its row, one after the other.
    """

    axes: int
    column_strides: tuple[int | None, ...]
    terms: tuple[Term, ...]
    stores: tuple[Store, ...]
    lanes: int
    batch: int
    loops: bool

    @property
    def has_blocks(self) -> bool:
        return any(store.sums for store in self.stores)


class Shader(NamedTuple):
    """The description of a generated shader: its buffers' dtypes, and its parts."""

    buffers: tuple[torch.dtype, ...]
    parts: tuple[Part, ...]


class Geometry(NamedTuple):
    """The sizes of one part in one launch.

    shape, strides: over the part's axes and then its columns; the strides are those of each walk.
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
        *sizes, length = shape
        rows = math.prod(sizes)
        height, blocks = (divide_up(rows, blocks), blocks) if part.has_blocks else (1, rows)
        threads = threads + divide_up(blocks * (part.lanes or divide_up(length, part.batch)), GROUP) * GROUP
        layout += [threads, rows, length, *[height] * part.has_blocks]
        layout += [math.prod(sizes[axis + 1 :]) for axis in range(part.axes - 1)]
        for walk, column_stride in zip(strides, part.column_strides):
            # The index along an axis is `row // span - size * (row // outer_span)`. Gathering the terms of each
            # quotient gives one factor for it. That needs no `(x / A) % B`, which Apple's compiler gets wrong. A factor
            # may be negative; the shader's unsigned arithmetic wraps around.
            covered = [*(size * stride for size, stride in zip(sizes[1:], walk[1:])), 0]
            layout += [walk[axis] - covered[axis] for axis in range(part.axes)]
            layout += [walk[-1]] if column_stride is None else []
        layout += integers
    return layout, threads
