"""Makes a swap of two axes of each Transpose that is one, which costs the host less than a permutation."""

from __future__ import annotations

from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, rule
from onnx_mps.passes.fuse.no_ops import permutation


@rule(op("Transpose", anything("x").where(is_float)).binding("order", permutation))
def swap(match: Match, editor: Editor) -> bool:
    x, order = match.names["x"], match.names["order"]
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if is_swap := len(moved) == 2 and x.rank == len(order):
        editor.become("onnx_mps.SwapAxes", x, first=moved[0], second=moved[1])
    return is_swap


RULES = (swap,)
