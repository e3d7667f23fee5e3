"""LinearAttention: the recurrence for single tokens, and its closed form for a chunk of them.

Below, q is [batch, heads, group, tokens, d_k], with the query heads that read one state on the group axis. Everything
else has a group axis of 1: k, v, the log-space decay (d_k or 1 values a token), beta, and the [d_k, d_v] state.
"""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.matmul import matmul
from onnx_mps.ops.registry import op
from onnx_mps.ops.standard.attention import merge_heads, split_heads

# A chunk holds tokens x tokens decay factors, and that many for each key element if they decay separately.
_MAX_CHUNK = 64


@op(
    "LinearAttention",
    since=27,
    outputs=3,
    axes="batched",
    operands=("query", "key", "value", "past_state", "decay", "beta"),
)
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    kv_num_heads: int,
    q_num_heads: int,
    chunk_size: int = 64,
    scale: float = 0.0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
    v_num_heads: int = 0,
    wanted: tuple[bool, ...] = (True, True),
) -> tuple[Tensor, ...]:
    for name, tensor, needed in (("decay", decay, "gated" in update_rule), ("beta", beta, "delta" in update_rule)):
        if (tensor is not None) != needed:
            raise ValueError(f"update_rule {update_rule!r} {'needs' if needed else 'takes no'} {name}")
    heads = v_num_heads or kv_num_heads
    q, k = split_heads(query.float(), q_num_heads), split_heads(key.float(), kv_num_heads)
    if heads != kv_num_heads:
        q, k = (t[:, :, None].expand(-1, -1, heads // kv_num_heads, -1, -1).flatten(1, 2) for t in (q, k))
    q = q.unflatten(1, (heads, q.shape[1] // heads)) * (scale or q.shape[-1] ** -0.5)
    k, v = k[:, :, None], split_heads(value.float(), heads)[:, :, None]
    decay = None if decay is None else split_heads(decay.float(), heads)[:, :, None]
    beta = None if beta is None else split_heads(beta.float(), beta.shape[2])[:, :, None]

    batch, tokens = query.shape[:2]
    state_shape = (batch, heads, k.shape[-1], v.shape[-1])
    initial = query.new_zeros(state_shape) if past_state is None else past_state
    if initial.shape != state_shape:
        raise ValueError(f"past_state must have shape {list(state_shape)}")
    if batch == 0 or tokens == 0:
        output = zeros_from((batch, tokens, heads * q.shape[2] * v.shape[-1]), query)
        return output, initial, zeros_from((batch, tokens, *state_shape[1:]), initial)

    with_states = True in wanted[2:]
    step = 1 if with_states else min(max(chunk_size, 1), _MAX_CHUNK)
    state, outputs, states = initial.float()[:, :, None], [], []
    with torch.autocast(query.device.type, enabled=False):
        for start in range(0, tokens, step):
            span = slice(start, start + step)
            gate, rate = (None if t is None else t[..., span, :] for t in (decay, beta))
            advance = _advance_token if min(step, tokens - start) == 1 else _advance_chunk
            output, state = advance(state, q[..., span, :], k[..., span, :], v[..., span, :], gate, rate)
            outputs.append(output)
            if with_states:
                states.append(state[:, :, 0])
    results = merge_heads(torch.cat(outputs, 3).flatten(1, 2)).to(query.dtype), state[:, :, 0].to(initial.dtype)
    return (*results, torch.stack(states, 1).to(initial.dtype)) if with_states else results


def _advance_token(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    if decay is not None:
        state = state * decay.exp().mT
    update = v if beta is None else beta * (v - matmul(k, state))
    state = torch.addcmul(state, k.mT, update)
    return matmul(q, state), state


def _advance_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor | None, beta: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens = k.shape[-2]
    if decay is None:
        decay = k.new_zeros(tokens, 1)
    order = torch.arange(tokens, device=k.device)
    lag = (order[:, None] - order)[..., None]
    # survival[i, j] is what remains at token i of a write by token j. Summing each span anew keeps -inf usable.
    spans = decay.unsqueeze(-2).expand(*decay.shape[:-1], tokens, -1).masked_fill(lag <= 0, 0).cumsum(-3)
    survival = spans.exp().masked_fill(lag < 0, 0)
    remaining = decay.cumsum(-2).exp()

    def reads(x: Tensor) -> Tensor:
        """How much the vector of token i reads of the write by token j."""
        if survival.shape[-1] == 1:
            return matmul(x, k.mT) * survival[..., 0]
        return (x.unsqueeze(-2) * (k.unsqueeze(-3) * survival)).sum(-1)

    updates = v
    if beta is not None:
        # Each update corrects for the earlier ones, which makes a triangular system.
        system = (beta * reads(k)).masked_fill(lag[..., 0] == 0, 1)
        targets = beta * (v - matmul(k * remaining, state))
        updates = torch.linalg.solve_triangular(system.contiguous(), targets.contiguous(), upper=False)
    output = matmul(q * remaining, state) + matmul(reads(q), updates)
    return output, state * remaining[..., -1:, :].mT + matmul((k * survival[..., -1, :, :]).mT, updates)
