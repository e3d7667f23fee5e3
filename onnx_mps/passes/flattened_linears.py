"""Drops the two Reshapes around a Linear that only join and part its leading axes, as GPT-2's `Conv1D` has.

Its hooks and adapters then see the original's tensors.
"""

from __future__ import annotations

from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import Match, anything, op, rule

_ROWS = op("Reshape", anything("x"))


@rule(op("Reshape", op("onnx_mps.Linear", _ROWS) | op("onnx_mps.QuantizedLinear", _ROWS)))
def flattened_linear(match: Match, editor: Editor) -> bool:
    x, (parted, linear, joined) = match.names["x"], match.nodes
    before, after, rows = x.shape, parted.output.shape, joined.output.shape
    if not (before and after and rows and match.is_private()):
        return False
    if before[-1] != rows[-1] or after != (*before[:-1], (linear.output.shape or (0,))[-1]):
        return False
    parted.scope, parted.origins = linear.scope, [*linear.origins, *parted.origins]
    editor.become(linear.kind, x, *linear.inputs[1:], **linear.attributes)
    return True


RULES = (flattened_linear,)
