"""Changing a graph. A node that loses its last reader goes at once, so use counts are always exact."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import CycleError
from typing import Any

import numpy as np

from onnx_mps.ir.data import Data
from onnx_mps.ir.graph import Graph, Node, Value
from onnx_mps.ir.search import in_order


def constant(contents: Any, dtype: Any = None) -> Value:
    return Value("", data=Data.of(np.asarray(contents, dtype)))


def sweep(graph: Graph) -> None:
    """Drop the nodes that are marked as removed from the lists that still hold them."""
    graph.nodes = [node for node in graph.nodes if not node.removed]
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            sweep(subgraph)


def prune(graph: Graph) -> None:
    for node in list(graph.walk()):
        remove_if_unused(node)
    sweep(graph)


def set_inputs(node: Node, inputs: Sequence[Value | None]) -> None:
    previous, node.inputs = node.inputs, list(inputs)
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    for value in node.present_inputs:
        value.add_user(node)
    for gone in _release((node, value) for value in previous):
        node.origins += [origin for origin in gone.origins if origin not in node.origins]


def set_output(graph: Graph, position: int, value: Value) -> None:
    previous, graph.outputs[position] = graph.outputs[position], value
    value.add_user(graph)
    _release([(graph, previous)])


def set_outputs(graph: Graph, outputs: Sequence[Value]) -> None:
    """Give the graph other outputs, and drop the nodes that those do not need."""
    previous, graph.outputs = graph.outputs, list(outputs)
    graph.declared_shapes = [[] for _ in outputs]
    for value in outputs:
        value.add_user(graph)
    _release((graph, value) for value in previous)
    prune(graph)


def replace_uses(old: Value, new: Value) -> None:
    """Make every reader of `old` read `new`. The producer of `old` stays until `remove_if_unused`."""
    for user, count in old.users.items():
        values: list[Any] = user.inputs if isinstance(user, Node) else user.outputs
        values[:] = [new if value is old else value for value in values]
        new.users[user] = new.users.get(user, 0) + count
    old.users = {}


def remove_if_unused(node: Node) -> None:
    if _is_unused(node):
        _release(_remove(node))


def _is_unused(node: Node) -> bool:
    return not node.removed and not any(value.users for value in node.outputs)


def _remove(node: Node) -> list[tuple[Node | Graph, Value | None]]:
    node.removed = True
    reads: list[tuple[Node | Graph, Value | None]] = [(node, value) for value in node.inputs]
    return reads + [(graph, value) for graph in node.subgraphs.values() for value in graph.outputs]


def _release(reads: Iterable[tuple[Node | Graph, Value | None]]) -> list[Node]:
    """Take back reads, and return the nodes that go with them."""
    pending, gone = list(reads), []
    while pending:
        user, value = pending.pop()
        if value is None:
            continue
        value.users[user] -= 1
        if not value.users[user]:
            del value.users[user]
        if value.producer and _is_unused(value.producer):
            gone.append(value.producer)
            pending += _remove(value.producer)
    return gone


def reads(node: Node) -> list[Value]:
    """The node's inputs, and the values that its subgraphs read."""
    inner = [value for graph in node.subgraphs.values() for each in graph.nodes for value in reads(each)]
    return node.present_inputs + inner + [value for graph in node.subgraphs.values() for value in graph.outputs]


def sort_nodes(graph: Graph) -> bool:
    """Put each node after what it reads, and otherwise keep the order. False if there is a cycle."""
    own = {node for node in graph.nodes if not node.removed}

    def needs(node: Node) -> list[Node]:
        return [value.producer for value in reads(node) if value.producer in own]

    try:
        graph.nodes = in_order([node for node in graph.nodes if node in own], needs)
    except CycleError:
        return False
    return all(sort_nodes(subgraph) for node in graph.nodes for subgraph in node.subgraphs.values())
