"""Rotary position embedding, `x * cos + concat(-second, first) * sin`, in three launches instead of five.

The sign moves to the sines, which all layers share.
"""

from __future__ import annotations

from onnx_mps.analysis.builder import Editor
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, rule

_SWAPPED = op("Concat", op("Neg", anything("second")), anything("first")).where(is_float)


@rule(anything("straight") + _SWAPPED * anything("sin"))
def rotary(match: Match, editor: Editor) -> bool:
    _, _, concat, _ = match.nodes
    straight, second, first, sin = (match.names[name] for name in ("straight", "second", "first", "sin"))
    if len(concat.inputs) != 2 or not (first.shape and second.shape and sin.shape):
        return False
    half = second.shape[-1]
    halves = isinstance(half, int) and half > 0 and first.shape[-1] == half and sin.shape[-1] == 2 * half
    if not halves or concat.attributes["axis"] not in (-1, first.rank - 1) or not match.is_private():
        return False
    signed = editor.add_like(sin, "onnx_mps.NegateFirstHalf", sin)
    editor.become("onnx_mps.AddProduct", straight, editor.add("Concat", second, first, axis=-1), signed)
    return True


RULES = (rotary,)
