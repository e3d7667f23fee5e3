"""Recognises a LogSoftmax that is written out. As one operator it keeps the digits of a result near zero."""

from __future__ import annotations

from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, reduction, rule

_X = anything("x").where(is_float)
_SHIFTED = _X - reduction("ReduceMax", _X)


@rule(_SHIFTED - op("Log", reduction("ReduceSum", op("Exp", _SHIFTED))))
def log_softmax(match: Match, editor: Editor) -> bool:
    axis, *others = match.names["axes"]
    if not others:
        editor.become("LogSoftmax", match.names["x"], axis=axis)
    return not others


RULES = (log_softmax,)
