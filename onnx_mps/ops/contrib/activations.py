"""Activations, alone or fused with the bias before them."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ir.sizes import part_of
from onnx_mps.ops.helpers.shapes import first_shape
from onnx_mps.ops.registry import contrib_op
from onnx_mps.ops.standard.activations import flat_softmax, softplus, swish


@contrib_op("Gelu", expression="gelu(x)")
def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


@contrib_op("BiasGelu", weights=("b",), expression="gelu(a + b)")
def bias_gelu(a: Tensor, b: Tensor) -> Tensor:
    return F.gelu(a + b)


@contrib_op("FastGelu", weights=("bias",), expression="tanh_gelu(x + bias)")
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(x if bias is None else x + bias, approximate="tanh")


@contrib_op("QuickGelu", expression="x * logistic(alpha * x)")
def quick_gelu(x: Tensor, *, alpha: float = 1.7020000219345093) -> Tensor:
    return swish(x, alpha=alpha)


@contrib_op("BiasSplitGelu", weights=("bias",), axes="rows", shapes=lambda node, x, *_: [(*x[:-1], part_of(x[-1], 2))])
def bias_split_gelu(x: Tensor, bias: Tensor) -> Tensor:
    value, gate = (x + bias).chunk(2, -1)
    return value * F.gelu(gate)


@contrib_op("BiasAdd", weights=("bias",), expression="x + bias + skip")
def bias_add(x: Tensor, bias: Tensor, skip: Tensor) -> Tensor:
    return x + bias + skip


@contrib_op("BiasSoftmax", shapes=first_shape)
def bias_softmax(data: Tensor, bias: Tensor, *, is_inner_broadcast: int, axis: int = 1) -> Tensor:
    """The softmax of data plus a bias.

    Each row of the bias serves a run of the data's rows, or else the bias repeats as a whole.
    """
    if data.numel() == 0:
        return data
    rows = bias.reshape(-1, math.prod(data.shape[axis:]))
    if is_inner_broadcast:
        total = data.reshape(rows.shape[0], -1, rows.shape[1]) + rows[:, None]
    else:
        total = data.reshape(-1, *rows.shape) + rows
    return flat_softmax(total.reshape(data.shape), axis=axis)


@contrib_op("ScaledTanh", domain="", expression="alpha * bounded_tanh(beta * input)")
def scaled_tanh(input: Tensor, *, alpha: float, beta: float) -> Tensor:
    return torch.tanh(input * beta) * alpha


@contrib_op("ParametricSoftplus", domain="", expression="alpha * softplus(beta * x)")
def parametric_softplus(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return softplus(x * beta) * alpha
