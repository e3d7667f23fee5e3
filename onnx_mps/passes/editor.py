"""The editor with which a pass rewrites a graph node by node."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_mps.analysis.builder import Builder
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import remove_if_unused, replace_uses, set_inputs, sweep


class Editor(Builder):
    """Edits at the node that is being visited. What it adds runs just before that node."""

    @property
    def current(self) -> Node:
        assert self.serving
        return self.serving

    def become(self, kind: str, *inputs: Value | None, **attributes: Any) -> None:
        """Compute the current node's first output another way. It inherits the origins of what this makes unused."""
        node = self.current
        node.domain, _, node.op = kind.rpartition(".")
        node.opset = 1 if node.domain else self.opset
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
    editor = Editor([])
    for node in graph.nodes:
        if node.removed:
            continue
        for subgraph in node.subgraphs.values():
            rewrite(subgraph, visit)
        editor.serving = node
        added_from = len(editor.nodes)
        visit(node, editor)
        for added in editor.nodes[added_from:]:
            remove_if_unused(added)
        editor.nodes.append(node)
    graph.nodes = editor.nodes
    sweep(graph)
