"""Computes at load what depends only on small weights, such as Gemma's `1 + weight` or a learned temperature."""

from __future__ import annotations

from onnx_mps.ir import Graph, Node, Role, Value
from onnx_mps.passes.fold import fold_constants

# A hoisted weight is held twice, as its result and for saving, so only small ones are.
_LARGEST = 1 << 14
# A hoisted weight leaves the state_dict, where stored ones still have it. So never add to these operators.
_HOISTED = {
    "Abs", "Add", "Ceil", "Clip", "Cos", "Div", "Equal", "Exp", "Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN",
    "Less", "LessOrEqual", "Log", "Max", "Min", "Mod", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Round", "Sign",
    "Sin", "Sqrt", "Sub", "Sum", "Where",
}  # fmt: skip


def hoist_weight_arithmetic(graph: Graph) -> None:
    """Make constants of the weights that only meet each other in arithmetic, and fold that."""
    hoisted = {leaf for leaf in graph.leaves() if leaf.data and leaf.is_learned and leaf.data.size <= _LARGEST}
    while needed := {leaf for leaf in hoisted if not all(_is_foldable(user, hoisted) for user in leaf.users)}:
        hoisted -= needed
    for leaf in hoisted:
        assert leaf.data
        leaf.data.role = Role.CONSTANT
    if hoisted:
        fold_constants(graph)


def _is_foldable(user: Node | Graph, hoisted: set[Value]) -> bool:
    if not isinstance(user, Node) or user.kind not in _HOISTED:
        return False
    return all(value.is_constant or value in hoisted for value in user.present_inputs)
