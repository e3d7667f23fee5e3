"""The batch through operators whose operands' axes stand for each other: arithmetic, products and Concat."""

from __future__ import annotations

from onnx_mps.sizes.axes import Alignment
from onnx_mps.sizes.batch.layout import MIXES, STACKED, Layout, LostError
from onnx_mps.sizes.batch.step import Step


def follow_aligned(step: Step, alignment: Alignment) -> Layout:
    """One operand leads, and the others are brought to its layout. Failing that, all are stacked."""
    step.only(*([0] if step.node.kind == "Clip" else alignment.operands))
    all_stacked = set(step.layouts.values()) == {STACKED}
    if not (all_stacked and _can_stack(step, alignment)) and (leader := _leader(step, alignment)):
        return _follow_leader(step, alignment, *leader)
    if not _can_stack(step, alignment):
        raise LostError(MIXES)
    is_concat = not alignment.broadcasts
    rank = max(map(len, alignment.operands.values()))
    for position in list(alignment.operands if is_concat else step.layouts):
        step.arrange(position, STACKED, 0 if alignment.operands[position] == ("k",) else rank)
    if is_concat:
        step.set_argument("axis", 0, alignment.result.index("whole") + 1)
    # A vector stays stacked, so that nothing comes between a product and its bias.
    return step.unstacked(all_stacked or (len(alignment.result) == 1 and "k" in alignment.operands.get(0, ())))


def _can_stack(step: Step, alignment: Alignment) -> bool:
    """Whether the operator takes one more axis in front."""
    if step.node.kind == "Concat" or (
        step.node.kind != "Einsum"
        and all(isinstance(name, int) for each in alignment.operands.values() for name in each)
    ):
        return True
    if "MatMul" not in step.node.op or any(name.startswith("trans") for name in step.node.attributes):
        return False
    (first, a), (second, b) = ((position, len(labels)) for position, labels in alignment.operands.items())
    if a == 1 and first in step.layouts:  # stacked vectors are one matrix
        return second not in step.layouts and b <= 2
    return b > 1 or second not in step.layouts


def _leader(step: Step, alignment: Alignment) -> tuple[int, Layout] | None:
    """The largest operand whose layout will do as it is; else one whose batch can move to an axis that will."""
    by_size = sorted(step.layouts, key=lambda position: -sum(size != 1 for size in step.shape(position)))
    choices = [(position, step.layouts[position]) for position in by_size]
    if step.plan.size == 1 and (len(by_size) == 1 or not _can_stack(step, alignment)):
        # Not to a product's columns, which its weights and its bias are laid along.
        position, labels = by_size[0], alignment.operands[by_size[0]]
        is_product = alignment.broadcasts and not all(isinstance(name, int) for name in labels)
        if is_product or step.node.kind == "Einsum" or not _can_stack(step, alignment):
            choices += [(position, Layout(axis)) for axis in range(len(labels))]
    return next((choice for choice in choices if _can_lead(step, alignment, *choice)), None)


def _can_lead(step: Step, alignment: Alignment, leader: int, layout: Layout) -> bool:
    if layout.axis is None or (label := alignment.operands[leader][layout.axis]) not in alignment.result:
        return False
    own, extent = step.shape(leader)[layout.axis], step.result_shape[alignment.result.index(label)]
    if own == 1 and extent != 1:
        return False
    for position, labels in alignment.operands.items():
        if labels.count(label) > 1:
            return False
        if position not in step.layouts:
            continue
        if label not in labels and (not isinstance(label, int) or step.node.kind == "Einsum" or labels == ("k",)):
            return False
        size = step.shape(position)[labels.index(label)] if label in labels else 1
        if size == 1 and not (isinstance(extent, int) and isinstance(layout.outer, int)):
            return False
    return True


def _follow_leader(step: Step, alignment: Alignment, leader: int, layout: Layout) -> Layout:
    assert layout.axis is not None
    label = alignment.operands[leader][layout.axis]
    result_axis = alignment.result.index(label)
    for position, labels in alignment.operands.items():
        is_broadcast = label not in labels or (step.shape(position)[labels.index(label)] == 1 and alignment.broadcasts)
        if position not in step.layouts and is_broadcast:
            continue
        if label in labels:
            axis, rank = labels.index(label), len(labels)
        else:
            axis, rank = layout.axis, len(alignment.operands[leader])
        step.arrange(position, layout.at(axis), rank, step.result_shape[result_axis])
    return layout.at(result_axis)
