"""Sees a weight through the views that exporters put between it and its reader."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Data, Node, Role, Value, constant
from onnx_mps.ir.sizes import static_shape


class WeightView(NamedTuple):
    """A weight as a node reads it: `leaf`, transposed or not, then reshaped to `shape`."""

    leaf: Value
    transposed: bool
    shape: tuple[int, ...]


def is_view(node: Node) -> bool:
    """Whether the node is one that `weight_view` sees through."""
    if node.kind == "Transpose":
        return node.output.rank == 2 and node.attributes.get("perm", (1, 0)) == (1, 0)
    return node.kind in ("Reshape", "Squeeze", "Unsqueeze", "Flatten") and all(
        v.is_constant for v in node.present_inputs[1:]
    )


def weight_view(value: Value | None) -> WeightView | None:
    """The value as a view of a learned tensor or a statistic, or None if it is not one."""
    if value is None or (shape := static_shape(value)) is None:
        return None
    steps: list[Node] = []
    while value.producer is not None and is_view(value.producer) and len(steps) < 8:
        steps.append(value.producer)
        value = value.producer.present_inputs[0]
    if value.data is None or value.data.role is Role.CONSTANT or value.data.size != math.prod(shape):
        return None
    transposed, stored = False, value.data.shape
    for step in reversed(steps):
        if step.op == "Transpose":
            if step.present_inputs[0].shape != (stored[::-1] if transposed else stored):
                return None
            transposed = not transposed
    return WeightView(value, transposed, shape)


def learned_shape(value: Value | None) -> tuple[int, ...] | None:
    view = weight_view(value)
    return view.shape if view and view.leaf.is_learned else None


def reshaped(editor: Editor, value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else editor.add("Reshape", value, constant(shape, np.int64))


def lies_along(shape: tuple[int, ...], size: int, axis_from_end: int) -> bool:
    """Whether a tensor of `shape` holds `size` values that broadcast along one axis, counted from the end from 1."""
    return math.prod(shape) == size and (size == 1 or shape[-axis_from_end : len(shape) - axis_from_end + 1] == (size,))


def own_weights(node: Node) -> list[Data] | None:
    """The node's inputs after the first, if they are stored weights that nothing else reads."""
    found = []
    for value in node.present_inputs[1:]:
        data = value.data
        if data is None or value.is_constant or value.users != {node: 1} or not data.bindings:
            return None
        found.append(data)
    return found
