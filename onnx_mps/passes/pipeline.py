"""The order of the passes."""

from __future__ import annotations

from onnx_mps.ir import Graph
from onnx_mps.passes import layers, ranges
from onnx_mps.passes.cache_layouts import share_cache_layouts
from onnx_mps.passes.cse import eliminate_common_subexpressions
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
    heads,
    no_ops,
    norms,
    padding,
    reshaped_attention,
    rotary,
    score_sizes,
)
from onnx_mps.passes.fuse.matching import apply_rules
from onnx_mps.passes.layers import recognize_layers
from onnx_mps.passes.layouts import lay_out_weights
from onnx_mps.passes.quantized.gradients import connect_quantized_gradients
from onnx_mps.passes.quantized.layers import recognize_integer_products, recognize_quantized_layers
from onnx_mps.passes.quantized.pairs import fold_quantize_pairs
from onnx_mps.passes.recurrent import recognize_recurrent_layers
from onnx_mps.passes.unfuse import unfuse_layers
from onnx_mps.sizes.batch.opening import open_batch
from onnx_mps.sizes.rules import SizeRules
from onnx_mps.sizes.widths import follow_widths

# These recover layers and precision, so they apply without `optimize` too.
_LAYER_RULES = [rule._replace(crosses_modules=True) for rule in (*norms.RULES, *affine.RULES, *activations.EXACT_RULES)]
_SIMPLIFYING_RULES = [*no_ops.RULES, *einsum.RULES, *ranges.RULES, *heads.RULES, *score_sizes.RULES]
_FUSING_RULES = [
    rule for family in (activations, attention, reshaped_attention, rotary, padding) for rule in family.RULES
]


def run_passes(graph: Graph, *, optimize: bool, trainable: bool, format: int = 3) -> SizeRules:
    expand_operators(graph)
    unfuse_layers(graph)
    recognize_integer_products(graph)
    fold_constants(graph)
    size_rules = open_batch(graph)
    if size_rules.batch:
        fold_constants(graph)
    if format >= 3:
        recognize_recurrent_layers(graph)
    if trainable:
        follow_widths(graph)
    recognize_quantized_layers(graph)
    if optimize:
        fold_quantize_pairs(graph)
    connect_quantized_gradients(graph)
    if optimize:
        eliminate_common_subexpressions(graph)
    apply_rules(graph, _LAYER_RULES)
    if optimize:
        apply_rules(graph, _SIMPLIFYING_RULES)
        apply_rules(graph, _FUSING_RULES)
        eliminate_common_subexpressions(graph)
    recognize_layers(graph)
    lay_out_weights(graph)
    apply_rules(graph, layers.LATE_RULES)
    if optimize and not trainable:
        fold_batch_norms(graph)
        pack_projections(graph)
        hoist_weight_arithmetic(graph)
    if optimize:
        share_cache_layouts(graph)
        apply_rules(graph, heads.LATE_RULES)
        heads.split_packed_heads(graph)
        apply_rules(graph, no_ops.LATE_RULES)
    return size_rules
