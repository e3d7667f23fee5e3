"""The batch through operators that read or write by index.

Exporters index the batch's axis too, with constants such as `[0]`. So where indices point into that axis, the node is
rewritten to index each sample on its own.
"""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.ir import Value
from onnx_mps.sizes.batch.builder import BatchBuilder
from onnx_mps.sizes.batch.layout import LEADING, MIXES, STACKED, UNKNOWN_SIZES, BatchLayout, LaidOutValue, LostError
from onnx_mps.sizes.batch.node_view import NodeView
from onnx_mps.sizes.builder import Item

# The opsets from which there is GatherND, and from which it has that attribute.
_HAS_GATHER_ND, _HAS_BATCH_DIMS = 11, 12


def gather(view: NodeView) -> BatchLayout:
    view.only(0, 1)
    name = "gather_axis" if view.node.op == "GatherBlockQuantized" else "axis"
    (axis,) = view.axes([view.node.attributes.get(name, 0)])
    data, indices, rank = view.layouts.get(0), view.layouts.get(1), len(view.shape(1))
    if data is None:
        if indices == STACKED and (axis == 0 or rank == 0):
            return _stacked_from(view, axis)
        indices = view.settle(1, range(rank))
        return indices.at(axis + (indices.axis or 0))
    if indices is None and data.axis is not None and data.axis != axis:
        return data.at(data.axis + (rank - 1) * (data.axis > axis))

    if view.plan.size > 1:
        indices = _counting_indices(view, rank)
        return indices.at(axis + (indices.axis or 0))
    keep = data == STACKED or (indices is None and rank == 0 and view.is_plain(0))
    view.arrange(0, STACKED)
    if indices is None:
        view.set_argument("axis", 0, axis + 1)
    else:
        _require_opset(view, _HAS_BATCH_DIMS if axis else _HAS_GATHER_ND)
        view.arrange(1, STACKED)
        view.edit(lambda new: _gather_in_each_sample(new, axis))
    return view.unstacked(keep)


def _counting_indices(view: NodeView, rank: int) -> BatchLayout:
    """The layout of indices that keep to each sample's own rows. Others cannot be followed."""
    layout = view.settle(1, range(rank))
    if view.node not in view.plan.numbered:
        raise LostError(MIXES)
    return layout


def _stacked_from(view: NodeView, axis: int) -> BatchLayout:
    """Move the samples to the front of a result that has them at `axis`."""
    order = (axis, *(other for other in range(len(view.result_shape) + 1) if other != axis))
    if axis:
        view.edit(lambda new: new.change_results(lambda result, _: new.add("Transpose", result, perm=order)))
    return STACKED


def _require_opset(view: NodeView, opset: int) -> None:
    if view.node.domain or view.node.opset < opset:
        raise LostError("indexes each sample in its own way, which its opset cannot say for a batch")


def _gather_in_each_sample(new: BatchBuilder, axis: int) -> None:
    """Rewrite a Gather as a GatherND whose batch axes are the samples and the axes before `axis`."""
    data, indices = new.operand(0), new.operand(1)
    spread = new.reshape(indices.value, [new.count, *[1] * axis, *new.sizes(indices), 1])
    if axis:
        spread = new.expand(spread, axis + len(indices.shape) + 2, {1 + i: new.size(data, i) for i in range(axis)})
    spread = new.add("Cast", spread, to=TensorProto.INT64)
    has_batch_dims = new.current.opset >= _HAS_BATCH_DIMS
    new.set_input(1, spread if has_batch_dims else _numbered(new, spread, new.sizes(indices)))
    new.current.op, new.current.attributes = "GatherND", {"batch_dims": 1 + axis} if has_batch_dims else {}


def elements(view: NodeView) -> BatchLayout:
    """Follow the batch through GatherElements or ScatterElements, whose operands agree on all axes but one."""
    positions = range(len(view.node.inputs))
    (axis,) = view.axes([view.node.attributes.get("axis", 0)])
    shapes = [view.shape(position) for position in positions]
    shared = [other for other in range(len(shapes[0])) if other != axis and len({s[other] for s in shapes}) == 1]
    if len({len(shape) for shape in shapes}) > 1:
        raise LostError(UNKNOWN_SIZES)
    if leader := next((layout for layout in view.layouts.values() if layout.axis in shared), None):
        for position in positions:
            view.arrange(position, leader)
        return leader
    keep = set(view.layouts.values()) == {STACKED}
    for position in positions:
        view.arrange(position, STACKED)
    view.set_argument("axis", 0, axis + 1)
    return view.unstacked(keep)


def _depth(view: NodeView) -> int:
    """How many axes each index points into."""
    depth = (view.shape(1) or (None,))[-1]
    if not isinstance(depth, int):
        raise LostError(UNKNOWN_SIZES)
    return depth


def gather_nd(view: NodeView) -> BatchLayout:
    data, indices = view.layouts.get(0), view.layouts.get(1)
    shared, rank = view.node.attributes.get("batch_dims", 0), len(view.shape(1))
    indexed = shared + _depth(view)
    if leader := next((layout for layout in view.layouts.values() if layout.axis in range(shared)), None):
        view.arrange(0, leader)
        view.arrange(1, leader)
        return leader
    if data is None and indices and indices.axis in range(rank - 1):
        return indices
    if indices is None and data and data.axis is not None and data.axis >= indexed:
        return data.at(data.axis - indexed + rank - 1)
    if view.plan.size > 1:
        return _counting_indices(view, rank - 1)
    if indices is None:
        return _with_samples_last(view, [0])
    _require_opset(view, _HAS_GATHER_ND)
    view.arrange(0, STACKED)
    view.arrange(1, STACKED)
    if view.node.opset < _HAS_BATCH_DIMS:
        view.edit(_number_the_indices)
    else:
        view.set_argument("batch_dims", 0, shared + 1)
    return view.unstacked(keep=False)


def scatter_nd(view: NodeView) -> BatchLayout:
    if view.plan.size > 1:
        data = view.settle(0, [view.layouts.get(0, LEADING).axis or 0])
        view.arrange(2, _counting_indices(view, len(view.shape(1)) - 1))
        return data
    if 1 not in view.layouts:
        return _with_samples_last(view, [0, 2])
    for position in range(3):
        view.arrange(position, STACKED)

    view.edit(_number_the_indices)
    return view.unstacked(keep=False)


def _number_the_indices(new: BatchBuilder) -> None:
    indices = new.operand(1)
    new.set_input(1, _numbered(new, indices.value, new.sizes(indices)[:-1]))


def _numbered(new: BatchBuilder, indices: Value, sizes: list[Item]) -> Value:
    """Stacked indices of shape `[count, *sizes, depth]`, each with its sample's number in front."""
    rank = len(sizes) + 2
    column = new.expand(new.sample_numbers(rank, 0), rank, dict(enumerate(sizes, 1)))
    return new.add("Concat", column, indices, axis=rank - 1)


def _with_samples_last(view: NodeView, positions: list[int]) -> BatchLayout:
    """Run the node with the samples on a last axis, which indices that they share never reach."""
    keep = set(view.layouts.values()) == {STACKED}
    for position in positions:
        view.arrange(position, STACKED)

    def rotated(new: BatchBuilder, x: Value, rank: int, by: int) -> Value:
        return new.add("Transpose", x, perm=tuple((axis + by) % (rank + 1) for axis in range(rank + 1)))

    shape = view.result_shape

    def edit(new: BatchBuilder) -> None:
        for position in positions:
            operand = new.operand(position)
            new.set_input(position, rotated(new, operand.value, len(operand.shape), 1))

        def restored(result: Value, _: Value) -> Value:
            stacked = rotated(new, result, len(shape), -1)
            return stacked if keep or not shape else new.arranged(LaidOutValue(stacked, shape, STACKED), LEADING, shape)

        new.change_results(restored)

    view.edit(edit)
    return STACKED if keep or not shape else LEADING
