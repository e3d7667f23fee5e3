"""Attention, QAttention and MultiHeadAttention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes, Symbol
from onnx_mps.ir.graph import Node
from onnx_mps.ir.sizes import part_of
from onnx_mps.mps.kernels.rotary import rotate
from onnx_mps.mps.workarounds import attention as fused
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.ops.contrib.quantized_linear import matmul_integer_to_float
from onnx_mps.ops.helpers.shapes import always, like
from onnx_mps.ops.registry import Int, contrib_op, with_attributes_of
from onnx_mps.ops.standard.attention import merge_heads, split_heads

FILTER = -10000.0
_ROTARY_BASE = 10000.0


def _hidden_keys(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """True where a key is masked, broadcasting to [batch, heads, queries, keys]."""
    if mask.dim() == 4:
        return mask[:, :, keys - queries : keys, :keys] <= 0
    if mask.dim() > 1:
        return (mask[:, None, None] if mask.dim() == 2 else mask[:, None]) <= 0
    # The lengths come first. Twice as many entries add the starts; a longer form adds offsets that repeat the lengths.
    positions, bounds = torch.arange(keys, device=mask.device), mask[:, None, None, None]
    hidden = positions >= bounds[:batch]
    return hidden | (positions < bounds[batch:]) if mask.shape[0] == 2 * batch else hidden


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    past: int,
    mask: Tensor | None,
    bias: Tensor | None,
    filter_value: float,
    scale: float,
    unidirectional: int,
    with_scores: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Attention with onnxruntime's masks.

    A masked key is only penalised by `filter_value`, so a row of masked keys still has a result.
    """
    batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
    lowest = torch.finfo(q.dtype).min
    penalty = None
    if mask is not None:
        sizes, fill = (batch, queries, keys), max(filter_value, lowest)
        penalty = _hidden_keys(mask, *sizes) * fill
    causal = bool(unidirectional and queries > 1)
    if causal and (keys != queries or penalty is not None or with_scores):
        # The last query sees every key, also where there are more keys than tokens.
        rows = torch.arange(past, past + queries, device=q.device)[:, None]
        future = (torch.arange(keys, device=q.device) > rows) & (rows < past + queries - 1)
        penalty, causal = future * lowest if penalty is None else penalty.masked_fill(future, lowest), False
    if bias is not None:
        penalty = bias if penalty is None else penalty + bias
    attend = fused.attention if bias is None and filter_value > fused.DROWNING else fused.attention_under_any_mask
    y = attend(q, k.to(q.dtype), v.to(q.dtype), penalty, scale=scale or None, is_causal=causal)
    scores = fused.apply_mask(fused.scores(q, k, scale or None), penalty).to(q.dtype) if with_scores else None
    return merge_heads(y), scores


def _extend(past: Tensor | None, new: Tensor, filled: int | None) -> tuple[Tensor, Tensor]:
    """The rows to attend to, and the next cache. With `filled`, `past` is a buffer with that many rows in use."""
    if past is None:
        return new, new
    past = past.to(new.dtype)
    if filled is None:
        present = torch.cat([past, new], -2)
        return present, present
    end = filled + new.shape[-2]
    if end > past.shape[-2]:
        raise ValueError(f"the cache has room for {past.shape[-2]} tokens, but {end} are needed")
    present = torch.cat([past[..., :filled, :], new, past[..., end:, :]], -2)
    return present[..., :end, :], present


def _rotate_from(start: int, width: int, *tensors: Tensor) -> list[Tensor]:
    """GPT-NeoX's rotary embedding."""
    length, device = tensors[0].shape[2], tensors[0].device
    frequencies = _ROTARY_BASE ** (torch.arange(0, width, 2, device=device, dtype=torch.float32) / -width)
    angles = torch.arange(start, start + length, device=device)[:, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    return [rotate(x, cos, sin, width=width) for x in tensors]


def _split_packed(qkv: Tensor, sizes: Sequence[int], heads: int) -> Sequence[Tensor]:
    if len(set(sizes)) > 1:
        return [split_heads(part, heads) for part in qkv.split(list(sizes), 2)]
    return qkv.unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4).unbind()


def _packed_attention_shapes(node: Node, x: Shape, weights: Shape | None = None, *_: Any) -> Shapes:
    width = x[2] if node.op == "PackedAttention" else (weights or ())[1]
    sizes = node.attributes.get("qkv_hidden_sizes")
    return [(*x[:2], sizes[2] if sizes else part_of(width, 3))]


_PACKED: dict[str, Any] = {"outputs": 2, "ranks": always(3, 5), "shapes": _packed_attention_shapes}


@contrib_op("PackedAttention", domain="onnx_mps", axes="packed_attention", shared={"attention_bias": 4}, **_PACKED)
def packed_attention(
    qkv: Tensor,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Int | None = None,
    *,
    num_heads: int,
    do_rotary: int = 0,
    mask_filter_value: float = FILTER,
    past_present_share_buffer: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: int = 0,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor, Tensor | None]:
    """The Attention operator, from a query, key and value that are already projected into one tensor."""
    filled = past_sequence_length if past_present_share_buffer else None
    if past_present_share_buffer and past is not None and filled is None:
        raise ValueError("past_present_share_buffer needs past_sequence_length")
    q, k, v = _split_packed(qkv, qkv_hidden_sizes, num_heads)
    before = 0 if past is None else past.shape[3] if filled is None else filled
    if do_rotary:
        q, k = _rotate_from(before, rotary_embedding_dim or q.shape[3], q, k)
    present = None
    if past is not None or True in wanted[1:]:
        (k, v), present = _extend(past, torch.stack([k, v]), filled)
    return _attend(q, k, v, before, mask_index, attention_bias, mask_filter_value, scale, unidirectional)[0], present


@contrib_op("Attention", weights=("weights", "bias"), axes="packed_attention", shared={"attention_bias": 4}, **_PACKED)
@with_attributes_of(packed_attention)
def attention(
    input: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    mask_index: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: Int | None = None,
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    qkv = linear(input, weights.t(), bias)
    return packed_attention(qkv, mask_index, past, attention_bias, past_sequence_length, **attributes)


@contrib_op("QAttention", weights=("bias",), types=like(2, 2), rounds=True, **_PACKED)
@with_attributes_of(packed_attention, without=["qkv_hidden_sizes", "rotary_embedding_dim"])
def quantized_attention(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    input_scale: Tensor,
    weight_scale: Tensor,
    mask_index: Tensor | None = None,
    input_zero_point: Tensor | None = None,
    weight_zero_point: Tensor | None = None,
    past: Tensor | None = None,
    *,
    past_present_share_buffer: Literal[0] = 0,
    **attributes: Any,
) -> tuple[Tensor, Tensor | None]:
    qkv = matmul_integer_to_float(input, weight, input_scale, weight_scale, input_zero_point, weight_zero_point, bias)
    return packed_attention(qkv, mask_index, past, **attributes)


def _unpack_heads(
    query: Tensor, key: Tensor | None, value: Tensor | None, bias: Tensor | None, heads: int
) -> list[Tensor]:
    """Query, key and value as [batch, heads, sequence, size], from any of MultiHeadAttention's layouts."""
    if query.dim() == 5:
        parts = [part.transpose(1, 2) for part in query.unbind(3)]
    elif key is not None and key.dim() == 5:
        parts = [split_heads(query, heads), *(part.transpose(1, 2) for part in key.unbind(3))]
    elif key is None or value is None:
        raise ValueError("key and value are needed unless the query or the key is packed")
    elif key.dim() == 4:
        # Keys and values that come from a cache hold their bias already.
        return [split_heads(query if bias is None else query + bias[: query.shape[2]], heads), key, value]
    else:
        parts = [split_heads(part, heads) for part in (query, key, value)]
    if bias is None:
        return parts
    biases = bias.split([heads * part.shape[3] for part in parts])
    return [part + shift.reshape(heads, 1, -1) for part, shift in zip(parts, biases)]


def _follow_beams(rows: Tensor, past: int, cache_indirection: Tensor) -> Tensor:
    """Take each past token from the beam that it came from."""
    beams = rows[:, :, :past].unflatten(0, cache_indirection.shape[:2])
    index = cache_indirection[:, :, None, :past, None].long().expand_as(beams)
    return torch.cat([beams.gather(1, index).flatten(0, 1), rows[:, :, past:]], 2)


def _multi_head_attention_shapes(node: Node, q: Shape, k: Any = None, v: Shape | None = None, *_: Any) -> Shapes:
    return [(*q[:2], v[2] if v and len(v) == 3 else Symbol())]


@contrib_op(
    "MultiHeadAttention",
    outputs=4,
    weights=("bias",),
    ranks=always(3, 4, 4, 4),
    axes="batched",
    operands=("query", "key", "value", "past_key", "past_value", "key_padding_mask"),
    shared={"attention_bias": 4},
    shapes=_multi_head_attention_shapes,
)
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: Int | None = None,
    cache_indirection: Tensor | None = None,
    *,
    num_heads: int,
    mask_filter_value: float = FILTER,
    scale: float = 0.0,
    unidirectional: int = 0,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor | None, ...]:
    q, new_key, new_value = _unpack_heads(query, key, value, bias, num_heads)
    k, present_key = _extend(past_key, new_key, past_sequence_length)
    v, present_value = _extend(past_value, new_value, past_sequence_length)
    past = k.shape[2] - new_key.shape[2]
    if cache_indirection is not None and past_key is not None:
        k, v = _follow_beams(k, past, cache_indirection), _follow_beams(v, past, cache_indirection)
    y, scores = _attend(
        q, k, v, past, key_padding_mask, attention_bias, mask_filter_value, scale, unidirectional, True in wanted[3:]
    )
    return y, present_key, present_value, scores
