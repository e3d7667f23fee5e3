"""Elementwise operators that are one torch call: wrapping arithmetic, comparisons and logic."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.empty import is_empty_on_mps
from onnx_mps.mps.workarounds.unsigned import SIGNED, from_bits, to_bits, to_ordered
from onnx_mps.ops.registry import Operand, op, row

Binary = Callable[[Operand, Operand], Tensor]
AnyType = TypeVar("AnyType")

_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float16, torch.bfloat16, torch.float32)}


def fit(value: AnyType, dtype: torch.dtype) -> AnyType | float:
    """Saturate a finite float that `dtype` cannot hold, as the mask values of a model do after `.half()`."""
    if isinstance(value, float) and dtype in _LARGEST and _LARGEST[dtype] < abs(value) < math.inf:
        return math.copysign(_LARGEST[dtype], value)
    return value


def tensor_among(a: Tensor | float, b: Tensor | float) -> Tensor:
    """The first of two operands that is a tensor; one always is."""
    return a if isinstance(a, Tensor) else b  # type: ignore[return-value]


def as_tensors(a: Tensor | float, b: Tensor | float) -> tuple[Tensor, Tensor]:
    like = tensor_among(a, b)
    first, second = (x if isinstance(x, Tensor) else like.new_full((), fit(x, like.dtype)) for x in (a, b))
    return first, second


def _wrapping(name: str, function: Callable[[Any, Any], Tensor], expression: str | None = None) -> Binary:
    def apply(a: Operand, b: Operand) -> Tensor:
        dtype = tensor_among(a, b).dtype
        if dtype in SIGNED:
            return function(*map(to_bits, as_tensors(a, b))).view(dtype)
        return function(a, b)

    return row(name, apply, elementwise=True, expression=expression)


def _comparison(name: str, function: Callable[[Any, Any], Tensor], expression: str | None = None) -> Binary:
    def apply(a: Operand, b: Operand) -> Tensor:
        if tensor_among(a, b).dtype in SIGNED:
            return function(*map(to_ordered, as_tensors(a, b)))
        return function(a, b)

    return row(name, apply, elementwise=True, expression=expression)


add = _wrapping("Add", operator.add, "a + b")
sub = _wrapping("Sub", operator.sub, "a - b")
mul = _wrapping("Mul", operator.mul, "a * b")
# On mps the bitwise functions are plain Metal kernels; the logical ones go through MPSGraph.
and_ = _wrapping("And", operator.and_, "a != 0.0f && b != 0.0f")
or_ = _wrapping("Or", operator.or_, "a != 0.0f || b != 0.0f")
xor = _wrapping("Xor", operator.xor, "a != b")
bitwise_and = _wrapping("BitwiseAnd", operator.and_)
bitwise_or = _wrapping("BitwiseOr", operator.or_)
bitwise_xor = _wrapping("BitwiseXor", operator.xor)
equal = _comparison("Equal", operator.eq, "a == b")
greater = _comparison("Greater", operator.gt, "a > b")
greater_or_equal = _comparison("GreaterOrEqual", operator.ge, "a >= b")
less = _comparison("Less", operator.lt, "a < b")
less_or_equal = _comparison("LessOrEqual", operator.le, "a <= b")


@op("Where", expression="condition != 0.0f ? x : y")
def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    like = tensor_among(x, y)
    if like.dtype in SIGNED:
        return where(condition, *map(to_bits, as_tensors(x, y))).view(like.dtype)
    if is_empty_on_mps(condition) or is_empty_on_mps(like) or is_empty_on_mps(tensor_among(y, x)):
        return torch.broadcast_tensors(condition, *as_tensors(x, y))[1]
    if isinstance(x, Tensor) and isinstance(y, Tensor) and x.dtype != y.dtype:
        # Under autocast torch would narrow an operand without axes, and a mask's lowest number would become -inf.
        x, y = (each.to(torch.promote_types(x.dtype, y.dtype)) for each in (x, y))
    return torch.where(condition, fit(x, like.dtype), fit(y, like.dtype))


@op("BitShift", elementwise=True)
def bit_shift(x: Tensor, y: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    width = 8 * x.element_size()
    bits, distance = to_bits(x), to_bits(y)
    # Metal takes the distance modulo the width, so distances out of range are dealt with here.
    shifted_out = (distance < 0) | (distance >= width)
    distance = distance.masked_fill(shifted_out, width - 1)
    if direction == "LEFT":
        result = bits << distance
    elif x.dtype.is_signed:
        return bits >> distance
    else:
        copies_of_top_bit = (torch.full_like(distance, -1 if x.dtype in SIGNED else 0) << (width - 1 - distance)) << 1
        result = (bits >> distance) & ~copies_of_top_bit
    return from_bits(result.masked_fill(shifted_out, 0), x.dtype)
