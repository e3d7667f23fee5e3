"""Follows a batch from a graph's inputs to its outputs, and plans the edits that open it."""

from __future__ import annotations

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.sizes.batch.layout import LEADING, STACKED, AcrossSamplesError, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView, check_movable
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.batch.rules import BatchLayouts, follow_node
from onnx_mps.sizes.example import static_size

_NOISE = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def follow(plan: BatchPlan, graph: Graph, past_obstacles: bool) -> None:
    """With `past_obstacles`, go on by guessing, which tells how to join the results of single samples."""
    for node in graph.nodes:
        try:
            found = _follow_control(plan, node) if node.subgraphs else _follow_plain(plan, node)
        except LostError as error:
            if isinstance(error, AcrossSamplesError):
                plan.obstacle, plan.relates_samples = (node, str(error)), True
                return
            plan.obstacle = plan.obstacle or (node, str(error))
            if not past_obstacles:
                return
            found = [_guess(plan, value) for value in node.outputs]
        plan.progress += plan.obstacle is None
        layouts = [found] * len(node.outputs) if isinstance(found, BatchLayout) else found or ()
        plan.layouts.update((value, layout) for value, layout in zip(node.outputs, layouts) if layout)


def _follow_plain(plan: BatchPlan, node: Node) -> BatchLayouts:
    if any(value in plan.layouts for value in node.inputs):
        is_measure = node.kind in ("Shape", "Size")
        if plan.obstacle and is_measure and static_size(plan.example.shape(node.present_inputs[0])) is None:
            return LEADING  # past an obstacle, sizes may differ between the samples
        try:
            return follow_node(NodeView(plan, node))
        except (LookupError, TypeError, ValueError) as error:
            # It may sit in a branch that never runs; if it does run, it fails under its own name.
            raise LostError("has inputs that do not fit its operator") from error
    if node.kind in _NOISE:
        raise LostError("draws random numbers for the file's samples only")
    return None


def _guess(plan: BatchPlan, value: Value) -> BatchLayout:
    shape = plan.shape(value)
    if shape is not None and 1 in shape[:2]:
        return BatchLayout(shape.index(1))
    return STACKED if static_size(shape) is not None and plan.size == 1 else LEADING


def _follow_control(plan: BatchPlan, node: Node) -> BatchLayouts:
    inner = [each for graph in node.subgraphs.values() for each in graph.walk()]
    read = {value for each in (node, *inner) for value in each.present_inputs}
    read.update(value for each in (node, *inner) for graph in each.subgraphs.values() for value in graph.outputs)
    if read.isdisjoint(plan.layouts) and not any(each.kind in _NOISE for each in inner):
        return None
    if node.kind != "If":
        raise LostError("repeats steps that may differ between samples")
    condition = node.present_inputs[0]
    if condition in plan.layouts:
        raise LostError("may take another branch for each sample")

    taken = plan.example.branch_taken(node)
    is_settled = taken is not None and plan.dependence.of_contents(condition) <= plan.fixed
    branches = [taken] if taken and is_settled else list(node.subgraphs.values())
    for branch in branches:
        follow(plan, branch, past_obstacles=False)
        if plan.obstacle:
            raise LostError(plan.obstacle[1])
    return [_agree(plan, branches, position) for position in range(min(len(branch.outputs) for branch in branches))]


def _agree(plan: BatchPlan, branches: list[Graph], position: int) -> BatchLayout | None:
    """The layout of the first branch that has one, to which the other's result is brought."""
    results = [branch.outputs[position] for branch in branches]
    layout = next((plan.layouts[value] for value in results if value in plan.layouts), None)
    ranks = {plan.example.value(value).rank for value in results}
    for branch, value in zip(branches, results):
        if layout and len(branches) > 1 and (None in ranks or len(ranks) > 1):
            raise LostError("gives results whose ranks depend on its branch")
        if layout and plan.layouts.get(value) != layout:
            if plan.size > 1:
                raise LostError("lays out the samples differently in its two branches")
            check_movable(plan.shape(value) or (), plan.layouts.get(value))
            check_movable(plan.shape(value) or (), layout)
            plan.results[branch][position] = layout
    return layout
