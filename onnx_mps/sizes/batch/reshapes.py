"""The batch through operators that read or change a shape. These hold most of what an exporter bakes in."""

from __future__ import annotations

import numpy as np

from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.facts import Shape
from onnx_mps.ir.sizes import Size, product, quotient
from onnx_mps.sizes.batch.builder import BatchBuilder
from onnx_mps.sizes.batch.layout import LEADING, STACKED, UNKNOWN_SIZES, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView
from onnx_mps.sizes.batch.results import can_squeeze
from onnx_mps.sizes.builder import Item


def reshape(view: NodeView) -> BatchLayout:
    """Follow the batch through a Reshape. The samples go where as many elements come before them."""
    target = view.plan.example.listed(view.node.input(1))
    if target is None:
        raise LostError(UNKNOWN_SIZES)
    if (layout := _layout_after_reshape(view)) is None:
        view.arrange(0, STACKED)
        layout = LEADING if target else STACKED
    source, axis = view.layouts[0], layout.axis
    if axis is None:
        view.edit(lambda new: new.set_input(1, new.vector([-1])))
        return layout

    before, after = view.shape(0), view.result_shape
    allows_zero = bool(view.node.attributes.get("allowzero"))
    copied = [] if allows_zero else [index for index, size in enumerate(target) if size == 0]
    wrongly_copied = [index for index in copied if source.axis in (None, index) and index != axis]
    keeps_axis = source.axis == axis and before[axis] == after[axis]
    # A -1 would also take samples that the file could not reshape one at a time.
    is_rest = target[axis] == -1
    divides = isinstance(after[axis], int) or quotient(product(before), product(_without(after, axis))) is not None
    if not wrongly_copied and ((is_rest and divides) or (axis in copied and source.axis == axis)):
        return layout

    def edit(new: BatchBuilder) -> None:
        operand, vector = new.operand(0), new.current.present_inputs[1]
        sizes = [new.size(operand, i) if i in wrongly_copied else new.item(vector, i) for i in range(len(target))]
        if keeps_axis and (not allows_zero or all(isinstance(size, int) and size for size in sizes)):
            sizes[axis] = 0
            new.current.attributes = {
                name: value for name, value in new.current.attributes.items() if name != "allowzero"
            }
        elif isinstance(size := after[axis], int) and not is_rest:
            sizes[axis] = new.opened(size)
        elif is_rest:
            others = [new.size(operand, i) if i in copied else size for i, size in enumerate(sizes) if i != axis]
            sizes[axis] = new.opened(new.divided(new.times(*new.sizes(operand)), new.times(*others)))
        else:
            sizes[axis] = new.opened(new.size(operand, axis) if axis in copied else sizes[axis])
        new.set_input(1, new.vector(sizes))

    view.edit(edit)
    return layout


def _without(shape: Shape, axis: int) -> Shape:
    return (*shape[:axis], *shape[axis + 1 :])


def _layout_after_reshape(view: NodeView) -> BatchLayout | None:
    """The likeliest layout of a Reshape's result. With one sample, several may fit."""
    source, size = view.layouts[0], view.plan.size
    after, example = view.result_shape, view.plan.example.shape(view.node.output) or ()
    before = product([*view.shape(0)[: source.axis or 0], source.outer])
    fitting = []
    for axis in range(len(after)):
        outer = quotient(before, product(after[:axis]))
        if outer is None:
            continue
        # A size that calls may change is judged by the example's.
        taken = product([outer, size])
        if taken == 1 or any(quotient(shape[axis], taken) is not None for shape in (after, example)):
            fitting.append(BatchLayout(axis, outer))

    def rank(layout: BatchLayout) -> tuple[bool, ...]:
        assert layout.axis is not None
        is_plain = after[layout.axis] == size
        return not is_plain, is_plain and layout.axis != source.axis, layout.axis == len(after) - 1, layout.outer != 1

    return min(fitting, key=rank, default=None)


def _reshaped_to(view: NodeView, kept: list[int | None], layout: BatchLayout) -> BatchLayout:
    """Replace the node with a Reshape of its stacked input. `kept` has, for each axis, the input's axis or None."""

    def edit(new: BatchBuilder) -> None:
        operand = new.operand(0)
        sizes: list[Item] = [1 if axis is None else new.size(operand, axis) for axis in kept]
        new.become_as(new.reshape(operand.value, [new.count, *(sizes if layout == STACKED else sizes[1:])]))

    view.edit(edit)
    return layout


def unsqueeze(view: NodeView) -> BatchLayout:
    layout, rank = view.layouts[0], len(view.result_shape)
    added = view.axes(np.ravel(view.argument("axes", 1)).tolist(), rank)
    old_axes = [axis for axis in range(rank) if axis not in added]
    if layout.axis is not None:
        return layout.at(old_axes[layout.axis])
    kept = [old_axes.index(axis) if axis in old_axes else None for axis in range(rank)]
    return _reshaped_to(view, kept, LEADING if 0 in added else STACKED)


def squeeze(view: NodeView) -> BatchLayout:
    layout, shape, named = view.layouts[0], view.shape(0), view.argument("axes", 1)
    named = None if named in ([], ()) else named  # as the operator reads an empty list
    # An open size is taken not to be 1 if the example's is not: the nodes that follow rely on their input's rank.
    example = view.plan.example.shape(view.node.present_inputs[0]) or ()
    if named is None and not all(size == 1 or (isinstance(n, int) and n != 1) for size, n in zip(shape, example)):
        raise LostError(UNKNOWN_SIZES)
    if named is None and layout == LEADING and view.is_plain(0) and _only_leads_to_a_result(view):
        return STACKED  # it goes on dropping whichever axes are 1, as the original does with a head of another width
    gone = [axis for axis, size in enumerate(shape) if size == 1] if named is None else view.axes(np.ravel(named))
    kept: list[int | None] = [axis for axis in range(len(shape)) if axis not in gone]
    if layout.axis in kept and (gone or named is not None):
        if named is None:  # it would also take the batch's axis when there is one sample
            view.set_argument("axes", 1, gone)
        return layout.at(kept.index(layout.axis))
    if layout.axis in kept:
        view.edit(lambda new: new.become("Identity", new.operand(0).value))
        return layout
    if product(shape[: layout.axis or 0]) != 1:
        view.arrange(0, STACKED)
    return _reshaped_to(view, kept, STACKED)


def _only_leads_to_a_result(view: NodeView) -> bool:
    """Whether the model returns the node's result, perhaps through activations, and nothing else reads it."""
    value = view.node.output
    while (reader := value.only_user) and reader.kind in ELEMENTWISE and len(reader.inputs) == 1:
        value = reader.output
    return view.plan.size == 1 and can_squeeze(view.result_shape) and list(value.users) == [view.plan.graph]


def flatten(view: NodeView) -> BatchLayout:
    shape, cut = view.shape(0), view.node.attributes.get("axis", 1)
    cut = len(shape[:cut])
    if not shape or (view.plan.size == 1 and cut == 0):
        view.arrange(0, STACKED)
        view.set_argument("axis", 0, 1)
        return LEADING
    layout = view.settle(0, range(len(shape)))
    assert layout.axis is not None
    side = int(layout.axis >= cut)
    return BatchLayout(side, product([*shape[cut * side : layout.axis], layout.outer]))


def transpose(view: NodeView) -> BatchLayout:
    layout, rank = view.layouts[0], len(view.shape(0))
    order = view.axes(view.node.attributes.get("perm") or reversed(range(rank)))
    if sorted(order) != list(range(rank)):
        raise LostError("names an axis twice")
    if layout.axis is None:
        view.set_argument("perm", 0, [0, *(axis + 1 for axis in order)])
        return layout
    return layout.at(order.index(layout.axis))


def expand(view: NodeView) -> BatchLayout:
    target, before, after = view.plan.example.listed(view.node.input(1)), view.shape(0), view.result_shape
    if target is None:
        raise LostError(UNKNOWN_SIZES)
    layout = view.layouts[0]
    from_end = 0 if layout.axis is None else layout.axis - len(before)
    if layout.axis is None or (before[from_end] == 1 and after[from_end] != 1):
        view.arrange(0, STACKED, len(after))
        return view.unstacked(keep=False)
    index = len(target) + from_end
    if index >= 0 and not (target[index] == 1 and before[from_end] == 1):
        view.edit(lambda new: new.set_item(1, len(target), index, 1))
    return layout.at(len(after) + from_end)


def tile(view: NodeView) -> BatchLayout:
    """Follow the batch through a Tile, each repeat of which holds all the samples."""
    layout, repeats = view.settle(0, range(len(view.shape(0)))), view.plan.example.listed(view.node.input(1))
    if repeats is None or layout.axis is None or len(repeats) != len(view.shape(0)):
        raise LostError(UNKNOWN_SIZES)
    times: Size | None = repeats[layout.axis]
    if not view.plan.dependence.of_contents(view.node.input(1)) <= view.plan.fixed:
        times = quotient(view.result_shape[layout.axis], view.shape(0)[layout.axis])
    if times is None:
        raise LostError(UNKNOWN_SIZES)
    return BatchLayout(layout.axis, product([times, layout.outer]))


def resize(view: NodeView) -> BatchLayout:
    before, after, get = view.shape(0), view.result_shape, view.node.attributes.get
    resized = view.axes(get("axes") or range(len(before)))
    sizes = view.plan.example.listed(view.node.input(3))
    if sizes:
        same = [axis for axis in resized if before[axis] == after[axis]]
    else:
        scales = view.argument("scales", 2 if view.node.op == "Resize" and view.node.opset > 10 else 1)
        same = [axis for axis, scale in zip(resized, scales or ()) if scale == 1]
    if get("keep_aspect_ratio_policy", "stretch") != "stretch" or "crop" in get("coordinate_transformation_mode", ""):
        same = []
    layout = view.settle(0, [axis for axis in range(len(before)) if axis in same or axis not in resized])
    if sizes and (axis := layout.axis) is not None and axis in resized:
        index = resized.index(axis)
        view.edit(lambda new: new.set_item(3, len(sizes), index, new.real_size(new.operand(0).value, axis)))
    return layout


def measure(view: NodeView) -> None:
    """Make Shape and Size give what they give in the file, so that their readers are the same for every sample.

    The caller, to whom the graph may return them, sees the real ones.
    """
    node, layout = view.node, view.layouts[0]
    axes = range(len(view.shape(0)))[node.attributes.get("start") : node.attributes.get("end")]
    readers = node.output.readers
    if layout.axis is not None and node.op == "Shape":
        readers = [reader for reader in readers if _may_read(view, reader, axes, layout.axis)]
    if not readers:
        return

    def edit(new: BatchBuilder) -> None:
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

    view.edit(edit)


def _may_read(view: NodeView, reader: Node, axes: range, batch_axis: int) -> bool:
    if batch_axis not in axes:
        return False
    indices: Value | None = reader.input(1) if reader.kind == "Gather" else None
    if indices is None or indices.constant is None:
        return True
    return bool((indices.constant % len(axes) == axes.index(batch_axis)).any())
