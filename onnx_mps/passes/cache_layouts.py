"""Lets the GroupQueryAttention layers of a decoder share their work on positions, mask and rotation."""

from __future__ import annotations

from onnx_mps.ir import INTERNAL, Graph, Value
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.facts import Facts

_INPUTS, _OUTPUTS = 17, 4
# seqlens_k, total_sequence_length, cos_cache, sin_cache, position_ids and query_seqlens
_DECIDING_INPUTS = (5, 6, 7, 8, 9, 16)
_DECIDING_ATTRIBUTES = ("causal", "do_rotary", "local_window_size", "sliding_window_cache")


def share_cache_layouts(graph: Graph) -> None:
    """Make the first such layer return its layout, and the others take it as a last input."""
    layouts: dict[tuple[object, ...], Value] = {}
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            share_cache_layouts(subgraph)
        if node.kind != "com.microsoft.GroupQueryAttention":
            continue
        node.domain = INTERNAL
        key = (*map(node.input, _DECIDING_INPUTS), *map(node.attributes.get, _DECIDING_ATTRIBUTES))
        if key in layouts:
            set_inputs(node, [*map(node.input, range(_INPUTS)), layouts[key]])
            continue
        layouts[key] = Value("", Facts(containers=("sequence",)))
        node.outputs += [Value("") for _ in range(_OUTPUTS - len(node.outputs))]
        node.outputs[_OUTPUTS:] = [layouts[key]]
        for value in node.outputs:
            value.producer = node
