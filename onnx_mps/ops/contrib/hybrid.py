"""The layers of hybrid decoders that keep a recurrent state in place of a growing cache."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ops.helpers.shapes import always, first_shape, like
from onnx_mps.ops.registry import contrib_op, with_attributes_of
from onnx_mps.ops.standard.activations import softplus
from onnx_mps.ops.standard.conv import causal_conv_with_state
from onnx_mps.ops.standard.linear_attention import linear_attention
from onnx_mps.ops.standard.normalization import EPSILON, rms_normalization, widen


@contrib_op(
    "CausalConvWithState",
    outputs=2,
    weights=("weight", "bias"),
    ranks=like(0, 0),
    axes="batched",
    operands=("input", "past_state"),
)
def causal_conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    channels_last: int = 0,
    dilation: int = 1,
    ndim: Literal[1] = 1,
    state_update_capacity: Literal[0] = 0,
    state_window: Literal[0] = 0,
) -> tuple[Tensor, Tensor]:
    if not channels_last:
        return causal_conv_with_state(input, weight, bias, past_state, activation=activation, dilation=dilation)
    past = None if past_state is None else past_state.flatten(2).mT
    y, state = causal_conv_with_state(input.flatten(2).mT, weight, bias, past, activation=activation, dilation=dilation)
    return y.mT.unflatten(2, input.shape[2:]), state.mT.unflatten(2, input.shape[2:])


def _repeat_heads(x: Tensor, heads: int, times: int) -> Tensor:
    return x if times == 1 else x.unflatten(2, (heads, 1, -1)).expand(-1, -1, -1, times, -1).flatten(2)


@contrib_op(
    "LinearAttention",
    outputs=2,
    ranks=always(3, 4),
    axes="batched",
    operands=("query", "key", "value", "past_state", "decay", "beta"),
)
@with_attributes_of(linear_attention, without=["v_num_heads", "wanted"])
def linear_attention_of_any_grouping(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    state_window: Literal[0] = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    """Linear attention. Unlike the standard operator, this one may have fewer query or key heads than states."""
    key_heads, heads = key.shape[2] * q_num_heads // query.shape[2], max(q_num_heads, kv_num_heads)
    query = _repeat_heads(query, q_num_heads, heads // q_num_heads)
    key = _repeat_heads(key, key_heads, kv_num_heads // key_heads)
    return linear_attention(
        query, key, value, past_state, decay, beta, kv_num_heads=kv_num_heads, q_num_heads=heads, **attributes
    )


@contrib_op("LinearAttentionGate", outputs=2, weights=("dt_bias", "decay_scale"), ranks=like(0, 0))
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    return (softplus(widen(a) + dt_bias) * decay_scale).to(a.dtype), None if b is None else b.sigmoid()


@contrib_op("GatedRMSNorm", weights=("scale",), axes="rows", operands=("x", "gate"), shapes=first_shape)
def gated_rms_norm(
    x: Tensor,
    scale: Tensor,
    gate: Tensor,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = EPSILON,
) -> Tensor:
    groups = widen(x).unflatten(-1, (x.shape[-1] // scale.shape[0], scale.shape[0]))
    opening = (torch.sigmoid if activation == "sigmoid" else F.silu)(widen(gate))
    return (rms_normalization(groups, widen(scale), epsilon=epsilon).flatten(-2) * opening).to(x.dtype)


@contrib_op("GatedAdd", axes="broadcast", operands=("x", "y", "gate"))
def gated_add(x: Tensor, y: Tensor, gate: Tensor) -> Tensor:
    return x + y * gate
