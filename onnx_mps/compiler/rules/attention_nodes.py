"""Rules for the operators that hold a whole attention layer, in their usual forms. Others stay calls."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.rules.attention import attend, check_shapes, fuse_attention, level_mask
from onnx_mps.compiler.rules.normalization import rms_norm
from onnx_mps.compiler.rules.shapes import cut, merge_heads, on_its_own, reshape, split_heads
from onnx_mps.compiler.symbols import Unsupported
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Opaque, Value, positions, zeros
from onnx_mps.mps.workarounds.attention import DROWNING, attention
from onnx_mps.ops.contrib import attention as contrib
from onnx_mps.ops.contrib.grouped_attention import group_query_attention
from onnx_mps.ops.internal.fused import reshaped_attention
from onnx_mps.ops.standard import attention as standard

# From this many tokens on, the kernel's own causal mask saves more than it costs to find out whether it will do.
_LONG_PROMPT = 1024


def _require_absent(t: Translation, *arguments: Any) -> None:
    if any(t.known(each) is not None for each in arguments):
        raise Unsupported


def _attend_under_any_mask(
    t: Translation, q: Value, k: Value, v: Value, mask: Any, scale: Any, is_causal: bool
) -> Value:
    check_shapes(t, q, k, v, mask)
    live_rows = None
    if mask and mask.dtype.is_floating_point:
        if is_causal:
            raise Unsupported
        mask, live_rows = level_mask(t, mask, blind_rows_are_zero=1)
    return attend(t, q, k, v, mask, live_rows, t.fixed(q.shape[3]) ** -0.5 if scale is None else scale, is_causal)


@rule(reshaped_attention)
def _reshaped_attention(
    t: Translation, q: Any, k: Any, v: Any, shape: Any, mask: Any, restored: Any, bias: Any = None, *, scale: float,
    allow_zeros: Any, fill: float | None = None, dropout: float = 0.0, drops: int = 0, **_: Any,
) -> Value:  # fmt: skip
    q, k, v, mask, bias = t.floats(q), t.floats(k), t.floats(v), t.tensor(mask), t.optional(bias)
    sizes = (*q.shape[:-1], k.shape[-2])
    if bias and not (len(bias.shape) <= len(sizes) and bias.dtype == q.dtype):
        raise Unsupported
    for size, full in zip(reversed(bias.shape if bias else ()), reversed(sizes)):
        t.symbols.require(size, 1 if size == 1 else full)
    terms = reshape(t, t.expand(bias or zeros((), q.dtype), sizes), shape, allowzero=allow_zeros[0])
    if fill is None:
        penalties = t.formula("x + mask", torch.promote_types(q.dtype, mask.dtype), x=terms, mask=mask)
    else:
        lowest = max(fill, torch.finfo(q.dtype).min) if math.isfinite(fill) else fill
        penalties = t.formula("mask != 0.0f ? fill : x", q.dtype, x=terms, mask=mask, fill=lowest)
    t.symbols.require(penalties.shape[-1], sizes[-1])
    penalties = reshape(t, penalties, restored, allowzero=allow_zeros[1])
    if not t.symbols.same_shape(penalties.shape, sizes):
        raise Unsupported
    return fuse_attention(t, q, k, v, *level_mask(t, penalties), scale=scale, dropout=dropout, drops=drops)


@rule(standard.attention)
def _attention(
    t: Translation, q: Any, k: Any, v: Any, mask: Any = None, *others: Any, is_causal: int = 0,
    kv_num_heads: Any = None, q_num_heads: Any = None, scale: float | None = None, wanted: tuple[bool, ...] = (True,),
    **settings: Any,
) -> list[Any]:  # fmt: skip
    _require_absent(t, *others)
    has_window = max(settings.get("left_window_size", -1), settings.get("right_window_size", -1)) >= 0
    has_own_softmax = settings.get("softcap") or settings.get("softmax_precision") not in (None, 1)
    if has_window or has_own_softmax or True in wanted[3:]:
        raise Unsupported
    q, k, v, mask = t.floats(q), t.floats(k), t.floats(v), t.optional(mask)
    if is_packed := len(q.shape) == 3:
        q, k, v = split_heads(t, q, q_num_heads), split_heads(t, k, kv_num_heads), split_heads(t, v, kv_num_heads)
    if mask and len(k.shape) == 4:
        if not mask.shape or not (mask.dtype == torch.bool or mask.dtype.is_floating_point):
            raise Unsupported
        t.symbols.require(mask.shape[-1], k.shape[2])  # a shorter one hides the keys beyond it
    y = t.cast(_attend_under_any_mask(t, q, k, v, mask, scale, bool(is_causal)), q.dtype)
    return [merge_heads(t, y) if is_packed else y, k, v, None]


@rule(contrib.packed_attention)
def _packed_attention(
    t: Translation, qkv: Any, mask: Any = None, past: Any = None, bias: Any = None, past_length: Any = None, *,
    num_heads: int, qkv_hidden_sizes: Any = (), wanted: tuple[bool, ...] = (True,), **settings: Any,
) -> list[Any]:  # fmt: skip
    _require_absent(t, past)
    qkv = t.floats(qkv)
    if settings.get("do_rotary") or True in wanted[1:] or len(qkv.shape) != 3:
        raise Unsupported
    parts = cut(t, qkv, 2, qkv_hidden_sizes or [t.fixed(qkv.shape[2]) // 3] * 3)
    return [_with_key_mask(t, parts, num_heads, mask, bias, settings), None]


@rule(contrib.multi_head_attention)
def _multi_head_attention(
    t: Translation, query: Any, key: Any = None, value: Any = None, offsets: Any = None, mask: Any = None,
    bias: Any = None, *others: Any, num_heads: int, wanted: tuple[bool, ...] = (True,), **settings: Any,
) -> list[Any]:  # fmt: skip
    _require_absent(t, *others)
    parts = [t.floats(each) for each in (query, key, value)]
    if True in wanted[1:] or any(len(part.shape) != 3 for part in parts):
        raise Unsupported
    if (offsets := t.optional(offsets)) is not None:
        pieces = cut(t, offsets, 0, [part.shape[2] for part in parts])
        parts = [t.formula("a + b", part.dtype, a=part, b=piece) for part, piece in zip(parts, pieces)]
    return [_with_key_mask(t, parts, num_heads, mask, bias, settings), None, None, None]


def _with_key_mask(
    t: Translation, parts: list[Value], heads: int, mask: Any, bias: Any, settings: dict[str, Any]
) -> Value:
    """Attention in which a masked key is only penalised, as in the operators of `com.microsoft`."""
    (q, k, v), mask, penalty = (split_heads(t, part, heads) for part in parts), t.optional(mask), t.optional(bias)
    fill = max(settings.get("mask_filter_value", contrib.FILTER), torch.finfo(q.dtype).min)
    if settings.get("unidirectional") or (mask and (penalty or len(mask.shape) not in (1, 2))):
        raise Unsupported
    scale = settings.get("scale") or t.fixed(q.shape[3]) ** -0.5
    if mask is None:
        return merge_heads(t, _attend_under_any_mask(t, q, k, v, penalty, scale, False))

    def penalties() -> Value:
        t.symbols.require(mask.shape[0], q.shape[0])
        given = t.reshape(mask, [mask.shape[0], 1, 1, math.prod(mask.shape[1:])])
        if len(mask.shape) == 2:
            return t.formula("x <= zero ? fill : 0.0f", q.dtype, x=given, zero=0, fill=fill)
        return t.formula("key >= length ? fill : 0.0f", q.dtype, key=positions([k.shape[2]]), length=given, fill=fill)

    penalty = t.once((mask, fill, q.dtype, t.symbols.resolve(k.shape[2])), penalties)
    if fill <= DROWNING:
        return merge_heads(t, _attend_under_any_mask(t, q, k, v, penalty, scale, False))
    check_shapes(t, q, k, v, penalty)
    return merge_heads(t, attend(t, q, k, v, penalty, None, scale, False))


def rotate(t: Translation, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotary embedding of as many pairs of the last axis as there are cosines."""
    half, size = t.fixed(cos.shape[-1]), t.fixed(x.shape[3])
    if 2 * half > size:
        raise Unsupported
    turned, rest = t.narrow(x, 3, 0, 2 * half), [t.narrow(x, 3, 2 * half, size - 2 * half)] if size > 2 * half else []
    if interleaved:
        cos, sin = (t.reshape(each, [*each.shape, 1]) for each in (cos, sin))
        a, b = cut(t, t.reshape(turned, [*x.shape[:3], half, 2]), 4, [1, 1])
    else:
        a, b = cut(t, turned, 3, [half, half])
    halves = [t.formula(text, x.dtype, a=a, b=b, c=cos, s=sin) for text in ("a * c - b * s", "b * c + a * s")]
    return t.join([t.reshape(t.join(halves, len(a.shape) - 1), turned.shape), *rest], 3)


@rule(group_query_attention)
def _grouped(t: Translation, *arguments: Any, **attributes: Any) -> list[Any]:
    query = t.floats(arguments[0])
    if len(query.shape) != 3:
        raise Unsupported
    learns = t.any_needs_gradient(arguments)
    if learns or query.shape[1] != 1:
        try:
            return _first_prompt(t, *arguments, **attributes)
        except Unsupported:
            if learns:
                raise
    if t.autocast:
        raise Unsupported
    # The operator does the work, and its first result has a shape that we know.
    heads, is_packed = attributes["num_heads"], t.known(arguments[1]) is None
    width = t.fixed(query.shape[2]) // (heads + 2 * attributes["kv_num_heads"]) * heads if is_packed else query.shape[2]
    results = [t.forward.new((*query.shape[:2], width), query.dtype), *(Opaque() for _ in range(4))]
    t.work += 1
    return t.forward.call(_with_dense_result, *arguments, gives=results, **attributes)


def _with_dense_result(*arguments: Any, **attributes: Any) -> tuple[Any, ...]:
    y, *others = group_query_attention(*arguments, **attributes)
    return y.contiguous(), *others  # type: ignore[union-attr]


def _first_prompt(
    t: Translation, query: Any, key: Any, value: Any, past_key: Any, past_value: Any, lengths: Any, total: Any,
    cos: Any = None, sin: Any = None, position_ids: Any = None, bias: Any = None, sink: Any = None,
    k_scale: Any = None, v_scale: Any = None, q_norm: Any = None, k_norm: Any = None, query_lengths: Any = None,
    layout: Any = None, *, num_heads: int, kv_num_heads: int, **settings: Any,
) -> list[Any]:  # fmt: skip
    """GroupQueryAttention without a past, which is how a decoder trains."""
    is_unusual = any(settings.get(name) for name in ("qk_output", "sliding_window_cache", "softcap"))
    if is_unusual or settings.get("smooth_softmax") == 1 or not settings.get("causal", 1):
        raise Unsupported
    _require_absent(t, sink, k_scale, v_scale, query_lengths, position_ids)
    for past in (past_key, past_value):
        if t.known(past) is not None and t.tensor(past, may_be_empty=True).shape[2:3] != (0,):
            raise Unsupported
    query, lengths, bias = t.floats(query), t.tensor(lengths), t.optional(bias)
    batch, tokens, width = query.shape
    t.symbols.require(t.size(total), tokens)
    t.symbols.require(lengths.size, batch)
    if t.known(key) is None:
        size = t.fixed(width) // (num_heads + 2 * kv_num_heads)
        query, key, value = cut(t, query, 2, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    q, k, v = split_heads(t, query, num_heads), *(split_heads(t, t.floats(x), kv_num_heads) for x in (key, value))
    check_shapes(t, q, k, v, bias)
    t.symbols.require(k.shape[2], tokens)
    if t.known(q_norm) is not None and t.known(k_norm) is not None:
        default = settings.get("qk_norm_epsilon", 1e-6)
        q = rms_norm(t, q, q_norm, epsilon=settings.get("q_norm_epsilon") or default)
        k = rms_norm(t, k, k_norm, epsilon=settings.get("k_norm_epsilon") or default)
    if settings.get("do_rotary"):
        tables = [t.floats(table) for table in (cos, sin)]
        if tables[0].shape != tables[1].shape or not t.symbols.holds(tokens, "<=", tables[0].shape[0]):
            raise Unsupported
        cos, sin = (t.narrow(table, 0, 0, tokens) for table in tables)
        q, k = (rotate(t, x, cos, sin, bool(settings.get("rotary_interleaved"))) for x in (q, k))
    k, v = (x if t.needs_gradient(x) else on_its_own(t, x) for x in (k, v))
    window, scale = settings.get("local_window_size", -1), settings.get("scale") or t.fixed(q.shape[3]) ** -0.5
    if not (t.learns or t.autocast or bias) and window < 0 and t.symbols.holds(tokens, ">=", _LONG_PROMPT):
        shared = t.once((lengths, "prompt"), lambda: t.forward.call(_mask_if_padded, lengths, tokens, gives=Opaque()))
        operands = [t.forward.store(x) for x in (q, k, v)]
        y = t.forward.new((batch, tokens, num_heads, v.shape[3]), q.dtype)
        t.forward.call(_attend_to_prompt, *operands, shared, scale, gives=y)
        t.work += 2
        return [t.reshape(y, (batch, tokens, num_heads * v.shape[3])), k, v, None, None]
    mask = t.once(
        (lengths, bias, window, t.symbols.resolve(tokens)), partial(_visible, t, lengths, bias, window, tokens)
    )
    return [merge_heads(t, attend(t, q, k, v, mask, None, scale, False)), k, v, None, None]


def _mask_if_padded(lengths: Tensor, tokens: int) -> Tensor | None:
    """The mask that `_visible` gives, or None if no row is padded.

    Finding that out takes one wait, and halves the work on a long prompt.
    """
    if int(lengths.min()) >= tokens - 1:
        return None
    places = torch.arange(tokens, device=lengths.device)
    return places <= places[:, None].minimum(lengths.view(-1, 1, 1, 1))


def _attend_to_prompt(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    return attention(q, k, v, mask, scale=scale, is_causal=mask is None).transpose(1, 2).contiguous()


def _visible(t: Translation, lengths: Value, bias: Any, window: int, tokens: Any) -> Value:
    """Which keys each query sees. One that is padding sees what the last real one sees."""
    last = t.reshape(lengths, [lengths.size, 1, 1, 1])
    text = "key <= query && key <= last"
    if window >= 0:
        text += " && key > (query < last ? query : last) - window"
    places = {"key": positions([tokens]), "query": positions([tokens, 1])}
    visible = t.formula(text, torch.bool, **places, last=last, window=window)
    if bias is None:
        return visible
    return t.formula("visible != 0.0f ? x : never", bias.dtype, visible=visible, x=bias, never=-math.inf)
