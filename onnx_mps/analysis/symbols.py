"""Shape arithmetic on arrays of ints and symbols, which become plain Python ints in the translated code."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from onnx_mps.analysis.binding import run_on_host
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.graph import Node, Value
from onnx_mps.ir.sizes import SMALL, SYMBOLIC_TYPES, is_size
from onnx_mps.ops import runtime

ContentsOf = Callable[[Value], np.ndarray | None]

_MOVES = {
    "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose",
    "Unsqueeze",
}  # fmt: skip
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": runtime.divide_toward_zero,
    "Mod": operator.mod,
    "Neg": operator.neg,
    "Abs": operator.abs,
    "Min": runtime.smaller,
    "Max": runtime.larger,
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Not": operator.not_,
    "And": operator.and_,
    "Or": operator.or_,
    "Where": runtime.choose,
}


def objects(items: Any, shape: tuple[int, ...] | None = None) -> np.ndarray:
    array = np.array(items, dtype=object)
    return array if shape is None else array.reshape(shape)


def evaluate(node: Node, lookup: ContentsOf) -> list[np.ndarray] | None:
    """The contents of the node's outputs, or None if it is not shape arithmetic."""
    if node.domain or not node.inputs or any(value.dtype not in SYMBOLIC_TYPES for value in node.outputs):
        return None
    inputs = [None if value is None else lookup(value) for value in node.inputs]
    if inputs[0] is None or any(contents is None and value for contents, value in zip(inputs, node.inputs)):
        return None
    try:
        results = _move(node, inputs) if node.op in _MOVES else _compute(node, inputs)
    except (ArithmeticError, IndexError, RuntimeError, TypeError, ValueError):
        return None  # it may sit in a branch that never runs; if it does run, it fails under its own name
    return results if results and all(result.size <= SMALL for result in results) else None


def _move(node: Node, inputs: list[Any]) -> list[np.ndarray] | None:
    """Run the real operator on the items' positions, to see where each item goes."""
    moved = len(inputs) if node.op == "Concat" else 1
    settings = inputs[moved:]
    if any(isinstance(item, Symbol) for setting in settings if setting is not None for item in setting.flat):
        return None
    if node.op == "Expand" and math.prod(settings[0].flat) > SMALL:
        return None
    items = np.concatenate([array.ravel() for array in inputs[:moved]])
    starts = np.cumsum([0] + [array.size for array in inputs[:moved]])
    arguments: list[np.ndarray | None] = [
        np.arange(start, start + array.size).reshape(array.shape) for start, array in zip(starts, inputs[:moved])
    ]
    arguments += [None if setting is None else setting.astype(np.int64) for setting in settings]
    results = run_on_host(node, [None if array is None else torch.from_numpy(array) for array in arguments])
    return [items[result.numpy().ravel()].reshape(result.shape) for result in results]


def _compute(node: Node, inputs: list[Any]) -> list[np.ndarray] | None:
    if node.op == "Cast":
        from_bool, to_bool = (value.dtype == TensorProto.BOOL for value in (node.present_inputs[0], node.output))
        if from_bool == to_bool:
            wraps = any(not isinstance(item, Symbol) and abs(item) >= 2**31 for item in inputs[0].flat)
            return None if wraps else inputs
        return [
            _map(runtime.choose, [inputs[0], objects(1), objects(0)])
            if from_bool
            else _map(operator.ne, [inputs[0], objects(0)])
        ]
    if node.op == "ReduceProd" and inputs[0].ndim == 1 and node.argument("axes", 1) in (None, [0], (0,), [-1], (-1,)):
        if node.attributes.get("noop_with_empty_axes"):
            return None
        product = reduce(lambda a, b: _apply(operator.mul, a, b), inputs[0], 1)
        return [objects([product] if node.attributes.get("keepdims", 1) else product)]
    if node.op not in _ELEMENTWISE or any(node.attributes.values()):
        return None
    if node.op in ("Min", "Max"):
        return [reduce(lambda a, b: _map(_ELEMENTWISE[node.op], [a, b]), inputs)]
    return [_map(_ELEMENTWISE[node.op], inputs)]


def _map(operation: Callable[..., Any], arrays: list[np.ndarray]) -> np.ndarray:
    arrays = list(np.broadcast_arrays(*arrays))
    return objects([_apply(operation, *items) for items in zip(*(array.flat for array in arrays))], arrays[0].shape)


def _apply(operation: Callable[..., Any], *items: Any) -> Any:
    if not any(isinstance(item, Symbol) for item in items):
        result = operation(*items)
        if not -(2**63) <= result < 2**63:
            raise OverflowError
        return result
    if operation is runtime.choose and not isinstance(items[0], Symbol):
        return items[1] if items[0] else items[2]
    if operation is operator.eq and any(
        is_size(a) and not isinstance(b, Symbol) and b < 0 for a, b in (items, items[::-1])
    ):
        return False
    if operation in (operator.mul, runtime.divide_toward_zero) and items[1] == 1:
        return items[0]
    if operation is operator.mul and items[0] == 1:
        return items[1]
    return Symbol(operation, *items)
