"""Fuses attention whose scores are reshaped to meet their mask, as in BLOOM, DeBERTa and Swin's shifted windows."""

from __future__ import annotations

import math
from typing import Any

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor
from onnx_mps.mps.workarounds.attention import DROWNING
from onnx_mps.passes.fuse.attention import is_over_last_axis
from onnx_mps.passes.fuse.matching import Match, Pattern, anything, op, rule, scalar
from onnx_mps.passes.fuse.scores import read_scores


def _softmax(of: Pattern) -> Pattern:
    return op("Softmax", of).whose_node(is_over_last_axis)


_RESHAPED = op("Reshape", anything("logits"), anything("shape"))
_MASKED = _RESHAPED + anything("mask") | op("Where", anything("mask"), scalar("fill"), _RESHAPED)
_WEIGHTS = op("Reshape", _softmax(_MASKED), anything("restored")) | _softmax(
    op("Reshape", _MASKED, anything("restored"))
)


@rule(op("MatMul", _WEIGHTS, anything("v")))
def reshaped_attention(match: Match, editor: Editor) -> bool:
    names = match.names
    fill = names.get("fill")
    if names["v"].dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16) or not match.is_private():
        return False
    if (fill is not None and not fill <= DROWNING**2) or (names["v"].rank or 0) < 2:
        return False
    scores = read_scores(names["logits"], editor)
    if scores is None or scores.power or not 0 < scores.scale < math.inf or not match.keeps_rank(scores.q):
        return False
    back, there = (node.attributes.get("allowzero", 0) for node in match.nodes if node.op == "Reshape")
    settings: dict[str, Any] = {"scale": scores.scale, "allow_zeros": (there, back)}
    settings["restores_first"] = int(match.nodes[1].op == "Softmax")
    if fill is not None:
        settings["fill"] = fill
    operands = scores.q, scores.k, names["v"], names["shape"], names["mask"], names["restored"], scores.mask
    editor.become("onnx_mps.ReshapedAttention", *operands, **settings)
    return True


RULES = (reshaped_attention,)
