"""Moves zero padding in front of a convolution into the convolution."""

from __future__ import annotations

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Node
from onnx_mps.ir.graph import COMPUTED
from onnx_mps.passes.fuse.matching import Match, anything, op, rule


def _spatial_zeros(pad: Node) -> list[int] | None:
    """How many zeros the node adds before and after each spatial axis, if it does nothing else."""
    pads, fill = pad.argument("pads", 1), pad.argument("value", 2, 0)
    if pad.attributes.get("mode", "constant") != "constant" or fill not in (0, [0], []) or pad.input(3):
        return None
    if pads is COMPUTED or len(pads) < 6 or len(pads) % 2 or min(pads) < 0:
        return None
    begins, ends = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return None if any([*begins[:2], *ends[:2]]) else [*begins[2:], *ends[2:]]


@rule(op("Conv", op("Pad", anything("x")).binding("zeros", _spatial_zeros)), crosses_modules=True)
def padded_conv(match: Match, editor: Editor) -> bool:
    conv, zeros = editor.current, match.names["zeros"]
    own = conv.attributes.get("pads") or [0] * len(zeros)
    auto_pad = conv.attributes.get("auto_pad", "NOTSET")
    if len(own) != len(zeros) or min(own) < 0 or (auto_pad != "NOTSET" and (auto_pad != "VALID" or any(own))):
        return False
    conv.attributes.pop("auto_pad", None)
    conv.attributes["pads"] = tuple(a + b for a, b in zip(own, zeros))
    editor.set_input(0, match.names["x"])
    return True


RULES = (padded_conv,)
