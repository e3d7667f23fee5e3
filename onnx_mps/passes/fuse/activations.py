"""Recognises activation functions that are written out as arithmetic."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Node
from onnx_mps.passes.fuse.matching import Match, Pattern, Rule, anything, is_float, op, product, reduction, rule, scaled

_SIXTH = float(np.float32(1 / 6))
_TANH_SLOPE, _TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _becomes(pattern: Pattern, kind: str, **attributes: Any) -> Rule:
    def apply(match: Match, editor: Editor) -> bool:
        if fits := match.keeps_rank(match.names["x"]):
            editor.become(kind, match.names["x"], **attributes)
        return fits

    return Rule(pattern, apply)


def _times_x(gate: Pattern, factor: float) -> Pattern:
    return scaled(_X * gate, factor) | scaled(_X, factor) * gate | _X * scaled(gate, factor)


def _clips_to_six(node: Node) -> bool:
    return node.argument("min", 1) in (0, [0]) and node.argument("max", 2) in (6, [6])


def _has_slope_of_a_sixth(node: Node) -> bool:
    get = node.attributes.get
    return math.isclose(get("alpha", 0.2), _SIXTH, rel_tol=3e-7) and get("beta", 0.5) == 0.5


_X = anything("x").where(is_float)
_CUBIC = op("Pow", _X, 3) * _TANH_CUBIC | product(_X, _X, _X) * _TANH_CUBIC | _X * _TANH_CUBIC * _X * _X
_QUADRATIC = (op("Pow", _X, 2) | _X * _X) * _TANH_CUBIC | _X * _TANH_CUBIC * _X
_TANH_ARGUMENT = (_X + _CUBIC) * _TANH_SLOPE | (_X * _TANH_SLOPE) * (_QUADRATIC + 1)
_RELU6 = op("Clip", _X + 3).whose_node(_clips_to_six)


_SHIFTED = _X - reduction("ReduceMax", _X)


@rule(_SHIFTED - op("Log", reduction("ReduceSum", op("Exp", _SHIFTED))))
def log_softmax(match: Match, editor: Editor) -> bool:
    """Make a LogSoftmax, which as one operator keeps the digits of a result near zero."""
    axis, *others = match.names["axes"]
    if not others:
        editor.become("LogSoftmax", match.names["x"], axis=axis)
    return not others


RULES = (
    _becomes(_times_x(op("Erf", scaled(_X, math.sqrt(0.5))) + 1, 0.5), "Gelu"),
    _becomes(_X * (op("Erf", scaled(_X, math.sqrt(0.5))) * 0.5 + 0.5), "Gelu"),
    _becomes(_times_x(op("Tanh", _TANH_ARGUMENT) + 1, 0.5), "Gelu", approximate="tanh"),
    _becomes(_X * op("Sigmoid", _X), "Swish"),
    _becomes(_X * op("Tanh", op("Softplus", _X)), "Mish"),
    _becomes(_times_x(_RELU6, 1 / 6) | _X * op("HardSigmoid", _X).whose_node(_has_slope_of_a_sixth), "HardSwish"),
    _becomes(scaled(_RELU6, 1 / 6), "HardSigmoid", alpha=_SIXTH),
)
EXACT_RULES = (log_softmax,)  # for precision, not for speed
