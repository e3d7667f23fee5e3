"""Elementwise operators that are one torch call: wrapping arithmetic, comparisons and logic."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.empty import is_empty_on_mps
from onnx_mps.mps.workarounds.unsigned import SIGNED, from_bits, to_bits, to_ordered
from onnx_mps.ops.helpers.rows import row
from onnx_mps.ops.helpers.scalars import as_tensors, fit, tensor_among
from onnx_mps.ops.registry import Operand, op

Binary = Callable[[Operand, Operand], Tensor]


def _wrapping(name: str, function: Callable[[Any, Any], Tensor]) -> Binary:
    def apply(a: Operand, b: Operand) -> Tensor:
        dtype = tensor_among(a, b).dtype
        if dtype in SIGNED:
            return function(*map(to_bits, as_tensors(a, b))).view(dtype)
        return function(a, b)

    return row(name, apply)


def _comparison(name: str, function: Callable[[Any, Any], Tensor]) -> Binary:
    def apply(a: Operand, b: Operand) -> Tensor:
        if tensor_among(a, b).dtype in SIGNED:
            return function(*map(to_ordered, as_tensors(a, b)))
        return function(a, b)

    return row(name, apply)


add = _wrapping("Add", operator.add)
sub = _wrapping("Sub", operator.sub)
mul = _wrapping("Mul", operator.mul)
# On mps the bitwise functions are plain Metal kernels; the logical ones go through MPSGraph.
and_ = _wrapping("And", operator.and_)
or_ = _wrapping("Or", operator.or_)
xor = _wrapping("Xor", operator.xor)
bitwise_and = _wrapping("BitwiseAnd", operator.and_)
bitwise_or = _wrapping("BitwiseOr", operator.or_)
bitwise_xor = _wrapping("BitwiseXor", operator.xor)
equal = _comparison("Equal", operator.eq)
greater = _comparison("Greater", operator.gt)
greater_or_equal = _comparison("GreaterOrEqual", operator.ge)
less = _comparison("Less", operator.lt)
less_or_equal = _comparison("LessOrEqual", operator.le)


@op("Where")
def where(condition: Tensor, x: Operand, y: Operand) -> Tensor:
    like = tensor_among(x, y)
    if like.dtype in SIGNED:
        return where(condition, *map(to_bits, as_tensors(x, y))).view(like.dtype)
    if is_empty_on_mps(condition) or is_empty_on_mps(like) or is_empty_on_mps(tensor_among(y, x)):
        return torch.broadcast_tensors(condition, *as_tensors(x, y))[1]
    return torch.where(condition, fit(x, like.dtype), fit(y, like.dtype))


@op("BitShift")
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
