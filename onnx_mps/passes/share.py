"""Computes once what the graph computes several times, such as each layer's copy of the mask arithmetic."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

from onnx import TensorProto

from onnx_mps.graph import Data, Graph, Node
from onnx_mps.graph.editing import prune, replace_uses

_LARGEST_COMPARED = 1 << 22


def share_repeated_work(graph: Graph) -> None:
    _share_constants(graph)
    _share_nodes(graph, ChainMap())
    prune(graph)


def _share_constants(graph: Graph) -> None:
    first = {}  # type: ignore[var-annotated]
    for value in graph.leaves():
        if value.is_constant and value.data and (kept := first.setdefault(_key(value.data), value)) is not value:
            replace_uses(value, kept)


def _share_nodes(graph: Graph, seen: ChainMap[Hashable, Node]) -> None:
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            _share_nodes(subgraph, seen.new_child())
        operator = node.operator
        if operator is None or operator.random:
            continue
        attributes = tuple((name, _key(value)) for name, value in sorted(node.attributes.items()))
        earlier = seen.setdefault(
            (operator.function, node.kind, len(node.outputs), tuple(node.inputs), attributes), node
        )
        if earlier is not node:
            for repeated, kept in zip(node.outputs, earlier.outputs):
                replace_uses(repeated, kept)


def _key(value: Any) -> Hashable:
    if not isinstance(value, Data):
        return repr(value)  # tells 0.0 from -0.0
    if value.size > _LARGEST_COMPARED or value.onnx_type == TensorProto.STRING:
        return value
    return value.onnx_type, value.shape, value.array.tobytes()
