"""The batch through operators whose operands' axes stand for each other: arithmetic, products and Concat."""

from __future__ import annotations

from onnx_mps.sizes.axes import Alignment
from onnx_mps.sizes.batch.layout import MIXES, STACKED, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView


def follow_aligned(view: NodeView, alignment: Alignment) -> BatchLayout:
    """Follow the batch through a node whose operands' axes stand for each other.

    One operand leads, and the others are brought to its layout. Failing that, all are stacked.
    """
    view.only(*([0] if view.node.kind == "Clip" else alignment.operands))
    if _pairs_the_samples(view, alignment):
        view.plan.pairings.append(view.node)
    if view.plan.is_one_of_two and alignment.result == ("m", "n"):
        _unstack_for_a_table(view, alignment)
    all_stacked = set(view.layouts.values()) == {STACKED}
    if not (all_stacked and _can_stack(view, alignment)) and (leader := _leader(view, alignment)):
        return _follow_leader(view, alignment, *leader)
    if not _can_stack(view, alignment):
        raise LostError(MIXES)
    is_concat = not alignment.broadcasts
    rank = max(map(len, alignment.operands.values()))
    for position in list(alignment.operands if is_concat else view.layouts):
        view.arrange(position, STACKED, 0 if alignment.operands[position] == ("k",) else rank)
    if is_concat:
        view.set_argument("axis", 0, alignment.result.index("whole") + 1)
    # A vector stays stacked, so that nothing comes between a product and its bias.
    return view.unstacked(all_stacked or (len(alignment.result) == 1 and "k" in alignment.operands.get(0, ())))


def _pairs_the_samples(view: NodeView, alignment: Alignment) -> bool:
    """Whether the two operands' samples become two axes of the result, as in a table of similarities."""
    if alignment.result == ("m", "n"):  # whichever of a sample's axes of size 1 were taken to hold the batch
        return view.layouts.keys() == {0, 1} and view.result_shape == (1, 1)
    plain = {i: layout.axis for i, layout in view.layouts.items() if layout.axis is not None and view.is_plain(i)}
    labels = {alignment.operands[position][axis] for position, axis in plain.items()}
    if len(plain) != 2 or labels != set(alignment.result[:2]) or len(labels) != 2:
        return False
    if all(isinstance(label, int) for label in alignment.result):  # as in `a[:, None] - b[None]`
        return all(value.producer and value.producer.kind == "Unsqueeze" for value in view.node.present_inputs)
    return len(alignment.result) == 2


def _unstack_for_a_table(view: NodeView, alignment: Alignment) -> None:
    """Make the stacked samples of a product's operand its rows or its columns."""
    for position, layout in list(view.layouts.items()):
        for axis, label in enumerate(alignment.operands[position]):
            if layout == STACKED and label in alignment.result and view.shape(position)[axis] == 1:
                view.arrange(position, BatchLayout(axis))
                break


def _can_stack(view: NodeView, alignment: Alignment) -> bool:
    """Whether the operator takes one more axis in front."""
    if view.node.kind == "Concat" or (
        view.node.kind != "Einsum"
        and all(isinstance(name, int) for each in alignment.operands.values() for name in each)
    ):
        return True
    if "MatMul" not in view.node.op or any(name.startswith("trans") for name in view.node.attributes):
        return False
    (first, a), (second, b) = ((position, len(labels)) for position, labels in alignment.operands.items())
    if a == 1 and first in view.layouts:  # stacked vectors are one matrix
        return second not in view.layouts and b <= 2
    return b > 1 or second not in view.layouts


def _leader(view: NodeView, alignment: Alignment) -> tuple[int, BatchLayout] | None:
    """The largest operand whose layout will do as it is; else one whose batch can move to an axis that will."""
    by_size = sorted(view.layouts, key=lambda position: -sum(size != 1 for size in view.shape(position)))
    choices = [(position, view.layouts[position]) for position in by_size]
    if view.plan.size == 1 and (len(by_size) == 1 or not _can_stack(view, alignment)):
        # Not to a product's columns, which its weights and its bias are laid along.
        position, labels = by_size[0], alignment.operands[by_size[0]]
        is_product = alignment.broadcasts and not all(isinstance(name, int) for name in labels)
        if is_product or view.node.kind == "Einsum" or not _can_stack(view, alignment):
            choices += [(position, BatchLayout(axis)) for axis in range(len(labels))]
    return next((choice for choice in choices if _can_lead(view, alignment, *choice)), None)


def _can_lead(view: NodeView, alignment: Alignment, leader: int, layout: BatchLayout) -> bool:
    if layout.axis is None or (label := alignment.operands[leader][layout.axis]) not in alignment.result:
        return False
    own, extent = view.shape(leader)[layout.axis], view.result_shape[alignment.result.index(label)]
    if own == 1 and extent != 1:
        return False
    for position, labels in alignment.operands.items():
        if labels.count(label) > 1:
            return False
        if position not in view.layouts:
            continue
        if label not in labels and (not isinstance(label, int) or view.node.kind == "Einsum" or labels == ("k",)):
            return False
        size = view.shape(position)[labels.index(label)] if label in labels else 1
        if size == 1 and not (isinstance(extent, int) and isinstance(layout.outer, int)):
            return False
    return True


def _follow_leader(view: NodeView, alignment: Alignment, leader: int, layout: BatchLayout) -> BatchLayout:
    assert layout.axis is not None
    label = alignment.operands[leader][layout.axis]
    result_axis = alignment.result.index(label)
    for position, labels in alignment.operands.items():
        is_broadcast = label not in labels or (view.shape(position)[labels.index(label)] == 1 and alignment.broadcasts)
        if position not in view.layouts and is_broadcast:
            continue
        if label in labels:
            axis, rank = labels.index(label), len(labels)
        else:
            axis, rank = layout.axis, len(alignment.operands[leader])
        view.arrange(position, layout.at(axis), rank, view.result_shape[result_axis])
    return layout.at(result_axis)
