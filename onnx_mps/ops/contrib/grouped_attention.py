"""GroupQueryAttention: a decoder's attention, with its cache and rotary embedding."""

from __future__ import annotations

from typing import Any, Literal

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes, Symbol
from onnx_mps.ir.graph import Node
from onnx_mps.ir.operators import Attributes
from onnx_mps.ir.sizes import part_of, product
from onnx_mps.mps.kernels.rotary import rotate
from onnx_mps.mps.workarounds import attention as fused
from onnx_mps.ops.contrib.cache_layout import CacheRows, TokenCounts, lay_out, update_cache, update_quantized_cache
from onnx_mps.ops.contrib.decoding_step import Settings, decode_step
from onnx_mps.ops.helpers.shapes import InputFacts, always
from onnx_mps.ops.registry import Int, contrib_op
from onnx_mps.ops.standard.activations import softmax
from onnx_mps.ops.standard.attention import merge_heads, split_heads
from onnx_mps.ops.standard.normalization import rms_normalization

_Quantization = Literal["NONE", "PER_TENSOR", "PER_CHANNEL"]


def _rotation(
    layout: CacheRows, position_ids: Tensor | None, chunked: bool, *caches: Tensor | None
) -> tuple[Tensor, Tensor]:
    if position_ids is None:
        position_ids = layout.positions
    elif layout.sizes.queries == layout.sizes.total and not chunked:
        # A first prompt counts on from the very first position.
        position_ids = position_ids[:1, :1] + layout.positions
    found = [F.embedding(position_ids, cache)[:, None] for cache in caches if cache is not None]
    if len(found) != 2:
        raise ValueError("do_rotary needs cos_cache and sin_cache")
    return found[0], found[1]


def _bias_of_keys(bias: Tensor, layout: CacheRows) -> Tensor:
    """The bias's columns for the keys that attention reads.

    The bias has a column for every position, whether or not a sliding window still holds it.
    """
    if layout.attended_rows is None:
        return bias[..., : layout.sizes.total]
    columns = layout.keys.clamp(max=bias.shape[3] - 1)[:, None, None, :]
    shape = (columns.shape[0], *bias.shape[1:3], -1)
    return bias.expand(shape).gather(3, columns.expand(shape))


def _refuse(attributes: Attributes, input_types: InputFacts) -> str | None:
    if len(input_types) > 17:
        return f"it has {len(input_types)} inputs, and only 17 are known"
    quantized = {attributes.get(name, "NONE") != "NONE" for name in ("k_quant_type", "v_quant_type")}
    if True in quantized and (False in quantized or {input_types[3], input_types[4]} - {TensorProto.INT8}):
        return "a quantised cache must hold both its keys and its values as int8"
    return None


def _types(types: InputFacts, attributes: Attributes) -> InputFacts:
    return [types[0], types[3] or types[0], types[4] or types[0], types[0]]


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
        weights = softmax(torch.cat([logits, sink.reshape(-1, 1, 1).expand(*logits.shape[:3], 1)], 3))[..., :-1]
    return fused.weigh_values(weights, v), scores, weights


def _grouped_attention_shapes(node: Node, q: Shape, *_: Any) -> Shapes:
    heads, kv_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    width = q[2] if node.input(1) else product([part_of(q[2], heads + 2 * kv_heads), heads])
    return [(*q[:2], width), *((q[0], kv_heads, Symbol(), Symbol()) for _ in "kv")]


_GROUPED: dict[str, Any] = {
    "types": _types,
    "ranks": always(3, 4, 4, 4),
    "axes": "batched",
    "operands": ("query", "key", "value", "past_key", "past_value", "seqlens_k", "position_ids"),
    "shared": {"attention_bias": 4},
    "shapes": _grouped_attention_shapes,
}
_WEIGHTS = ("head_sink", "q_norm_weight", "k_norm_weight")


@contrib_op("GroupQueryAttention", outputs=4, weights=_WEIGHTS, refuse=_refuse, **_GROUPED)
@contrib_op("GroupQueryAttention", domain="onnx_mps", outputs=5, **_GROUPED)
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
    layout: CacheRows | None = None,
    *,
    kv_num_heads: int,
    num_heads: int,
    causal: int = 1,
    do_rotary: int = 0,
    k_norm_epsilon: float | None = None,
    k_quant_type: _Quantization = "NONE",
    kv_cache_bit_width: Literal[0, 8] = 0,
    local_window_size: int = -1,
    q_norm_epsilon: float | None = None,
    qk_norm_epsilon: float = 9.999999974752427e-07,
    qk_output: Literal[0, 1, 2] = 0,
    rotary_interleaved: int = 0,
    scale: float = 0.0,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: _Quantization = "NONE",
) -> tuple[Tensor | CacheRows | None, ...]:
    """Attention with shared key heads, which also rotates the new tokens and adds them to the cache.

    `layout` is no input of the schema: it is the last result of an earlier layer with the same lengths.
    """
    is_plain = k_quant_type == v_quant_type == "NONE" and not (qk_output or smooth_softmax == 1)
    if query.is_mps and is_plain and past_key is not None and query_seqlens is None and local_window_size != 0:
        tables = (cos_cache, sin_cache, position_ids) if do_rotary else (None, None, None)
        operands = (query, key, value, past_key, past_value, seqlens_k, *tables, attention_bias, head_sink)
        epsilons = (q_norm_epsilon or qk_norm_epsilon, k_norm_epsilon or qk_norm_epsilon)
        if results := decode_step(
            (*operands, q_norm_weight, k_norm_weight),
            Settings(
                num_heads,
                kv_num_heads,
                total_sequence_length,
                local_window_size,
                sliding_window_cache,
                do_rotary,
                rotary_interleaved,
            ),
            (scale, softcap, *epsilons),
        ):
            return *results, None, None

    if key is None or value is None:
        qk, v = split_heads(query, num_heads + 2 * kv_num_heads).split([num_heads + kv_num_heads, kv_num_heads], 1)
        q, k = qk.split([num_heads, kv_num_heads], 1)
    else:
        qk, q, k, v = None, split_heads(query, num_heads), *(split_heads(x, kv_num_heads) for x in (key, value))
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=q_norm_epsilon or qk_norm_epsilon)
        k, qk = rms_normalization(k, k_norm_weight, epsilon=k_norm_epsilon or qk_norm_epsilon), None

    sizes = TokenCounts(q.shape[2], k.shape[2], 0 if past_key is None else past_key.shape[2], total_sequence_length)
    if layout is None or layout.sizes != sizes:
        layout = lay_out(sizes, seqlens_k, query_seqlens, causal, local_window_size, sliding_window_cache)
        if do_rotary:
            rotation = _rotation(layout, position_ids, query_seqlens is not None, cos_cache, sin_cache)
            layout = layout._replace(rotation=rotation)
    if layout.rotation is not None:
        turn = (*layout.rotation, rotary_interleaved, 2 * layout.rotation[0].shape[3])
        if qk is not None:
            q, k = rotate(qk, *turn).split([num_heads, kv_num_heads], 1)
        else:
            q, k = rotate(q, *turn), rotate(k, *turn) if sizes.new_keys else k
    if k_quant_type == v_quant_type == "NONE":
        (k, v), present = update_cache(layout, k, v, past_key, past_value)
    elif k_scale is None or v_scale is None:
        raise ValueError("a quantised cache needs k_scale and v_scale")
    else:
        (k, v), present = update_quantized_cache(layout, k, v, past_key, past_value, k_scale, v_scale)

    bias = None if attention_bias is None else _bias_of_keys(attention_bias, layout)
    if head_sink is None and smooth_softmax == 1:
        head_sink = q.new_zeros(1)
    if head_sink is None and softcap <= 0 and not qk_output:
        y = fused.attention(q, k, v, fused.restrict(bias, layout.mask), scale=scale or None)
        return merge_heads(y), *present, None, layout
    y, scores, weights = _attend_step_by_step(q, k, v, layout.mask, bias, head_sink, scale, softcap)
    shown = None if not qk_output else (scores.masked_fill(~layout.mask, 0) if qk_output == 1 else weights).to(y.dtype)
    return merge_heads(y), *present, shown, layout
