"""The batch through operators that read or change a shape. These hold most of what an exporter bakes in."""

from __future__ import annotations

import numpy as np

from onnx_mps.analysis.sizes import Size, product, quotient
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.facts import Shape
from onnx_mps.sizes.batch.builder import Builder, Item
from onnx_mps.sizes.batch.layout import LEADING, STACKED, UNKNOWN_SIZES, Layout, LostError
from onnx_mps.sizes.batch.step import Step


def reshape(step: Step) -> Layout:
    """A Reshape keeps the order of the elements, so the samples go where as many elements come before them."""
    step.only(0)
    target = step.plan.example.listed(step.node.input(1))
    if target is None:
        raise LostError(UNKNOWN_SIZES)
    if (layout := _layout_after_reshape(step)) is None:
        step.arrange(0, STACKED)
        layout = LEADING if target else STACKED
    source, axis = step.layouts[0], layout.axis
    if axis is None:
        step.edit(lambda new: new.set_input(1, new.vector([-1])))
        return layout

    before, after = step.shape(0), step.result_shape
    allows_zero = bool(step.node.attributes.get("allowzero"))
    copied = [] if allows_zero else [index for index, size in enumerate(target) if size == 0]
    wrongly_copied = [index for index in copied if source.axis in (None, index) and index != axis]
    keeps_axis = source.axis == axis and before[axis] == after[axis]
    # A -1 would also take samples that the file could not reshape one at a time.
    is_rest = target[axis] == -1
    divides = isinstance(after[axis], int) or quotient(product(before), product(_without(after, axis))) is not None
    if not wrongly_copied and ((is_rest and divides) or (axis in copied and source.axis == axis)):
        return layout

    def edit(new: Builder) -> None:
        operand, vector = new.operand(0), new.node.present_inputs[1]
        sizes = [new.size(operand, i) if i in wrongly_copied else new.item(vector, i) for i in range(len(target))]
        if keeps_axis and (not allows_zero or all(isinstance(size, int) and size for size in sizes)):
            sizes[axis] = 0
            new.node.attributes = {name: value for name, value in new.node.attributes.items() if name != "allowzero"}
        elif isinstance(size := after[axis], int):
            sizes[axis] = new.opened(size)
        elif is_rest:
            others = [new.size(operand, i) if i in copied else size for i, size in enumerate(sizes) if i != axis]
            sizes[axis] = new.opened(new.divided(new.times(*new.sizes(operand)), new.times(*others)))
        else:
            sizes[axis] = new.opened(new.size(operand, axis) if axis in copied else sizes[axis])
        new.set_input(1, new.vector(sizes))

    step.edit(edit)
    return layout


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _layout_after_reshape(step: Step) -> Layout | None:
    """With one sample several layouts may fit. The likeliest is taken, and a reader that needs another moves it."""
    source, size = step.layouts[0], step.plan.size
    after, example = step.result_shape, step.plan.example.shape(step.node.output) or ()
    before = product([*step.shape(0)[: source.axis or 0], source.outer])
    fitting = []
    for axis in range(len(after)):
        outer = quotient(before, product(after[:axis]))
        if outer is None:
            continue
        # A size that calls may change is judged by the example's.
        taken = product([outer, size])
        if taken == 1 or any(quotient(shape[axis], taken) is not None for shape in (after, example)):
            fitting.append(Layout(axis, outer))

    def rank(layout: Layout) -> tuple[bool, ...]:
        assert layout.axis is not None
        is_plain = after[layout.axis] == size
        return not is_plain, is_plain and layout.axis != source.axis, layout.axis == len(after) - 1, layout.outer != 1

    return min(fitting, key=rank, default=None)


def _reshaped_to(step: Step, kept: list[int | None], layout: Layout) -> Layout:
    """Replace the node with a Reshape of its stacked input. `kept` has, for each axis, the input's axis or None."""

    def edit(new: Builder) -> None:
        operand = new.operand(0)
        sizes: list[Item] = [1 if axis is None else new.size(operand, axis) for axis in kept]
        new.replace(new.reshape(operand.value, [new.count, *(sizes if layout == STACKED else sizes[1:])]))

    step.edit(edit)
    return layout


def unsqueeze(step: Step) -> Layout:
    step.only(0)
    layout, rank = step.layouts[0], len(step.result_shape)
    added = step.axes(np.ravel(step.argument("axes", 1)).tolist(), rank)
    old_axes = [axis for axis in range(rank) if axis not in added]
    if layout.axis is not None:
        return layout.at(old_axes[layout.axis])
    kept = [old_axes.index(axis) if axis in old_axes else None for axis in range(rank)]
    return _reshaped_to(step, kept, LEADING if 0 in added else STACKED)


def squeeze(step: Step) -> Layout:
    step.only(0)
    layout, shape, named = step.layouts[0], step.shape(0), step.argument("axes", 1)
    named = None if named in ([], ()) else named  # as the operator reads an empty list
    # An open size is taken not to be 1 if the example's is not: the nodes that follow rely on their input's rank.
    example = step.plan.example.shape(step.node.present_inputs[0]) or ()
    if named is None and not all(size == 1 or (isinstance(n, int) and n != 1) for size, n in zip(shape, example)):
        raise LostError(UNKNOWN_SIZES)
    gone = [axis for axis, size in enumerate(shape) if size == 1] if named is None else step.axes(np.ravel(named))
    kept: list[int | None] = [axis for axis in range(len(shape)) if axis not in gone]
    if layout.axis in kept and (gone or named is not None):
        if named is None:  # it would also take the batch's axis when there is one sample
            step.set_argument("axes", 1, gone)
        return layout.at(kept.index(layout.axis))
    if layout.axis in kept:
        step.edit(lambda new: new.replace(new.add("Identity", new.operand(0).value)))
        return layout
    if product(shape[: layout.axis or 0]) != 1:
        step.arrange(0, STACKED)
    return _reshaped_to(step, kept, STACKED)


def flatten(step: Step) -> Layout:
    shape, cut = step.shape(0), step.node.attributes.get("axis", 1)
    cut = len(shape[:cut])
    if not shape or (step.plan.size == 1 and cut == 0):
        step.arrange(0, STACKED)
        step.set_argument("axis", 0, 1)
        return LEADING
    layout = step.settle(0, range(len(shape)))
    assert layout.axis is not None
    side = int(layout.axis >= cut)
    return Layout(side, product([*shape[cut * side : layout.axis], layout.outer]))


def transpose(step: Step) -> Layout:
    layout, rank = step.layouts[0], len(step.shape(0))
    order = step.axes(step.node.attributes.get("perm") or reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise LostError("names an axis twice")
    if layout.axis is None:
        step.set_argument("perm", 0, [0, *(axis + 1 for axis in order)])
        return layout
    return layout.at(order.index(layout.axis))


def expand(step: Step) -> Layout:
    step.only(0)
    target, before, after = step.plan.example.listed(step.node.input(1)), step.shape(0), step.result_shape
    if target is None:
        raise LostError(UNKNOWN_SIZES)
    layout = step.layouts[0]
    from_end = 0 if layout.axis is None else layout.axis - len(before)
    if layout.axis is None or (before[from_end] == 1 and after[from_end] != 1):
        step.arrange(0, STACKED, len(after))
        return step.unstacked(keep=False)
    index = len(target) + from_end
    if index >= 0 and not (target[index] == 1 and before[from_end] == 1):
        step.edit(lambda new: new.set_item(1, len(target), index, 1))
    return layout.at(len(after) + from_end)


def tile(step: Step) -> Layout:
    """Each repeat holds all the samples."""
    step.only(0)
    layout, repeats = step.settle(0, range(len(step.shape(0)))), step.plan.example.listed(step.node.input(1))
    if repeats is None or layout.axis is None or len(repeats) != len(step.shape(0)):
        raise LostError(UNKNOWN_SIZES)
    times: Size | None = repeats[layout.axis]
    if not step.plan.dependence.of_contents(step.node.input(1)) <= step.plan.fixed:
        times = quotient(step.result_shape[layout.axis], step.shape(0)[layout.axis])
    if times is None:
        raise LostError(UNKNOWN_SIZES)
    return Layout(layout.axis, product([times, layout.outer]))


def resize(step: Step) -> Layout:
    step.only(0)
    before, after, get = step.shape(0), step.result_shape, step.node.attributes.get
    resized = step.axes(get("axes") or range(len(before)))
    sizes = step.plan.example.listed(step.node.input(3))
    if sizes:
        same = [axis for axis in resized if before[axis] == after[axis]]
    else:
        scales = step.argument("scales", 2 if step.node.op == "Resize" and step.node.opset > 10 else 1)
        same = [axis for axis, scale in zip(resized, scales or ()) if scale == 1]
    if get("keep_aspect_ratio_policy", "stretch") != "stretch" or "crop" in get("coordinate_transformation_mode", ""):
        same = []
    layout = step.settle(0, [axis for axis in range(len(before)) if axis in same or axis not in resized])
    if sizes and (axis := layout.axis) is not None and axis in resized:
        index = resized.index(axis)
        step.edit(lambda new: new.set_item(3, len(sizes), index, new.real_size(new.operand(0).value, axis)))
    return layout


def measure(step: Step) -> None:
    """Shape and Size give what they give in the file, so all that is computed from them is the same for every sample.

    The caller, to whom the graph may return them, sees the real ones.
    """
    node, layout = step.node, step.layouts[0]
    axes = range(len(step.shape(0)))[node.attributes.get("start") : node.attributes.get("end")]
    readers = [user for user in node.output.users if isinstance(user, Node)]
    if layout.axis is not None and node.op == "Shape":
        readers = [reader for reader in readers if _may_read(step, reader, axes, layout.axis)]
    if not readers:
        return

    def edit(new: Builder) -> None:
        operand = new.operand(0)
        # The other sizes are read, not taken from the example, so that they stay open.
        sizes = [
            new.size(operand, axis) if axis == layout.axis else new.real_size(operand.value, axis + (layout == STACKED))
            for axis in axes
        ]
        result = new.vector(sizes)
        if node.op == "Size":
            result = new.add("Reshape", new.vector([new.times(*sizes)]), constant([], np.int64))
        for reader in readers:
            set_inputs(reader, [result if value is node.output else value for value in reader.inputs])

    step.edit(edit)


def _may_read(step: Step, reader: Node, axes: range, batch_axis: int) -> bool:
    if batch_axis not in axes:
        return False
    indices: Value | None = reader.input(1) if reader.kind == "Gather" else None
    if indices is None or indices.constant is None:
        return True
    return bool((indices.constant % len(axes) == axes.index(batch_axis)).any())
