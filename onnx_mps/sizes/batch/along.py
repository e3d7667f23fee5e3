"""The batch through operators that work along some axes and leave the others alone."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnx_mps.analysis.shapes import ALL_THE_WAY, slice_bounds
from onnx_mps.sizes.batch.layout import LEADING, STACKED, UNKNOWN_SIZES, Layout, LostError
from onnx_mps.sizes.batch.step import Step

_NO_INPUT = 99  # the position of an argument that is an attribute in every opset


def _along(
    step: Step, axes: list[int], name: str, position: int, given: int | list[int], drops: bool = False
) -> Layout:
    """The node works along `axes`, which its argument `name` gives as `given`. With `drops`, the result lacks them."""
    step.only(0)
    layout = step.layouts[0]
    if layout.axis is not None and layout.axis not in axes:
        return layout.at(layout.axis - drops * sum(axis < layout.axis for axis in axes))
    keep = layout == STACKED or (drops and step.is_plain(0))
    step.arrange(0, STACKED)
    step.set_argument(name, position, [axis + 1 for axis in given] if isinstance(given, list) else given + 1)
    return step.unstacked(keep, LEADING if drops else Layout(layout.axis))


def one_axis(default: int, position: int = _NO_INPUT) -> Callable[[Step], Layout]:
    def rule(step: Step) -> Layout:
        (axis,) = step.axes(np.ravel(step.argument("axis", position, default)).tolist()[:1])
        return _along(step, [axis], "axis", position, axis, not step.node.attributes.get("keepdims", 1))

    return rule


def trailing_axes(step: Step, default: int = -1) -> Layout:
    (first,) = step.axes([step.node.attributes.get("axis", default)])
    return _along(step, list(range(first, len(step.shape(0)))), "axis", 0, first)


def softmax(step: Step) -> Layout:
    if step.node.attributes.get("opset", step.node.opset) < 13:
        return trailing_axes(step, 1)
    (axis,) = step.axes([step.node.attributes.get("axis", -1)])
    return _along(step, [axis], "axis", 0, axis)


def reduction(step: Step) -> Layout:
    named, get = step.argument("axes", _NO_INPUT if step.node.domain else 1), step.node.attributes.get
    axes = step.axes(np.ravel(named).astype(int).tolist() if named is not None else ())
    if not axes and get("noop_with_empty_axes"):
        return step.layouts[0]
    axes = axes or list(range(len(step.shape(0))))
    if not axes:
        raise LostError("reduces a single number")
    return _along(step, axes, "axes", 1, axes, not get("keepdims", 1))


def standardisation(step: Step) -> Layout:
    axes = step.axes(step.node.attributes.get("axes", (0, 2, 3)))
    return _along(step, axes, "axes", 0, axes)


def slice_(step: Step) -> Layout:
    step.only(0)
    bounds = slice_bounds(step.plan.example.node(step.node))
    if bounds is None:
        raise LostError(UNKNOWN_SIZES)
    layout, axes = step.layouts[0], list(bounds)
    if layout.axis not in bounds or not _takes_all(step, layout.axis, *bounds[layout.axis]):
        return _along(step, axes, "axes", 3, axes)
    if bounds[layout.axis][0] == 0 and bounds[layout.axis][1] >= ALL_THE_WAY:
        return layout
    if len(axes) == 1:
        step.edit(lambda new: new.replace(new.add("Identity", new.operand(0).value)))
        return layout
    for position, name in enumerate(("starts", "ends"), 1):
        numbers = list(step.argument(name, position))
        numbers[axes.index(layout.axis)] = 0 if name == "starts" else 2**31 - 1
        step.set_argument(name, position, numbers)
    return layout


def _takes_all(step: Step, axis: int, start: object, end: object, stride: object) -> bool:
    size = step.shape(0)[axis]
    if stride != 1 or not isinstance(end, int):
        return False
    return (start == 0 and end >= ALL_THE_WAY) or (isinstance(size, int) and size == step.result_shape[axis])


def pad(step: Step) -> Layout:
    step.only(0)
    rank, node = len(step.shape(0)), step.node
    padded = step.axes(step.argument("axes", 3) or range(rank))
    vector = node.input(1)
    pads = step.plan.example.listed(vector) if vector else node.attributes.get("pads", node.attributes.get("paddings"))
    if pads is None or len(pads) != 2 * len(padded):
        raise LostError(UNKNOWN_SIZES)
    dependence = step.plan.dependence
    items = dependence.items(vector) if vector else None
    is_zero = [
        item == 0 or (size == 0 and dependence.of_size(item) <= step.plan.fixed)
        for size, item in zip(pads, pads if items is None else items.flat)
    ]
    changed = {axis for index, axis in enumerate(padded) if not all(is_zero[index :: len(padded)])}
    return step.settle(0, [axis for axis in range(rank) if axis not in changed])


def matrices(step: Step) -> Layout:
    """The last two axes are a matrix."""
    step.only(0)
    if step.layouts[0].axis in range(len(step.shape(0)) - 2):
        return step.layouts[0]
    keep = step.layouts[0] == STACKED
    step.arrange(0, STACKED)
    return step.unstacked(keep)


def one_hot(step: Step) -> Layout:
    step.only(0)
    layout, (axis,) = step.layouts[0], step.axes([step.node.attributes.get("axis", -1)], len(step.shape(0)) + 1)
    if layout.axis is None:
        step.set_argument("axis", 0, axis + 1)
        return layout
    return layout.at(layout.axis + (axis <= layout.axis))


def quantisation(step: Step) -> Layout:
    step.only(0)
    if all(size == 1 for size in step.shape(1)):
        return step.layouts[0]
    if step.node.attributes.get("block_size"):
        raise LostError("has a scale for each block of one sample")
    (axis,) = step.axes([step.node.attributes.get("axis", 1)])
    return _along(step, [axis], "axis", 0, axis)


def dynamic_quantisation(step: Step) -> list[Layout | None]:
    """A file for several samples already gives them one scale."""
    if step.plan.size == 1:
        raise LostError("takes one scale from all that it is given")
    return [step.layouts[0]]


def fourier(step: Step) -> Layout:
    step.only(0)
    (axis,) = step.axes([step.argument("axis", 2, 1 if step.node.opset < 20 else -2)])
    return step.settle(0, [other for other in range(len(step.shape(0)) - 1) if other != axis])
