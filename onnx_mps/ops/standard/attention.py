"""Attention and RotaryEmbedding."""

from __future__ import annotations

from typing import Any, Literal

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes, Symbol
from onnx_mps.ir.graph import Node
from onnx_mps.ir.sizes import part_of, product
from onnx_mps.mps.kernels.rotary import rotate
from onnx_mps.mps.workarounds import attention as fused
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.registry import op

# Softmax runs in float32 or wider unless the node asks for one of these.
_NARROW_SOFTMAX: dict[int | None, torch.dtype] = {
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
}


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """View [batch, sequence, heads * size] as [batch, heads, sequence, size]."""
    if not heads or x.shape[2] % heads:
        raise ValueError(f"an input of rank 3 needs a number of heads that divides {x.shape[2]}, not {heads}")
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _attention_shapes(node: Node, q: Shape, k: Shape, v: Shape, *_: Any) -> Shapes:
    """The shapes of Attention's results. At rank 3, onnx takes a size that it does not know for 0."""
    if None in (q, k, v):
        return [None] * 4
    heads, kv_heads = node.attributes.get("q_num_heads", 0), node.attributes.get("kv_num_heads", 0)
    is_packed = len(q) == 3
    if is_packed:
        q, k, v = ((x[0], n, x[1], part_of(x[2], n)) for x, n in ((q, heads), (k, kv_heads), (v, kv_heads)))
    batch, heads, queries, _size = q
    keys = Symbol() if node.input(4) else k[2]
    result = (batch, queries, product([heads, v[3]])) if is_packed else (batch, heads, queries, v[3])
    return [result, (*k[:2], keys, k[3]), (*v[:2], keys, v[3]), (batch, heads, queries, keys)]


@op(
    "Attention",
    since=23,
    outputs=4,
    axes="batched",
    operands=("q", "k", "v", "past_key", "past_value", "nonpad_kv_seqlen"),
    shared={"attn_mask": 4},
    shapes=_attention_shapes,
)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    nonpad_kv_seqlen: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int | None = None,
    opset: int = 23,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor | None, ...]:
    packed = q.dim() == 3
    if packed:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    past = 0
    if past_key is not None and past_value is not None and nonpad_kv_seqlen is None:
        past = past_key.shape[2]
        # One new key is the last that any query may see.
        is_causal = is_causal and k.shape[2] != 1
        k, v = torch.cat([past_key, k], 2), torch.cat([past_value, v], 2)
    elif past_key is not None or past_value is not None:
        raise ValueError("past_key and past_value must come together, and without nonpad_kv_seqlen")

    narrow = _NARROW_SOFTMAX.get(softmax_precision)
    with_scores = True in wanted[3:]
    written_out = with_scores or softcap > 0 or narrow not in (None, q.dtype)
    mask = None if attn_mask is None else _full_mask(attn_mask, k.shape[2], q.dtype, opset)
    bounded = nonpad_kv_seqlen is not None or left_window_size >= 0 or right_window_size >= 0
    if bounded or (is_causal and (past_key is not None or written_out)):
        right = 0 if is_causal else right_window_size
        mask, is_causal = fused.restrict(mask, _visible(q, k, past, nonpad_kv_seqlen, left_window_size, right)), 0

    qk = None
    if written_out:
        raw = fused.scores(q, k, scale)
        capped = (raw / softcap).tanh() * softcap if softcap > 0 else raw
        masked = fused.apply_mask(capped, mask)
        weights = fused.masked_softmax(masked.to(narrow or masked.dtype)).to(raw.dtype)
        y = fused.weigh_values(weights, v).to(q.dtype)
        if with_scores:
            qk = (raw, capped, masked, weights)[qk_matmul_output_mode].to(q.dtype)
    else:
        dtype = torch.promote_types(q.dtype, v.dtype)
        if q.is_cpu:
            # The CPU's kernel would round the attention weights to half precision.
            dtype = torch.promote_types(dtype, torch.float32)
        y = fused.attention_under_any_mask(
            q.to(dtype), k.to(dtype), v.to(dtype), mask, scale=scale, is_causal=bool(is_causal)
        )
        y = y.to(q.dtype)
    return merge_heads(y) if packed else y, k, v, qk


def _full_mask(mask: Tensor, keys: int, dtype: torch.dtype, opset: int) -> Tensor:
    """A boolean or float mask that covers all keys. From opset 24 a last axis of 1 is short, and does not broadcast."""
    if mask.dtype != torch.bool and not mask.is_floating_point():
        mask = mask.to(dtype)
    if mask.dim() == 0 or mask.shape[-1] >= keys or (opset < 24 and mask.shape[-1] == 1):
        return mask
    return pad_constant(mask, [0], [keys - mask.shape[-1]], False if mask.dtype == torch.bool else -torch.inf)


def _visible(q: Tensor, k: Tensor, past: int, lengths: Tensor | None, left: int, right: int) -> Tensor:
    """Which keys lie within each query's window and each sample's length. A negative bound is none."""
    queries = q.shape[2]
    keys = torch.arange(k.shape[2], device=q.device)
    positions = torch.arange(past, past + queries, device=q.device)[:, None]
    conditions = []
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        positions = positions + (lengths - queries)
        conditions.append(keys < lengths)
    if left >= 0:
        conditions.append(positions - keys <= left)
    if right >= 0:
        conditions.append(keys - positions <= right if right else keys <= positions)
    visible = conditions.pop()
    for condition in conditions:
        visible = visible & condition
    return visible


@op("RotaryEmbedding", since=23, axes="rotary")
def rotary_embedding(
    x: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    position_ids: Tensor | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    if position_ids is not None:
        cos_cache, sin_cache = cos_cache[position_ids], sin_cache[position_ids]
    if x.dim() == 4:
        return rotate(x, cos_cache.unsqueeze(-3), sin_cache.unsqueeze(-3), interleaved, rotary_embedding_dim)
    heads = split_heads(x, num_heads).transpose(1, 2)
    return rotate(heads, cos_cache.unsqueeze(-2), sin_cache.unsqueeze(-2), interleaved, rotary_embedding_dim).flatten(2)
