"""Rules for the types, ranks and shapes of results, which operators name where they are registered.

Most operators outside the standard have no schema to say these. The rules of standard operators mend onnx's inference,
where it is wrong or forgets which sizes are equal. Each rule holds whenever the node runs at all.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from onnx_mps.ir.facts import Shape, Shapes, Symbol, unknown_sizes
from onnx_mps.ir.graph import COMPUTED, Node, Value
from onnx_mps.ir.operators import Attributes, FactRule, ShapeRule
from onnx_mps.ir.sizes import (
    SMALL,
    Size,
    broadcast,
    broadcast_shapes,
    contents_of,
    is_size,
    is_zero_whenever,
    product,
    quotient,
)

ALL_THE_WAY = 2**62  # exporters write the limits of int64 for a Slice without an end
# A letter, or for an axis under "..." its position from the end of those.
Labels = tuple[str | int, ...]
InputFacts = Sequence[int | None]


def like(*positions: int) -> FactRule:
    """A rule under which each output has the type, or the rank, of the input at its entry of `positions`."""
    return lambda facts, attributes: [facts[position] if position < len(facts) else None for position in positions]


def always(*values: int) -> FactRule:
    return lambda facts, attributes: values


def broadcast_rank(*positions: int) -> FactRule:
    def rule(ranks: InputFacts, attributes: Attributes) -> InputFacts:
        known = [rank for rank in like(*positions)(ranks, attributes) if rank is not None]
        return [max(known) if len(known) == len(positions) else None]

    return rule


def product_rank(ranks: InputFacts, attributes: Attributes) -> InputFacts:
    """The rank of the matrix product of the first two inputs. A vector's axis is summed away."""
    a, b = like(0, 1)(ranks, attributes)
    return [None if a is None or b is None else max(a, b) - (min(a, b) == 1)]


def first_shape(node: Node, x: Shape | None, *_: Shape | None) -> Shapes:
    """The rule for a result that has the shape of the first input."""
    return [x]


def keeping(count: int) -> ShapeRule:
    """The rule for a result that has the first input's rank, and its first `count` sizes."""
    return lambda node, x, *_: [tuple(n if axis < count else Symbol() for axis, n in enumerate(x))]


def _refinement(refine: Callable[..., Shape | None]) -> ShapeRule:
    """Make a rule of a function that needs the shape of every input, and gives None to leave what onnx inferred."""

    def rule(node: Node, *shapes: Shape | None) -> Shapes:
        is_known = node.inputs and all(value.shape is not None for value in node.present_inputs)
        shape = refine(node, *shapes) if is_known else None
        return [] if shape is None else [shape]

    return rule


def squeezed_shape(node: Node, x: Shape | None, *_: Shape | None) -> Shapes:
    """The rule of Squeeze. An empty list of axes means every axis of size 1, where onnx takes it for none."""
    if node.argument("axes", 1) not in ([], ()):
        return []
    return [tuple(n for n in x if n != 1) if x is not None and all(isinstance(n, int) for n in x) else None]


def listed(value: Value | None) -> list[Any] | None:
    """The items of a vector of shape arithmetic, with a new symbol for each that is unknown."""
    if value is None or value.shape is None or len(value.shape) != 1:
        return None
    contents, length = contents_of(value), value.shape[0]
    if isinstance(length, Symbol) or length > SMALL:
        return None
    return [Symbol() for _ in range(length)] if contents is None else list(contents)


def intended_shape(reshape: Node) -> Shape:
    """What a Reshape gives unless a size that it is told at run time is 0. Only for recognising a pattern."""
    inferred = reshape.output.shape or ()
    asked = listed(reshape.input(1)) or inferred
    return tuple(n if is_size(n) else size for n, size in zip(asked, inferred))


def requested_shape(node: Node, source: Shape | None, *_: Shape | None) -> Shapes:
    """The shape that a Reshape, Expand or ConstantOfShape is asked for.

    onnx gives up on a shape input that is only partly constant.
    """
    sizes = listed(node.input(node.op != "ConstantOfShape"))
    if sizes is None:
        return [None]
    if node.op == "Reshape":
        return [_reshaped(source, sizes, bool(node.attributes.get("allowzero")))]
    shape = tuple(Symbol() if isinstance(n, int) and n < 0 else n for n in sizes)
    if node.op == "Expand":
        return [None if source is None else broadcast_shapes(source, shape)]
    return [shape]


def _reshaped(source: Shape | None, sizes: list[Any], allow_zero: bool) -> Shape:
    def resolved(axis: int, size: Size) -> Size:
        """A 0 copies the source's size and a -1 takes the rest, even when they are only known at run time."""
        copied = source[axis] if source is not None and axis < len(source) else None
        if not isinstance(size, Symbol):
            return size if size or allow_zero else Symbol() if copied is None else copied
        if not is_size(size):
            return Symbol()
        if allow_zero or (source is not None and (copied is None or is_zero_whenever(copied, size))):
            return size
        # An empty source needs a 0 that stays one. (With a second empty axis, that could be the other.)
        stays_empty = source is not None and -1 not in sizes and is_zero_whenever(product(source), size)
        return size if stays_empty else Symbol()

    sizes = [resolved(axis, size) for axis, size in enumerate(sizes)]
    known = [n for n in sizes if isinstance(n, Symbol) or n >= 0]
    rest = quotient(product(source), product(known)) if source is not None and len(known) == len(sizes) - 1 else None
    return tuple(n if isinstance(n, Symbol) or n >= 0 else Symbol() if rest is None else rest for n in sizes)


@_refinement
def range_shape(node: Node, *_: Shape) -> Shape | None:
    """The shape of a Range that counts from 0 up to a size, which is that size."""
    known = [contents_of(value) for value in node.present_inputs]
    numbers = [contents.item() for contents in known if contents is not None and contents.size == 1]
    return (numbers[1],) if numbers[::2] == [0, 1] and is_size(numbers[1]) else None


def slice_bounds(node: Node) -> dict[int, tuple[Any, Any, Any]] | None:
    """By axis, the start, end and step of a Slice, as ints or symbols. None if the axes are unknown."""
    starts, ends, axes, steps = (
        listed(node.input(index)) if node.input(index) else node.attributes.get(name)
        for index, name in enumerate(("starts", "ends", "axes", "steps"), 1)
    )
    rank = node.present_inputs[0].rank
    if not rank or starts is None or ends is None or (node.input(3) and not axes) or (node.input(4) and not steps):
        return None
    axes, steps = axes or range(len(starts)), steps or [1] * len(starts)
    if not all(isinstance(axis, int) and -rank <= axis < rank for axis in axes):
        return None
    if not len(starts) == len(ends) == len(steps) == len({axis % rank for axis in axes}):
        return None
    return {axis % rank: bounds for axis, bounds in zip(axes, zip(starts, ends, steps))}


@_refinement
def slice_shape(node: Node, source: Shape, *_: Shape) -> Shape | None:
    """The shape of a Slice. Where a bound is not constant, onnx also forgets the axes that are left whole."""
    bounds = slice_bounds(node)
    if bounds is None:
        return unknown_sizes(len(source))
    sizes = list(source)
    for axis, (start, end, step) in bounds.items():
        size = source[axis]
        if (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= ALL_THE_WAY)):
            continue
        if isinstance(size, int) and all(isinstance(n, int) for n in (start, end, step)) and step:
            first = max(start, -size) if step < 0 else start  # ONNX clamps this start to 0, and Python to -1
            sizes[axis] = len(range(size)[first:end:step])
        else:
            sizes[axis] = Symbol()
    return tuple(sizes)


@_refinement
def matmul_shape(node: Node, a: Shape, b: Shape = (), *_: Shape) -> Shape | None:
    return matrix_product(a, b)


def matrix_product(a: Shape, b: Shape) -> Shape | None:
    if not a or not b:
        return None
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@_refinement
def einsum_shape(node: Node, *shapes: Shape) -> Shape | None:
    """The shape of an Einsum. onnx takes a label's first size, though a 1 broadcasts."""
    labels = einsum_labels(node.attributes.get("equation", ""), [len(shape) for shape in shapes])
    if labels is None:
        return unknown_sizes(node.output.rank)
    sizes: dict[object, Size] = {}
    for names, shape in zip(labels[0], shapes):
        for name, size in zip(names, shape):
            sizes[name] = broadcast(sizes.get(name, 1), size)
    return tuple(sizes[name] for name in labels[1])


@_refinement
def flatten_shape(node: Node, source: Shape, *_: Shape) -> Shape:
    axis = node.attributes.get("axis", 1)
    return product(source[:axis]), product(source[axis:])


@_refinement
def tile_shape(node: Node, source: Shape, *_: Shape) -> Shape | None:
    repeats = listed(node.input(1))
    if repeats is None or len(repeats) != len(source) or any(isinstance(n, int) and n < 0 for n in repeats):
        return None
    return tuple(product(pair) for pair in zip(source, repeats))


@_refinement
def concat_shape(node: Node, *shapes: Shape) -> Shape | None:
    """The shape of a Concat.

    The other sizes of an input that adds nothing are ignored, so they come from one that surely adds something.
    """
    axis, inferred = node.attributes.get("axis", 0), node.output.shape
    if not inferred or not -len(inferred) <= axis < len(inferred) or any(len(s) != len(inferred) for s in shapes):
        return None
    axis %= len(inferred)
    filled = [shape for shape in shapes if isinstance(shape[axis], int) and shape[axis] != 0]
    model = filled[-1] if filled else shapes[-1]  # a cache, which may be empty, comes first
    if len(shapes) == 1:
        return model
    return tuple(inferred[i] if i == axis or isinstance(inferred[i], int) else size for i, size in enumerate(model))


@_refinement
def window_shape(node: Node, source: Shape, weight: Shape = (), *_: Shape) -> Shape | None:
    """The shape of a convolution or pool, in which an axis that is padded to keep its size keeps its symbol."""
    inferred, get, count = node.output.shape, node.attributes.get, len(source) - 2
    kernel, pads = get("kernel_shape") or weight[2:], get("pads") or (0,) * 2 * count
    strides, dilations = get("strides") or (1,) * count, get("dilations") or (1,) * count
    if not inferred or {len(inferred) - 2, len(kernel), len(strides), len(dilations), len(pads) / 2} != {count}:
        return None
    sizes, padding = list(inferred), get("auto_pad", "NOTSET")
    for i, (width, stride, dilation) in enumerate(zip(kernel, strides, dilations)):
        added = 0 if padding == "VALID" else pads[i] + pads[count + i]
        if stride == 1 and isinstance(width, int) and (padding.startswith("SAME") or added == (width - 1) * dilation):
            sizes[2 + i] = source[2 + i]
    return tuple(sizes)


@_refinement
def resize_shape(node: Node, source: Shape, *_: Shape) -> Shape | None:
    inferred, get = node.output.shape, node.attributes.get
    if get("axes") or get("keep_aspect_ratio_policy", "stretch") != "stretch" or not inferred:
        return None
    if (sizes := listed(node.input(3))) and len(sizes) == len(source):
        return tuple(Symbol() if isinstance(n, int) and n < 0 else n for n in sizes)
    if get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return unknown_sizes(len(source))
    scales = node.argument("scales", 2 if node.op == "Resize" and node.opset > 10 else 1)
    if scales is COMPUTED or not isinstance(scales, list | tuple) or len(scales) != len(source):
        return None
    is_whole = [scale >= 1 and scale % 1 == 0 for scale in scales]
    return tuple(
        product([size, int(scale)]) if whole else other
        for size, scale, whole, other in zip(source, scales, is_whole, inferred)
    )


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels] | None:
    """The labels of each input and of the result. None if the equation does not fit inputs of these ranks."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        return None
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    inputs = [_labels(term, count) for term, count in zip(terms, unnamed)]
    if not arrow:
        counts = Counter(left.replace("...", "").replace(",", ""))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    result = _labels(right, max(unnamed))
    fits = [len(labels) for labels in inputs] == list(ranks) and set(result) <= set().union(*inputs)
    return (inputs, result) if fits else None


def _labels(term: str, unnamed: int) -> Labels:
    before, dots, after = term.partition("...")
    return (*before, *(range(-unnamed, 0) if dots else ()), *after)
