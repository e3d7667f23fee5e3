"""Changing a graph. A node that loses its last reader goes at once, so use counts are always exact."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx.defs import onnx_opset_version

from onnx_mps.graph.core import Graph, Node, Value
from onnx_mps.graph.data import Data
from onnx_mps.graph.inference import infer


def constant(contents: Any, dtype: Any = None) -> Value:
    return Value("", data=Data.of(np.asarray(contents, dtype)))


class Editor:
    """Edits at the node being visited. New standard nodes are of the newest opset.

    An operator outside the standard domain is written `domain.Name`.
    """

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.current: Node

    def add(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Insert a node of one output before the current one."""
        return self.add_many(kind, inputs, 1, **attributes)[0]

    def add_like(self, model: Value, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """As `add`, for a result known to have the type and shape of `model`."""
        value = self.add(kind, *inputs, **attributes)
        value.facts = model.facts._replace(contents=None)
        return value

    def add_many(self, kind: str, inputs: Sequence[Value | None], outputs: int, **attributes: Any) -> list[Value]:
        domain, _, op = kind.rpartition(".")
        values = [Value("") for _ in range(outputs)]
        opset = 1 if domain else onnx_opset_version()
        node = Node(op, inputs, values, attributes, domain, opset, self.current.origins[:1], self.current.scope)
        infer(node)
        self.nodes.append(node)
        return values

    def become(self, kind: str, *inputs: Value | None, **attributes: Any) -> None:
        """Compute the current node's first output another way. It inherits the origins of what this makes unused."""
        node = self.current
        node.domain, _, node.op = kind.rpartition(".")
        node.opset = 1 if node.domain else onnx_opset_version()
        node.attributes = attributes
        del node.outputs[1:]
        set_inputs(node, inputs)

    def become_as(self, value: Value) -> None:
        """Take over the work of the node just added for `value`."""
        assert value.producer
        self.become(value.producer.kind, *value.producer.inputs, **value.producer.attributes)

    def forward(self, *values: Value) -> None:
        """Drop the current node: its readers get `values` in place of its outputs."""
        for old, new in zip(self.current.outputs, values):
            replace_uses(old, new)
        remove_if_unused(self.current)


def rewrite(graph: Graph, visit: Callable[[Node, Editor], object]) -> None:
    """Visit every node in order, subgraphs included."""
    editor = Editor()
    for node in graph.nodes:
        if node.removed:
            continue
        for subgraph in node.subgraphs.values():
            rewrite(subgraph, visit)
        editor.current = node
        added_from = len(editor.nodes)
        visit(node, editor)
        for added in editor.nodes[added_from:]:
            remove_if_unused(added)
        editor.nodes.append(node)
    graph.nodes = editor.nodes
    _sweep(graph)


def _sweep(graph: Graph) -> None:
    graph.nodes = [node for node in graph.nodes if not node.removed]
    for node in graph.nodes:
        for subgraph in node.subgraphs.values():
            _sweep(subgraph)


def prune(graph: Graph) -> None:
    for node in list(graph.walk()):
        remove_if_unused(node)
    _sweep(graph)


def set_inputs(node: Node, inputs: Sequence[Value | None]) -> None:
    previous, node.inputs = node.inputs, list(inputs)
    while node.inputs and node.inputs[-1] is None:
        node.inputs.pop()
    for value in node.present_inputs:
        value.add_user(node)
    for gone in _release((node, value) for value in previous):
        node.origins += [origin for origin in gone.origins if origin not in node.origins]


def replace_uses(old: Value, new: Value) -> None:
    """The producer of `old` stays until `remove_if_unused`."""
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
