"""The batch through operators that have a batch axis of their own: convolutions, recurrences and attention."""

from __future__ import annotations

from onnx_mps.sizes.axes import Alignment
from onnx_mps.sizes.batch.aligned import follow_aligned
from onnx_mps.sizes.batch.layout import MIXES, UNKNOWN_SIZES, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView


def _share(view: NodeView, axes: dict[int, int]) -> BatchLayout:
    """Have the batch at the given axis of each input, and the same layout in all."""
    fitting = [layout for position, layout in view.layouts.items() if layout.axis == axes.get(position, -1)]
    layout = fitting[0] if fitting else BatchLayout(0)
    if len(axes) > 1:
        extents = {size for position, axis in axes.items() for size in view.shape(position)[axis : axis + 1]}
        if sum(isinstance(size, int) for size in extents) > 1:
            raise LostError(MIXES)
    for position, axis in axes.items():
        view.arrange(position, layout.at(axis))
    return layout


def batch_first(view: NodeView, *names: str) -> BatchLayout:
    """Follow the batch through a node whose operands, inputs in `names` and outputs all start with it."""
    operator, positions = view.node.operator, [*view.node.operand_positions, *view.node.positions(names)]
    for name, rank in operator.shared.items() if operator else ():
        for position in view.node.positions([name]):
            shape = view.shape(position)
            if len(shape) == rank and (position in view.layouts or shape[0] != 1):
                positions.append(position)
    view.only(*positions)
    return _share(view, dict.fromkeys(positions, 0)).at(0)


def rows(view: NodeView) -> BatchLayout:
    """Follow the batch through a node that works along its operands' last axis, and broadcasts the others."""
    ranks = {position: len(view.shape(position)) for position in view.node.operand_positions}
    operands = {position: (*range(1 - rank, 0), "row") for position, rank in ranks.items()}
    return follow_aligned(view, Alignment(operands, (*range(1 - max(ranks.values()), 0), "result")))


def recurrent(view: NodeView) -> list[BatchLayout | None]:
    axis = 0 if view.node.attributes.get("layout") else 1
    axes = {position: 0 if position == 4 else axis for position in (0, 4, 5, 6) if view.node.input(position)}
    view.only(*axes)
    layout = _share(view, axes)
    return [layout.at(2 * axis), layout.at(axis), layout.at(axis)]


def packed_attention(view: NodeView) -> list[BatchLayout | None]:
    """Follow the batch through attention whose cache holds the keys and the values, and then the batch."""
    if view.node.positions(["past"]):
        raise LostError("keeps its batch behind its keys and values")
    layout = batch_first(view, "mask_index")
    return [layout, layout.at(1)]


def pool(view: NodeView) -> BatchLayout:
    if any(indices.users for indices in view.node.outputs[1:]):
        raise LostError("gives positions that count through the whole batch")
    return batch_first(view)


def affine_grid(view: NodeView) -> BatchLayout:
    layout, sizes = batch_first(view), view.plan.example.listed(view.node.input(1))
    if sizes is None:
        raise LostError(UNKNOWN_SIZES)
    view.edit(lambda new: new.set_item(1, len(sizes), 0, new.real_size(new.operand(0).value, 0)))
    return layout


def table_of_rows(view: NodeView) -> BatchLayout:
    """Follow the batch through an operator of ai.onnx.ml, which takes a vector for a single row."""
    if len(view.shape(0)) < 2 and view.node.op not in ("LabelEncoder", "CategoryMapper"):
        raise LostError(MIXES)
    return batch_first(view)


def rotary(view: NodeView) -> BatchLayout:
    """Follow the batch through a rotary embedding, which without positions has a table for each sample."""
    if not view.node.positions(["position_ids"]):
        return batch_first(view, "cos_cache", "sin_cache")
    is_offset = len(view.shape(view.node.positions(["position_ids"])[0])) < 2
    return batch_first(view) if is_offset else batch_first(view, "position_ids")


def integer_product(view: NodeView) -> BatchLayout:
    if view.node.attributes.get("convolve"):
        return batch_first(view)
    view.only(0)
    if len(view.shape(1)) != 2:
        raise LostError("multiplies integer matrices that may be laid out by sample")
    return rows(view)
