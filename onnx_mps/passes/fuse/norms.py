"""Recognises LayerNorm and RMSNorm that are written out as arithmetic. `affine` then gives them their weights."""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.kinds import HALVES
from onnx_mps.ir import Value
from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.affine import absorb_bias, absorb_scale
from onnx_mps.passes.fuse.matching import Match, Pattern, anything, is_float, maybe_cast, op, reduction, rule, scalar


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


RULES = (layer_norm, rms_norm)
