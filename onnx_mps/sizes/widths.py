"""Lets the width of a model's last layers change, though the nodes behind them have the old width baked in.

A detector reshapes and splits its class scores by constants. This follows each last layer's output axis to the graph's
results, and finds the constants that are tied to it. A module then computes those from the real width, and a saved
file gets new constants.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import partial
from itertools import accumulate, combinations, pairwise
from typing import NamedTuple

import numpy as np

from onnx_mps.analysis import symbols
from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import ELEMENTWISE, VIEWS
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Shape, Symbol
from onnx_mps.ir.sizes import contents_of, product, quotient
from onnx_mps.ops.helpers.shapes import listed, slice_bounds
from onnx_mps.sizes.builder import Item, SizeBuilder
from onnx_mps.sizes.example import MALFORMED

_OUTPUT_AXES = {"Conv": 1, "ConvTranspose": 1, "Gemm": -1, "MatMul": -1}
_BOX = 4  # its coordinates, which stay when the classes change
_LANDMARKS = 10
_DEEPEST_ARITHMETIC = 6


class Gauge(NamedTuple):
    """Where a width can be read: an axis of a node's input. `size` is the file's, and `layer` the node that sets it."""

    reader: Node
    position: int
    axis: int
    size: int
    layer: Node


class Section(NamedTuple):
    """A run of places along an axis. It grows by `share` of what its gauge grows by. Without a gauge it is fixed."""

    size: int
    gauge: Gauge | None = None
    share: Fraction = Fraction(1)


class WidthTie(NamedTuple):
    """One item of a node's input number `position`, which is `old` in the file and grows with its sections."""

    position: int
    item: int
    old: int
    sections: Sequence[Section]


class _OutputAxis(NamedTuple):
    """The axis of a value that holds the outputs of some layers, side by side."""

    axis: int
    sections: tuple[Section, ...]

    @property
    def width(self) -> int:
        return sum(section.size for section in self.sections)


def follow_widths(graph: Graph) -> None:
    """Make the constants that are tied to a last layer's width follow it when the model runs."""
    rewrite_widths(graph, find_width_ties(graph))


def find_width_ties(graph: Graph) -> dict[Node, list[WidthTie]]:
    return _Finder(graph).ties()


def rewrite_widths(
    graph: Graph, ties: dict[Node, list[WidthTie]], infer_again: Callable[[Node], object] | None = None
) -> None:
    """Replace the tied constants with sizes that are read when the model runs.

    With `infer_again`, the layers have been changed already, and the new widths are written as constants.
    """

    def visit(node: Node, editor: Editor) -> None:
        builder = SizeBuilder(editor.nodes, node, node.opset)
        sizes = [(tie, _new_size(builder, tie, is_known=infer_again is not None)) for tie in ties.get(node, ())]
        if any(size != tie.old for tie, size in sizes):
            _set_sizes(builder, sizes)
        if infer_again:
            infer_again(node)

    if ties:
        rewrite(graph, visit)


def _new_size(builder: SizeBuilder, tie: WidthTie, is_known: bool) -> Item:
    rest, terms = Fraction(tie.old), list[Item]()
    for _, gauge, share in tie.sections:
        if gauge and not gauge.reader.removed and (value := gauge.reader.inputs[gauge.position]):
            inferred = value.shape[gauge.axis] if is_known and value.shape else None
            width = inferred if isinstance(inferred, int) else builder.real_size(value, gauge.axis)
            terms.append(builder.divided(builder.times(width, share.numerator), share.denominator))
            rest -= gauge.size * share
    return builder.plus(*terms, int(rest))


def _set_sizes(builder: SizeBuilder, sizes: list[tuple[WidthTie, Item]]) -> None:
    node, items = builder.current, [size for _, size in sizes]
    if node.kind == "Split":
        node.attributes = {name: value for name, value in node.attributes.items() if name == "axis"}
        if all(isinstance(size, int) for size in items):
            builder.set_argument("split", 1, [size for size in items if isinstance(size, int)])
        else:
            node.opset = max(node.opset, 13)  # from which the sizes are an input
            builder.set_input(1, builder.vector(items))
        return
    for tie, size in sizes:
        old = node.present_inputs[tie.position]
        if node.kind in ELEMENTWISE:
            number = builder.add("Reshape", builder.vector([size]), builder.vector([1] * (old.rank or 0)))
            builder.set_input(tie.position, builder.add("Cast", number, to=old.dtype))
        else:
            builder.set_item(tie.position, len(listed(old) or ()), tie.item, size)
        if node.kind in ("Expand", "Tile") and (shape := node.output.shape):  # or it may be dropped as needless
            opened = tuple(Symbol() if axis == tie.item else each for axis, each in enumerate(shape))
            node.output.facts = node.output.facts._replace(shape=opened)


def _is_layer(node: Node) -> bool:
    weight = node.input(1) if node.kind in _OUTPUT_AXES else None
    return weight is not None and weight.behind(("Cast", "DequantizeLinear", "Identity", "Transpose")).data is not None


class _Finder:
    """Follows the last layers' widths through a graph.

    axes: the values that have such a width along an axis.
    flattened: those in which one is merged with other axes, and the positions that were picked from them.
    inner: the layers whose width turns out to reach another layer, whose weights fix it.
    """

    def __init__(self, graph: Graph) -> None:
        self.axes: dict[Value, _OutputAxis] = {}
        self.flattened: dict[Value, Section] = {}
        self.inner: set[Node] = set()
        self._ties: dict[Node, list[WidthTie]] = defaultdict(list)
        self._before_a_layer: set[Node] = set()
        for node in reversed(graph.nodes):
            readers = (user for value in node.outputs for user in value.users)
            if _is_layer(node) or (node.kind != "Shape" and not self._before_a_layer.isdisjoint(readers)):
                self._before_a_layer.add(node)
        for node in graph.nodes:
            if node.outputs:
                with suppress(*MALFORMED):
                    self._follow(node)

    def ties(self) -> dict[Node, list[WidthTie]]:
        def can_follow(node: Node, gauge: Gauge | None) -> bool:
            # Reading a value of another block would change what the blocks take and return.
            return gauge is not None and gauge.layer not in self.inner and gauge.reader.stack == node.stack

        found = {
            node: [tie._replace(sections=[s for s in tie.sections if can_follow(node, s.gauge)]) for tie in ties]
            for node, ties in self._ties.items()
        }
        return {node: ties for node, ties in found.items() if any(tie.sections for tie in ties)}

    def _follow(self, node: Node) -> None:
        given = {i: self._gauged(node, i) for i, value in enumerate(node.inputs) if value in self.axes}
        if not self.flattened.keys().isdisjoint(node.inputs):
            self._follow_flattened(node)
        if node.kind in ("Expand", "Tile"):
            self._follow_positions(node)
        if given and node.kind != "Shape":
            results = [] if _is_layer(node) or node.output.shape is None else self._results(node, given)
            self.axes.update((value, axis) for value, axis in zip(node.outputs, results) if axis)
            if node in self._before_a_layer and not any(results):
                self.inner.update(s.gauge.layer for axis in given.values() for s in axis.sections if s.gauge)
        if _is_layer(node):
            self._start(node)

    def _start(self, layer: Node) -> None:
        """Begin to follow a layer's width, if it may be a last layer.

        A last layer's result may be joined to another's, and be split off again before the next layer.
        """
        shape, readers = layer.output.shape, layer.output.readers
        if shape and all(each not in self._before_a_layer or each.kind == "Concat" for each in readers):
            axis = _OUTPUT_AXES[layer.kind] % len(shape)
            if isinstance(size := shape[axis], int):
                self.axes[layer.output] = _OutputAxis(axis, (Section(size, Gauge(layer, 0, axis, size, layer)),))

    def _gauged(self, node: Node, position: int) -> _OutputAxis:
        """The axis of widths in a node's input. If it holds one width alone, that is read here from now on."""
        axis, sections = self.axes[node.inputs[position]]  # type: ignore[index]
        if len(sections) == 1 and (gauge := sections[0].gauge):
            size = sections[0].size
            sections = (Section(size, Gauge(node, position, axis, size, gauge.layer)),)
        return _OutputAxis(axis, sections)

    def _results(self, node: Node, given: dict[int, _OutputAxis]) -> Sequence[_OutputAxis | None]:
        position, source = max(given.items(), key=lambda each: each[1].width)
        before, after = node.inputs[position].shape or (), node.output.shape or ()  # type: ignore[union-attr]
        works_along = node.attributes.get("axis", 0) % len(before) == source.axis
        if node.kind == "Concat" and works_along:
            return [self._concat(node, given, source.axis)]
        if node.kind == "Split" and works_along:
            return self._split(node, source)
        if node.kind == "Slice" and position == 0 and source.axis in (slice_bounds(node) or ()):
            return [self._slice(node, source)]
        if node.kind in ("Reshape", "Flatten") and position == 0:
            return [self._reshape(node, source, before, after)]
        if node.kind == "Transpose":
            order = list(node.attributes.get("perm") or reversed(range(len(before))))
            return [source._replace(axis=order.index(source.axis))]
        if node.kind == "GatherElements" and position == 0 and not works_along:
            return [source]
        # Any other node passes on an axis that keeps its size.
        fitting = [axis for axis, size in enumerate(after) if size == before[source.axis]]
        from_end = source.axis + len(after) - len(before)
        axis = (
            from_end if from_end in fitting else fitting[0] if len(fitting) == 1 and from_end != source.axis else None
        )
        return [] if axis is None else [source._replace(axis=axis)] * len(node.outputs)

    def _concat(self, node: Node, given: dict[int, _OutputAxis], axis: int) -> _OutputAxis | None:
        sections: list[Section] = []
        for position, value in enumerate(node.present_inputs):
            size = value.shape[axis] if value.shape else None
            if not isinstance(size, int):
                return None
            sections += (
                given[position].sections if position in given and given[position].axis == axis else [Section(size)]
            )
        return _OutputAxis(axis, tuple(sections))

    def _split(self, node: Node, source: _OutputAxis) -> list[_OutputAxis | None]:
        sizes = [size for value in node.outputs if value.shape and isinstance(size := value.shape[source.axis], int)]
        if len(sizes) < len(node.outputs):
            return []
        has_sizes = node.argument("split", 1) is not None
        cuts = [0, *accumulate(sizes)]
        sections = _cut(source.sections, cuts, "all" if not has_sizes else None)
        parts = [_between(sections, start, end) for start, end in pairwise(cuts)]
        is_computed = node.input(1) is not None and not node.present_inputs[1].is_constant
        if not is_computed and (has_sizes or len(source.sections) > 1):
            self._ties[node] = [WidthTie(1, index, size, part) for index, (size, part) in enumerate(zip(sizes, parts))]
        return [_OutputAxis(source.axis, part) if part else None for part in parts]

    def _slice(self, node: Node, source: _OutputAxis) -> _OutputAxis | None:
        """Follow the widths through a Slice. All slices of a value together show how its axis is divided."""
        total, bounds = source.width, slice_bounds(node) or {}
        readers = [reader for reader in node.present_inputs[0].readers if reader.kind == "Slice"]
        spans = [span for reader in readers if (span := (slice_bounds(reader) or {}).get(source.axis))]
        if not all(isinstance(start, int) and isinstance(end, int) and step == 1 for start, end, step in spans):
            return None
        places = [place for span in spans for place in span[:2]]
        # A bound that is open, or counted from the end, shows which piece grows.
        growing = "first" if min(places) < 0 else "last" if max(places) > total else None
        sections = _cut(source.sections, [place % total if place < 0 else place for place in places], growing)
        start, end, _ = bounds[source.axis]
        for position, place in ((1, start), (2, end)):
            if 0 < place <= total and node.input(position) and node.present_inputs[position].is_constant:
                index = list(bounds).index(source.axis)
                self._ties[node].append(WidthTie(position, index, place, _between(sections, 0, place)))
        part = _between(sections, *slice(start, end).indices(total)[:2])
        return _OutputAxis(source.axis, part) if part else None

    def _reshape(self, node: Node, source: _OutputAxis, before: Shape, after: Shape) -> _OutputAxis | None:
        width, target = source.width, listed(node.input(1)) or [-1] * len(after)
        layer = next((section.gauge.layer for section in source.sections[::-1] if section.gauge), None)
        if layer is None or len(target) != len(after):
            return None
        whole = Section(width, Gauge(node, 0, source.axis, width, layer))
        # Beside a -1, a 1 is more likely an added axis than a linear layer's width.
        constants = {} if width == 1 and -1 in target and layer.kind != "Conv" else _constant_items(node.input(1))

        def tied(axis: int) -> Section:
            section = Section(constants[axis], whole.gauge, Fraction(constants[axis], width))
            self._ties[node].append(WidthTie(1, axis, section.size, [section]))
            return section

        axes = _axes_that_hold(before, source.axis, after, constants)
        if axes and len(axes) == 1:
            if axes[0] in constants:
                tied(axes[0])
            return source._replace(axis=axes[0])
        # Of anchors times classes, the classes are the larger number, unless the anchors are left to -1 or merged.
        factors, last = [axis for axis in axes if axis in constants], len(after) - 1
        has_rest = any(target[axis] == -1 for axis in axes)
        if not axes and source.axis == len(before) - 1 and last in constants and width % constants[last] == 0:
            factors, has_rest = [last], True
        if factors:
            axis = max(factors, key=lambda each: (constants[each], each))
            if has_rest and (layer.kind != "Conv" or constants[axis] in (_BOX, _LANDMARKS)):
                return None
            return _OutputAxis(axis, (tied(axis),))
        if merged := [axis for axis, size in constants.items() if size > width and size % width == 0]:
            tied(merged[-1])
        if source.axis == len(before) - 1:
            self.flattened[node.output] = whole
        return None

    def _follow_flattened(self, node: Node) -> None:
        """Follow a width that is merged with other axes.

        The best of all boxes times classes is found in one vector, and `index % classes` gives its class.
        """
        section = next(self.flattened[value] for value in node.present_inputs if value in self.flattened)
        if node.kind in ("TopK", "ArgMax") or node.kind in ELEMENTWISE or node.kind in VIEWS:
            self.flattened.update(dict.fromkeys(node.outputs[-1:], section))
        is_on_positions = node.kind in ("Div", "Mod", "Mul") and self._comes_from_a_search(node.present_inputs[0])
        if is_on_positions and _constant_items(node.input(1)) == {0: section.size}:
            self._ties[node].append(WidthTie(1, 0, section.size, [section]))

    def _comes_from_a_search(self, value: Value) -> bool:
        while value in self.flattened and value.producer and value.producer.kind not in ("TopK", "ArgMax"):
            value = next((each for each in value.producer.present_inputs if each in self.flattened), Value(""))
        return value in self.flattened

    def _follow_positions(self, node: Node) -> None:
        """Tie the width to which positions are repeated before they gather whole rows."""
        reader = node.output.only_user
        if reader is None or reader.kind != "GatherElements" or reader.inputs[0] not in self.axes:
            return
        (axis, sections), sizes = self._gauged(reader, 0), listed(node.input(1))
        width, rank = sum(section.size for section in sections), node.output.rank
        if sizes and len(sizes) == rank and axis != reader.attributes.get("axis", 0) % rank:
            self._ties[node].append(WidthTie(1, axis, width, sections))


def _constant_items(vector: Value | None) -> dict[int, int]:
    """By position, the positive items of a vector of sizes that the graph does not read from a tensor."""

    def items(value: Value, depth: int) -> np.ndarray | None:
        node, contents = value.producer, contents_of(value)
        if node is None or contents is None:
            return contents
        results = symbols.evaluate(node, partial(items, depth=depth - 1)) if depth and node.kind != "Shape" else None
        return results[node.outputs.index(value)] if results else np.full(contents.shape, Symbol())

    found = None if vector is None else items(vector, _DEEPEST_ARITHMETIC)
    return {} if found is None else {i: n for i, n in enumerate(found.flat) if isinstance(n, int) and n > 0}


def _axes_that_hold(before: Shape, axis: int, after: Shape, constants: Container[int]) -> Sequence[int]:
    """The neighbouring axes of a Reshape's result that the source's `axis` is divided into, if it is kept apart."""
    runs = [range(start, end) for start, end in combinations(range(len(after) + 1), 2)]
    runs = [run for run in runs if product(after[run.start : run.stop]) == before[axis]]
    runs = [run for run in runs if run.start or not axis or before[axis] != 1]  # that 1 is the batch

    def lines_up(run: range) -> bool:
        sides = ((before[:axis], after[: run.start]), (before[axis + 1 :], after[run.stop :]))
        return any(quotient(product(mine), product(theirs)) == 1 for mine, theirs in sides)

    # Where sizes are open, inference may not know that the axes around it are the same.
    is_open = not all(isinstance(size, int) for size in (*before, *after))
    fitting = [run for run in runs if lines_up(run)] or [run for run in runs if is_open and run.start == axis]
    return min(fitting, key=lambda run: (len(run), run.start in constants, abs(run.start - axis)), default=range(0))


def _cut(sections: Sequence[Section], cuts: Iterable[int], growing: str | None) -> list[Section]:
    """Divide sections at these places. `growing` says which pieces of one grow with it: "first", "last" or "all"."""
    pieces, start, places = [], 0, sorted(set(cuts))
    for section in sections:
        end = start + section.size
        sizes = [b - a for a, b in pairwise([start, *(place for place in places if start < place < end), end])]
        if growing == "all" or (growing is None and len(set(sizes)) == 1 and sizes[0] > _BOX):
            pieces += [Section(size, section.gauge, section.share * Fraction(size, section.size)) for size in sizes]
        else:  # the classes come after a box and its score, or else are the largest piece
            is_last = growing == "last" or max(sizes[:-1], default=0) <= _BOX + 1
            grown = 0 if growing == "first" else len(sizes) - 1 if is_last else sizes.index(max(sizes))
            pieces += [section._replace(size=size) if i == grown else Section(size) for i, size in enumerate(sizes)]
        start = end
    return pieces


def _between(sections: Sequence[Section], start: int, end: int) -> tuple[Section, ...]:
    ends = accumulate(section.size for section in sections)
    return tuple(section for section, place in zip(sections, ends) if start < place <= end)
