"""Finds the constants that an exporter took from its example's sizes, and the input axes that they are tied to.

A file does not say where a constant came from. `x[:, :30]` may be the model's own 30, or the example's length. Where a
constant could well be either, it counts as tied, because refusing a size is better than a wrong result.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.ir import Graph, Node, Origin, Value
from onnx_mps.ir.facts import Declared, Shape
from onnx_mps.ir.operators import AxisRule
from onnx_mps.ir.sizes import product, quotient
from onnx_mps.ops.helpers.shapes import slice_bounds
from onnx_mps.sizes.axes import alignment
from onnx_mps.sizes.counts import ExampleCounts
from onnx_mps.sizes.dependence import NO_AXES, Axes, Dependence, union
from onnx_mps.sizes.example import MALFORMED, ExampleSizes

# Up to this, a position, a window or a number of parts is small enough to be the model's own.
_FEW = 4


class BakedAxes:
    """The input axes that a graph's constants are tied to, each with the first node that shows it.

    exact: the axes that must keep their size.
    periodic: those whose size may change by multiples of `stride`, since padding was fitted to their remainder.
    factors: those by whose very size a node multiplies or divides. Opening a batch cannot mend that.
    """

    def __init__(self, graph: Graph, example: ExampleSizes, dependence: Dependence) -> None:
        self.example, self.dependence = example, dependence
        self.counts = ExampleCounts(graph, example, dependence)
        self.exact: dict[Declared, Node] = {}
        self.periodic: dict[Declared, Node] = {}
        self.factors: dict[Declared, Node] = {}
        self.strides: dict[Value, int] = {}
        # The convolutions that are still to come.
        self.convolutions = sum(node.axis_rule == "windows" for node in graph.walk())
        self.has_convolutions = self.convolutions > 0
        for node in graph.walk():
            self.convolutions -= node.axis_rule == "windows"
            if node.inputs and node.outputs:
                with suppress(*MALFORMED):
                    self._follow_stride(node)
                    _tie(self.exact, union(self._ties(node)), node)
            for value in node.outputs:
                self.counts.note(value)
        self.stride = math.lcm(*self.strides.values())
        self._tie_constant_results(graph)

    def numbers(self, value: Value | None) -> np.ndarray | None:
        """The contents of a value that the inputs have no part in."""
        is_fixed = value is not None and not self.dependence.of_contents(value)
        return self.example.value(value).constant if value and is_fixed else None

    def argument(self, node: Node, name: str, position: int) -> Any:
        numbers = self.numbers(node.input(position))
        return node.attributes.get(name) if numbers is None else numbers.tolist()

    def _follow_stride(self, node: Node) -> None:
        """Note how many of the input's places one place of the node's results stands for."""
        steps = self.argument(node, "steps", 4) if node.kind == "Slice" else node.attributes.get("strides")
        before = [self.strides[value] for value in node.inputs if value in self.strides]
        stride = math.lcm(*before) * max(math.lcm(*steps or ()), 1) * node.attributes.get("blocksize", 1)
        if stride > 1:
            is_growing = node.op in ("ConvTranspose", "DepthToSpace")
            self.strides.update(dict.fromkeys(node.outputs, math.lcm(*before) if is_growing else min(stride, 2**40)))

    def _ties(self, node: Node) -> Iterator[Axes]:
        for number, tolerance in self.counts.operands(node):
            yield (axes := self.counts.axes_of_number(node, number, tolerance))
            if node.op in ("Mul", "Div") and number > 2:
                same = [axis for axis in axes if math.isclose(axis.number, number, rel_tol=tolerance)]
                _tie(self.factors, same, node)
        yield self.counts.axes_of_a_one(node)
        first = node.inputs[0]
        if node.axis_rule in ("expand", "tile", "one_hot", "resize") and first:
            yield from self._spreads_to_a_count(node, first)
        if not any(self.dependence.of_shape(value) for value in node.present_inputs) and not node.subgraphs:
            if len(node.inputs) > 1 and any(value.is_constant and value.shape for value in node.present_inputs):
                yield from self._meets_a_fixed_size(node)
            return
        if first and self._may_pool_a_picture(node, first):
            yield self.dependence.of_axes(first)[1]
        if rule := _RULES.get(node.axis_rule):
            shape = first and self.example.shape(first)
            if first and shape is not None:
                yield from rule(self, node, shape, self.dependence.of_axes(first))
        elif node.kind == "Loop":
            yield from self._counts_steps(node)
        elif len(node.inputs) > 1:
            yield from self._meets_a_fixed_size(node)

    def _may_pool_a_picture(self, node: Node, source: Value) -> bool:
        """Whether a pool along one axis may stand for an adaptive one over both axes of a picture without a batch.

        The TorchScript exporter leaves the rows out, and pools the columns to the number of rows that was asked for.
        That is right only for a square result, and only for the example's number of rows.
        """
        if node.op not in ("AveragePool", "MaxPool", "GlobalAveragePool"):
            return False
        before, after = (self.example.shape(value) or () for value in (source, node.outputs[0]))
        is_square = len(before) == len(after) == 3 and after[1] == after[2]
        return is_square and (node.op == "GlobalAveragePool" or _was_adaptive(node))

    def _meets_a_fixed_size(self, node: Node) -> Iterator[Axes]:
        """Tie the axes along which a node combines its input with a table, such as one of positions.

        A product's inner axis is left to fail, since its layer may be replaced.
        """
        aligned = alignment(node, lambda value: self.example.value(value).rank)
        if aligned is None:
            return
        open_axes: dict[object, Axes] = {}
        stored: dict[object, int] = {}
        computed = set()
        for position, labels in aligned.operands.items():
            value = node.inputs[position]
            assert value
            is_constant = self.dependence.is_measure(value)
            for label, size, axes in zip(labels, self.example.shape(value) or (), self.dependence.of_axes(value)):
                if axes:
                    open_axes[label] = open_axes.get(label, NO_AXES) | axes
                elif isinstance(size, int) and (is_constant or (size == 1 and aligned.broadcasts)):
                    stored[label] = max(size, stored.get(label, 0))
                elif isinstance(size, int):
                    computed.add(label)
        for label in aligned.result:
            axes, length = open_axes.get(label, NO_AXES), stored.get(label)
            if label in computed or (length is not None and (length != 1 or not aligned.broadcasts)):
                yield axes
            elif length == 1:  # it may be a table for an example of one token
                yield frozenset(axis for axis in axes if axis.number == 1 and not self.dependence.is_first(axis))
            if length and not axes and label not in computed and aligned.broadcasts:  # as in `mean * arange(n)`
                yield self.counts.axes_of_size(length)
        # Constants that are joined to an open axis fill it up to some length.
        parts = {label for labels in aligned.operands.values() for label in labels} - set(aligned.result)
        if not aligned.broadcasts and any(stored.get(label, 0) > 1 for label in parts):
            yield union(open_axes.get(label, NO_AXES) for label in parts)

    def _counts_steps(self, loop: Node) -> Iterator[Axes]:
        steps = self.numbers(loop.input(0))
        read = [value for node in (loop, *loop.subgraphs["body"].walk()) for value in node.present_inputs]
        for value in read if steps is not None and steps.size == 1 and steps.item() > 1 else ():
            sizes = zip(self.example.shape(value) or (), self.dependence.of_axes(value))
            yield from (axes for size, axes in sizes if size == steps)

    def _spreads_to_a_count(self, node: Node, source: Value) -> Iterator[Axes]:
        """Tie the axes whose size a value is repeated to, as a mean is that is spread over the example's length."""
        before, after = (self.example.shape(value) or () for value in (source, node.output))
        if node.op in ("Tile", "OneHot") and (counts := self.numbers(node.input(1))) is not None:
            yield from (self.counts.axes_of_size(int(count)) for count in counts.flat)
            if node.op == "Tile":  # it may repeat an axis until that has some length
                yield from (axes for axes, count in zip(self.dependence.of_axes(source), counts.flat) if count > 1)
        for own, size, axes in zip(
            (*before[::-1], *[1] * len(after)), after[::-1], self.dependence.of_axes(node.output)[::-1]
        ):
            if isinstance(size, int) and size != own and not axes:
                yield self.counts.axes_of_size(size)

    def _tie_constant_results(self, graph: Graph) -> None:
        """A result that the inputs have no part in, such as a detector's prior boxes, was made for their sizes."""
        declared = union(map(self.dependence.of_shape, graph.inputs))
        for value in graph.outputs:
            if self.dependence.is_measure(value) and not self.dependence.of_contents(value):
                name = Origin("", "Constant", value.name)
                _tie(self.exact, declared, value.producer or Node("Constant", [], [], {}, "", 1, [name]))


def _tie(ties: dict[Declared, Node], axes: Iterable[Declared], node: Node) -> None:
    for axis in axes:
        if not axis.is_vouched:
            ties.setdefault(axis, node)


def _is_near_an_end(position: int, size: int) -> bool:
    """Whether a position is so close to an end, like a class token's, that it is no plain fraction of the size."""
    distance = abs(position)
    if distance <= 1:
        return position == 0 or size >= (8 if position == 1 else 4)
    return distance <= _FEW and distance < size // 8


def _slice(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    bounds = slice_bounds(baked.example.node(node)) or {}
    starts, ends = (
        (baked.dependence.of_items(value) if value else None) or [None] * len(bounds)
        for value in (node.input(1), node.input(2))
    )
    source = node.present_inputs[0].producer
    is_padded = source is not None and source.axis_rule in ("pad", "windows")
    unpadded = (source and is_padded and baked.example.shape(source.present_inputs[0])) or shape
    for (axis, (start, end, step)), start_moves, end_moves in zip(bounds.items(), starts, ends):
        size = shape[axis]
        if not axes[axis] or not isinstance(size, int):
            continue
        step = abs(step) if isinstance(step, int) else 1
        # A negative end takes off a convolution's padding, and then so does the start.
        before = unpadded[axis] if len(unpadded) == len(shape) else size
        trims = isinstance(end, int) and isinstance(before, int) and before - size <= end < 0
        is_tied = step > 2
        if isinstance(start, int) and start_moves is None and not trims and abs(start) <= size:
            is_tied |= not (_is_near_an_end(start, size) or 0 <= start < step)
        if isinstance(end, int) and end_moves is None and not trims and end >= -size:
            # An end beyond the size is the model's own limit, unless it is the size of the input.
            is_within = end <= size or any(end == each.number for each in axes[axis])
            is_tied |= is_within and not _is_near_an_end(end, size)
        if is_tied:
            yield axes[axis]


def _reshape(baked: BakedAxes, node: Node, before: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axes that a Reshape's constants cover.

    An axis stays open if the target copies it, computes a size from it, or leaves it to -1.

    So `[1, C, H, W]` to `[1, C, -1]` leaves H and W open, and to `[-1, 49 * C]` it does not: there another H would only
    change the number of rows.
    """
    target, after, dependence = node.input(1), baked.example.shape(node.output), baked.dependence
    sizes, moving = baked.example.listed(target), dependence.of_items(target) if target else None
    if target is None or after is None or sizes is None or moving is None:
        return
    computed = [each for each in moving if each is not None]
    if computed and not dependence.is_measure(target):
        return  # the caller or the data decides the sizes
    constants = [size for size, moves in zip(sizes, moving) if moves is None]
    fixed = [size for size, mine in zip(before, axes) if not mine]
    for axis, mine in enumerate(axes):
        is_copied = sizes[axis : axis + 1] == [0] and not node.attributes.get("allowzero")
        # As in `x.reshape(-1, n)`, where `n` happens to divide the other axes.
        named = [each.number for each in mine if each.number > 1 and not dependence.is_first(each)]
        is_named = any(constants.count(number) > fixed.count(number) for number in named)
        if not is_copied and (is_named or not (-1 in sizes and _takes_axis(before, axis, after, sizes.index(-1)))):
            yield mine - dependence.with_twins(union(computed))


def _takes_axis(before: Shape, axis: int, after: Shape, rest: int) -> bool:
    """Whether the target's axis `rest` holds the outermost part of the source's `axis`, as when audio is framed."""
    starts_within = quotient(product(before[:axis]), product(after[:rest])) is not None
    inner, later = product(before[axis:]), product(after[rest + 1 :])
    # With sizes that are not known to be equal, the other end may show it.
    if not starts_within and quotient(product(before), product(after)) is None:
        starts_within = rest == len(after) - 1 or product(before[axis + 1 :]) == later
    if before[axis] == 1:
        return starts_within and quotient(inner, later) is not None
    # Of only a few frames, the width may be the one that was computed.
    frames = quotient(inner, later) if quotient(product(before[axis + 1 :]), later) is None else None
    return starts_within and quotient(later, inner) is None and not (isinstance(frames, int) and frames <= _FEW)


def _gather(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    axis, indices = node.attributes.get("axis", node.attributes.get("gather_axis", 0)), node.present_inputs[1]
    size, numbers = shape[axis], baked.numbers(indices)
    if numbers is not None and numbers.size and isinstance(size, int):
        picks_few = all(_is_near_an_end(int(n), size) for n in (numbers.min(), numbers.max())) and (
            numbers.ndim == 0 or numbers.size < size - 1  # every other one of two is a list of one
        )
        yield NO_AXES if picks_few else axes[axis]
    elif indices.data:
        yield axes[axis]
    if node.op == "GatherElements":
        others = zip(axes, baked.dependence.of_axes(indices))
        yield from (mine for i, (mine, theirs) in enumerate(others) if i != axis % len(shape) and not theirs)


def _index(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axes that a node indexes by positions which do not grow with them."""
    indices = node.present_inputs[1]
    # `index_fill` and its kin spread their positions over the other axes.
    spreading = indices.producer if node.op == "ScatterElements" else None
    if spreading and spreading.kind == "Expand" and (fixed := baked.numbers(spreading.input(0))) is not None:
        axis = node.attributes.get("axis", 0)
        if not isinstance(size := shape[axis], int) or not all(_is_near_an_end(int(n), size) for n in fixed.flat):
            yield axes[axis]
    depth = (baked.example.shape(indices) or (None,))[-1] if node.op.endswith("ND") else len(shape)
    moving = baked.dependence.with_twins(baked.dependence.of_shape(indices) | baked.dependence.of_contents(indices))
    numbers = baked.numbers(indices)
    for axis, size in enumerate(shape[:depth] if isinstance(depth, int) else shape):
        if numbers is not None and numbers.size and node.op.endswith("ND") and isinstance(size, int) and size > 1:
            column = numbers[..., axis]
            if all(_is_near_an_end(int(n), size) for n in (column.min(), column.max())):
                continue
        if baked.dependence.is_measure(indices) or size == 1:
            yield axes[axis] - moving


def _split(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axis that a node splits by constants.

    Even equal parts are tied: the dynamo exporter writes `x.split(4)` so if the example's parts come out equal.
    """
    axis, sizes = node.attributes.get("axis", 0), node.input(1)
    is_computed = baked.numbers(sizes) is None if sizes else node.op == "SplitToSequence"
    if not is_computed:
        yield axes[axis]


def _squeeze(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    named = baked.argument(node, "axes", 1)
    yield from (axes[axis] for axis in np.ravel(named or ()).astype(int))


def _takes_a_share(name: str, default_axis: int) -> Callable[..., Iterator[Axes]]:
    """A rule for an argument that counts along an axis, such as the `k` of TopK. Only a few of many are open."""

    def rule(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
        axis = node.attributes.get("axis", default_axis)
        size = shape[axis]
        for count in np.ravel(baked.argument(node, name, 1) or ()).tolist():
            if isinstance(size, int) and abs(count) >= max(min(size // _FEW, _FEW + 2), 1 if size < _FEW else 2):
                yield union(axes[-2:]) if node.op == "Trilu" else axes[axis]

    return rule


def _pool(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axes whose size a pool's window may come from.

    Adaptive pooling is exported as windows that tile the example. Small ones are the model's own, but for 1.
    """
    get = node.attributes.get
    kernel = () if get("channels_last") or node.op.startswith("Nhwc") else get("kernel_shape", ())
    if any(get("pads", ())):
        yield from _window(baked, node, shape, axes)
        return
    # The dynamo exporter adds a batch axis to a tensor that has none, and keeps no sign that its pool was adaptive.
    source = node.present_inputs[0].producer
    is_unbatched = (
        source is not None and source.op == "Unsqueeze" and np.ravel(baked.argument(source, "axes", 1)).tolist() == [0]
    )
    if is_unbatched and len(kernel) > 1 and list(kernel) == list(get("strides", ())):
        yield from axes[-len(kernel) :]
    if _may_have_been_adaptive(baked, node, shape):
        yield from axes[2:]
    for size, mine, width, stride in zip(
        shape[::-1], axes[::-1], kernel[::-1], (get("strides") or [1] * len(kernel))[::-1]
    ):
        # The last pool of a network may well cover what is left of a small picture.
        is_last = node.inputs[0] in baked.strides and (width, stride) in ((2, 2), (3, 2))
        is_whole = size == width > 1 and not is_last
        most = 7 if width > _FEW else 0 if node.inputs[0] in baked.strides else 3 if width > 2 else 2
        leaves_few = isinstance(size, int) and width == stride > 1 and size // width <= most
        if is_whole or leaves_few or set(kernel) == {stride} == {1} or _was_adaptive(node):
            yield mine
        if leaves_few and not is_whole and len(set(kernel) - {1}) > 1:  # each side of the window has its own size
            yield from axes[2:]


def _may_have_been_adaptive(baked: BakedAxes, pool: Node, shape: Shape) -> bool:
    """Whether a pool tiles the example, in a file of the dynamo exporter that has no record of its code.

    Only the pools that a convolutional network has between its layers are then taken for plain ones.
    """
    kernel, strides = (list(pool.attributes.get(name, ())) for name in ("kernel_shape", "strides"))
    is_recorded = any(text.startswith('File "') or re.search("(Avg|Max)Pool", text) for text in _notes(pool))
    is_stripped = pool.origins[0].name.startswith("node_") and not is_recorded
    tiles = kernel == strides and all(isinstance(n, int) and n % k == 0 for n, k in zip(shape[2:], kernel))
    if pool.op == "AveragePool":
        return is_stripped and tiles and not (set(kernel) <= {1, 2} and baked.convolutions)
    return is_stripped and tiles and bool(kernel) and not (len(set(kernel) - {1}) == 1 and baked.has_convolutions)


def _was_adaptive(pool: Node) -> bool:
    """Whether the exporter's record of the pool's module or line of code says so, or the attributes that it wrote."""
    name, notes = pool.origins[0].name, _notes(pool)
    if any(re.search(r"(?i)adaptive_?(avg|max)?_?pool", text) for text in (name, *notes)):
        return True
    # The dynamo exporter records only the lines of `forward`, which do not say what a helper function has called.
    lines = [text for text in notes if text.startswith('File "')]
    if lines and not any(re.search(r"(?i)(avg|max)_?pool", text) for text in lines):
        return list(pool.attributes.get("kernel_shape", ())) == list(pool.attributes.get("strides", ()))
    # The TorchScript exporter gives every other pool `pads`, and from opset 10 on `ceil_mode`.
    if pool.source is None or not re.fullmatch(r"(/.*)?(Average|Max)Pool(_\d+)?", name):
        return False
    written = set(pool.source.attributes) - {"kernel_shape", "strides"}
    return not written if pool.op == "AveragePool" else written == {"pads"} and pool.source.opset >= 10


def _notes(node: Node) -> list[str]:
    return [entry.value for entry in node.source.proto.metadata_props] if node.source else []


def _window(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axes whose size a window's padding may come from.

    More padding behind than before was computed from the example's size, unless it only keeps that size.

    A strided window then has TensorFlow's "same" padding. Optimisers also merge a Pad into the window that reads it.
    """
    if node.op == "ConvTranspose":
        yield from _fixes_its_result(baked, node, shape, axes)
        return
    pads = node.attributes.get("pads") or ()
    for axis, before, behind in zip(range(2, len(shape)), pads, pads[len(pads) // 2 :]):
        reach, stride = _reach_and_stride(node, axis - len(shape))
        if behind > before and before + behind > reach:
            yield axes[axis]
        elif behind > before and stride > 1:
            _tie(baked.periodic, axes[axis], node)


def _pad(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axes whose size a Pad's amounts may come from.

    Padding is the model's own if a window needs it. Any other may fill the example up to some size or multiple.
    """
    pads = baked.argument(node, "pads", 1)
    padded = baked.argument(node, "axes", 3) or range(len(shape))
    if not isinstance(pads, list | tuple) or len(pads) != 2 * len(padded) or any(abs(n) > len(shape) for n in padded):
        return
    amounts = {axis % len(shape): pair for axis, pair in zip(padded, zip(pads, pads[len(padded) :]))}
    # Padding that came out as zero for the example may be on either of the last two axes.
    padded = [axis for axis, pair in amounts.items() if any(pair)] or range(len(shape))[-2:]
    window = _window_after(node)
    if window and (window.op == "STFT" or (window.op == "AveragePool" and not any(pads))):
        return
    for axis in padded:
        before, behind = amounts.get(axis, (0, 0))
        reach, stride = _reach_and_stride(window, axis - len(shape))
        if 0 < before <= reach and (behind <= before or (stride == 1 and before + behind == reach)):
            continue
        if stride == 1 and (before, behind, reach) == (0, 1, 1):
            continue
        # A U-Net pads what it has scaled up again, to make up for an odd size on the way down.
        is_rejoined = node.output in baked.strides and max(before, behind) <= 1 and not window and _is_joined(node)
        if is_rejoined or (stride > 1 and 0 <= before + behind <= reach):
            _tie(baked.periodic, union(axes[axis:]) if axes[axis] else (), node)
        elif axes[axis]:
            # The other side of a picture may have needed no padding.
            yield union(axes[min(axis, 2) if len(shape) > 3 else axis :])


def _is_joined(node: Node) -> bool:
    reader = node.output.only_user
    return reader is not None and reader.kind == "Concat" and reader.attributes.get("axis") == 1


def _window_after(pad: Node) -> Node | None:
    """The convolution, pool or STFT that reads a Pad's result, perhaps through views or quantisation."""
    reader = pad.output.only_user
    while reader and (reader.kind in VIEWS or reader.op in ("Cast", "QuantizeLinear", "DequantizeLinear")):
        reader = reader.output.only_user
    readers = [reader] if reader else pad.output.readers
    return next((each for each in readers if each.axis_rule in ("windows", "pool") or each.op == "STFT"), None)


def _reach_and_stride(window: Node | None, axis_from_end: int) -> tuple[int, int]:
    """The distance from a window's first place to its last, and its stride."""
    if window is None:
        return 0, 1
    get, weight = window.attributes.get, window.input(1)
    kernel: Any = get("kernel_shape") or ((weight.shape or ())[2:] if weight else ())
    width, dilation, stride = (
        each[axis_from_end] if len(each) >= -axis_from_end else 1
        for each in (kernel, get("dilations") or (), get("strides") or ())
    )
    return ((width - 1) * dilation if isinstance(width, int) else 0), stride


def _resize(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the axes that are resized to a fixed size, or by a scale that is no round number."""
    yield from _fixes_its_result(baked, node, shape, axes)
    scales = baked.argument(node, "scales", 2 if node.op == "Resize" and node.opset > 10 else 1) or ()
    for mine, scale in zip(axes[::-1], scales[::-1]):
        if scale > 0 and not any(math.isclose(4 * each, round(4 * each), rel_tol=1e-6) for each in (scale, 1 / scale)):
            yield mine


def _fixes_its_result(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterable[Axes]:
    """Tie the axes whose size in the result no longer follows the source's, as after an Expand."""
    result = baked.example.shape(node.output) or ()
    triples = list(zip(result[::-1], baked.dependence.of_axes(node.output)[::-1], axes[::-1]))
    if node.axis_rule not in ("expand", "resize"):
        del triples[-2:-1]  # the channels
    return [mine for size, theirs, mine in triples if isinstance(size, int) and not theirs]


def _recurrent(baked: BakedAxes, node: Node, shape: Shape, axes: list[Axes]) -> Iterator[Axes]:
    """Tie the time and the batch of a recurrent layer whose lengths or first states are constants."""
    time = node.attributes.get("layout", 0)
    if len(shape) == 3:
        lengths, *states = (node.input(position) for position in (4, 5, 6))
        yield axes[time] if baked.numbers(lengths) is not None else NO_AXES
        yield from (axes[1 - time] for value in (lengths, *states) if value and not baked.dependence.of_shape(value))


_RULES: dict[AxisRule | None, Callable[..., Iterable[Axes]]] = {
    "expand": _fixes_its_result,
    "fourier": _takes_a_share("dft_length", -2),
    "gather": _gather,
    "gather_elements": _gather,
    "gather_nd": _index,
    "matrices": _takes_a_share("k", -1),
    "pad": _pad,
    "pool": _pool,
    "recurrent": _recurrent,
    "resampled": _fixes_its_result,
    "reshape": _reshape,
    "resize": _resize,
    "scatter_elements": _index,
    "scatter_nd": _index,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "top_k": _takes_a_share("k", -1),
    "unpool": _fixes_its_result,
    "windows": _window,
}
