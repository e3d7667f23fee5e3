"""Activation functions, the softmax family included."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.workarounds.empty import is_empty_on_mps, unless_empty
from onnx_mps.mps.workarounds.reductions import along_axis
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import op, row
from onnx_mps.ops.standard.binary import where
from onnx_mps.ops.standard.shape import flatten

Approximation = Literal["none", "tanh"]

# Attributes are float32, and so are their defaults.
_HUNDREDTH, _SIXTH, _FIFTH = (float(np.float32(1 / n)) for n in (100, 6, 5))


@op("Relu", expression="larger(x, 0.0f)")
def relu(x: Tensor) -> Tensor:
    return torch.relu(x) if x.is_floating_point() else x.clamp_min(0)


@op("LeakyRelu", expression="x > 0.0f ? x : alpha * x")
def leaky_relu(x: Tensor, *, alpha: float = _HUNDREDTH) -> Tensor:
    return F.leaky_relu(x, alpha)


@op("PRelu", weights=("slope",), expression="x > 0.0f ? x : slope * x")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    if not x.dtype.is_signed:
        return x
    # torch's slope runs along axis 1, whereas ONNX's is aligned with the last axes.
    per_channel = 1 <= x.dim() - 1 <= slope.dim() and slope.shape[1 - x.dim()] == slope.numel()
    if (per_channel or slope.numel() == 1) and x.is_floating_point() and not is_empty_on_mps(x):
        return F.prelu(x, slope.flatten().to(x.dtype))
    return where(x < 0, x * slope, x)


@op("ThresholdedRelu", expression="x > alpha ? x : 0.0f")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0.0)


@op("Elu", expression="x > 0.0f ? x : alpha * exp_minus_one(x)")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@op("Selu", expression="gamma * (x > 0.0f ? x : alpha * exp_minus_one(x))")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return F.elu(x, alpha) * gamma


@op("Celu", expression="x < 0.0f ? alpha * exp_minus_one(x / alpha) : x")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


def _gelu_expression(attributes: Attributes) -> str:
    return "tanh_gelu(x)" if attributes.get("approximate") == "tanh" else "gelu(x)"


@op("Gelu", expression=_gelu_expression)
def gelu(x: Tensor, *, approximate: Approximation = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@op("Swish", expression="x * logistic(alpha * x)")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@op("GeGLU", elementwise=True)
def geglu(a: Tensor, b: Tensor, *, approximate: Approximation = "none") -> Tensor:
    gate = widen(a)
    # erfc keeps the negative tail, which cancels in 1 + erf.
    gate = gate * torch.erfc(gate * -(0.5**0.5)) * 0.5 if approximate == "none" else gelu(gate, approximate="tanh")
    return (gate * b).to(a.dtype)


@op("SwiGLU", expression="a * logistic(alpha * a) * b")
def swiglu(a: Tensor, b: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(a, alpha=alpha) * b


@op("HardSigmoid", expression="unit_clamp(alpha * x + beta)")
def hard_sigmoid(x: Tensor, *, alpha: float = _FIFTH, beta: float = 0.5) -> Tensor:
    if alpha == _SIXTH and beta == 0.5 and x.dtype != torch.float64:
        return F.hardsigmoid(x)
    return unless_empty(torch.clamp, x * alpha + beta, 0, 1)


@op("HardSwish", expression="x * unit_clamp(x / 6.0f + 0.5f)")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@op("Mish", expression="x * bounded_tanh(softplus(x))")
def mish(x: Tensor) -> Tensor:
    return unless_empty(F.mish, x)


@op("Softplus", expression="softplus(x)")
def softplus(x: Tensor) -> Tensor:
    # Above the threshold torch returns x, which needs a higher one to be exact in float64.
    return unless_empty(F.softplus, x, 1, 40 if x.dtype == torch.float64 else 20)


@op("Softsign", expression="x / (1.0f + fabs(x))")
def softsign(x: Tensor) -> Tensor:
    return F.softsign(x)


@op("Shrink", elementwise=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    if x.is_floating_point():
        return where(x < -lambd, x + bias, where(x > lambd, x - bias, 0.0))
    # Whole and fractional parts apart, so that integers beyond float32 stay exact.
    whole, approximate = x.long(), x.float()
    shift = where(approximate < -lambd, torch.full_like(approximate, bias), -bias)
    shifted = whole + shift.long()
    towards_zero = (shift.frac() * (approximate + shift.trunc()) < 0) * shifted.clamp(-1, 1)
    return where((approximate < -lambd) | (approximate > lambd), shifted - towards_zero, 0).to(x.dtype)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """A log-softmax that keeps the tiny log-probability of a confident prediction, which torch's rounds to zero."""
    if x.numel() == 0:
        return x
    wide = widen(x)
    peak, best = wide.max(axis, keepdim=True)
    shifted = wide - peak
    return (shifted - shifted.exp().scatter(axis, best, 0).sum(axis, keepdim=True).log1p()).to(x.dtype)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return x if x.numel() == 0 else torch.zeros_like(x).scatter(axis, x.argmax(axis, keepdim=True), 1)


def _over_one_axis(name: str, function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = -1) -> Tensor:
        return along_axis(function, x, axis)

    return row(name, apply, since=13, axes="along")


def _over_trailing_axes(name: str, function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, *, axis: int = 1) -> Tensor:
        if axis in (-1, x.dim() - 1):
            return along_axis(function, x, -1)
        return along_axis(function, flatten(x, axis=axis), 1).reshape(x.shape)

    return row(name, apply, prefix="flat_", axes="trailing")


softmax = _over_one_axis("Softmax", torch.softmax)
log_softmax = _over_one_axis("LogSoftmax", _log_softmax)
hardmax = _over_one_axis("Hardmax", _hardmax)
flat_softmax = _over_trailing_axes("Softmax", torch.softmax)
flat_log_softmax = _over_trailing_axes("LogSoftmax", _log_softmax)
flat_hardmax = _over_trailing_axes("Hardmax", _hardmax)
