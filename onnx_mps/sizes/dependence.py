"""Follows the input axes whose sizes the file declares: which other sizes change when one of those does."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, cast

import numpy as np

from onnx_mps.analysis.kinds import MOVING
from onnx_mps.analysis.symbols import evaluate, objects
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Declared, Symbol
from onnx_mps.ir.sizes import SMALL, SYMBOLIC_TYPES, Derived, constant_contents, contents_of, static_size
from onnx_mps.sizes.example import ExampleSizes

Axes = frozenset[Declared]
NO_AXES: Axes = frozenset()

# Each axis of the result follows from the same axis of the inputs of its rank.
_AXIS_BY_AXIS = ("concat", "pad", "pool", "resize", "slice", "split", "tile", "windows")


def union(sets: Iterable[Axes]) -> Axes:
    return NO_AXES.union(*sets)


class Dependence:
    """Tells which of the inputs' declared axes each size in a graph depends on.

    Inference gives a new symbol to each size that it cannot express. This notes the axes behind each of them.
    """

    def __init__(self, graph: Graph, example: ExampleSizes) -> None:
        self._example = example
        self._symbols: dict[Symbol, Axes] = {}
        self._of_unknown_rank: dict[Value, Axes] = {}
        self._measures: dict[Value, Axes] = {}
        self._items: dict[Value, np.ndarray] = {}
        for value in graph.inputs:
            for size in value.shape or ():
                if isinstance(size, Symbol):
                    self._symbols[size] = frozenset([size]) if isinstance(size, Declared) else NO_AXES
        self._inputs = {n: value for value in graph.inputs for n in value.shape or () if isinstance(n, Declared)}
        self._follow(graph)

    def with_twins(self, axes: Axes) -> Axes:
        """Add to these axes the equal ones of other inputs: a length read from the tokens serves their mask too."""
        known = [(axis.number, self._inputs[axis]) for axis in axes]
        return axes.union(
            axis
            for axis, owner in self._inputs.items()
            if any(axis.number == number and owner is not other for number, other in known)
        )

    def is_first(self, axis: Declared) -> bool:
        """Whether this is the first axis of its input, where the batch mostly is."""
        return (self._inputs[axis].shape or ())[0] is axis

    def of_size(self, size: Any) -> Axes:
        if not isinstance(size, Symbol):
            return NO_AXES
        if size not in self._symbols:
            parts = size.parts if isinstance(size, Derived) else size.operands
            self._symbols[size] = union(map(self.of_size, parts))
        return self._symbols[size]

    def of_axes(self, value: Value) -> list[Axes]:
        """The input axes behind each axis that the value has in the example."""
        if value.shape is not None:
            return [self.of_size(size) for size in value.shape]
        return [self._of_unknown_rank.get(value, NO_AXES)] * len(self._example.shape(value) or ())

    def of_shape(self, value: Value) -> Axes:
        return self._of_unknown_rank.get(value, NO_AXES) if value.shape is None else union(self.of_axes(value))

    def of_contents(self, value: Value | None) -> Axes:
        """The input axes behind the contents of a value that is computed from sizes."""
        return self._measures.get(value, NO_AXES) if value else NO_AXES

    def is_measure(self, value: Value) -> bool:
        """Whether the value follows from sizes and constants alone."""
        return value.is_constant or value in self._measures

    def items(self, value: Value) -> np.ndarray | None:
        """A small tensor of integers as numbers and symbols. Unlike facts, these survive a detour through floats."""
        known = contents_of(value)
        if known is None and value not in self._items and value.dtype in SYMBOLIC_TYPES:
            twin = self._example.value(value)
            if (size := static_size(twin.shape)) is None or size > SMALL:
                return None
            axes = self.of_contents(value)
            numbers = constant_contents(twin) if not axes else None
            unknown = [Symbol() for _ in range(size)]
            self._symbols.update(dict.fromkeys(unknown, axes))
            self._items[value] = objects(unknown, cast(tuple[int, ...], twin.shape)) if numbers is None else numbers
        return self._items.get(value) if known is None else known

    def of_items(self, vector: Value) -> list[Axes | None] | None:
        """The input axes behind each item of a vector of sizes, and None for an item that is a constant."""
        items = self.items(vector)
        return None if items is None else [self.of_size(n) if isinstance(n, Symbol) else None for n in items.flat]

    def _follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            for subgraph in node.subgraphs.values():
                self._note(subgraph.inputs, union(map(self.of_shape, node.present_inputs)))
                self._follow(subgraph)
            if node.outputs:
                self._measure(node)
            if any(value.shape is None or not all(map(self._is_known, value.shape)) for value in node.outputs):
                self._explain(node)

    def _is_known(self, size: Any) -> bool:
        if isinstance(size, Derived):
            return size in self._symbols or all(map(self._is_known, size.parts))
        return not isinstance(size, Symbol) or size in self._symbols

    def _measure(self, node: Node) -> None:
        if node.kind in MOVING and node.output.facts.contents is None and node.output.dtype in SYMBOLIC_TYPES:
            self._items.update(zip(node.outputs, evaluate(node, self.items) or ()))
        for value in node.outputs:
            if value.facts.contents is not None:
                axes = union(map(self.of_size, value.facts.contents.flat))
            elif node.kind in ("Shape", "Size"):
                axes = union(map(self.of_shape, node.present_inputs))
            elif all(map(self.is_measure, node.present_inputs)) and not node.subgraphs:
                axes = union(map(self.of_contents, node.present_inputs))
            else:
                continue
            self._measures[value] = axes

    def _explain(self, node: Node) -> None:
        """Find the axes behind the new symbols of a node's results."""
        inputs = node.present_inputs + [value for graph in node.subgraphs.values() for value in graph.outputs]
        position = {"reshape": 1, "expand": 1, "tile": 1, "resize": 3}.get(node.axis_rule or "")
        vector = node.input(position or 0) if position or node.kind == "ConstantOfShape" else None
        items = (self.of_items(vector) if vector else None) or []
        settings = union(self.of_contents(value) for value in inputs[1:] or inputs if value is not vector or not items)
        for value in node.outputs:
            if value.shape is None:
                everything = [*map(self.of_shape, inputs), *map(self.of_contents, inputs)]
                self._note([value], union(everything))
                continue
            kept = {size for size in value.shape if self._is_known(size)}
            for axis, size in enumerate(value.shape):
                if self._is_known(size):
                    continue
                if len(items) == value.rank and (item := items[axis]) is not None:
                    axes = item | (
                        self.of_size(inputs[0].shape[axis]) if node.op == "Tile" and inputs[0].shape else item
                    )
                elif node.axis_rule in _AXIS_BY_AXIS:
                    peers = [each for each in inputs if each.rank in (value.rank, None)]
                    axes = union(self.of_size(x.shape[axis]) if x.shape else self.of_shape(x) for x in peers)
                    axes |= NO_AXES if node.op == "Concat" else settings
                else:
                    lost = [self.of_size(n) for each in inputs for n in each.shape or () if n not in kept]
                    lost += [self.of_shape(each) for each in inputs if each.shape is None]
                    axes = union(lost) - union(filter(None, items)) | settings
                self._note_size(size, axes)

    def _note(self, values: Iterable[Value], axes: Axes) -> None:
        for value in values:
            if value.shape is None:
                self._of_unknown_rank[value] = axes
            for size in value.shape or ():
                self._note_size(size, axes)

    def _note_size(self, size: Any, axes: Axes) -> None:
        if isinstance(size, Symbol) and not self._is_known(size):
            for part in size.parts if isinstance(size, Derived) else (size,):
                self._symbols.setdefault(part, axes)
