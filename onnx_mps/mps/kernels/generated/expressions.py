"""Formulas of elementwise operators as trees, with their derivatives.

An operator declares its formula once, as text in Metal's syntax. From that text come the forward shader, the backward
shader, and the torch code that both are checked against.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

#: A variable's name, a number, or a tuple of a primitive's name and its operands.
Expression = Any

#: In a derivative, the variable that holds the gradient of the result.
UPSTREAM = "upstream"


class Primitive(NamedTuple):
    """An operation that formulas are made of. Those that Metal lacks are defined in `formulas.h`.

    derivatives: for each of the operands `a` and `b`, its gradient given the result's gradient `g`. They are empty if
        the result is a truth value, and None if the operation has no derivative.
    """

    twin: Callable[..., Tensor]
    derivatives: tuple[str, ...] | None


def _rounded(dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.to(dtype).to(torch.promote_types(x.dtype, dtype))


_TANH_GELU_SLOPE = "1.595769122f * (1.0f + 0.134145f * a * a)"
_TANH_GELU_GATE = "logistic(1.595769122f * (a + 0.044715f * a * a * a))"

PRIMITIVES = {
    "+": Primitive(operator.add, ("g", "g")),
    "-": Primitive(operator.sub, ("g", "-g")),
    "*": Primitive(operator.mul, ("g * b", "g * a")),
    "/": Primitive(operator.truediv, ("g / b", "-g * (a / b / b)")),
    "<": Primitive(operator.lt, ()),
    ">": Primitive(operator.gt, ()),
    "<=": Primitive(operator.le, ()),
    ">=": Primitive(operator.ge, ()),
    "==": Primitive(operator.eq, ()),
    "!=": Primitive(operator.ne, ()),
    "&&": Primitive(torch.logical_and, ()),
    "||": Primitive(torch.logical_or, ()),
    "?": Primitive(torch.where, None),  # `derivative` chooses between the derivatives of its branches
    "negative": Primitive(operator.neg, ("-g",)),
    "bounded_tanh": Primitive(torch.tanh, ("g * (1.0f - bounded_tanh(a) * bounded_tanh(a))",)),
    "cos": Primitive(torch.cos, ("-g * sin(a)",)),
    "error_function": Primitive(torch.erf, ("g * (1.128379167f * exp(-a * a))",)),
    "exp": Primitive(torch.exp, ("g * exp(a)",)),
    "exp_minus_one": Primitive(torch.expm1, ("g * exp(a)",)),
    "fabs": Primitive(torch.abs, ("g * (a > 0.0f ? 1.0f : a < 0.0f ? -1.0f : 0.0f)",)),
    "fmax": Primitive(torch.fmax, None),
    "fmin": Primitive(torch.fmin, None),
    "gelu": Primitive(
        F.gelu, ("g * (0.5f + 0.5f * error_function(0.707106781f * a) + 0.398942280f * a * exp(-0.5f * a * a))",)
    ),
    "larger": Primitive(torch.maximum, ("a <= b ? 0.0f : g", "a <= b ? g : 0.0f")),
    "log": Primitive(torch.log, ("g / a",)),
    "logistic": Primitive(torch.sigmoid, ("g * (logistic(a) * (1.0f - logistic(a)))",)),
    "power": Primitive(torch.pow, ("b == 0.0f ? 0.0f : g * (b * power(a, b - 1.0f))", "g * power(a, b) * log(a)")),
    "rint": Primitive(torch.round, None),
    "sin": Primitive(torch.sin, ("g * cos(a)",)),
    "smaller": Primitive(torch.minimum, ("a >= b ? 0.0f : g", "a >= b ? g : 0.0f")),
    "softplus": Primitive(F.softplus, ("g * logistic(a)",)),
    "sqrt": Primitive(torch.sqrt, ("g / (2.0f * sqrt(a))",)),
    "tanh_gelu": Primitive(
        partial(F.gelu, approximate="tanh"),
        (f"g * {_TANH_GELU_GATE} * (1.0f + a * (1.0f - {_TANH_GELU_GATE}) * {_TANH_GELU_SLOPE})",),
    ),
    "to_bfloat": Primitive(partial(_rounded, torch.bfloat16), ("g",)),
    "to_half": Primitive(partial(_rounded, torch.float16), ("g",)),
    "to_int": Primitive(partial(_rounded, torch.int32), None),
    "unit_clamp": Primitive(partial(torch.clamp, min=0, max=1), ("a > 0.0f && a < 1.0f ? g : 0.0f",)),
}

# The binary operators, from the loosest to the tightest.
_PRECEDENCE = (("||",), ("&&",), ("==", "!="), ("<", ">", "<=", ">="), ("+", "-"), ("*", "/"))
_INFIX = {name for names in _PRECEDENCE for name in names}
_TOKEN = re.compile(r"\d[\d.]*(?:e-?\d+)?f|\w+|[<>=!]=|&&|\|\||\S")


@cache
def parse(text: str) -> Expression:
    """The tree of a formula."""
    tokens = ["", *reversed(_TOKEN.findall(text))]
    expression = _conditional(tokens)
    if tokens != [""]:
        raise ValueError(f"cannot read the formula {text!r}")
    return expression


def _conditional(tokens: list[str]) -> Expression:
    condition = _binary(tokens, 0)
    if tokens[-1] != "?":
        return condition
    tokens.pop()
    if_true = _conditional(tokens)
    tokens.pop()
    return "?", condition, if_true, _conditional(tokens)


def _binary(tokens: list[str], level: int) -> Expression:
    if level == len(_PRECEDENCE):
        return _operand(tokens)
    left = _binary(tokens, level + 1)
    while tokens[-1] in _PRECEDENCE[level]:
        left = tokens.pop(), left, _binary(tokens, level + 1)
    return left


def _operand(tokens: list[str]) -> Expression:
    token = tokens.pop()
    if token == "-":
        return "negative", _operand(tokens)
    if token[0].isdigit():
        return float(token.removesuffix("f"))
    if token == "(":
        inner = _conditional(tokens)
        tokens.pop()
        return inner
    if tokens[-1] != "(":
        return token
    operands = []
    while tokens.pop() != ")":
        operands.append(_conditional(tokens))
    return token, *operands


@cache
def names_in(expression: Expression) -> frozenset[str]:
    """The variables and primitives that an expression uses."""
    if isinstance(expression, tuple):
        return frozenset().union(*map(names_in, expression))
    return frozenset([expression] if isinstance(expression, str) else [])


def substitute(expression: Expression, meanings: Mapping[str, Expression]) -> Expression:
    """The expression with other expressions in the place of some variables."""
    if isinstance(expression, tuple):
        return expression[0], *(substitute(operand, meanings) for operand in expression[1:])
    return meanings.get(expression, expression)


def is_differentiable(expression: Expression) -> bool:
    used = (names_in(expression) & PRIMITIVES.keys()) - {"?"}
    return all(PRIMITIVES[name].derivatives is not None for name in used)


@cache
def derivative(expression: Expression, variable: str) -> Expression | None:
    """A variable's gradient, in terms of the variables and of `UPSTREAM`. None if it is zero everywhere.

    The upstream gradient is carried into the branches of a choice. So a branch that is not taken gives exactly zero,
    as in torch, even where its own derivative is infinite.
    """
    if not isinstance(expression, tuple):
        return UPSTREAM if expression == variable else None
    name, *operands = expression
    inner = [derivative(operand, variable) for operand in operands]
    if name == "?":
        branches = inner[1:]
        return ("?", operands[0], *(each or 0.0 for each in branches)) if any(branches) else None
    meanings = dict(zip("ab", operands))
    rules = zip(PRIMITIVES[name].derivatives or (), inner)
    terms = [substitute(parse(rule), meanings | {"g": gradient}) for rule, gradient in rules if gradient]
    return reduce(lambda left, right: ("+", left, right), terms) if terms else None


def in_metal(expression: Expression, variables: Mapping[str, str]) -> str:
    """The expression as Metal source, given the source of each variable."""
    if not isinstance(expression, tuple):
        return variables[expression] if isinstance(expression, str) else f"{expression!r}f"
    name, operands = expression[0], [in_metal(operand, variables) for operand in expression[1:]]
    if name == "?":
        return "({} ? {} : {})".format(*operands)
    if name == "negative":
        return f"(-{operands[0]})"
    return f"({operands[0]} {name} {operands[1]})" if name in _INFIX else f"{name}({', '.join(operands)})"


def in_torch(expression: Expression, variables: Mapping[str, Tensor]) -> Tensor:
    """The expression's value, computed with torch operators."""
    if not isinstance(expression, tuple):
        return variables[expression] if isinstance(expression, str) else torch.tensor(expression)
    return PRIMITIVES[expression[0]].twin(*(in_torch(operand, variables) for operand in expression[1:]))
