"""GroupQueryAttention. Each batch entry has its own length, which is only ever read on the device."""

from __future__ import annotations

from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ops.attention import merge_heads, rotate, split_heads
from onnx_mps.ops.contrib.domain import contrib_op
from onnx_mps.ops.normalization import rms_normalization
from onnx_mps.ops.registry import Int
from onnx_mps.ops.rules import always
from onnx_mps.workarounds import attention as fused


class _Step(NamedTuple):
    """What one call adds to the cache. Tensors are [batch, 1]."""

    before: Tensor
    rows: int
    valid: Tensor | int

    def source_rows(self, positions: Tensor, past_start: Tensor | int = 0) -> Tensor:
        """For each position, its row among the new tokens, one row of zeros and the past, laid end to end."""
        offsets = positions - self.before
        new = (
            offsets.clamp(max=self.rows)
            if isinstance(self.valid, int)
            else offsets.where(offsets < self.valid, self.rows)
        )
        return torch.where(offsets < 0, positions + (self.rows + 1 - past_start), new)


def _first_resident(tokens: Tensor, capacity: int, window: int) -> Tensor:
    """The position in row 0 of a sliding-window cache, which evicts whole strides once it is full."""
    stride = capacity - window + 1
    return (tokens - window).clamp(min=0) // stride * stride


def _sources(k: Tensor, v: Tensor, past_key: Tensor | None, past_value: Tensor | None) -> list[Tensor]:
    zeros = k.new_zeros(*k.shape[:2], 1, k.shape[3])
    if past_key is None or past_value is None:
        return [torch.cat([new, zeros], 2) for new in (k, v)]
    return [torch.cat([new, zeros, past.to(new.dtype)], 2) for new, past in ((k, past_key), (v, past_value))]


def _read(sources: list[Tensor], rows: Tensor) -> list[Tensor]:
    """Unused rows come out as zeros, so whatever a preallocated cache holds there, NaN included, is never read."""
    index = rows[:, None, :, None].expand(-1, sources[0].shape[1], -1, sources[0].shape[3])
    return [source.gather(2, index) for source in sources]


def _visible(keys: Tensor, queries: Tensor, last: Tensor, causal: int, window: int) -> Tensor:
    """From positions, the mask [batch, 1, queries, keys]. A padding query sees what the last real one sees."""
    newest = last if not causal or queries.shape[1] == 1 else queries.minimum(last)
    keys, newest = keys[:, None, None, :], newest[:, None, :, None]
    return (keys <= newest) & (keys > newest - window) if window >= 0 else keys <= newest


def _attend_step_by_step(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor | None, sink: Tensor | None, scale: float, cap: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, the scores and their softmax. A sink is one more logit, for a key whose value is zero."""
    scores = fused.scores(q, k, scale or None)
    scores = fused.apply_mask((scores / cap).tanh() * cap if cap > 0 else scores, bias)
    logits = fused.apply_mask(scores, mask)
    if sink is None:
        weights = fused.masked_softmax(logits)
    else:
        weights = torch.cat([logits, sink.reshape(-1, 1, 1).expand(*logits.shape[:3], 1)], 3).softmax(3)[..., :-1]
    return fused.weigh_values(weights, v), scores, weights


@contrib_op(
    "GroupQueryAttention",
    outputs=4,
    weights=("head_sink", "q_norm_weight", "k_norm_weight"),
    ranks=always(3, 4, 4, 4),
)
def group_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    seqlens_k: Tensor,
    total_sequence_length: Int,
    cos_cache: Tensor | None = None,
    sin_cache: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    query_seqlens: Tensor | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: int = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 9.999999974752427e-07,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor | None, ...]:
    length, total = query.shape[1], total_sequence_length
    if key is None or value is None:
        qk, v = split_heads(query, num_heads + 2 * kv_num_heads).split([num_heads + kv_num_heads, kv_num_heads], 1)
        q, k = qk.split([num_heads, kv_num_heads], 1)
    else:
        qk, q, k, v = None, split_heads(query, num_heads), *(split_heads(x, kv_num_heads) for x in (key, value))
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, qk = rms_normalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon), None

    last = seqlens_k.reshape(-1, 1)
    if query_seqlens is not None:
        valid: Tensor | int = query_seqlens.reshape(-1, 1)
        before = last + 1 - valid
    else:
        valid, before = length, last if length == 1 else (last + (1 - length)).clamp(min=0)
    queries = before if length == 1 else before + torch.arange(length, device=query.device)
    # A layer that shares another layer's cache brings no keys.
    step = _Step(before, length, valid) if k.shape[2] else _Step(last + 1, 0, 0)

    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        if position_ids is None:
            position_ids = queries if query_seqlens is None else queries.minimum(last)
        elif length == total and query_seqlens is None:
            position_ids = position_ids[:1, :1] + queries
        cos, sin = (F.embedding(position_ids, cache)[:, None] for cache in (cos_cache, sin_cache))
        turn = (cos, sin, rotary_interleaved, 2 * cos.shape[3])
        if qk is not None:
            q, k = rotate(qk, *turn).split([num_heads, kv_num_heads], 1)
        else:
            q, k = rotate(q, *turn), rotate(k, *turn) if k.shape[2] else k

    sources, capacity = _sources(k, v, past_key, past_value), 0 if past_key is None else past_key.shape[2]
    if sliding_window_cache:
        if not 0 < local_window_size <= capacity:
            raise ValueError(f"a cache of {capacity} rows cannot hold a sliding window of {local_window_size}")
        step = step._replace(valid=last + 1 - step.before)
        start, next_start = (_first_resident(n, capacity, local_window_size) for n in (step.before, last + 1))
        slots = torch.arange(capacity + length, device=query.device)
        present = _read(sources, step.source_rows(next_start + slots[:capacity], start))
        keys = start + slots
        k, v = _read(sources, step.source_rows(keys, start))
    else:
        slots = torch.arange(torch.sym_max(capacity, total), device=query.device)[None]
        present = _read(sources, step.source_rows(slots))
        keys, k, v = slots[:, :total], present[0][:, :, :total], present[1][:, :, :total]

    mask = _visible(keys, queries, last, causal, local_window_size)
    if attention_bias is not None:
        columns = keys.clamp(max=attention_bias.shape[3] - 1)[:, None, None, :]
        shape = (q.shape[0], *attention_bias.shape[1:3], -1)
        attention_bias = attention_bias.expand(shape).gather(3, columns.expand(shape))
    if head_sink is None and smooth_softmax == 1:
        head_sink = q.new_zeros(1)
    if head_sink is None and softcap <= 0 and not qk_output:
        y = fused.attention(q, k, v, fused.restrict(attention_bias, mask), scale=scale or None)
        return merge_heads(y), *present
    y, scores, weights = _attend_step_by_step(q, k, v, mask, attention_bias, head_sink, scale, softcap)
    shown = None if not qk_output else (scores * mask if qk_output == 1 else weights).to(y.dtype)
    return merge_heads(y), *present, shown
