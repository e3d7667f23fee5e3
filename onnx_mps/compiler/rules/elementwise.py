"""Rules for elementwise operators, casts and dropout. An operator that declares a formula goes into a shader."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.compiler.rules.counting import moved_positions
from onnx_mps.compiler.rules.scales import deferred
from onnx_mps.compiler.symbols import Polynomial, Scale, Unsupported
from onnx_mps.compiler.translation import Translation, operators_by_function, rule
from onnx_mps.compiler.values import HostCall, Opaque, Value
from onnx_mps.ir.dtypes import CODED_FLOATS, SUB_BYTE_BITS
from onnx_mps.ir.operators import Form, Operator
from onnx_mps.mps.kernels.generated.expressions import PRIMITIVES, Expression, names_in, parse, substitute
from onnx_mps.mps.kernels.generated.shader import ELEMENT_TYPES, INTEGERS
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.standard.arithmetic import maximum, minimum
from onnx_mps.ops.standard.cast import cast

_ROUNDINGS = {torch.float16: "to_half", torch.bfloat16: "to_bfloat", torch.int32: "to_int"}
# What is exact for integers, which a shader holds in 64 bits.
_ON_INTEGERS = {"+", "-", "*", "negative", "?", "<", ">", "<=", ">=", "==", "!="}
_FOR_INTEGERS: dict[Any, str] = {minimum: "smaller(a, b)", maximum: "larger(a, b)"}
_CODED = CODED_FLOATS | frozenset(SUB_BYTE_BITS)


def _by_name(operator: Operator, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
    signature = operator.signature
    if signature.variadic:
        if len(arguments) != 2:
            raise Unsupported
        return dict(zip("ab", arguments))
    parameters = [*signature.inputs, *signature.attributes.values()]
    named = {each.name: each.default for each in parameters if not each.required}
    return named | {each.name: given for each, given in zip(signature.inputs, arguments)} | dict(keywords)


def _operand(t: Translation, x: Any) -> Any:
    x = t.known(x)
    return x if type(x) in (bool, int, float, Polynomial, Scale) else t.tensor(x)


def _with_comparisons(expression: Expression) -> Expression:
    """A formula for integers, which `larger` and `smaller` would turn into floats."""
    if not isinstance(expression, tuple):
        return expression
    name, operands = expression[0], [_with_comparisons(each) for each in expression[1:]]
    comparison = {"larger": ">", "smaller": "<"}.get(name)
    return ("?", (comparison, *operands), *operands) if comparison else (name, *operands)


def _elementwise(operator: Operator, t: Translation, *arguments: Any, **keywords: Any) -> Value | HostCall:
    if call := deferred(t, arguments, keywords):
        return call
    arguments = tuple(None if t.known(x) is None else _operand(t, x) for x in arguments)
    tensors = [x for x in arguments if isinstance(x, Value)]
    is_coded = _CODED & {*keywords.get("input_types", ()), keywords.get("to")}
    if not tensors or is_coded or any(isinstance(x, Opaque) for x in keywords.values()):
        raise Unsupported
    if moved := moved_positions(t, operator.function, arguments):
        return moved
    try:
        return _as_formula(operator, t, arguments, keywords)
    except Unsupported:
        if len(tensors) > 1 or t.needs_gradient(*tensors) or t.autocast:
            raise
    # torch computes it. We still know the result's shape, so the segment need not end where that is read.
    result = Value(tensors[0].shape, _dtype_of(operator, t, arguments, keywords))
    return t.forward.call_dense(operator.function, *arguments, like=result, **keywords)


def _dtype_of(operator: Operator, t: Translation, arguments: Any, keywords: Mapping[str, Any]) -> torch.dtype:
    if (dtype := t.result_dtype(operator.function, *arguments, **keywords)) not in ELEMENT_TYPES:
        raise Unsupported
    return dtype


def _as_formula(operator: Operator, t: Translation, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Value:
    named = _by_name(operator, arguments, keywords)
    # Bounds and exponents that are tensors follow rules of their own for shapes and types.
    special = (named[each.name] for each in operator.signature.inputs if each.form is Form.TENSOR_OR_NUMBER)
    if not operator.expression or any(isinstance(x, Value) for x in special):
        raise Unsupported
    expression = parse(operator.expression(named) if callable(operator.expression) else operator.expression)
    dtype = _dtype_of(operator, t, arguments, keywords)
    if dtype.is_floating_point:
        named["LARGEST"] = torch.finfo(dtype).max
    variables = {name: named.get(name) for name in sorted(names_in(expression) - PRIMITIVES.keys())}
    if any(x is None for x in variables.values()):
        raise Unsupported
    kinds = {x.dtype for x in variables.values() if isinstance(x, Value)}
    if dtype in INTEGERS:
        expression = parse(_FOR_INTEGERS[operator.function]) if operator.function in _FOR_INTEGERS else expression
        expression = _with_comparisons(expression)
        has_floats = any(kind.is_floating_point for kind in kinds)
        has_floats |= any(type(x) in (float, Scale) for x in variables.values())
        if has_floats or dtype.itemsize < 4 or names_in(expression) & PRIMITIVES.keys() - _ON_INTEGERS:
            raise Unsupported
    elif dtype == torch.bool and len(kinds) == 1 and (half := _ROUNDINGS.get(kinds.pop())) in ("to_half", "to_bfloat"):
        # Or a tensor of 0.1 would not equal the number 0.1.
        expression = substitute(expression, {name: (half, name) for name in variables})
    is_rounded = dtype == torch.int32 or (operator.function is cast and arguments[0].dtype != dtype)
    if is_rounded and dtype in _ROUNDINGS:
        expression = _ROUNDINGS[dtype], expression
    t.work += 1
    return t.formula(expression, dtype, **variables)


for _operator in operators_by_function().values():
    is_simple = _operator.outputs == 1 and not (_operator.random or _operator.waits or _operator.quantized)
    if _operator.expression or (_operator.elementwise and is_simple):
        rule(_operator.function)(partial(_elementwise, _operator))


@rule(widen)
def _widen(t: Translation, x: Any) -> Value:
    x = t.tensor(x)
    return t.cast(x, torch.float32) if x.dtype in (torch.float16, torch.bfloat16) else x


@rule(runtime.narrow)
def _narrow(t: Translation, x: Any, dtype: torch.dtype) -> Value:
    x = t.floats(x)
    if dtype not in ELEMENT_TYPES:
        raise Unsupported
    return t.cast(x, dtype)


@rule(runtime.narrow_mask)
def _narrow_mask(t: Translation, mask: Any, dtype: torch.dtype) -> Value:
    mask = t.floats(mask)
    if dtype not in ELEMENT_TYPES:
        raise Unsupported
    return mask if mask.dtype == dtype else t.formula("x < low ? low : x", dtype, x=mask, low=torch.finfo(dtype).min)


def draw_mask(shape: tuple[int, ...], share: float, device: torch.device) -> Tensor:
    """Draw a mask that is true for the elements that dropout keeps. torch's own on mps draws the same numbers."""
    return torch.empty(shape, dtype=torch.bool, device=device).bernoulli_(share)


def drop(x: Tensor, p: float) -> Tensor:
    """Dropout that draws the mask of its rule, so that a call can be repeated. torch's follows the layout of `x`."""
    return F.dropout(x.contiguous(), p)


@rule(drop)
def dropout(t: Translation, x: Any, p: float) -> Value:
    x = t.floats(x)
    t.work, t.is_random = t.work + 1, True
    kept = t.forward.call(draw_mask, x.shape, 1 - p, t.device, gives=t.forward.new(x.shape, torch.bool))
    return t.formula("x * kept * scale", x.dtype, x=x, kept=kept, scale=1 / (1 - p))
