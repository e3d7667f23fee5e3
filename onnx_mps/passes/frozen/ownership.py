"""Which weights a rewrite may change."""

from __future__ import annotations

from onnx_mps.ir import Data, Node


def own_weights(node: Node) -> list[Data] | None:
    """The node's inputs after the first, if they are stored weights that nothing else reads."""
    found = []
    for value in node.present_inputs[1:]:
        data = value.data
        if data is None or value.is_constant or value.users != {node: 1} or not data.bindings:
            return None
        found.append(data)
    return found
