"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.empty import unless_empty
from onnx_mps.mps.workarounds.unsigned import on_bits, to_bits
from onnx_mps.ops.helpers.narrow_floats import decode_if_coded
from onnx_mps.ops.registry import op, row


def absolute(x: Tensor) -> Tensor:
    """The absolute value. An unsigned tensor is returned as it is, since torch has no kernel for the wide ones."""
    return x.abs() if x.dtype.is_signed else x


def _unary(
    name: str, function: Callable[[Tensor], Tensor], expression: str | None = None
) -> Callable[[Tensor], Tensor]:
    def apply(x: Tensor) -> Tensor:
        return unless_empty(function, x)

    return row(name, apply, elementwise=True, expression=expression)


# Ceil, Floor and Round have no expression: in a shader, a fused multiply-add before them could move a tie.
abs_ = _unary("Abs", absolute, "fabs(x)")
acos = _unary("Acos", torch.acos)
acosh = _unary("Acosh", torch.acosh)
asin = _unary("Asin", torch.asin)
asinh = _unary("Asinh", torch.asinh)
atan = _unary("Atan", torch.atan)
atanh = _unary("Atanh", torch.atanh)
bitwise_not = _unary("BitwiseNot", on_bits(torch.bitwise_not))
ceil = _unary("Ceil", torch.ceil)
cos = _unary("Cos", torch.cos, "cos(x)")
cosh = _unary("Cosh", torch.cosh)
exp = _unary("Exp", torch.exp, "exp(x)")
expm1 = _unary("Expm1", torch.expm1)
floor = _unary("Floor", torch.floor)
log = _unary("Log", torch.log, "log(x)")
log1p = _unary("Log1p", torch.log1p)
neg = _unary("Neg", torch.neg, "-x")
not_ = _unary("Not", torch.bitwise_not, "x == 0.0f")
reciprocal = _unary("Reciprocal", torch.reciprocal, "1.0f / x")
round_ = _unary("Round", torch.round)
sigmoid = _unary("Sigmoid", torch.sigmoid, "logistic(x)")
sin = _unary("Sin", torch.sin, "sin(x)")
sinh = _unary("Sinh", torch.sinh)
sqrt = _unary("Sqrt", torch.sqrt, "sqrt(x)")
tan = _unary("Tan", torch.tan)
tanh = _unary("Tanh", torch.tanh, "bounded_tanh(x)")


@op("Identity", view=True, axes="broadcast")
def identity(x: Tensor) -> Tensor:
    return x


@op("Erf", expression="error_function(x)")
def erf(x: Tensor) -> Tensor:
    return torch.erf(x) if x.is_floating_point() else torch.erf(x.float()).to(x.dtype)


@op("Sign", elementwise=True)
def sign(x: Tensor) -> Tensor:
    if not x.dtype.is_signed:
        return (to_bits(x) != 0).to(x.dtype)
    if not x.is_floating_point():
        return x.clamp(-1, 1)
    return unless_empty(torch.sign, x).masked_fill(x != x, math.nan)


@op("IsNaN", expression="x != x")
def is_nan(x: Tensor, *, input_types: tuple[int | None, ...]) -> Tensor:
    x = decode_if_coded(x, input_types[0])
    return x != x


@op("IsInf", elementwise=True)
def is_inf(
    x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1, input_types: tuple[int | None, ...]
) -> Tensor:
    x = decode_if_coded(x, input_types[0])
    if detect_negative and detect_positive:
        return x.abs() == math.inf
    if detect_negative or detect_positive:
        return x == (math.inf if detect_positive else -math.inf)
    return torch.zeros_like(x, dtype=torch.bool)
