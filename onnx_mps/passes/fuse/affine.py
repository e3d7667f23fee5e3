"""Gives a norm the scale and bias that follow it, and drops the float32 casts around one in half precision."""

from __future__ import annotations

import math

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import HALVES
from onnx_mps.ir import Node, Value
from onnx_mps.ir.sizes import static_shape
from onnx_mps.passes.fuse.matching import Match, anything, op, rule
from onnx_mps.passes.weights import learned_shape, reshaped

_NORMS = ("LayerNormalization", "RMSNormalization", "GroupNormalization")


def _narrow(value: Value) -> Value:
    """The half-precision value that this is a float32 copy of, or the value itself."""
    node = value.producer
    widens = node and node.kind == "Cast" and value.dtype == TensorProto.FLOAT
    return node.present_inputs[0] if node and widens and node.present_inputs[0].dtype in HALVES else value


def _is_filler(value: Value | None, neutral: int) -> bool:
    return value is None or (value.constant is not None and bool((value.constant == neutral).all()))


def _norm_behind(value: Value) -> tuple[Node, tuple[int, ...] | None] | None:
    """The norm that gives the value and nothing else, and the permutation between them."""
    node, order = value.producer, None
    if node and node.kind == "Transpose" and node.present_inputs[0].only_user is node and "perm" in node.attributes:
        order = node.attributes["perm"]
        node = node.present_inputs[0].producer
    if node is None or node.kind not in _NORMS or any(output.users for output in node.outputs[1:]):
        return None
    return None if node.op == "GroupNormalization" and node.opset < 21 else (node, order)


def _layer_shape(norm: Node, order: tuple[int, ...] | None, weight: Value) -> tuple[int, ...] | None:
    """The weight's shape in the norm, if it has one value for each feature and no others."""
    shape = static_shape(weight) if weight.is_constant else learned_shape(_narrow(weight))
    sizes = norm.output.shape
    if not shape or weight.dtype != norm.output.dtype or len(shape) > (1 if sizes is None else len(sizes)):
        return None
    if sizes is None:
        return shape if norm.attributes.get("axis", -1) == -1 and norm.op != "GroupNormalization" else None
    rank = len(sizes)
    axes = [1] if norm.op == "GroupNormalization" else range(rank)[norm.attributes.get("axis", -1) :]
    places = [list(order or range(rank)).index(axis) for axis in axes]
    features = tuple(((1,) * (rank - len(shape)) + shape)[place] for place in places)
    fits = all(n == sizes[axis] or (n > 1 and not isinstance(sizes[axis], int)) for n, axis in zip(features, axes))
    return features if fits and places == sorted(places) and math.prod(features) == math.prod(shape) else None


def _with_weights(norm: Node, order: tuple[int, ...] | None, weights: list[Value], editor: Editor) -> Value:
    y = editor.add_like(norm.output, norm.kind, norm.inputs[0], *weights, **norm.attributes)
    return y if order is None else editor.add("Transpose", y, perm=order)


def _laid_out(weight: Value, shape: tuple[int, ...], editor: Editor) -> Value:
    stored = _narrow(weight)
    if stored is weight or weight.shape == shape:
        return reshaped(editor, weight, shape)
    return editor.add("Cast", reshaped(editor, stored, shape), to=weight.dtype)


def absorb_scale(y: Value, scale: Value, editor: Editor) -> Value | None:
    """Add one norm that computes `y * scale`, if `y` comes from a norm without weights."""
    norm, order = _norm_behind(y) or (None, None)
    if norm is None or not (_is_filler(norm.input(1), 1) and _is_filler(norm.input(2), 0)):
        return None
    shape = _layer_shape(norm, order, scale)
    return _with_weights(norm, order, [_laid_out(scale, shape, editor)], editor) if shape else None


def absorb_bias(y: Value, bias: Value, editor: Editor) -> Value | None:
    """Add one norm that computes `y + bias`, if `y` comes from a norm with only a scale."""
    norm, order = _norm_behind(y) or (None, None)
    if norm is None or norm.op == "RMSNormalization" or norm.input(2) or not (scale := norm.input(1)):
        return None
    shape = _layer_shape(norm, order, bias)
    # A constant would keep a learned scale from becoming a stock layer.
    if shape is None or shape != scale.shape or (bias.is_constant and learned_shape(_narrow(scale))):
        return None
    return _with_weights(norm, order, [scale, _laid_out(bias, shape, editor)], editor)


_Y = anything("y").where(lambda value: value.only_user and _norm_behind(value))


@rule(_Y * anything("weight") | _Y + anything("weight"))
def weighted(match: Match, editor: Editor) -> bool:
    absorb = absorb_scale if editor.current.op == "Mul" else absorb_bias
    if result := absorb(match.names["y"], match.names["weight"], editor):
        editor.become_as(result)
    return result is not None


@rule(op("Cast", _Y))
def narrowed(match: Match, editor: Editor) -> bool:
    """Drop the float32 casts around a norm, which computes in float32 by itself."""
    norm, dtype = match.names["y"].producer, editor.current.output.dtype
    operands = [_narrow(value) for value in norm.present_inputs]
    if norm.kind not in _NORMS or dtype not in HALVES or any(value.dtype != dtype for value in operands):
        return False
    editor.become(norm.kind, *operands, **norm.attributes)
    return True


RULES = (weighted, narrowed)
