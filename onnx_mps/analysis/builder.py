"""Makes the nodes that passes and edits add to a graph, and infers their results' types and sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnx.defs import onnx_opset_version

from onnx_mps.analysis.inference import infer
from onnx_mps.ir import Node, Origin, Value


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
