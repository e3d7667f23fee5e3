"""Evaluates what depends only on constants, and drops nodes that do nothing. Weights are never folded."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.binding import run_on_constants
from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.inference import infer
from onnx_mps.analysis.kinds import GROWING, SIZE_KEEPING
from onnx_mps.ir import Data, Graph, Node, Value, constant
from onnx_mps.ir.sizes import contents_of, static_size

# A tiny file can ask for a huge constant. Past these limits it is computed when the model runs, or never.
MOST_ELEMENTS = 1 << 22
MOST_ELEMENTS_IN_ALL = 1 << 25


def fold_constants(graph: Graph) -> None:
    rewrite(graph, _ConstantFolder().visit)


class _ConstantFolder:
    def __init__(self) -> None:
        self.budget = MOST_ELEMENTS_IN_ALL
        self.learnt_about: set[Value] = set()

    def visit(self, node: Node, editor: Editor) -> None:
        if node.subgraphs or not self.learnt_about.isdisjoint(node.inputs):
            infer(node)
            self.learnt_about.update(node.outputs)
        if node.domain or not node.inputs or (first := node.inputs[0]) is None:
            return
        if node.op == "CastLike" and (target := node.input(1)) and target.dtype:
            editor.become("Cast", first, to=target.dtype, **node.attributes)
        results: list[Value] | None
        if node.op == "Identity" or (node.op == "Cast" and first.dtype == node.attributes.get("to")):
            editor.forward(first)
        elif node.op == "If" and first.constant is not None:
            branch = node.subgraphs["then_branch" if first.constant.any() else "else_branch"]
            self.learnt_about.update(branch.outputs)
            editor.forward(*branch.outputs)
            editor.nodes += [inner for inner in branch.nodes if not inner.removed]
        elif results := self.evaluate(node, first):
            for result, output in zip(results, node.outputs):
                result.name = output.name
            self.learnt_about.update(results)
            editor.forward(*results)

    def evaluate(self, node: Node, first: Value) -> list[Value] | None:
        # The length of a shape is a rank, which is sure; other sizes wait for run time.
        if node.op == "Shape" and (first.is_constant or contents_of(first) is not None):
            return [constant((first.shape or ())[node.attributes.get("start") : node.attributes.get("end")], np.int64)]
        if node.op not in SIZE_KEEPING and node.op not in GROWING:
            return None
        if not all(value.is_constant for value in node.present_inputs):
            return None
        if any(value.dtype in (None, TensorProto.STRING) for value in node.present_inputs + node.outputs):
            return None
        sizes = [static_size(value.shape) for value in node.outputs]
        if any(size is None or size > min(MOST_ELEMENTS, self.budget) for size in sizes):
            return None
        if (arrays := run_on_constants(node)) is None:
            return None
        self.budget -= sum(filter(None, sizes))
        return [Value("", data=Data.of(array)) for array in arrays]
