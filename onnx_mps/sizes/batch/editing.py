"""Carries out a plan."""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.inference import infer
from onnx_mps.ir import Graph, Node, Origin, Value, produced_by
from onnx_mps.ir.editing import prune, remove_if_unused, set_output
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.sizes import product, quotient
from onnx_mps.ops.helpers.shapes import ALL_THE_WAY
from onnx_mps.sizes.batch.builder import BatchBuilder
from onnx_mps.sizes.batch.layout import STACKED, BatchLayout
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.batch.results import can_squeeze


def carry_out(plan: BatchPlan, graph: Graph) -> None:
    for value in (*plan.layouts, *(value for node in plan.edits for value in node.present_inputs)):
        plan.shape(value)  # from the facts of the file, before they change
    count = Symbol()

    def visit(node: Node, editor: Editor) -> None:
        outputs, builder = list(node.outputs), BatchBuilder(editor.nodes, node, plan)
        for edit in plan.edits.get(node, ()):
            edit(builder)
        if not node.removed and (node.kind == "Shape" or node.output.facts.contents is not None):
            infer(node)  # sizes of the batch have become constants
        for value in outputs:
            _open_facts(plan, value, count)

    for value in plan.inputs:
        _open_facts(plan, value, count)
    rewrite(graph, visit)
    for each in graph.graphs():
        for position, layout in plan.results[each].items():
            _edit_result(plan, each, position, layout)
    prune(graph)


def _open_facts(plan: BatchPlan, value: Value, count: Symbol) -> None:
    """Put the number of samples into a value's inferred shape. Its other sizes stay as they were."""
    layout, shape = plan.layouts.get(value), value.shape
    if layout is None or shape is None:
        return
    if layout.axis is None:
        shape = (count, *shape)
    elif layout.axis < len(shape):
        each = quotient((plan.shape(value) or shape)[layout.axis], plan.size)
        # A flattened head must not be taken to have the batch's size, since a wider one may replace it.
        is_flattened = len(shape) == 1 and produced_by(value, "Reshape")
        size = product([count, each]) if isinstance(each, int) and not is_flattened else Symbol()
        shape = (*shape[: layout.axis], size, *shape[layout.axis + 1 :])
    value.facts = value.facts._replace(shape=shape, contents=None)


def _edit_result(plan: BatchPlan, graph: Graph, position: int, layout: BatchLayout) -> None:
    """Bring a graph's result to a layout, by nodes outside any block, so that blocks return what they did."""
    value = graph.outputs[position]
    origins = value.producer.origins if value.producer else [Origin("", "Identity", value.name)]
    returning = Node("Identity", [value], [Value("")], {}, "", plan.opset, origins)
    builder, operand, result = BatchBuilder(graph.nodes, returning, plan), plan.operand(value), value
    if operand.layout != layout:
        result = builder.arranged(operand, layout, operand.shape)
    if layout == STACKED and graph is plan.graph:  # with one sample, the result must be the file's
        result = builder.add("Squeeze", result) if can_squeeze(operand.shape) else _unstacked_if_one(builder, result)
    set_output(graph, position, result)
    remove_if_unused(returning)


def _unstacked_if_one(new: BatchBuilder, stack: Value) -> Value:
    is_one = new.add("Cast", new.add("Equal", new.vector([new.count]), new.vector([1])), to=TensorProto.INT64)
    return new.add("Reshape", stack, new.add("Slice", new.add("Shape", stack), is_one, new.vector([ALL_THE_WAY])))
