"""Carries out a plan."""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.inference import infer
from onnx_mps.ir import Graph, Node, Origin, Value
from onnx_mps.ir.editing import prune
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.sizes import product, quotient
from onnx_mps.ops.helpers.shapes import ALL_THE_WAY
from onnx_mps.sizes.batch.builder import BatchBuilder
from onnx_mps.sizes.batch.layout import STACKED, BatchLayout
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.batch.results import can_squeeze


def carry_out(plan: BatchPlan, graph: Graph) -> None:
    for value in plan.layouts:
        plan.shape(value)  # from the facts of the file, before they change
    for node in graph.walk() if plan.edits else ():
        for value in node.present_inputs if node in plan.edits else ():
            plan.shape(value)
    editor = _PlanApplier(plan)
    for value in plan.inputs:
        editor.open_facts(value)
    editor.edit(graph, is_model=True)
    prune(graph)


class _PlanApplier:
    def __init__(self, plan: BatchPlan) -> None:
        self.plan = plan
        self.count = Symbol()

    def edit(self, graph: Graph, is_model: bool = False) -> None:
        nodes: list[Node] = []
        for node in graph.nodes:
            for subgraph in node.subgraphs.values():
                self.edit(subgraph)
            if node in self.plan.edits and not node.removed:
                outputs, builder = list(node.outputs), BatchBuilder(self.plan, node, node.present_inputs)
                for edit in self.plan.edits[node]:
                    edit(builder)
                nodes += builder.nodes if builder.placed else [*builder.nodes, node]
            else:
                outputs = node.outputs
                nodes.append(node)
            if not node.removed and (node.kind == "Shape" or node.output.facts.contents is not None):
                infer(node)  # sizes of the batch have become constants
            for value in outputs:
                self.open_facts(value)
        for position, layout in self.plan.results[graph].items():
            nodes += self._edit_result(graph, position, layout, is_model)
        graph.nodes = nodes

    def open_facts(self, value: Value) -> None:
        """Put the number of samples into a value's inferred shape. Its other sizes stay as they were."""
        layout, shape = self.plan.layouts.get(value), value.shape
        if layout is None or shape is None:
            return
        if layout.axis is None:
            shape = (self.count, *shape)
        elif layout.axis < len(shape):
            each = quotient((self.plan.shape(value) or shape)[layout.axis], self.plan.size)
            # A flattened head must not be taken to have the batch's size, since a wider one may replace it.
            is_flattened = len(shape) == 1 and value.producer is not None and value.producer.kind == "Reshape"
            size = product([self.count, each]) if isinstance(each, int) and not is_flattened else Symbol()
            shape = (*shape[: layout.axis], size, *shape[layout.axis + 1 :])
        value.facts = value.facts._replace(shape=shape, contents=None)

    def _edit_result(self, graph: Graph, position: int, layout: BatchLayout, is_model: bool) -> list[Node]:
        """Bring a graph's result to a layout, by nodes outside any block, so that blocks return what they did."""
        value = graph.outputs[position]
        origins = value.producer.origins if value.producer else [Origin("", "Identity", value.name)]
        builder = BatchBuilder(self.plan, Node("Identity", [], [Value("")], {}, "", self.plan.opset, origins), [value])
        operand, result = self.plan.operand(value), value
        if operand.layout != layout:
            result = builder.arranged(operand, layout, operand.shape)
        if layout == STACKED and is_model:  # with one sample, the result must be the file's
            result = (
                builder.add("Squeeze", result) if can_squeeze(operand.shape) else _unstacked_if_one(builder, result)
            )
        graph.outputs[position] = result
        result.add_user(graph)
        value.users[graph] -= 1
        if not value.users[graph]:
            del value.users[graph]
        return builder.nodes


def _unstacked_if_one(new: BatchBuilder, stack: Value) -> Value:
    is_one = new.add("Cast", new.add("Equal", new.vector([new.count]), new.vector([1])), to=TensorProto.INT64)
    return new.add("Reshape", stack, new.add("Slice", new.add("Shape", stack), is_one, new.vector([ALL_THE_WAY])))
