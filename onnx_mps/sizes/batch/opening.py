"""`open_batch`: finds the batch of a graph with fixed sizes, opens it, and says which sizes the graph then takes."""

from __future__ import annotations

from collections.abc import Iterable

from onnx_mps.errors import InputError
from onnx_mps.ir import Graph
from onnx_mps.ir.facts import Declared
from onnx_mps.sizes.batch.editing import carry_out
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.batch.results import plan_results
from onnx_mps.sizes.batch.search import Search
from onnx_mps.sizes.rules import BakedSize, Batch, SizeRules


def vouch_for(graph: Graph, axes: Iterable[tuple[str, int]]) -> None:
    """Take the user's word that no constant came from the sizes of these axes, each given with its input's name."""
    shapes = {value.name: value.shape for value in graph.inputs}
    for name, axis in axes:
        if name not in shapes:
            raise InputError(f"dynamic_axes names {name!r}, but the model's inputs are {list(shapes)}.")
        shape = shapes[name]
        if shape is not None and not (isinstance(axis, int) and -len(shape) <= axis < len(shape)):
            raise InputError(f"dynamic_axes names axis {axis!r} of {name!r}, which has {len(shape)} axes.")
        if shape and isinstance(size := shape[axis], Declared):
            size.is_vouched = True


def open_batch(graph: Graph) -> SizeRules:
    """Open a graph's fixed batch, and say which sizes the graph then takes.

    The graph is left as it is unless the opened one is exact: the file's result on each sample, joined.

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
    batch, opened = None, set()
    reasons: dict[tuple[int, int], str | None] = {}
    for plan in search.plans():
        axes = {(graph.inputs.index(value), axis) for value, axis in plan.inputs.items()}
        joins = plan_results(plan, graph) if plan.is_one_of_two else None
        if plan.obstacle and plan.relates_samples:
            reasons |= dict.fromkeys(axes, plan.reason)
        elif joins is not None:
            carry_out(plan, graph)
            opened |= axes
            batch = Batch(plan.size, dict(sorted(opened)), joins, is_paired=True)
        elif search.is_needed(plan) or _is_for_one_sample(plan):
            batch = _open(graph, plan, search)
            opened.update(batch.axes.items())
    baked, ties = [], search.baked
    for size, node in (ties.periodic | ties.exact).items():
        if (place := declared.get(size)) and place not in opened:
            period = 0 if size in ties.exact else ties.stride
            baked.append(BakedSize(*place, size.number, str(node.origins[0]), reasons.get(place), period))
    return SizeRules(tuple(sorted(baked)), batch)


def _is_for_one_sample(plan: BatchPlan) -> bool:
    """Whether the file takes one sample. Such a graph must keep samples apart even if nothing is baked in."""
    return plan.size == 1 and any(value.rank != 1 for value in plan.inputs)


def _open(graph: Graph, plan: BatchPlan, search: Search) -> Batch:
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
