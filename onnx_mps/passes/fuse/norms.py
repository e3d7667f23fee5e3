"""Recognises LayerNorm, RMSNorm and GroupNorm that are written out. `affine` then gives them their weights."""

from __future__ import annotations

import math

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import HALVES
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.sizes import contents_of
from onnx_mps.ops.standard.normalization import EPSILON
from onnx_mps.passes.fuse.affine import absorb_bias, absorb_scale
from onnx_mps.passes.fuse.matching import Match, Pattern, anything, is_float, maybe_cast, op, reduction, rule, scalar
from onnx_mps.passes.weights import learned_shape, lies_along


def _mean(of: Pattern) -> Pattern:
    return reduction("ReduceMean", of) | reduction("GlobalAveragePool", of)


def _square(of: Pattern) -> Pattern:
    return op("Pow", of, 2) | of * of


def _deviation(variance: Pattern) -> Pattern:
    padded = variance + scalar("epsilon")
    return maybe_cast(op("Sqrt", padded) | op("Pow", padded, 0.5))


def _inverse_deviation(variance: Pattern) -> Pattern:
    deviation = _deviation(variance)
    return maybe_cast(
        op("Reciprocal", deviation) | op("Div", 1, deviation) | op("Pow", variance + scalar("epsilon"), -0.5)
    )


def _divided(values: Pattern, variance: Pattern) -> Pattern:
    return values / _deviation(variance) | values * _inverse_deviation(variance)


_X = maybe_cast(anything("x"))
_SCALE, _BIAS = anything("scale"), anything("bias")
_MEAN = maybe_cast(_mean(_X))
_CENTERED = maybe_cast(_X - _MEAN)
_MOMENTS_APART = _mean(_square(_X)) - _square(_MEAN)
_VARIANCE = _mean(_square(_CENTERED)) | _MOMENTS_APART | op("Max", _MOMENTS_APART, 0)
_INVERSE = _inverse_deviation(_VARIANCE)
_RMS_INVERSE = _inverse_deviation(_mean(_square(_X)))


def _keras(factor: Pattern) -> Pattern:
    negated = op("Neg", _MEAN) * factor
    return _X * factor + (_BIAS - _MEAN * factor | negated + _BIAS | negated)


@rule(_divided(_CENTERED, _VARIANCE) | _CENTERED * (_INVERSE * _SCALE) | _keras(_INVERSE * _SCALE) | _keras(_INVERSE))
def layer_norm(match: Match, editor: Editor) -> bool:
    return _normalize("LayerNormalization", match, editor)


@rule(_divided(_X, _mean(_square(_X))) | _X * (_RMS_INVERSE * _SCALE) | (_X * _SCALE) * _RMS_INVERSE)
def rms_norm(match: Match, editor: Editor) -> bool:
    return _normalize("RMSNormalization", match, editor)


def _normalize(kind: str, match: Match, editor: Editor) -> bool:
    x, axes, epsilon = (match.names[name] for name in ("x", "axes", "epsilon"))
    result = editor.current.output
    # Casts inside the formula may only add precision to that of `x`.
    precisions = {x.dtype, TensorProto.FLOAT} if x.dtype in HALVES else {x.dtype}
    if not is_float(x) or any(node.output.dtype not in precisions for node in match.nodes):
        return False
    weights = [match.names.get(name) for name in ("scale", "bias")]
    if not epsilon >= 0 or not match.keeps_rank(x):
        return False
    y = _over_axes(
        kind, x if x.dtype == result.dtype else editor.add("Cast", x, to=result.dtype), axes, epsilon, editor
    )
    for weight, absorb, plain in zip(weights, (absorb_scale, absorb_bias), ("Mul", "Add")):
        if weight is not None:
            y = absorb(y, weight, editor) or editor.add(plain, y, weight)
    editor.become_as(y)
    return True


def _over_axes(kind: str, x: Value, axes: tuple[int, ...], epsilon: float, editor: Editor) -> Value:
    """Add a norm over these axes. The operators take trailing ones, so any others are moved there and back."""
    settings = {"axis": -len(axes), "epsilon": float(epsilon)}
    if axes[0] == -len(axes):
        return editor.add_like(x, kind, x, **settings)
    rank = x.rank or 0
    order = tuple(sorted(range(rank), key=lambda axis: axis - rank in axes))
    moved = editor.add("Transpose", x, perm=order)
    return editor.add(
        "Transpose", editor.add_like(moved, kind, moved, **settings), perm=tuple(map(order.index, range(rank)))
    )


def _all(name: str, number: float) -> Pattern:
    return anything(name).where(lambda value: value.constant is not None and (value.constant == number).all())


_GROUPED = op("Reshape", anything("x"), anything("grouping"))


@rule(op("Reshape", op("InstanceNormalization", _GROUPED, _all("ones", 1), _all("zeros", 0)), anything("shape")))
def group_norm(match: Match, editor: Editor) -> bool:
    """Make a GroupNorm of an InstanceNormalization between two Reshapes."""
    back, norm, there = match.nodes
    x, shape = match.names["x"], match.names["shape"]
    grouped, result = there.output.shape, back.output.shape
    if not x.shape or not grouped or not result or len(result) < 2 or norm.output.only_user is not back:
        return False
    groups, channels = match.names["ones"].constant.size, _channels(back)
    if grouped[1:2] != (groups,) or channels is None or channels % groups:
        return False
    sizes = contents_of(shape)
    if grouped[0] == result[0]:
        if shape.is_constant or result != x.shape:
            x = editor.add("Reshape", there.output, shape, **back.attributes)
    elif shape.is_constant and sizes is not None and sizes.min() > 0 and (grouped[0], channels) == x.shape[:2]:
        # A file of fixed sizes. Copying the batch size makes this fail, should the samples not be the same.
        x = editor.add("Reshape", x, constant([0, *sizes[1:]], np.int64))
    else:
        return False
    editor.become("GroupNormalization", x, num_groups=groups, epsilon=norm.attributes.get("epsilon", EPSILON))
    return True


def _channels(reshape: Node) -> int | None:
    """The number of channels, from inference or else from the scale that follows."""
    _, channels, *rest = reshape.output.shape or ()
    user = reshape.output.only_user
    if isinstance(channels, int):
        return channels
    operands: list[Value] = user.present_inputs if user and user.kind == "Mul" else []
    shape = next(filter(None, map(learned_shape, operands)), ())
    return math.prod(shape) if math.prod(shape) > 1 and lies_along(shape, math.prod(shape), len(rest) + 1) else None


RULES = (layer_norm, rms_norm, group_norm)
