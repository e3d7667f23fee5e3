"""The editor with which a pass rewrites a graph node by node. It infers the facts of what it adds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx.defs import onnx_opset_version

from onnx_mps.analysis.inference import infer
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import remove_if_unused, replace_uses, set_inputs, sweep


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
        node.stack = self.current.stack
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
            if new.data is None and not new.name:
                new.name = old.name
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
    sweep(graph)
