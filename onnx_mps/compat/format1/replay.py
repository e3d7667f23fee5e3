"""Runs today's code as format 1 ran it, to find out which layers and weights a file had then.

This is the one module of `compat` that calls an analysis or a pass. The order of the passes is frozen here, and a new
pass does not belong in it. The passes themselves are shared: a pickle of any format is lowered by them again, so they
may never change a stored tree.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.analysis.roles import assign_roles
from onnx_mps.analysis.support import require_support
from onnx_mps.compat.format1 import roles
from onnx_mps.importer.files import ModelFile
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.sizes import static_shape
from onnx_mps.lowering.options import Options
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.passes import ranges
from onnx_mps.passes.cse import eliminate_common_subexpressions
from onnx_mps.passes.expand import expand_operators
from onnx_mps.passes.fold import fold_constants
from onnx_mps.passes.frozen.batch_norm import fold_batch_norms
from onnx_mps.passes.frozen.hoisting import hoist_weight_arithmetic
from onnx_mps.passes.frozen.packing import pack_projections
from onnx_mps.passes.fuse import activations, affine, attention, einsum, no_ops, norms, padding, rotary
from onnx_mps.passes.fuse.matching import Match, anything, apply_rules, op, rule
from onnx_mps.passes.layers import recognize_layers
from onnx_mps.passes.layouts import lay_out_weights
from onnx_mps.passes.quantized.gradients import connect_quantized_gradients
from onnx_mps.passes.unfuse import unfuse_layers
from onnx_mps.sizes.batch.opening import open_batch
from onnx_mps.sizes.rules import SizeRules

_ATTENTION = {"onnx_mps.FusedAttention", "Attention", "com.microsoft.MultiHeadAttention"}
_ON_THE_WAY = VIEWS | {"Concat", "Mul", "RMSNormalization", "RotaryEmbedding", "onnx_mps.AddProduct"}
_BIAS_POSITION = 5
_PRODUCT = op("com.microsoft.MatMulNBits").where(lambda value: value.only_user)


def imported(file: ModelFile, options: Options, converted: dict[str, Any]) -> Graph:
    """The file's graph before any pass, with the roles that its tensors have in the format of `options`."""
    graph = KeptGraph(replace(options, format=1), {}, converted).graph(file)
    require_support(graph)
    (roles.assign_roles if options.format == 1 else assign_roles)(graph)
    return graph


def replayed(file: ModelFile, options: Options, converted: dict[str, Any]) -> Graph:
    """The file's graph as format 1 had it when it named the layers."""
    graph = imported(file, replace(options, format=1), converted)
    for node in graph.walk():
        node.stack = ()  # there were no blocks to hold a rewrite back
    _run_passes(graph, optimize=options.optimize, trainable=options.trainable)
    return graph


def _run_passes(graph: Graph, *, optimize: bool, trainable: bool, format: int = 1) -> SizeRules:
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


class Format1Graph(KeptGraph):
    """The kept graph of a module that needs the layers of format 1, since its user has hooked or replaced one."""

    run_passes = staticmethod(_run_passes)
