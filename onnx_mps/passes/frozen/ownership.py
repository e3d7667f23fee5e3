"""Which weights a rewrite may change."""

from __future__ import annotations

from collections import Counter

from onnx_mps.graph import Data, Graph, Node


class Ownership:
    def __init__(self, graph: Graph) -> None:
        # Each call of a model-local function has its own value for a tensor that the file stores once.
        self._values_at = Counter(slot.site for leaf in graph.leaves() if leaf.data for slot in leaf.data.slots)

    def weights(self, node: Node) -> list[Data] | None:
        """The node's inputs after the first, if they are stored weights that nothing else reads."""
        found = []
        for value in node.present_inputs[1:]:
            data = value.data
            if data is None or value.is_constant or value.users != {node: 1} or not data.slots:
                return None
            if any(self._values_at[slot.site] > 1 for slot in data.slots):
                return None
            found.append(data)
        return found
