"""Shorter ways from a packed projection to its heads, above all for an exported `nn.MultiheadAttention`."""

from __future__ import annotations

import numpy as np

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.ir import Graph, Node, Value, constant
from onnx_mps.ir.editing import replace_uses
from onnx_mps.ir.sizes import product
from onnx_mps.ops.helpers.shapes import intended_shape, listed
from onnx_mps.passes.fuse.matching import Match, anything, is_float, op, rule
from onnx_mps.passes.fuse.no_ops import permutation

_MERGED_HEADS = op("Transpose", op("Reshape", anything("x"))).whose_node(lambda node: permutation(node) == (1, 0, 2))


@rule(op("Reshape", _MERGED_HEADS, anything("shape")))
def split_heads(match: Match, editor: Editor) -> bool:
    """Split a projection into heads in fewer views.

    [length, batch, width] goes through [batch * heads, length, size] to [batch, heads, length, size].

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
    """Join a bias to a product with a slice of a weight.

    Cross-attention multiplies by a slice of `in_proj_weight`. That is no layer, but it can take its bias along.
    """
    x, weight, bias = (match.names[name] for name in ("x", "weight", "bias"))
    if fits := match.nodes[1].output.only_user is not None and (x.rank or 0) >= 2 and bias.shape == weight.shape[:1]:
        editor.become("onnx_mps.Linear", x, weight, bias)
    return fits


def split_packed_heads(graph: Graph) -> None:
    """Split the queries, keys and values of one projection into heads in three views, not seven."""
    replacements: dict[Node, Value] = {}

    def visit(node: Node, editor: Editor) -> None:
        if node.kind == "Split" and node.output.rank == 3 and node.attributes.get("axis") in (-1, 2):
            ends = [end for part in node.outputs if (end := _as_heads(part))]
            layouts = {(end.output.shape or ())[1::2] for end in ends}
            if len(layouts) == 1 and len(ends) == len(node.outputs):
                ((heads, _),) = layouts
                parts = editor.add_many("onnx_mps.SplitHeads", node.inputs[:1], len(ends), parts=len(ends), heads=heads)
                for end, part in zip(ends, parts):
                    part.name, part.facts = end.output.name, end.output.facts
                    replace_uses(end.output, part)
                    replacements[end] = part
        elif node in replacements:
            editor.forward(replacements[node])

    rewrite(graph, visit)


def _as_heads(part: Value) -> Node | None:
    """The Transpose that makes [batch, heads, length, size] of a part, which nothing else may need."""
    split = part.only_reader
    if split is None or split.kind != "Reshape" or split.inputs[0] is not part:
        return None
    end, shape, sizes = split.output.only_user, intended_shape(split), part.shape
    if end is None or end.kind != "Transpose" or permutation(end) != (0, 2, 1, 3) or not sizes or len(shape) != 4:
        return None
    is_fixed = all(isinstance(n, int) and n > 0 for n in (sizes[2], *shape[2:])) and end.output.rank == 4
    in_one_module = part.producer is not None and part.producer.stack == split.stack == end.stack
    return end if is_fixed and in_one_module and shape[:2] == sizes[:2] and product(shape[2:]) == sizes[2] else None


RULES = (split_heads,)
# For after the layers have been recognised.
LATE_RULES = (projection_by_part,)
