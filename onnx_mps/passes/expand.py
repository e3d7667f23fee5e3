"""Replaces each node whose operator is defined by simpler nodes, as most of ai.onnx.ml is."""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.inference import infer
from onnx_mps.errors import ModelFileError
from onnx_mps.importer.files import DAMAGED
from onnx_mps.ir import Graph, Node


def expand_operators(graph: Graph) -> None:
    has_expanded = False

    def visit(node: Node, editor: Editor) -> None:
        nonlocal has_expanded
        operator = node.operator
        if has_expanded:
            infer(node)  # the simpler nodes may tell more, such as the type of a map's values
        if node.kind in ("Cast", "CastLike") and node.input_types[0] != node.output.dtype == TensorProto.STRING:
            editor.become("onnx_mps.NumbersAsText", node.inputs[0])
        if operator is None or "graph" not in operator.signature.context:
            return
        context = {name: {"graph": editor, "opset": node.opset}[name] for name in operator.signature.context}
        try:
            results = operator.function(*node.inputs, **node.attributes, **context)
        except ModelFileError as error:
            raise ModelFileError(f"In the graph, {node.origins[0]} is malformed: {error}. {DAMAGED}") from None
        results = [results] if operator.outputs == 1 else results
        for output, result in zip(node.outputs, results):
            result.name = output.name
        editor.forward(*results)
        has_expanded = True

    rewrite(graph, visit)
