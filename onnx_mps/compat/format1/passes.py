"""The passes that decided which layers and weights a module of format 1 had, in their order of then.

Stored data is mapped by running them again. A new pass does not belong here.
"""

from __future__ import annotations

from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.passes import ranges
from onnx_mps.passes.cse import eliminate_common_subexpressions
from onnx_mps.passes.editor import Editor
from onnx_mps.passes.expand import expand_operators
from onnx_mps.passes.fold import fold_constants
from onnx_mps.passes.frozen.batch_norm import fold_batch_norms
from onnx_mps.passes.frozen.hoisting import hoist_weight_arithmetic
from onnx_mps.passes.frozen.packing import pack_projections
from onnx_mps.passes.fuse import (
    activations,
    affine,
    attention,
    einsum,
    no_ops,
    norms,
    padding,
    rotary,
)
from onnx_mps.passes.fuse.matching import Match, anything, apply_rules, op, rule
from onnx_mps.passes.layers import recognize_layers
from onnx_mps.passes.layouts import lay_out_weights
from onnx_mps.passes.quantized.gradients import connect_quantized_gradients
from onnx_mps.passes.unfuse import unfuse_layers
from onnx_mps.passes.weights import static_shape
from onnx_mps.sizes.batch.opening import open_batch
from onnx_mps.sizes.rules import SizeRules

_ATTENTION = {"onnx_mps.FusedAttention", "Attention", "com.microsoft.MultiHeadAttention"}
_ON_THE_WAY = VIEWS | {"Concat", "Mul", "RMSNormalization", "RotaryEmbedding", "onnx_mps.AddProduct"}
_BIAS_POSITION = 5
_PRODUCT = op("com.microsoft.MatMulNBits").where(lambda value: value.only_user)


def run_format1_passes(graph: Graph, *, optimize: bool, trainable: bool, format: int = 1) -> SizeRules:
    expand_operators(graph)
    unfuse_layers(graph)
    fold_constants(graph)
    size_rules = open_batch(graph)  # it changes no layer, and the module must be right at any size
    if size_rules.batch:
        fold_constants(graph)
    connect_quantized_gradients(graph)
    if optimize:
        eliminate_common_subexpressions(graph)
    layer_rules = [*norms.RULES, *affine.RULES, *activations.EXACT_RULES]
    apply_rules(graph, [each._replace(crosses_modules=True) for each in layer_rules])
    if optimize:
        apply_rules(graph, [*no_ops.RULES, *einsum.RULES, *ranges.RULES])
        apply_rules(graph, [*activations.RULES, *attention.RULES, *rotary.RULES, *padding.RULES, _quantized_bias])
        eliminate_common_subexpressions(graph)
    recognize_layers(graph)
    lay_out_weights(graph)
    if optimize and not trainable:
        fold_batch_norms(graph)
        pack_projections(graph, _query_key_value)
        hoist_weight_arithmetic(graph)
    if optimize:
        apply_rules(graph, no_ops.LATE_RULES)
    return size_rules


@rule(_PRODUCT + anything("bias").where(lambda value: value.data), crosses_modules=True)
def _quantized_bias(match: Match, editor: Editor) -> bool:
    """Move the bias that follows a product with block-quantised weights into that node."""
    product, bias = match.nodes[1], match.names["bias"]
    if product.input(_BIAS_POSITION) or static_shape(bias) != (product.attributes["N"],):
        return False
    editor.become(product.kind, *map(product.input, range(_BIAS_POSITION)), bias, **product.attributes)
    return True


def _query_key_value(node: Node, alike: list[Node]) -> tuple[str, list[Node]]:
    is_projection = node.kind == "onnx_mps.Linear" and _feeds_attention(node.output)
    return "qkv", [each for each in alike if _feeds_attention(each.output)] if is_projection else []


def _feeds_attention(value: Value, steps: int = 8) -> bool:
    users = [user for user in value.users if isinstance(user, Node)] if steps else []
    return any(
        user.kind in _ATTENTION or (user.kind in _ON_THE_WAY and _feeds_attention(user.output, steps - 1))
        for user in users
    )
