"""Recognises GroupNorm as exporters spell it: InstanceNormalization between two Reshapes."""

from __future__ import annotations

import math

import numpy as np

from onnx_mps.analysis.symbols import contents_of
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ops.standard.normalization import EPSILON
from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import Match, Pattern, anything, op, rule
from onnx_mps.passes.weights import learned_shape, lies_along


def _all(name: str, number: float) -> Pattern:
    return anything(name).where(lambda value: value.constant is not None and (value.constant == number).all())


_GROUPED = op("Reshape", anything("x"), anything("grouping"))


@rule(op("Reshape", op("InstanceNormalization", _GROUPED, _all("ones", 1), _all("zeros", 0)), anything("shape")))
def group_norm(match: Match, editor: Editor) -> bool:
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


RULES = (group_norm,)
