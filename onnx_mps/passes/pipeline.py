"""The order of the passes."""

from __future__ import annotations

from onnx_mps.graph import Graph
from onnx_mps.passes.fold import fold_constants
from onnx_mps.passes.fuse import affine, group_norm, norms
from onnx_mps.passes.fuse.matching import apply_rules
from onnx_mps.passes.layers import recognize_layers
from onnx_mps.passes.layouts import lay_out_weights
from onnx_mps.passes.quantized_gradients import connect_quantized_gradients
from onnx_mps.passes.roles import assign_roles
from onnx_mps.passes.share import share_repeated_work


def run_passes(graph: Graph, *, optimize: bool, trainable: bool) -> None:
    assign_roles(graph)
    fold_constants(graph)
    connect_quantized_gradients(graph)
    if optimize:
        share_repeated_work(graph)
    apply_rules(graph, norms.RULES + group_norm.RULES + affine.RULES)
    recognize_layers(graph)
    lay_out_weights(graph)
