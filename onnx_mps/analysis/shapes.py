"""Result shapes that follow from shape arithmetic, which onnx's inference cannot see into."""

from __future__ import annotations

import math
from collections import Counter
from itertools import zip_longest
from typing import Any

from onnx_mps.analysis import symbols
from onnx_mps.analysis.symbols import contents_of
from onnx_mps.ir.facts import Shape, Symbol
from onnx_mps.ir.graph import Node


def refined_shape(node: Node) -> Shape | None:
    """Of the first output, which already has what onnx inferred."""
    if node.kind in ("Reshape", "Expand", "ConstantOfShape"):
        return _requested_shape(node)
    refine = {"Range": _range_shape, "Slice": _slice_shape}.get(node.kind)
    return (refine(node) if refine else None) or node.output.shape


def _requested_shape(node: Node) -> Shape | None:
    """onnx gives up on a shape input that is only partly constant."""
    request = node.input(node.op != "ConstantOfShape")
    if request is None or request.shape is None or len(request.shape) != 1:
        return None
    contents, length = contents_of(request), request.shape[0]
    if isinstance(length, Symbol) or length > symbols.SMALL:
        return None
    sizes = [Symbol() for _ in range(length)] if contents is None else list(contents)
    source = node.present_inputs[0].shape
    if node.op == "Reshape":
        return _reshaped(source, sizes, node.attributes.get("allowzero", 0))
    if node.op == "Expand":
        if source is None:
            return None
        pairs = list(zip_longest(source[::-1], sizes[::-1], fillvalue=1))[::-1]
        sizes = [
            b if a == 1 or a == b else a if b == 1 or isinstance(a, int) else b if isinstance(b, int) else Symbol()
            for a, b in pairs
        ]
    return tuple(Symbol() if isinstance(n, int) and n < 0 else n for n in sizes)


def _reshaped(source: Shape | None, sizes: list[Any], allow_zero: int) -> Shape:
    if not allow_zero:
        sizes = [n if n != 0 else source[i] if source and i < len(source) else Symbol() for i, n in enumerate(sizes)]
    rest: int | Symbol = Symbol()
    if source is not None and sizes.count(-1) == 1:
        have, given = (Counter(n for n in shape if isinstance(n, Symbol)) for shape in (source, sizes))
        total, part = (math.prod(n for n in shape if isinstance(n, int) and n >= 0) for shape in (source, sizes))
        left = list((have - given).elements())
        if not given - have and part and total % part == 0:
            rest = total // part if not left else left[0] if len(left) == 1 and total == part else rest
    return tuple(rest if isinstance(n, int) and n < 0 else n for n in sizes)


def _range_shape(node: Node) -> Shape | None:
    """Counting up to a size gives that size."""
    known = [contents_of(value) for value in node.present_inputs]
    numbers = [contents.item() for contents in known if contents is not None and contents.size == 1]
    return (numbers[1],) if numbers[::2] == [0, 1] and symbols.is_size(numbers[1]) else None


def _slice_shape(node: Node) -> Shape | None:
    """Where a bound is not constant, onnx also forgets the axes that are left whole."""
    source, bounds = node.present_inputs[0].shape, [contents_of(value) for value in node.present_inputs[1:3]]
    axes, steps = node.argument("axes", 3), node.argument("steps", 4)
    if not source or not isinstance(axes, list) or all(value.is_constant for value in node.present_inputs[1:]):
        return None
    sizes = list(source)
    for index, axis in enumerate(axes):
        if not isinstance(axis, int) or not -len(source) <= axis < len(source):
            return None
        size = source[axis]
        known = [each.flat[index] for each in bounds if each is not None and each.size == len(axes)]
        is_plain = len(known) == 2 and steps in (None, [1] * len(axes)) and all(isinstance(n, int) for n in known)
        sizes[axis] = len(range(size)[known[0] : known[1]]) if is_plain and isinstance(size, int) else Symbol()
    return tuple(sizes)
