"""Families of types and of operators that several passes treat alike.

An operator joins a family by what it declares where it is registered; see `Operator`. The sets hold `Node.kind`s.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx import TensorProto

import onnx_mps.ops  # noqa: F401  (registers the operators)
from onnx_mps.ir.graph import Node, Value
from onnx_mps.ir.operators import Operator, operators

HALVES = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
FLOATS = HALVES | {TensorProto.FLOAT, TensorProto.DOUBLE}


def _kinds(belongs: Callable[[Operator], object]) -> frozenset[str]:
    return frozenset(f"{each.domain}.{each.name}".lstrip(".") for each in operators() if belongs(each))


ELEMENTWISE = _kinds(lambda operator: operator.elementwise)
MOVING = _kinds(lambda operator: operator.moves)
VIEWS = _kinds(lambda operator: operator.view)
REDUCTIONS = _kinds(lambda operator: operator.reduces)
GROWING = _kinds(lambda operator: operator.grows)
QUANTIZED = _kinds(lambda operator: operator.quantized)
ROUNDING = _kinds(lambda operator: operator.rounds)
# Small inputs give a small result. ScatterND is in no family, since it can both move and combine elements.
SIZE_KEEPING = (ELEMENTWISE | MOVING | REDUCTIONS | {"ScatterND"}) - GROWING


def scale_inputs(node: Node) -> list[Value]:
    """The inputs that are quantisation scales. A variadic parameter may hold codes too, which are left out."""
    found = [node.inputs[position] for position in node.positions(node.operator.scales if node.operator else ())]
    return [value for value in found if value and (value.dtype is None or value.dtype in FLOATS)]
