"""`open_batch`: finds the batch of a graph with fixed sizes, opens it, and says which sizes the graph then takes."""

from __future__ import annotations

from onnx_mps.ir import Graph
from onnx_mps.ir.facts import Declared
from onnx_mps.sizes.batch.editing import carry_out
from onnx_mps.sizes.batch.plan import Plan
from onnx_mps.sizes.batch.results import plan_results
from onnx_mps.sizes.batch.search import Search
from onnx_mps.sizes.rules import BakedSize, Batch, SizeRules


def open_batch(graph: Graph) -> SizeRules:
    """The graph is left as it is unless the opened one is exact: the file's result on each sample, joined.

    No weight is renamed or reshaped. New nodes are standard operators of the graph's opset (of opset 8, if that
    is older), each in the stack of the node that it serves.
    """
    declared = {
        size: (position, axis)
        for position, value in enumerate(graph.inputs)
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, Declared) and value.users
    }
    if not declared:
        return SizeRules()
    search = Search(graph)
    plan = search.best_plan()
    batch, reasons = None, {}
    if plan and plan.obstacle and plan.size > 1:  # only a file for one sample can run sample by sample
        reasons = {(graph.inputs.index(value), axis): plan.reason for value, axis in plan.inputs.items()}
    elif plan and (search.is_needed(plan) or _is_for_one_sample(plan)):
        batch = _open(graph, plan, search)
    baked = [
        BakedSize(*declared[size], size.number, str(node.origins[0]), reasons.get(declared[size]))
        for size, node in search.baked.items()
        if not (batch and declared[size] in batch.axes.items())
    ]
    return SizeRules(tuple(sorted(baked)), batch)


def _is_for_one_sample(plan: Plan) -> bool:
    """Then even a graph with nothing baked in must not mix the samples, as a mean over all axes would."""
    return plan.size == 1 and any(value.rank != 1 for value in plan.inputs)


def _open(graph: Graph, plan: Plan, search: Search) -> Batch:
    joins = plan_results(plan, graph)
    is_edited = not plan.obstacle and any((*plan.edits.values(), *plan.results.values()))
    must_agree = is_edited or search.is_baked(plan)
    # The inputs that were taken to be shared may still be given a batch, at the price of running sample by sample.
    wider = None if plan.obstacle or plan.size > 1 else plan.wider
    inputs = (wider.inputs if wider else {}) | plan.inputs
    axes = {graph.inputs.index(value): axis for value, axis in inputs.items()}
    apart = tuple(graph.inputs.index(value) for value in inputs if value not in plan.inputs) if wider else None
    if is_edited:
        carry_out(plan, graph)
    return Batch(plan.size, axes, joins, (wider or plan).reason, apart, must_agree)
