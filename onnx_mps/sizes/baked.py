"""Finds the constants that an exporter took from its example's sizes, and the input axes that they are tied to.

A file does not say where a constant came from. `x[:, :30]` may be the model's own 30, or the example's length. Where a
constant could well be either, it counts as tied, because refusing a size is better than a wrong result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from onnx_mps.analysis.kinds import ELEMENTWISE, REDUCTIONS, VIEWS
from onnx_mps.analysis.shapes import slice_bounds
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Declared, Shape
from onnx_mps.sizes.axes import alignment
from onnx_mps.sizes.baked_reshapes import tied_by_reshape
from onnx_mps.sizes.dependence import NO_AXES, Axes, Dependence, union
from onnx_mps.sizes.example import Example, static_size

# A position this near an end is the model's own, such as a class token's.
_FEW = 4


def baked_axes(graph: Graph, example: Example, dependence: Dependence) -> dict[Declared, Node]:
    """Each input axis that has a constant tied to it, with the first node that shows it."""
    finder = _Finder(example, dependence)
    baked: dict[Declared, Node] = {}
    for node in graph.walk():
        for axis in union(finder.ties(node)) if node.inputs and node.outputs else ():
            baked.setdefault(axis, node)
    return baked


class _Finder:
    """summaries: for what was computed from a reduction, how many elements went into it, and from which axes."""

    def __init__(self, example: Example, dependence: Dependence) -> None:
        self.example, self.dependence = example, dependence
        self.summaries: dict[Value, list[tuple[int, Axes]]] = {}

    def ties(self, node: Node) -> Iterator[Axes]:
        yield from self._restores_a_reduced_size(node)
        if not any(self.dependence.of_shape(value) for value in node.present_inputs) and not node.subgraphs:
            return
        first = node.inputs[0]
        if rule := _RULES.get(node.kind):
            shape = first and self.example.shape(first)
            if first and shape is not None:
                yield from rule(self, node, shape, self.dependence.of_axes(first))
        elif node.kind == "Loop":
            yield from self._counts_steps(node)
        elif len(node.inputs) > 1:
            yield from self._meets_a_fixed_size(node)

    def numbers(self, value: Value | None) -> np.ndarray | None:
        """The contents of a value that the inputs have no part in."""
        is_fixed = value is not None and not self.dependence.of_contents(value)
        return self.example.value(value).constant if value and is_fixed else None

    def argument(self, node: Node, name: str, position: int) -> Any:
        numbers = self.numbers(node.input(position))
        return node.attributes.get(name) if numbers is None else numbers.tolist()

    def _meets_a_fixed_size(self, node: Node) -> Iterator[Axes]:
        """As a table of positions does. A product's inner axis is left to fail, since its layer may be replaced."""
        aligned = alignment(node, lambda value: self.example.value(value).rank)
        if aligned is None:
            return
        open_axes: dict[object, Axes] = {}
        fixed = set()
        for position, labels in aligned.operands.items():
            value = node.inputs[position]
            assert value
            for label, size, axes in zip(labels, self.example.shape(value) or (), self.dependence.of_axes(value)):
                if axes:
                    open_axes[label] = open_axes.get(label, NO_AXES) | axes
                elif isinstance(size, int) and (size != 1 or not aligned.broadcasts):
                    fixed.add(label)
        yield from (axes for label, axes in open_axes.items() if label in fixed and label in aligned.result)

    def _counts_steps(self, loop: Node) -> Iterator[Axes]:
        steps = self.numbers(loop.input(0))
        read = [value for node in (loop, *loop.subgraphs["body"].walk()) for value in node.present_inputs]
        for value in read if steps is not None and steps.size == 1 and steps.item() > 1 else ():
            sizes = zip(self.example.shape(value) or (), self.dependence.of_axes(value))
            yield from (axes for size, axes in sizes if size == steps)

    def _restores_a_reduced_size(self, node: Node) -> Iterator[Axes]:
        """A sum that is divided by the example's count, or a mean that is spread over the example's length."""
        source = next((value for value in node.present_inputs if value in self.summaries), None)
        if node.kind in REDUCTIONS or node.op.startswith("Global"):
            self._note_summary(node)
        if source is None:
            return
        summary = self.summaries[source]
        if node.kind in ("Expand", "Tile", "Resize"):
            before, after = (self.example.shape(value) or () for value in (source, node.output))
            fixed = [size for size, axes in zip(after, self.dependence.of_axes(node.output)) if not axes]
            yield from (axes for count, axes in summary if fixed.count(count) > before.count(count))
        elif node.kind in ("Mul", "Div"):
            factors = [n.item() for n in map(self.numbers, node.inputs) if n is not None and n.size == 1]
            yield from (axes for count, axes in summary if any(_is_a_count(factor, count) for factor in factors))
        carries_on = node.kind in ELEMENTWISE or node.kind in VIEWS or node.kind in ("Conv", "Gemm", "MatMul")
        still_open = self.dependence.of_shape(node.output)
        if carries_on and (left := [each for each in summary if not each[1] <= still_open]):
            self.summaries[node.output] = left

    def _note_summary(self, node: Node) -> None:
        source = node.present_inputs[0]
        left = self.dependence.of_shape(node.output)
        sizes = zip(self.example.shape(source) or (), self.dependence.of_axes(source))
        gone = [(size, axes) for size, axes in sizes if isinstance(size, int) and size > 1 and not axes <= left]
        before, after = (static_size(self.example.shape(value)) for value in (source, node.output))
        if gone:
            total = [(before // after, union(axes for _, axes in gone))] if before and after else []
            self.summaries[node.output] = gone + total


def _is_a_count(factor: float, count: int) -> bool:
    """Or one less, or their ratio, as in an unbiased variance. A 2 is too common to tell."""
    counts = (count, count - 1, count / (count - 1), math.sqrt(count)) if count > 3 else (count,) * (count > 2)
    return any(
        math.isclose(factor, n, rel_tol=1e-6) or math.isclose(factor * n, 1, rel_tol=1e-6) for n in counts if n != 2
    )


def _is_near_an_end(position: int, size: int) -> bool:
    """And so far from the other that it is no half, third or quarter of the size."""
    distance = abs(position)
    return distance == 0 or (distance == 1 and size > 2) or (distance <= _FEW and 4 * distance < size)


def _slice(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    bounds = slice_bounds(finder.example.node(node)) or {}
    starts, ends = (
        (finder.dependence.of_items(value) if value else None) or [None] * len(bounds)
        for value in (node.input(1), node.input(2))
    )
    for (axis, (start, end, _)), start_moves, end_moves in zip(bounds.items(), starts, ends):
        size = shape[axis]
        if not axes[axis] or not isinstance(size, int):
            continue
        # A negative end takes off padding, and then so does the start.
        trims = isinstance(end, int) and -size <= end < 0
        if isinstance(start, int) and start_moves is None and not trims and abs(start) <= size:
            yield NO_AXES if _is_near_an_end(start, size) or start == -1 else axes[axis]
        if isinstance(end, int) and end_moves is None and end > 0:
            # An end beyond the size is the model's own limit, unless it is the size of the input.
            is_within = end <= size or any(end == each.number for each in axes[axis])
            yield axes[axis] if is_within and not _is_near_an_end(end, size) else NO_AXES


def _gather(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    axis, indices = node.attributes.get("axis", 0), node.input(1)
    if indices is None or not -len(shape) <= axis < len(shape):
        return
    size, numbers = shape[axis], finder.numbers(indices)
    if numbers is not None and numbers.size and isinstance(size, int):
        farthest = max(int(numbers.max()), -1 - int(numbers.min()))
        picks_few = _is_near_an_end(farthest, size) and (numbers.size == 1 or numbers.size < size)
        yield NO_AXES if picks_few else axes[axis]
    elif indices.data:
        yield axes[axis]
    if node.op == "GatherElements":
        others = zip(axes, finder.dependence.of_axes(indices))
        yield from (mine for i, (mine, theirs) in enumerate(others) if i != axis % len(shape) and not theirs)


def _index(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Positions that do not grow with the axes that they point into."""
    indices = node.present_inputs[1]
    depth = (finder.example.shape(indices) or (None,))[-1] if node.op.endswith("ND") else len(shape)
    moving = finder.dependence.with_twins(finder.dependence.of_shape(indices) | finder.dependence.of_contents(indices))
    numbers = finder.numbers(indices)
    for axis, size in enumerate(shape[:depth] if isinstance(depth, int) else shape):
        if numbers is not None and numbers.size and node.op.endswith("ND") and isinstance(size, int) and size > 1:
            column = numbers[..., axis]
            if _is_near_an_end(max(int(column.max()), -1 - int(column.min())), size):
                continue
        if finder.dependence.is_measure(indices) or size == 1:
            yield axes[axis] - moving


def _split(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    axis = node.attributes.get("axis", 0)
    if finder.argument(node, "split", 1) and -len(shape) <= axis < len(shape):
        yield axes[axis]


def _squeeze(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    named = finder.argument(node, "axes", 1)
    yield from (axes[axis] for axis in np.ravel(named or ()).astype(int) if -len(shape) <= axis < len(shape))


def _takes_a_whole_axis(name: str) -> Callable[..., Iterator[Axes]]:
    """As when TopK sorts."""

    def rule(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
        counts = np.ravel(finder.argument(node, name, 1) or ()).tolist()
        yield from (mine for size, mine in zip(shape, axes) if size in counts and size != 1)

    return rule


def _pool(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Adaptive pooling is exported as windows that tile the example. Small ones are the model's own, but for 1."""
    get = node.attributes.get
    kernel = get("kernel_shape", ())
    if any(get("pads", ())):
        return
    for size, mine, width, stride in zip(shape[2:], axes[2:], kernel, get("strides") or [1] * len(kernel)):
        is_whole = size == width >= (_FEW if node.op == "MaxPool" else 2)
        leaves_few = isinstance(size, int) and width == stride > _FEW and size % width == 0 and size < 8 * width
        yield mine if is_whole or leaves_few or set(kernel) == {stride} == {1} or _was_adaptive(node) else NO_AXES


def _was_adaptive(pool: Node) -> bool:
    """Whether the pool's name says so, or the dynamo exporter's record of its module and its line of code."""
    notes = [entry.value for entry in pool.source.proto.metadata_props] if pool.source else []
    return any(re.search(r"(?i)adaptive_?(avg|max)?_?pool", text) for text in (pool.origins[0].name, *notes))


def _fixes_its_result(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterable[Axes]:
    """An axis of the result whose size no longer follows the source's, as after a Resize to constant sizes."""
    result = finder.example.shape(node.output) or ()
    triples = list(zip(result[::-1], finder.dependence.of_axes(node.output)[::-1], axes[::-1]))
    if node.op in ("ConvTranspose", "GridSample", "MaxUnpool"):
        del triples[-2:-1]  # the channels
    return [mine for size, theirs, mine in triples if isinstance(size, int) and not theirs]


def _recurrent(finder: _Finder, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """The lengths and the first states."""
    time = node.attributes.get("layout", 0)
    if len(shape) == 3:
        lengths, *states = (node.input(position) for position in (4, 5, 6))
        yield axes[time] if finder.numbers(lengths) is not None else NO_AXES
        yield from (axes[1 - time] for value in (lengths, *states) if value and not finder.dependence.of_shape(value))


_RULES: dict[str, Callable[..., Iterable[Axes]]] = {
    "Reshape": lambda finder, node, shape, axes: tied_by_reshape(node, finder.example, finder.dependence),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": _squeeze,
    "TopK": _takes_a_whole_axis("k"),
    "DFT": _takes_a_whole_axis("dft_length"),
    **dict.fromkeys(("Gather", "GatherElements"), _gather),
    **dict.fromkeys(("GatherND", "Scatter", "ScatterElements", "ScatterND"), _index),
    **dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool),
    **dict.fromkeys(("ConvTranspose", "Expand", "GridSample", "MaxUnpool", "Resize"), _fixes_its_result),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), _recurrent),
}
