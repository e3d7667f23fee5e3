"""The detours that `nn.MultiheadAttention` takes, which cost a copy or a launch each once it is exported."""

from __future__ import annotations

import numpy as np

from onnx_mps.analysis.shapes import intended_shape, listed
from onnx_mps.ir import constant
from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, rule
from onnx_mps.passes.fuse.no_ops import permutation

_MERGED_HEADS = op("Transpose", op("Reshape", anything("x"))).whose_node(lambda node: permutation(node) == (1, 0, 2))


@rule(op("Reshape", _MERGED_HEADS, anything("shape")))
def split_heads(match: Match, editor: Editor) -> bool:
    """[length, batch, width] goes through [batch * heads, length, size] to [batch, heads, length, size].

    Merging batch and heads copies a slice of the packed projection. Without that step it is all views.
    """
    (split, _, merged), sizes = match.nodes, listed(match.names["shape"])
    if sizes is None or len(sizes) != 4 or 0 in sizes or not match.is_private():
        return False
    inner, outer = intended_shape(merged), intended_shape(split)
    asked = listed(merged.input(1)) or []
    if len(asked) != 3 or not all(inner[i] == outer[j] or asked[i] == sizes[j] != -1 for i, j in ((0, 2), (2, 3))):
        return False
    shape = editor.add("Gather", match.names["shape"], constant([2, 0, 1, 3], np.int64))
    apart = editor.add("Reshape", match.names["x"], shape, allowzero=1)
    editor.become("Transpose", apart, perm=(1, 2, 0, 3))
    return True


_PART = anything("weight").where(lambda value: value.producer and value.rank == 2 and is_float(value))
_PRODUCT = op("MatMul", anything("x"), op("Transpose", _PART).whose_node(lambda node: permutation(node) == (1, 0)))


@rule(_PRODUCT + anything("bias").where(lambda value: value.producer and value.rank == 1))
def projection_by_part(match: Match, editor: Editor) -> bool:
    """Cross-attention multiplies by a slice of `in_proj_weight`. That is no layer, but it can take its bias along."""
    x, weight, bias = (match.names[name] for name in ("x", "weight", "bias"))
    if fits := match.nodes[1].output.only_user is not None and (x.rank or 0) >= 2 and bias.shape == weight.shape[:1]:
        editor.become("onnx_mps.Linear", x, weight, bias)
    return fits


RULES = (split_heads,)
# For after the layers have been recognised.
LATE_RULES = (projection_by_part,)
