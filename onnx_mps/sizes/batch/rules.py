"""The rule by which the batch is followed through each operator. An operator without one runs sample by sample."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_mps.ir.operators import AxisRule
from onnx_mps.sizes.axes import alignment
from onnx_mps.sizes.batch import along, indexing, layers, reshapes
from onnx_mps.sizes.batch.aligned import follow_aligned
from onnx_mps.sizes.batch.layout import UNKNOWN_SIZES, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView

# One layout for all outputs, or one for each. None is for a result that is the same for all samples.
BatchLayouts = BatchLayout | Sequence[BatchLayout | None] | None
Rule = Callable[[NodeView], BatchLayouts]

_RULES: dict[AxisRule | None, Rule] = {
    "affine_grid": layers.affine_grid,
    "along": along.one_axis,
    "batched": layers.batch_first,
    "dynamic_scale": along.dynamic_quantisation,
    "expand": reshapes.expand,
    "flatten": reshapes.flatten,
    "fourier": along.fourier,
    "gather": indexing.gather,
    "gather_elements": indexing.elements,
    "gather_nd": indexing.gather_nd,
    "integer_product": layers.integer_product,
    "matrices": along.matrices,
    "measure": reshapes.measure,
    "one_hot": along.one_hot,
    "packed_attention": layers.packed_attention,
    "pad": along.pad,
    "pool": layers.pool,
    "quantize": along.quantisation,
    "recurrent": layers.recurrent,
    "reduce": along.reduction,
    "resampled": layers.batch_first,
    "reshape": reshapes.reshape,
    "resize": reshapes.resize,
    "rotary": layers.rotary,
    "rows": layers.rows,
    "scatter_elements": indexing.elements,
    "scatter_nd": indexing.scatter_nd,
    "slice": along.slice_,
    "softmax": along.softmax,
    "split": along.one_axis,
    "squeeze": reshapes.squeeze,
    "standardize": along.standardisation,
    "table": layers.table_of_rows,
    "tile": reshapes.tile,
    "top_k": along.one_axis,
    "trailing": along.trailing_axes,
    "transpose": reshapes.transpose,
    "unsqueeze": reshapes.unsqueeze,
    "windows": layers.batch_first,
}


def follow_node(view: NodeView) -> BatchLayouts:
    node = view.node
    if view.plan.size == 1 and (node.op.startswith("DynamicQuantize") or node.attributes.get("dynamic")):
        # The samples must run apart. Where the batch lies in the results is still needed, for joining them.
        view.plan.obstacle = view.plan.obstacle or (node, "takes one scale from all that it is given")
    if (rule := _RULES.get(node.axis_rule)) and node.op != "SplitToSequence":
        return rule(view)
    if aligned := alignment(node, lambda value: view.plan.example.value(value).rank):
        return follow_aligned(view, aligned)
    is_known = alignment(node, lambda value: 2) is not None
    raise LostError(UNKNOWN_SIZES if is_known else "is not known to keep the samples of a batch apart")
