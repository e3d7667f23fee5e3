"""Follows a batch from a graph's inputs to its outputs, and plans the edits that open it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import reads
from onnx_mps.ir.operators import AxisRule
from onnx_mps.ir.sizes import static_size
from onnx_mps.sizes.axes import alignment
from onnx_mps.sizes.batch import along, indexing, layers, reshapes
from onnx_mps.sizes.batch.aligned import follow_aligned
from onnx_mps.sizes.batch.layout import LEADING, STACKED, UNKNOWN_SIZES, AcrossSamplesError, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView, check_movable
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.example import MALFORMED

# One layout for all outputs, or one for each. None is for a result that is the same for all samples.
BatchLayouts = BatchLayout | Sequence[BatchLayout | None] | None
Follower = Callable[[NodeView], BatchLayouts]

# For the operators whose other inputs are settings, which all samples must share.
_ON_FIRST_INPUT: dict[AxisRule | None, Follower] = {
    "along": along.one_axis,
    "dynamic_scale": along.dynamic_quantisation,
    "expand": reshapes.expand,
    "flatten": reshapes.flatten,
    "fourier": along.fourier,
    "matrices": along.matrices,
    "measure": reshapes.measure,
    "one_hot": along.one_hot,
    "pad": along.pad,
    "quantize": along.quantisation,
    "reduce": along.reduction,
    "reshape": reshapes.reshape,
    "resize": reshapes.resize,
    "slice": along.slice_,
    "softmax": along.softmax,
    "split": along.one_axis,
    "squeeze": reshapes.squeeze,
    "standardize": along.standardisation,
    "tile": reshapes.tile,
    "top_k": along.one_axis,
    "trailing": along.trailing_axes,
    "transpose": reshapes.transpose,
    "unsqueeze": reshapes.unsqueeze,
}
# An operator without a rule runs sample by sample.
_RULES: dict[AxisRule | None, Follower] = _ON_FIRST_INPUT | {
    "affine_grid": layers.affine_grid,
    "batched": layers.batch_first,
    "gather": indexing.gather,
    "gather_elements": indexing.elements,
    "gather_nd": indexing.gather_nd,
    "integer_product": layers.integer_product,
    "packed_attention": layers.packed_attention,
    "pool": layers.pool,
    "recurrent": layers.recurrent,
    "resampled": layers.batch_first,
    "rotary": layers.rotary,
    "rows": layers.rows,
    "scatter_elements": indexing.elements,
    "scatter_nd": indexing.scatter_nd,
    "table": layers.table_of_rows,
    "windows": layers.batch_first,
}
_NOISE = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def follow(plan: BatchPlan, graph: Graph, past_obstacles: bool) -> None:
    """Follow the batch through a graph's nodes, and note their layouts and edits in the plan.

    With `past_obstacles`, go on by guessing, which tells how to join the results of single samples.
    """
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
            return _follow_rule(NodeView(plan, node))
        except MALFORMED as error:
            raise LostError("has inputs that do not fit its operator") from error
    if node.kind in _NOISE:
        raise LostError("draws random numbers for the file's samples only")
    return None


def _follow_rule(view: NodeView) -> BatchLayouts:
    node = view.node
    if view.plan.size == 1 and (node.op.startswith("DynamicQuantize") or node.attributes.get("dynamic")):
        # The samples must run apart. Where the batch lies in the results is still needed, for joining them.
        view.plan.obstacle = view.plan.obstacle or (node, "takes one scale from all that it is given")
    if (rule := _RULES.get(node.axis_rule)) and node.op != "SplitToSequence":
        if node.axis_rule in _ON_FIRST_INPUT:
            view.only(0)
        return rule(view)
    if aligned := alignment(node, lambda value: view.plan.example.value(value).rank):
        return follow_aligned(view, aligned)
    is_known = alignment(node, lambda value: 2) is not None
    raise LostError(UNKNOWN_SIZES if is_known else "is not known to keep the samples of a batch apart")


def _guess(plan: BatchPlan, value: Value) -> BatchLayout:
    shape = plan.shape(value)
    if shape is not None and 1 in shape[:2]:
        return BatchLayout(shape.index(1))
    return STACKED if static_size(shape) is not None and plan.size == 1 else LEADING


def _follow_control(plan: BatchPlan, node: Node) -> BatchLayouts:
    inner = [each for graph in node.subgraphs.values() for each in graph.walk()]
    if plan.layouts.keys().isdisjoint(reads(node)) and not any(each.kind in _NOISE for each in inner):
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
