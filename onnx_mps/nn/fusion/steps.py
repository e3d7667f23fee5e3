"""Which calls a generated shader can compute, and how a run of them becomes a `Chain`."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import fx

from onnx_mps.ir.operators import Form, Operator
from onnx_mps.lowering.fusable import FITS_SHADER, PURE
from onnx_mps.mps.kernels.generated.chain import Chain, Slot, Step
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.widening import widen

_TYPES = "torch_types"
# They lead into and out of arithmetic that stays in float32, and do nothing unless the module is in half precision.
CONVERSIONS = (widen, runtime.narrow)


class Formula(NamedTuple):
    """What a call computes. `variables` gives each name of the expression an fx node or a number."""

    expression: str
    variables: dict[str, fx.Node | float]

    @property
    def tensors(self) -> list[fx.Node]:
        return [meaning for meaning in self.variables.values() if isinstance(meaning, fx.Node)]


def read_formula(call: fx.Node) -> Formula | None:
    """None unless the call is of an operator with an expression, on device tensors and fixed numbers."""
    if call.target in CONVERSIONS and isinstance(call.args[0], fx.Node):
        return Formula("x", {"x": call.args[0]})
    # A user may have given the node another function.
    if FITS_SHADER not in call.meta or call.target is not (operator := call.meta[PURE]).function:
        return None
    arguments = _by_name(call, operator)
    if arguments is None:
        return None
    expression = operator.expression(arguments) if callable(operator.expression) else operator.expression
    names = set(re.findall(r"\w+", expression))
    variables = {name: meaning for name, meaning in arguments.items() if name in names}
    if not all(isinstance(meaning, fx.Node | int | float) for meaning in variables.values()):
        return None
    formula = Formula(expression, variables)
    if any(isinstance(argument, fx.Node) and argument not in formula.tensors for argument in call.args):
        return None
    return formula


def _by_name(call: fx.Node, operator: Operator) -> dict[str, Any] | None:
    signature = operator.signature
    if signature.variadic:
        return dict(zip("ab", call.args)) if len(call.args) == 2 else None
    parameters = [*signature.inputs, *signature.attributes.values()]
    arguments = {each.name: each.default for each in parameters if not each.required}
    arguments |= {each.name: given for each, given in zip(signature.inputs, call.args)} | dict(call.kwargs)
    # Bounds and exponents that are tensors follow rules of their own for shapes and types.
    if any(each.form is Form.TENSOR_OR_NUMBER and isinstance(arguments[each.name], fx.Node) for each in parameters):
        return None
    return None if any(isinstance(v, fx.Node) and name != _TYPES for name, v in call.kwargs.items()) else arguments


def types_of(calls: Sequence[fx.Node]) -> list[Any]:
    """The distinct arguments that tell the casts among the calls their dtypes."""
    found: list[Any] = []
    for call in calls:
        types = call.args[1] if call.target is runtime.narrow else call.kwargs.get(_TYPES)
        if types is not None and types not in found:
            found.append(types)
    return found


def operands_of(calls: Sequence[fx.Node], formulas: Mapping[fx.Node, Formula]) -> list[fx.Node]:
    """The tensors that the calls read and do not make."""
    return list(dict.fromkeys(x for call in calls for x in formulas[call].tensors if x not in calls))


def build_chain(operands: Sequence[fx.Node], calls: Sequence[fx.Node], formulas: Mapping[fx.Node, Formula]) -> Chain:
    slots = {node: Slot(index) for index, node in enumerate([*operands, *calls])}

    def slotted(argument: Any) -> Any:
        return slots[argument] if isinstance(argument, fx.Node) else argument

    steps = []
    for call in calls:
        assert callable(call.target)
        expression, variables = formulas[call]
        keywords = {name: value for name, value in call.kwargs.items() if name != _TYPES}
        meanings = {name: slotted(meaning) for name, meaning in variables.items()}
        narrows = call.target is runtime.narrow
        arguments = tuple(map(slotted, call.args[:1] if narrows else call.args))
        types_keyword = "dtype" if narrows else _TYPES if _TYPES in call.kwargs else None
        steps.append(Step(call.target, arguments, keywords, expression, meanings, types_keyword))
    return Chain(len(operands), steps)
