"""Stand-ins for the `torch.nn.functional` calls of stock layers. They have ONNX's meaning, and are safe on mps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds import conv, matmul, normalization
from onnx_mps.ops.internal.layers import channel_prelu
from onnx_mps.ops.internal.recurrent import GATE_ORDERS, recurrent
from onnx_mps.ops.standard import activations, pool
from onnx_mps.ops.standard.normalization import group_normalization

Sizes = int | Sequence[int]

# Each gives NotImplemented for the arguments that no file has, which leaves the call to torch.


def _each_axis(sizes: Sizes, rank: int) -> Sequence[int]:
    return (sizes,) * rank if isinstance(sizes, int) else tuple(sizes) * (rank // len(sizes))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return matmul.linear(input, weight, bias) if weight.dim() == 2 else NotImplemented


def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) or input.dim() != weight.dim():
        return NotImplemented
    strides, pads, dilations = (_each_axis(sizes, input.dim() - 2) for sizes in (stride, padding, dilation))
    return conv.convolve(input, weight, bias, strides, pads, dilations, groups)


def convolve_transposed(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Tensor:
    if input.dim() != weight.dim():
        return NotImplemented
    geometry = (stride, padding, output_padding, dilation)
    strides, pads, extra, dilations = (_each_axis(sizes, input.dim() - 2) for sizes in geometry)
    return conv.convolve_transposed(input, weight, bias, strides, pads, extra, groups, dilations)


def embedding(input: Tensor, weight: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """`F.embedding`, with negative indices counted from the end as in ONNX."""
    return F.embedding(input.add(input < 0, alpha=weight.shape[0]), weight, *arguments, **keywords)


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`F.group_norm`, which here accepts a single value per group, as ONNX's instance and group norms do."""
    if weight is None or bias is None:
        return NotImplemented
    return group_normalization(input, weight, bias, num_groups=num_groups, epsilon=eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    return group_norm(input, int(input.shape[1]), weight, bias, eps) if running_mean is None else NotImplemented


def max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    if return_indices or input.dim() != rank + 2:
        return NotImplemented
    window = _window(rank, kernel_size, stride, padding, ceil_mode)
    return pool.max_pool(input, dilations=_each_axis(dilation, rank), wanted=(True,), **window)[0]


def average_pool(
    rank: int,
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    if divisor_override is not None or input.dim() != rank + 2:
        return NotImplemented
    window = _window(rank, kernel_size, stride, padding, ceil_mode)
    return pool.average_pool(input, count_include_pad=count_include_pad, **window)


def _window(rank: int, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> dict[str, Any]:
    return {
        "kernel_shape": _each_axis(kernel_size, rank),
        "strides": _each_axis(stride or kernel_size, rank),
        "pads": tuple(_each_axis(padding, rank)) * 2,
        "ceil_mode": ceil_mode,
    }


def adaptive_pool(
    whole: Callable[[Tensor], Tensor], rank: int, input: Tensor, output_size: Sizes, return_indices: bool = False
) -> Tensor:
    is_global = set(_each_axis(output_size, rank)) == {1} and input.dim() == rank + 2
    return whole(input) if is_global and not return_indices else NotImplemented


def softmax(function: Callable[..., Tensor], input: Tensor, dim: int | None = None, **others: Any) -> Tensor:
    return NotImplemented if dim is None or others.get("dtype") else function(input, axis=dim)


def recurrent_layers(mode: str, input: Tensor, hx: Any, weights: Any, *settings: Any) -> Any:
    """Stands in for `torch.lstm` and its kin. It leaves packed sequences and projections to torch."""
    if len(settings) != 6 or (not input.is_mps and input.numel()):
        return NotImplemented
    has_biases, num_layers, dropout, training, bidirectional, batch_first = settings
    if len(weights) != num_layers * (1 + bidirectional) * (4 if has_biases else 2):
        return NotImplemented
    layout = {"num_layers": num_layers, "bidirectional": bidirectional, "batch_first": batch_first}
    states = hx if mode == "LSTM" else (hx, None)
    return tuple(recurrent(input, *states, *weights, mode=mode, dropout=dropout * training, **layout))


STAND_INS: dict[Callable[..., Any], Callable[..., Tensor]] = {
    F.linear: linear,
    **{getattr(torch, mode.lower()): partial(recurrent_layers, mode) for mode in GATE_ORDERS},
    F.embedding: embedding,
    F.batch_norm: normalization.batch_norm,
    F.group_norm: group_norm,
    F.instance_norm: instance_norm,
    F.prelu: channel_prelu,
    F.softmax: partial(softmax, activations.softmax),
    F.log_softmax: partial(softmax, activations.log_softmax),
}
for _rank in (1, 2, 3):
    STAND_INS |= {
        getattr(torch, f"conv{_rank}d"): convolve,
        getattr(torch, f"conv_transpose{_rank}d"): convolve_transposed,
        getattr(F, f"max_pool{_rank}d"): partial(max_pool, _rank),
        getattr(F, f"avg_pool{_rank}d"): partial(average_pool, _rank),
        getattr(F, f"adaptive_avg_pool{_rank}d"): partial(adaptive_pool, pool.global_average_pool, _rank),
        getattr(F, f"adaptive_max_pool{_rank}d"): partial(adaptive_pool, pool.global_max_pool, _rank),
    }
