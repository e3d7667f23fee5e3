"""Makes other spellings of `arange(n)` an integer Range, whose length the host and torch.export can follow."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import constant
from onnx_mps.ir.sizes import contents_of
from onnx_mps.passes.fuse.matching import Match, anything, op, rule

_SIZE = anything("size").where(lambda value: value.dtype == TensorProto.INT64 and contents_of(value) is not None)


@rule(op("NonZero", op("ConstantOfShape", anything("shape"))))
def positions_of_ones(match: Match, editor: Editor) -> bool:
    """Make a Range of the positions of n ones, which cost a wait. Exporters wrote it so before opset 11."""
    shape, fill = match.names["shape"], match.nodes[1].attributes.get("value")
    if shape.shape != (1,) or fill is None or not fill.array.all():
        return False
    steps = editor.add("Range", constant(0, np.int64), editor.add("Squeeze", shape), constant(1, np.int64))
    editor.become("Unsqueeze", steps, constant([0], np.int64))
    return True


@rule(op("Range", 0, op("Cast", _SIZE), 1))
def coordinates(match: Match, editor: Editor) -> bool:
    dtype = editor.current.output.dtype
    if is_wide := dtype in (TensorProto.FLOAT, TensorProto.DOUBLE):
        steps = editor.add("Range", constant(0, np.int64), match.names["size"], constant(1, np.int64))
        editor.become("Cast", steps, to=dtype)
    return is_wide


RULES = (positions_of_ones, coordinates)
