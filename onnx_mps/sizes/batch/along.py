"""The batch through operators that work along some axes and leave the others alone."""

from __future__ import annotations

import numpy as np

from onnx_mps.ops.helpers.shapes import ALL_THE_WAY, slice_bounds
from onnx_mps.sizes.batch.layout import LEADING, STACKED, UNKNOWN_SIZES, AcrossSamplesError, BatchLayout, LostError
from onnx_mps.sizes.batch.node_view import NodeView

_NO_INPUT = 99  # the position of an argument that is an attribute in every opset


def _along(
    view: NodeView, axes: list[int], name: str, position: int, given: int | list[int], drops: bool = False
) -> BatchLayout:
    """Follow the batch through a node that works along `axes`.

    Its argument `name` gives them as `given`. With `drops`, the result lacks them.
    """
    layout = view.layouts[0]
    if layout.axis is not None and layout.axis not in axes:
        return layout.at(layout.axis - drops * sum(axis < layout.axis for axis in axes))
    keep = layout == STACKED or (drops and view.is_plain(0))
    view.arrange(0, STACKED)
    view.set_argument(name, position, [axis + 1 for axis in given] if isinstance(given, list) else given + 1)
    return view.unstacked(keep, LEADING if drops else BatchLayout(layout.axis))


def _axis_argument(view: NodeView) -> tuple[int, int]:
    """The axis that the node names, or its operator's default, and its position if it is an input."""
    operator = view.node.operator
    assert operator
    (position,) = view.node.positions(["axis"]) or [_NO_INPUT]
    default = parameter.default if (parameter := operator.signature.attributes.get("axis")) else 0
    (axis,) = view.axes(np.ravel(view.argument("axis", position, default)).tolist()[:1])
    return axis, position


def one_axis(view: NodeView) -> BatchLayout:
    axis, position = _axis_argument(view)
    return _along(view, [axis], "axis", position, axis, not view.node.attributes.get("keepdims", 1))


def trailing_axes(view: NodeView) -> BatchLayout:
    first, position = _axis_argument(view)
    return _along(view, list(range(first, len(view.shape(0)))), "axis", position, first)


def softmax(view: NodeView) -> BatchLayout:
    """Follow the batch through onnxruntime's quantised Softmax, whose `opset` attribute gives its meaning."""
    return trailing_axes(view) if view.node.attributes.get("opset", 0) < 13 else one_axis(view)


def reduction(view: NodeView) -> BatchLayout:
    named, get = view.argument("axes", _NO_INPUT if view.node.domain else 1), view.node.attributes.get
    axes = view.axes(np.ravel(named).astype(int).tolist() if named is not None else ())
    if not axes and get("noop_with_empty_axes"):
        return view.layouts[0]
    axes = axes or list(range(len(view.shape(0))))
    if not axes:
        raise LostError("reduces a single number")
    return _along(view, axes, "axes", 1, axes, not get("keepdims", 1))


def standardisation(view: NodeView) -> BatchLayout:
    axes = view.axes(view.node.attributes.get("axes", (0, 2, 3)))
    return _along(view, axes, "axes", 0, axes)


def slice_(view: NodeView) -> BatchLayout:
    bounds = slice_bounds(view.plan.example.node(view.node))
    if bounds is None:
        raise LostError(UNKNOWN_SIZES)
    layout, axes = view.layouts[0], list(bounds)
    if layout.axis in bounds and view.is_plain(0) and view.result_shape[layout.axis] == 0:
        raise AcrossSamplesError("takes other samples than the example's")
    if layout.axis not in bounds or not _takes_all(view, layout.axis, *bounds[layout.axis]):
        return _along(view, axes, "axes", 3, axes)
    if bounds[layout.axis][0] == 0 and bounds[layout.axis][1] >= ALL_THE_WAY:
        return layout
    if len(axes) == 1:
        view.edit(lambda new: new.become("Identity", new.operand(0).value))
        return layout
    for position, name in enumerate(("starts", "ends"), 1):
        numbers = list(view.argument(name, position))
        numbers[axes.index(layout.axis)] = 0 if name == "starts" else 2**31 - 1
        view.set_argument(name, position, numbers)
    return layout


def _takes_all(view: NodeView, axis: int, start: object, end: object, stride: object) -> bool:
    size = view.shape(0)[axis]
    if stride != 1 or not isinstance(end, int):
        return False
    return (start == 0 and end >= ALL_THE_WAY) or (isinstance(size, int) and size == view.result_shape[axis])


def pad(view: NodeView) -> BatchLayout:
    rank, node = len(view.shape(0)), view.node
    padded = view.axes(view.argument("axes", 3) or range(rank))
    vector = node.input(1)
    pads = view.plan.example.listed(vector) if vector else node.attributes.get("pads", node.attributes.get("paddings"))
    if pads is None or len(pads) != 2 * len(padded):
        raise LostError(UNKNOWN_SIZES)
    dependence = view.plan.dependence
    items = dependence.items(vector) if vector else None
    is_zero = [
        item == 0 or (size == 0 and dependence.of_size(item) <= view.plan.fixed)
        for size, item in zip(pads, pads if items is None else items.flat)
    ]
    changed = {axis for index, axis in enumerate(padded) if not all(is_zero[index :: len(padded)])}
    return view.settle(0, [axis for axis in range(rank) if axis not in changed])


def matrices(view: NodeView) -> BatchLayout:
    """Follow the batch through a node for which the last two axes are a matrix."""
    if view.layouts[0].axis in range(len(view.shape(0)) - 2):
        return view.layouts[0]
    keep = view.layouts[0] == STACKED
    view.arrange(0, STACKED)
    return view.unstacked(keep)


def one_hot(view: NodeView) -> BatchLayout:
    layout, (axis,) = view.layouts[0], view.axes([view.node.attributes.get("axis", -1)], len(view.shape(0)) + 1)
    if layout.axis is None:
        view.set_argument("axis", 0, axis + 1)
        return layout
    return layout.at(layout.axis + (axis <= layout.axis))


def quantisation(view: NodeView) -> BatchLayout:
    if all(size == 1 for size in view.shape(1)):
        return view.layouts[0]
    if view.node.attributes.get("block_size"):
        raise LostError("has a scale for each block of one sample")
    (axis,) = view.axes([view.node.attributes.get("axis", 1)])
    return _along(view, [axis], "axis", 0, axis)


def dynamic_quantisation(view: NodeView) -> list[BatchLayout | None]:
    """Follow the batch through a node that takes one scale from all that it is given.

    A file for several samples already gives them one scale.
    """
    if view.plan.size == 1:
        raise LostError("takes one scale from all that it is given")
    return [view.layouts[0]]


def fourier(view: NodeView) -> BatchLayout:
    (axis,) = view.axes([view.argument("axis", 2, 1 if view.node.opset < 20 else -2)])
    return view.settle(0, [other for other in range(len(view.shape(0)) - 1) if other != axis])
