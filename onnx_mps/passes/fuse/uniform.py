"""Values whose elements are all one known number, such as the mask that an exporter writes for "hide nothing"."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from onnx_mps.analysis.binding import run_on_host
from onnx_mps.analysis.kinds import ELEMENTWISE, VIEWS
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.passes.editor import Editor
from onnx_mps.passes.fuse.matching import number_in

_MOST_STEPS = 12


def uniform_number(value: Value, steps: int = _MOST_STEPS) -> Any:
    """The number that every element is, or None."""
    node = value.producer
    if (table := value.constant) is not None:
        return (
            table.flat[0].item()
            if table.size and table.dtype.kind in "biuf" and (table == table.flat[0]).all()
            else None
        )
    if node is None or not steps:
        return None
    if node.kind == "ConstantOfShape":
        return node.attributes["value"].array.item() if node.attributes else 0.0
    if node.kind in VIEWS:
        return uniform_number(node.present_inputs[0], steps - 1)
    if node.kind == "GreaterOrEqual" and _counts_from_zero(node.present_inputs[0]) and number_in(node.inputs[1]) == 0:
        return True
    if node.kind == "Where":
        condition = uniform_number(node.present_inputs[0], steps - 1)
        return None if condition is None else uniform_number(node.present_inputs[1 if condition else 2], steps - 1)
    return _computed(node, steps) if node.kind in ("Add", "And", "Cast", "Equal", "Mul", "Not", "Or", "Sub") else None


def _computed(node: Node, steps: int) -> Any:
    operands = []
    for value in node.present_inputs:
        if value.dtype not in TORCH_TYPES or (number := uniform_number(value, steps - 1)) is None:
            return None
        operands.append(torch.tensor(number, dtype=TORCH_TYPES[value.dtype], device="cpu"))
    return run_on_host(node, operands)[0].item()


def _counts_from_zero(value: Value) -> bool:
    while value.producer and value.producer.kind in VIEWS:
        value = value.producer.present_inputs[0]
    return _is_count(value.producer)


def _is_count(node: Node | None) -> bool:
    if node is None or node.kind != "Range" or node.output.dtype != TensorProto.INT64:
        return False
    return (number_in(node.inputs[0]), number_in(node.inputs[2])) == (0, 1)


def zeros_like(value: Value, editor: Editor, steps: int = _MOST_STEPS) -> Value:
    """A view of one zero with the value's shape. It needs no launch, and as little as possible of the value's work."""
    node, zero = value.producer, constant(0, np.float32)
    if node is None or not steps:
        shape = constant(value.data.shape, np.int64) if value.data else editor.add("Shape", value)
        return editor.add("Expand", zero, shape)
    if node.kind == "ConstantOfShape":
        return editor.add("Expand", zero, node.inputs[0])
    if _is_count(node):
        length = editor.add("Max", node.inputs[1], constant(0, np.int64))
        return editor.add("Expand", zero, editor.add("Reshape", length, constant([1], np.int64)))
    if node.kind in ("Expand", "Unsqueeze") and node.input(1):
        return editor.add(node.kind, zeros_like(node.present_inputs[0], editor, steps - 1), node.inputs[1])
    if node.kind not in ELEMENTWISE:
        return zeros_like(value, editor, 0)
    first, *others = [x for x in node.present_inputs if x.rank != 0] or [zero]
    zeros = zeros_like(first, editor, steps - 1)
    for other in others:
        zeros = editor.add("Expand", zeros, editor.add("Shape", zeros_like(other, editor, steps - 1)))
    return zeros
