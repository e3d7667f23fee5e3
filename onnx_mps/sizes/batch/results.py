"""How a model's results hold a batch: as the results of its samples, joined."""

from __future__ import annotations

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Shape
from onnx_mps.ir.operators import CUSTOM
from onnx_mps.ir.search import reachable
from onnx_mps.ir.sizes import static_size
from onnx_mps.sizes.batch.builder import HAS_RANGE
from onnx_mps.sizes.batch.copies import same_for_all_samples
from onnx_mps.sizes.batch.layout import LEADING, STACKED, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import check_movable
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.rules import Join


def plan_results(plan: BatchPlan, graph: Graph) -> tuple[Join, ...]:
    joins = []
    for position, value in enumerate(graph.outputs):
        current, wanted = plan.layouts.get(value), _joined_layout(plan, value)
        if wanted and (wanted != current or wanted == STACKED):
            plan.results[graph][position] = wanted
            try:
                check_movable(plan.shape(value) or (), current)
            except LostError as error:
                assert isinstance(value.producer, Node)
                plan.obstacle = plan.obstacle or (value.producer, str(error))
        join: Join = "same" if wanted is None else "stack" if wanted.axis is None else wanted.axis
        joins.append(join)
    return tuple(joins)


def _joined_layout(plan: BatchPlan, value: Value) -> BatchLayout | None:
    layout, shape = plan.layouts.get(value), plan.shape(value)
    if shape is None or (layout is None and plan.is_one_of_two):
        return layout
    if layout is None:
        # A result such as a mask of ones does not depend on the samples, but has a row for each.
        has_rows = len(shape) > 1 and shape[0] == plan.size
        return (
            LEADING if has_rows and (plan.size == 1 or same_for_all_samples(plan, value, LEADING, len(shape))) else None
        )
    given = [size for each in plan.inputs for size in plan.shape(each) or ()] if plan.obstacle else shape
    are_known = all(isinstance(size, int) or size in given for size in shape[: layout.axis or 0])
    earlier = (each.producer for each in reachable(value, lambda result: result.operands) if each.producer)
    if not are_known and any(map(_lets_data_decide_sizes, earlier)):
        return LEADING  # the axis was only guessed
    if plan.size > 1 or (layout.axis is not None and shape[layout.axis :][:1] == (1,)):
        return layout
    if plan.obstacle and static_size(plan.example.shape(value)) is None:
        return LEADING  # the samples may give different numbers of rows, as a detector's boxes do
    # A result that starts with a 1 has an axis for the samples after all.
    return (
        STACKED
        if layout == STACKED and shape[:1] != (1,) and (can_squeeze(shape) or plan.opset >= HAS_RANGE)
        else LEADING
    )


def _lets_data_decide_sizes(node: Node) -> bool:
    """Whether the node is one such as NonZero, or reads a size out of a tensor."""
    if node.operator is None or node.operator.waits or node.domain.startswith(CUSTOM):
        return True
    return any(not value.data and value.facts.contents is None for value in node.host_inputs)


def can_squeeze(shape: Shape) -> bool:
    """Whether a Squeeze without axes would drop only the batch's axis from a stack of one such result."""
    return all(isinstance(size, int) and size != 1 for size in shape)
