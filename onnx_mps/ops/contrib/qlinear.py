"""The QLinear family: dequantise, apply the float operator, quantise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes
from onnx_mps.ir.graph import Node
from onnx_mps.ir.operators import Attributes
from onnx_mps.ops.helpers.shapes import InputFacts, broadcast_rank, first_shape, keeping, like
from onnx_mps.ops.helpers.windows import AutoPad, PerAxis, conv_pads
from onnx_mps.ops.registry import contrib_op
from onnx_mps.ops.standard.activations import flat_softmax, softmax
from onnx_mps.ops.standard.binary import where
from onnx_mps.ops.standard.integer import multiplier
from onnx_mps.ops.standard.integer_codes import centered, per_column, real_values, round_to_codes
from onnx_mps.ops.standard.pool import average_pool


def _codes(steps: Tensor, zero_point: Tensor | None, x: Tensor) -> Tensor:
    """Quantise a result. Without a zero point, the result has the type of the input `x`."""
    return round_to_codes(steps, x.new_zeros(()) if zero_point is None else per_column(zero_point))


def _codes_of_arithmetic(steps: Tensor, zero_point: Tensor | None, x: Tensor) -> Tensor:
    """Quantise the result of a sum or a product.

    With a constant operand, half of all results can be exact ties. onnxruntime shifts them before it rounds.
    """
    if zero_point is None:
        return _codes(steps, None, x)
    return _codes(steps + per_column(zero_point), None, zero_point)


def _quantized(values: Tensor, scale: Tensor, zero_point: Tensor | None, x: Tensor) -> Tensor:
    return _codes(values / per_column(scale).detach().float(), zero_point, x)


@contrib_op("QLinearAdd", ranks=broadcast_rank(0, 3), rounds=True, axes="broadcast", operands=("a", "b"))
def qlinear_add(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    c_scale: Tensor,
    c_zero_point: Tensor | None = None,
) -> Tensor:
    a_ratio, b_ratio = (per_column(scale.float() / c_scale.float()).detach() for scale in (a_scale, b_scale))
    steps = torch.addcmul(centered(b, b_zero_point) * b_ratio, centered(a, a_zero_point), a_ratio)
    return _codes_of_arithmetic(steps, c_zero_point, a)


@contrib_op("QLinearMul", ranks=broadcast_rank(0, 3), rounds=True, axes="broadcast", operands=("a", "b"))
def qlinear_mul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    c_scale: Tensor,
    c_zero_point: Tensor | None = None,
) -> Tensor:
    product = centered(a, a_zero_point) * centered(b, b_zero_point)
    return _codes_of_arithmetic(product * per_column(multiplier(a_scale, b_scale, c_scale)), c_zero_point, a)


@contrib_op("QLinearSigmoid", rounds=True, axes="broadcast")
def qlinear_sigmoid(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor | None, y_scale: Tensor, y_zero_point: Tensor | None = None
) -> Tensor:
    return _quantized(real_values(x, x_scale, x_zero_point).sigmoid(), y_scale, y_zero_point, x)


@contrib_op("QLinearLeakyRelu", rounds=True, axes="broadcast")
def qlinear_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _quantized(F.leaky_relu(real_values(x, x_scale, x_zero_point), alpha), y_scale, y_zero_point, x)


def _refuse_softmax(attributes: Attributes, input_types: InputFacts) -> str | None:
    return None if set(attributes) - {"axis"} == {"opset"} else "its attributes must be opset and, optionally, axis"


@contrib_op("QLinearSoftmax", refuse=_refuse_softmax, rounds=True, axes="softmax", shapes=first_shape)
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor,
    *,
    axis: int = -1,
    **attributes: int,
) -> Tensor:
    """A softmax from codes to codes.

    `opset` is an attribute here: the version of the Softmax. onnxruntime rounds the number of steps down.
    """
    function = softmax if attributes["opset"] >= 13 else flat_softmax
    steps = per_column(y_scale).detach().float().reciprocal().floor()
    return _codes(function(real_values(x, x_scale, x_zero_point), axis=axis) * steps, y_zero_point, x)


@contrib_op("QLinearAveragePool", rounds=True, axes="pool", shapes=keeping(1))
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor | None,
    y_scale: Tensor,
    y_zero_point: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    values = real_values(x.movedim(-1, 1) if channels_last else x, x_scale, x_zero_point)
    if ceil_mode and count_include_pad:
        # Unlike AveragePool, this one also counts what the last window covers beyond the padding.
        begins, ends = conv_pads(values.shape[2:], kernel_shape, strides, None, auto_pad, pads)
        ends = [min(end + s - 1, k - 1) for end, s, k in zip(ends, strides or [1] * len(ends), kernel_shape)]
        auto_pad, ceil_mode, pads = "NOTSET", 0, begins + ends
    pooled = average_pool(
        values,
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return _quantized(pooled.movedim(1, -1) if channels_last else pooled, y_scale, y_zero_point, x)


def _reduced_rank(ranks: InputFacts, attributes: Attributes) -> InputFacts:
    if ranks[0] is None or attributes["keepdims"]:
        return ranks[:1]
    return [ranks[0] - (len(attributes["axes"]) or ranks[0])]


@contrib_op("QLinearReduceMean", ranks=_reduced_rank, rounds=True, axes="reduce")
def qlinear_reduce_mean(
    data: Tensor,
    data_scale: Tensor,
    data_zero_point: Tensor | None,
    reduced_scale: Tensor,
    reduced_zero_point: Tensor | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Tensor:
    mean = centered(data, data_zero_point).mean(tuple(axes), keepdim=bool(keepdims))
    return _quantized(real_values(mean, data_scale, None), reduced_scale, reduced_zero_point, data)


def _global_pool_shapes(node: Node, x: Shape, *_: Any) -> Shapes:
    ones = (1,) * (len(x) - 2)
    return [(x[0], *ones, x[-1]) if node.attributes.get("channels_last") else (*x[:2], *ones)]


@contrib_op("QLinearGlobalAveragePool", rounds=True, axes="batched", shapes=_global_pool_shapes)
def qlinear_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero_point: Tensor, y_scale: Tensor, y_zero_point: Tensor, *, channels_last: int = 0
) -> Tensor:
    axes = range(1, x.dim() - 1) if channels_last else range(2, x.dim())
    return qlinear_reduce_mean(x, x_scale, x_zero_point, y_scale, y_zero_point, axes=axes, keepdims=1)


@contrib_op(
    "QLinearConcat",
    types=like(1),
    ranks=like(2),
    scales=("y_scale", "inputs"),
    rounds=True,
    axes="concat",
    operands=("inputs",),
)
def qlinear_concat(y_scale: Tensor, y_zero_point: Tensor, *inputs: Tensor, axis: int) -> Tensor:
    """Join quantised tensors. `inputs` are triples of codes, scale and zero point."""
    parts = [real_values(*triple) for triple in zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)]
    return _quantized(torch.cat(parts, axis), y_scale, y_zero_point, inputs[0])


@contrib_op(
    "QLinearWhere",
    types=like(1),
    ranks=broadcast_rank(0, 1, 4),
    rounds=True,
    axes="broadcast",
    operands=("condition", "x", "y"),
)
def qlinear_where(
    condition: Tensor,
    x: Tensor,
    x_scale: Tensor,
    x_zero_point: Tensor,
    y: Tensor,
    y_scale: Tensor,
    y_zero_point: Tensor,
    z_scale: Tensor,
    z_zero_point: Tensor,
) -> Tensor:
    chosen = where(condition, real_values(x, x_scale, x_zero_point), real_values(y, y_scale, y_zero_point))
    return _quantized(chosen, z_scale, z_zero_point, x)
