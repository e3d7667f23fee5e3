"""Common subexpression elimination: what one module computes several times is computed once.

Across modules that would change their inputs and outputs. There, the compiler shares the work.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable
from typing import Any

from onnx import TensorProto

from onnx_mps.ir import Data, Graph, Node
from onnx_mps.ir.editing import prune, replace_uses
from onnx_mps.ir.sizes import is_size

_LARGEST_COMPARED = 1 << 22


def eliminate_common_subexpressions(graph: Graph) -> None:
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
        earlier = seen.setdefault((node.stack, _sizes(node) or (operator.function, *_call(node))), node)
        if earlier is not node:
            for repeated, kept in zip(node.outputs, earlier.outputs):
                replace_uses(repeated, kept)


def _call(node: Node) -> tuple[Hashable, ...]:
    attributes = tuple((name, _key(value)) for name, value in sorted(node.attributes.items()))
    return node.kind, len(node.outputs), tuple(node.inputs), attributes


def _sizes(node: Node) -> Hashable:
    """What identifies a node that computes sizes.

    Each layer reads the batch size and the length anew, and makes its mask from those.
    """
    contents = node.output.facts.contents
    if len(node.outputs) > 1 or contents is None or not contents.size or not all(map(is_size, contents.flat)):
        return None
    return node.output.dtype, contents.shape, *contents.flat


def _key(value: Any) -> Hashable:
    if not isinstance(value, Data):
        return repr(value)  # tells 0.0 from -0.0
    if value.size > _LARGEST_COMPARED or value.onnx_type == TensorProto.STRING:
        return value
    return value.onnx_type, value.shape, value.array.tobytes()
