"""What a graph's GroupQueryAttention nodes expect of their caller, which its inputs do not show."""

from __future__ import annotations

from typing import NamedTuple

from onnx import GraphProto

from onnx_mps.importer.protos import walk


class AttentionNodes(NamedTuple):
    """What a graph's GroupQueryAttention nodes expect of their caller.

    counts_tokens: they learn each row's length by summing the mask, and so cannot skip padding. See `padding`.
    windows: by the name of a past input, the least rows of a cache that is a buffer for a sliding window.
    """

    counts_tokens: bool
    windows: dict[str, int]

    @classmethod
    def of(cls, graph: GraphProto) -> AttentionNodes:
        counts_tokens, windows = False, dict[str, int]()
        sums: set[str] = set()  # and what is computed from them
        for node in walk(graph.node):
            if node.op_type == "GroupQueryAttention":
                counts_tokens |= not sums.isdisjoint(node.input[5:6])
                attributes = {attribute.name: attribute.i for attribute in node.attribute}
                if attributes.get("sliding_window_cache"):
                    windows |= dict.fromkeys(node.input[3:4], attributes.get("local_window_size", 1))
            elif node.op_type == "ReduceSum" or not sums.isdisjoint(node.input):
                sums.update(node.output)
        return cls(counts_tokens, windows)
