"""The batch through operators that have a batch axis of their own: convolutions, recurrences and attention."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnx_mps.sizes.axes import Alignment
from onnx_mps.sizes.batch.aligned import follow_aligned
from onnx_mps.sizes.batch.layout import MIXES, UNKNOWN_SIZES, Layout, LostError
from onnx_mps.sizes.batch.step import Step


def _positions(step: Step, names: Sequence[str]) -> list[int]:
    node, operator = step.node, step.node.operator
    return [i for i in operator.positions(names, len(node.inputs)) if node.inputs[i]] if operator else []


def _share(step: Step, axes: dict[int, int]) -> Layout:
    """Have the batch at the given axis of each input, and the same layout in all."""
    fitting = [layout for position, layout in step.layouts.items() if layout.axis == axes.get(position, -1)]
    layout = fitting[0] if fitting else Layout(0)
    if len(axes) > 1:
        extents = {size for position, axis in axes.items() for size in step.shape(position)[axis : axis + 1]}
        if sum(isinstance(size, int) for size in extents) > 1:
            raise LostError(MIXES)
    for position, axis in axes.items():
        step.arrange(position, layout.at(axis))
    return layout


def batch_first(*names: str, broadcast: dict[str, int] | None = None) -> Callable[[Step], Layout]:
    """The first input and those in `names` start with the batch, and so do all outputs.

    broadcast: inputs that do so at the given rank, unless their first size is 1.
    """

    def rule(step: Step) -> Layout:
        positions = [0, *_positions(step, names)]
        for name, rank in (broadcast or {}).items():
            for position in _positions(step, [name]):
                shape = step.shape(position)
                if len(shape) == rank and (position in step.layouts or shape[0] != 1):
                    positions.append(position)
        step.only(*positions)
        return _share(step, dict.fromkeys(positions, 0)).at(0)

    return rule


def rows(*names: str) -> Callable[[Step], Layout]:
    """The operator works along the last axis of the first input, and of those in `names`, which are broadcast."""

    def rule(step: Step) -> Layout:
        ranks = {position: len(step.shape(position)) for position in (0, *_positions(step, names))}
        operands = {position: (*range(1 - rank, 0), "row") for position, rank in ranks.items()}
        return follow_aligned(step, Alignment(operands, (*range(1 - max(ranks.values()), 0), "result")))

    return rule


def recurrent(step: Step) -> list[Layout | None]:
    axis = 0 if step.node.attributes.get("layout") else 1
    axes = {position: 0 if position == 4 else axis for position in (0, 4, 5, 6) if step.node.input(position)}
    step.only(*axes)
    layout = _share(step, axes)
    return [layout.at(2 * axis), layout.at(axis), layout.at(axis)]


def packed_attention(step: Step) -> list[Layout | None]:
    """Its cache holds the keys and the values, and then the batch."""
    if _positions(step, ["past"]):
        raise LostError("keeps its batch behind its keys and values")
    layout = batch_first("mask_index", broadcast={"attention_bias": 4})(step)
    return [layout, layout.at(1)]


def pool(step: Step) -> Layout:
    if any(indices.users for indices in step.node.outputs[1:]):
        raise LostError("gives positions that count through the whole batch")
    return batch_first()(step)


def affine_grid(step: Step) -> Layout:
    layout, sizes = batch_first()(step), step.plan.example.listed(step.node.input(1))
    if sizes is None:
        raise LostError(UNKNOWN_SIZES)
    step.edit(lambda new: new.set_item(1, len(sizes), 0, new.real_size(new.operand(0).value, 0)))
    return layout


def table_of_rows(step: Step) -> Layout:
    """An operator of ai.onnx.ml, which takes a vector for a single row."""
    if len(step.shape(0)) < 2 and step.node.op not in ("LabelEncoder", "CategoryMapper"):
        raise LostError(MIXES)
    return batch_first()(step)


def rotary(step: Step) -> Layout:
    """Without positions, the standard operator has a table of angles for each sample."""
    if not _positions(step, ["position_ids"]):
        return batch_first("cos_cache", "sin_cache")(step)
    is_offset = len(step.shape(_positions(step, ["position_ids"])[0])) < 2
    return batch_first()(step) if is_offset else batch_first("position_ids")(step)


def integer_product(step: Step) -> Layout:
    if step.node.attributes.get("convolve"):
        return batch_first()(step)
    step.only(0)
    if len(step.shape(1)) != 2:
        raise LostError("multiplies integer matrices that may be laid out by sample")
    return rows()(step)
