"""Drops nodes that change nothing, and joins chains of views."""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import FLOATS, HALVES
from onnx_mps.ir import Node, Value
from onnx_mps.ops.helpers.shapes import intended_shape
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, rule

_X = anything("x")
_INTEGER = _X.where(lambda value: value.dtype and value.dtype not in FLOATS)  # for floats, -0 + 0 is not -0


@rule(_X * 1 | _X / 1 | op("Pow", _X, 1) | _INTEGER + 0 | _INTEGER - 0 | op("And", _X, True) | op("Or", _X, False))
def neutral(match: Match, editor: Editor) -> bool:
    if unchanged := match.keeps_rank(match.names["x"]):
        editor.forward(match.names["x"])
    return unchanged


@rule(op("Cast", op("Cast", _X)))
def there_and_back(match: Match, editor: Editor) -> bool:
    x, (back, there) = match.names["x"], match.nodes
    lossless = x.dtype == TensorProto.BOOL or x.dtype in HALVES
    wide = (TensorProto.FLOAT, TensorProto.DOUBLE) if x.dtype in HALVES else (TensorProto.INT32, TensorProto.INT64)
    if unchanged := lossless and there.output.dtype in wide and back.output.dtype == x.dtype:
        editor.forward(x)
    return unchanged


@rule(op("Reshape", _X) | op("Expand", _X))
def same_shape(match: Match, editor: Editor) -> bool:
    x, result = match.names["x"], editor.current.output
    # At the model's end the sizes are those of its head, which users replace.
    is_inner = all(isinstance(user, Node) for user in result.users)
    if unchanged := is_inner and x.shape is not None and x.shape == result.shape:
        editor.forward(x)
    return unchanged


def permutation(node: Node) -> tuple[int, ...] | None:
    """The order of a Transpose's axes. None if it is unknown, or faulty."""
    order = node.attributes.get("perm") or tuple(reversed(range(node.present_inputs[0].rank or 0)))
    return order if order and sorted(order) == list(range(len(order))) else None


def transposed(x: Value, order: tuple[int, ...], editor: Editor) -> Value:
    """A view of `x`, straight from its source if it is a Transpose itself."""
    inner = x.producer
    is_near = inner is not None and inner.kind == "Transpose" and inner.stack == editor.current.stack
    if inner and is_near and len(first := permutation(inner) or ()) == len(order):
        x, order = inner.present_inputs[0], tuple(first[axis] for axis in order)
    return x if order == tuple(range(len(order))) else editor.add("Transpose", x, perm=order)


def swap_last_axes(x: Value, editor: Editor) -> Value:
    *leading, rows, columns = range(x.rank or 0)
    return transposed(x, (*leading, columns, rows), editor)


def _replace(value: Value, editor: Editor) -> bool:
    if not value.users:  # just added
        editor.become_as(value)
    else:
        editor.forward(value)
    return True


@rule(op("Transpose", _X).binding("order", permutation))
def transposes(match: Match, editor: Editor) -> bool:
    x, order = match.names["x"], match.names["order"]
    shorter = order == tuple(sorted(order)) or (
        x.producer and x.producer.kind == "Transpose" and x.producer.stack == editor.current.stack
    )
    return bool(shorter) and _replace(transposed(x, order, editor), editor)


@rule(op("Reshape", op("Transpose", op("Reshape", _X)).binding("order", permutation)))
def transpose_of_flattened(match: Match, editor: Editor) -> bool:
    """Swap the last two axes directly, where the dynamo exporter does so at rank 3, which makes a copy."""
    x, (restored, _, flattened) = match.names["x"], match.nodes
    if match.names["order"] != (0, 2, 1) or (x.rank or 0) < 3:
        return False
    *leading, rows, columns = x.shape
    if intended_shape(flattened)[1:] != (rows, columns) or intended_shape(restored) != (*leading, columns, rows):
        return False
    return _replace(swap_last_axes(x, editor), editor)


@rule(op("Reshape", op("Reshape", _X) | op("Flatten", _X) | op("Unsqueeze", _X), anything("shape")))
def reshapes(match: Match, editor: Editor) -> bool:
    shape, attributes = match.names["shape"], editor.current.attributes
    # A zero copies a size of the value in between.
    source, between = match.names["x"].shape or (), match.nodes[1].output.shape or ()
    same = [axis for axis, (first, second) in enumerate(zip(source, between)) if first == second]
    sizes = shape.constant
    copies_alike = sizes is not None and all(size or axis in same for axis, size in enumerate(sizes.flat))
    if literal := bool(attributes.get("allowzero") or copies_alike):
        editor.become("Reshape", match.names["x"], shape, **attributes)
    return literal


@rule(op("Transpose", anything("x").where(is_float)).binding("order", permutation))
def swap(match: Match, editor: Editor) -> bool:
    """Make a swap of a Transpose that moves two axes, which costs the host less than a permutation."""
    x, order = match.names["x"], match.names["order"]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if is_swap := len(moved) == 2 and x.rank == len(order):
        editor.become("onnx_mps.SwapAxes", x, first=moved[0], second=moved[1])
    return is_swap


RULES = (neutral, there_and_back, same_shape, transposes, transpose_of_flattened, reshapes)
LATE_RULES = (swap,)  # after the rules that look for a Transpose
