"""Elementwise arithmetic whose meaning depends on the dtype, or that takes any number of inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.workarounds.empty import is_empty_on_mps, unless_empty
from onnx_mps.mps.workarounds.integers import integer_power
from onnx_mps.mps.workarounds.unsigned import SIGNED, divide_unsigned, from_ordered, to_ordered
from onnx_mps.ops.helpers.widening import widen, widest_float
from onnx_mps.ops.registry import Operand, TensorOrNumber, op
from onnx_mps.ops.standard.binary import add, as_tensors, fit, mul, sub, tensor_among, where


def _can_trap(x: Tensor) -> bool:
    """Whether dividing `x` can kill the process, as the lowest integer over -1 does on x86."""
    return x.is_cpu and x.dtype in (torch.int32, torch.int64)


@op("Div", expression="a / b")
def div(a: Operand, b: Operand) -> Tensor:
    like = tensor_among(a, b)
    if like.dtype in SIGNED:
        return divide_unsigned(*as_tensors(a, b))
    if not like.is_floating_point():
        if not _can_trap(like):
            return torch.div(a, b, rounding_mode="trunc")
        a, b = as_tensors(a, b)
        return torch.where(b == -1, -a, torch.div(a, b.masked_fill(b == -1, 1), rounding_mode="trunc"))
    if like.is_cuda and like.element_size() > 2:
        # cuda multiplies by the reciprocal of a number, and a Floor of 41 / 41 would then give 0.
        a, b = as_tensors(a, b)
    return torch.div(a, b)


@op("Mod", elementwise=True)
def mod(a: Operand, b: Operand, *, fmod: Literal[0, 1] = 0) -> Tensor:
    a, b = as_tensors(a, b)
    if a.dtype in SIGNED:
        return sub(a, mul(divide_unsigned(a, b), b))
    if _can_trap(a):
        b = b.masked_fill(b == -1, 1)
    if fmod:
        return torch.fmod(a, b)
    if not a.is_floating_point():
        return torch.remainder(a, b)
    # fmod is exact, which `a - floor(a / b) * b` is not.
    rest = torch.fmod(a, b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest).copysign(b.detach())


_EXACT_IN_EVERY_FLOAT = 256


@op("Pow", expression="power(x, y)")
def power(x: Tensor, y: TensorOrNumber) -> Tensor:
    if not isinstance(y, Tensor):
        # torch may round a number to the base's type, in which a large odd one becomes even.
        if x.is_floating_point() and abs(y) <= _EXACT_IN_EVERY_FLOAT:
            return unless_empty(torch.pow, x, y)
        y = x.new_full(
            (), y, dtype=torch.promote_types(x.dtype, torch.float32) if isinstance(y, float) else torch.int64
        )
    if is_empty_on_mps(x) or is_empty_on_mps(y):
        return torch.broadcast_tensors(x, y)[0]
    if x.is_floating_point():
        common = torch.promote_types(x.dtype, y.dtype if y.is_floating_point() else torch.float32)
        exponent = y.to(common)
        result = torch.pow(x.to(common), exponent).to(x.dtype)
        if y.is_floating_point() or y.dtype.itemsize < 4:
            return result
        has_become_even = (y.long() & 1 == 1) & (exponent % 2 == 0)
        return torch.where(has_become_even & x.signbit(), -result, result)
    if not y.is_floating_point():
        return integer_power(x, y.long())
    widest = widest_float(x)
    return torch.where(y == y.long(), integer_power(x, y.long()), torch.pow(x.to(widest), y.to(widest)).to(x.dtype))


def _bound(x: Tensor, bounds: Sequence[Operand], clamp: Callable[..., Tensor], pick: Callable[..., Tensor]) -> Tensor:
    for bound in bounds:
        if is_empty_on_mps(x) or is_empty_on_mps(tensor_among(bound, x)):
            x = torch.broadcast_tensors(*as_tensors(x, bound))[0]
        elif x.dtype in SIGNED:
            x = from_ordered(pick(*map(to_ordered, as_tensors(x, bound))), x.dtype)
        else:
            x = pick(x, bound) if isinstance(bound, Tensor) else clamp(x, fit(bound, x.dtype))
    return x


def _tensor_and_others(operands: Sequence[Operand]) -> tuple[Tensor, list[Operand]]:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    return tensors[0], [*tensors[1:], *(x for x in operands if not isinstance(x, Tensor))]


def _bound_expression(function: str, arguments: Attributes) -> str:
    """The shader formula of Min or Max, with torch's gradient.

    Where two tensors tie, torch shares the gradient between them. A tensor that ties with a number gets none.
    """
    if isinstance(arguments["a"], int | float):
        return f"{function}(b, a)"
    tie = "" if isinstance(arguments["b"], int | float) else "a == b ? 0.5f * a + 0.5f * b : "
    return f"{tie}{function}(a, b)"


@op("Max", expression=functools.partial(_bound_expression, "larger"))
def maximum(*data: Operand) -> Tensor:
    return _bound(*_tensor_and_others(data), torch.clamp_min, torch.maximum)


@op("Min", expression=functools.partial(_bound_expression, "smaller"))
def minimum(*data: Operand) -> Tensor:
    return _bound(*_tensor_and_others(data), torch.clamp_max, torch.minimum)


def _clip_expression(arguments: Attributes) -> str:
    low, high = "-LARGEST" if arguments["min"] is None else "min", "LARGEST" if arguments["max"] is None else "max"
    return f"smaller(larger(x, {low}), {high})"


@op("Clip", expression=_clip_expression)
def clip(x: Tensor, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None) -> Tensor:
    if x.is_floating_point():
        # An omitted bound is the largest finite number, so it still clips an infinity.
        largest = torch.finfo(x.dtype).max
        min, max = -largest if min is None else min, largest if max is None else max
        if isinstance(min, float) and isinstance(max, float):
            return unless_empty(torch.clamp, x, fit(min, x.dtype), fit(max, x.dtype))
    for limit, bound in ((maximum, min), (minimum, max)):
        if bound is not None:
            x = limit(x, bound.reshape(()) if isinstance(bound, Tensor) else bound)
    return x


@op("Sum", expression="a + b")
def total(*data: Tensor) -> Tensor:
    return functools.reduce(add, data)


@op("Mean", elementwise=True)
def mean(*data: Tensor) -> Tensor:
    return (total(*map(widen, data)) / len(data)).to(data[0].dtype)
