"""Adds nodes to a graph, with their results' types and sizes inferred, and rewrites a graph node by node."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnx.defs import onnx_opset_version

from onnx_mps.analysis.inference import infer
from onnx_mps.ir import Graph, Node, Origin, Value
from onnx_mps.ir.editing import remove_if_unused, replace_uses, set_inputs, sweep


class Builder:
    """Appends new nodes to `nodes`. An operator outside the standard domain is written `domain.Name`.

    serving: the node of the graph that they work for. They take its origin and belong to its module.
    opset: the version in which standard operators are spelt, by default the newest. The writer converts them.
    """

    def __init__(self, nodes: list[Node], serving: Node | None = None, opset: int | None = None) -> None:
        self.nodes, self.serving, self.opset = nodes, serving, opset or onnx_opset_version()

    def add(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Add a node of one output, and give that."""
        return self.add_many(kind, inputs, 1, **attributes)[0]

    def add_named(self, name: str, kind: str, /, *inputs: Value | None, **attributes: Any) -> Value:
        """Add a node that has a name in the file. The name tells its module when the file is loaded."""
        value = self.add(kind, *inputs, **attributes)
        self.nodes[-1].origins = [Origin(name, self.nodes[-1].op, "")]
        return value

    def add_like(self, model: Value, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Add a node whose result is known to have the type and shape of `model`."""
        value = self.add(kind, *inputs, **attributes)
        value.facts = model.facts._replace(contents=None)
        return value

    def add_many(self, kind: str, inputs: Sequence[Value | None], outputs: int, **attributes: Any) -> list[Value]:
        """Add a node of several outputs, and give them."""
        domain, _, op = kind.rpartition(".")
        return self._add(op, domain, 1 if domain else self.opset, inputs, outputs, attributes, self.serving)

    def add_copy(self, node: Node, inputs: Sequence[Value | None]) -> list[Value]:
        """Add the same operator, of the same opset and in the same module, on other inputs."""
        outputs = self._add(node.op, node.domain, node.opset, inputs, len(node.outputs), dict(node.attributes), node)
        self.nodes[-1].origins, self.nodes[-1].source = list(node.origins), node.source
        return outputs

    def _add(
        self,
        op: str,
        domain: str,
        opset: int,
        inputs: Sequence[Value | None],
        outputs: int,
        attributes: dict[str, Any],
        serving: Node | None,
    ) -> list[Value]:
        present = list(inputs)
        while present and present[-1] is None:
            present.pop()
        node = Node(op, present, [Value("") for _ in range(outputs)], attributes, domain, opset, [])
        if serving:
            node.origins, node.scope, node.stack = serving.origins[:1], serving.scope, serving.stack
        infer(node)
        self.nodes.append(node)
        return list(node.outputs)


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
        node, added = self.current, value.producer
        assert added
        node.domain, node.op, node.opset, node.attributes = added.domain, added.op, added.opset, added.attributes
        del node.outputs[len(added.outputs) :]
        set_inputs(node, added.inputs)

    def set_input(self, position: int, value: Value) -> None:
        inputs = self.current.inputs + [None] * (position + 1 - len(self.current.inputs))
        inputs[position] = value
        set_inputs(self.current, inputs)

    def forward(self, *values: Value | None) -> None:
        """Drop the current node: its readers get `values` in place of its outputs. None is for one that has none."""
        for old, new in zip(self.current.outputs, values):
            if new is not None:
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
