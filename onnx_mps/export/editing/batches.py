"""Opens the batch axis of a graph that was exported for one batch size, and declares it so."""

from __future__ import annotations

import copy

from onnx import TensorShapeProto, ValueInfoProto

from onnx_mps.export.editing.snapshot import Snapshot
from onnx_mps.export.pieces import Request
from onnx_mps.export.ports import fixed_axes
from onnx_mps.export.refusal import refusal
from onnx_mps.export.shapes import dimensions, fixed_sizes
from onnx_mps.ir import Graph
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.graph import Model
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.sizes.batch.editing import carry_out
from onnx_mps.sizes.batch.layout import STACKED, BatchLayout
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.batch.results import plan_results
from onnx_mps.sizes.batch.search import Search
from onnx_mps.text import unique


def open_batch(model: Model, kept: KeptGraph) -> None:
    """Open the graph's batch axis, unless it is open already."""
    graph = model.graph
    kept.restore_roles(graph)  # weights may change, so nothing may be concluded from their values
    for plan in Search(graph).plans():
        plan_results(plan, graph)
        if plan.obstacle:
            raise refusal(f"its batch axis cannot be opened, because {plan.reason}")
        _declare(graph, plan)
        carry_out(plan, graph)


def _declare(graph: Graph, plan: BatchPlan) -> None:
    taken = {each.dim_param for value in graph.inputs for each in dimensions(value.declared)}
    name = unique("batch", taken.__contains__)
    for value in plan.layouts:
        declared = value.declared if value in plan.inputs else None
        value.declared = declared and _opened(declared, plan.layouts[value], plan, name)
    # An input that nothing reads is fed the batch too.
    for value in graph.inputs:
        if not value.users and value.declared and fixed_sizes(value).get(0) == plan.size:
            value.declared = _opened(value.declared, BatchLayout(0), plan, name)
            value.facts = value.facts._replace(shape=value.shape and (Symbol(), *value.shape[1:]))
    for each in (graph, *(body for node in graph.walk() for body in node.subgraphs.values())):
        ports = each.source.outputs if each.source else []
        for position, (port, value) in enumerate(zip(ports, each.outputs)):
            if layout := plan.results[each].get(position) or plan.layouts.get(value):
                ports[position] = _opened(port, layout, plan, name)


def _opened(info: ValueInfoProto, layout: BatchLayout, plan: BatchPlan, name: str) -> ValueInfoProto:
    opened = copy.deepcopy(info)
    sizes = dimensions(opened) if opened.type.tensor_type.HasField("shape") else None
    if sizes is not None and layout == STACKED:
        opened.type.tensor_type.shape.dim.insert(0, TensorShapeProto.Dimension(dim_param=name))
    elif sizes and layout.axis is not None and layout.axis < len(sizes):
        size = sizes[layout.axis]
        if size.dim_value == plan.size:
            size.dim_param = name
        else:  # the batch shares the axis
            size.Clear()
    return opened


def wants_open_batch(request: Request, snapshot: Snapshot, graph: Graph) -> bool:
    """Whether a part that was exported for one batch size is given others by what is being saved around it."""
    if slot := request.slot:
        is_fixed = any(0 in fixed_sizes(value) for value in graph.inputs[:1])
        return is_fixed and slot.kept is not snapshot.kept and (0, 0) in slot.open_axes
    if not (request.path and request.example):
        return False
    tensors = request.example.tensors
    fixed = fixed_axes(snapshot.modules[snapshot.loaded_at.path], request.example, graph, request.path)
    return any(axis == 0 and tensors[position].shape[0] != size for (position, axis), _, size in fixed)
