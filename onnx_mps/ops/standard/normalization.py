"""Normalisations. All of them compute in float32 or wider, whatever `stash_type` allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import op

# The schemas' defaults are float32 numbers, which shows in float64 models.
EPSILON = 9.999999747378752e-06
MOMENTUM = 0.8999999761581421


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Mean and biased variance. `var` is unreliable on mps: https://github.com/pytorch/pytorch/issues/197235"""
    mean = x.mean(tuple(axes), keepdim=True)
    return mean, (x - mean).square().mean(tuple(axes), keepdim=True)


def _affine(y: Tensor, scale: Tensor | None, bias: Tensor | None) -> Tensor:
    if scale is not None:
        y = y * scale
    return y if bias is None else y + bias


def _fits(weight: Tensor | None, x: Tensor, shape: Sequence[int]) -> bool:
    """Whether torch's fused kernel takes this weight."""
    return weight is None or (weight.dtype == x.dtype and weight.shape == shape)


@op("LayerNormalization", outputs=3, weights=("scale", "b"), axes="trailing")
def layer_normalization(
    x: Tensor,
    scale: Tensor | None = None,
    b: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    if x.numel() == 0:
        y = x
    elif _fits(scale, x, shape) and _fits(b, x, shape):
        y = torch.layer_norm(x, shape, scale, b, epsilon)
    else:
        y = _affine(torch.layer_norm(widen(x), shape, None, None, epsilon), scale, b).to(x.dtype)
    if True not in wanted[1:]:
        return (y,)
    mean, variance = _moments(widen(x), range(-len(shape), 0))
    return y, mean.to(TORCH_TYPES[stash_type]), (variance + epsilon).rsqrt().to(TORCH_TYPES[stash_type])


@op("RMSNormalization", weights=("scale",), axes="trailing")
def rms_normalization(
    x: Tensor, scale: Tensor | None = None, *, axis: int = -1, epsilon: float = EPSILON, stash_type: int = 1
) -> Tensor:
    shape = x.shape[axis:]
    dtype = x.dtype if scale is None else scale.dtype
    if x.numel() == 0:
        return x.to(dtype)
    if _fits(scale, x, shape):
        return F.rms_norm(x, shape, scale, epsilon)
    return _affine(F.rms_norm(widen(x), shape, None, epsilon), scale, None).to(dtype)


@op("GroupNormalization", since=21, weights=("scale", "bias"), axes="batched")
def group_normalization(
    x: Tensor,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    num_groups: int,
    epsilon: float = EPSILON,
    stash_type: int = 1,
) -> Tensor:
    if x.numel() == 0:
        return x
    channels = x.shape[1:2]
    if _fits(scale, x, channels) and _fits(bias, x, channels):
        # The CPU's channels-last kernel loses the variance of values far from zero.
        return torch.group_norm(x.contiguous(), num_groups, scale, bias, epsilon)
    wide = widen(x).contiguous()
    scale, bias = (None if t is None else t.to(wide.dtype).flatten() for t in (scale, bias))
    return torch.group_norm(wide, num_groups, scale, bias, epsilon).to(x.dtype)


@op("GroupNormalization", since=18, weights=("scale", "bias"), axes="batched")
def group_normalization_18(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = EPSILON
) -> Tensor:
    """GroupNormalization of opset 18, whose scale and bias hold one value per group.

    Exporters also wrote one per channel, which can mean nothing else.
    """
    scale, bias = (t[:, None].expand(-1, x.shape[1] // t.shape[0]).flatten() for t in (scale, bias))
    return group_normalization(x, scale, bias, num_groups=num_groups, epsilon=epsilon)


@op("InstanceNormalization", since=6, weights=("scale", "b"), axes="batched")
def instance_normalization(input: Tensor, scale: Tensor, b: Tensor, *, epsilon: float = EPSILON) -> Tensor:
    return group_normalization(input, scale, b, num_groups=int(input.shape[1]), epsilon=epsilon)


@op("BatchNormalization", since=14, outputs=3, weights=("scale", "b"), axes="batched")
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    input_mean: Tensor,
    input_var: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = MOMENTUM,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    if training_mode:
        operands = [x, scale, b, input_mean, input_var]
        return _batch_normalization_in_training(*operands, epsilon=epsilon, momentum=momentum)[:3]
    if x.dim() < 2 or input_mean.requires_grad or input_var.requires_grad:
        # torch's kernel has no gradient for the statistics.
        return (_normalize_channels(x, scale, b, input_mean, input_var, epsilon),)
    operands = [input_mean, input_var, scale, b]
    if not x.dtype == scale.dtype == input_mean.dtype:
        operands = [t.to(torch.promote_types(x.dtype, torch.float32)) for t in operands]
    mean, var, scale, b = operands
    return (batch_norm(x, mean, var, scale, b, False, 0.0, epsilon),)


@op("BatchNormalization", since=7, outputs=5, weights=("scale", "b"), axes="batched")
def batch_normalization_7(
    x: Tensor,
    scale: Tensor,
    b: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = EPSILON,
    momentum: float = MOMENTUM,
    spatial: int = 1,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor, ...]:
    """BatchNormalization from opset 7.

    A node that lists more than one output is in training mode. With `spatial` 0 each activation is a channel.
    """
    flat = x if spatial else x.flatten(1)
    operands = [t.flatten() for t in (scale, b, mean, var)]
    if len(wanted) > 1:
        y, *statistics = _batch_normalization_in_training(flat, *operands, epsilon=epsilon, momentum=momentum)
    else:
        y, *statistics = batch_normalization(flat, *operands, epsilon=epsilon)
    return y.reshape(x.shape), *(statistic.reshape(mean.shape) for statistic in statistics)


def _batch_normalization_in_training(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *, epsilon: float, momentum: float
) -> tuple[Tensor, ...]:
    """The result, the running mean and variance, and the batch's. Unlike torch, ONNX tracks the biased variance."""
    batch = [moment.flatten() for moment in _moments(widen(x), [0, *range(2, x.dim())])]
    running = [widen(old) * momentum + new * (1 - momentum) for old, new in zip((mean, var), batch)]
    y = _normalize_channels(x, scale, bias, batch[0], batch[1], epsilon)
    return y, *(statistic.to(mean.dtype) for statistic in running + batch)


def _normalize_channels(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float) -> Tensor:
    """Batch normalisation as arithmetic."""
    scale, bias, mean, var = (widen(t.reshape(-1, *[1] * (x.dim() - 2))) for t in (scale, bias, mean, var))
    return ((widen(x) - mean) * (scale * (var + epsilon).rsqrt()) + bias).to(x.dtype)


@op("LpNormalization", axes="along")
def lp_normalization(input: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    if input.numel() == 0:
        return input
    wide = widen(input)
    norm = torch.linalg.vector_norm(wide, p, axis, keepdim=True)
    return (wide / norm.masked_fill(norm == 0, 1)).to(input.dtype)


@op("MeanVarianceNormalization", axes="standardize")
def mean_variance_normalization(
    x: Tensor,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 9.999999717180685e-10,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Tensor:
    """Normalise to a mean of 0 and a variance of 1.

    The last two attributes are those of the experimental operator before opset 9.
    """
    if x.numel() == 0:
        return x
    wide = widen(x)
    mean, variance = _moments(wide, range(x.dim()) if across_channels else axes)
    if not normalize_variance:
        return (wide - mean).to(x.dtype)
    # The root of a zero variance has no finite gradient.
    flat = variance == 0
    deviation = variance.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    return ((wide - mean) / (deviation + epsilon)).to(x.dtype)


@op("LRN", axes="batched")
def lrn(x: Tensor, *, size: int, alpha: float = 9.999999747378752e-05, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    if x.numel() == 0:
        return x
    wide = widen(x)
    squares = pad_constant(wide.square().reshape(*x.shape[:2], -1), [(size - 1) // 2, 0], [size // 2, 0])
    total = squares.unfold(1, size, 1).sum(-1).reshape(x.shape)
    return (wide * (total * (alpha / size) + bias) ** -beta).to(x.dtype)
