"""Rules for attention and its masks.

The forward pass is torch's fused kernel. The backward pass is `mps/kernels/attention_gradients.py`, which takes a block
of queries at a time.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.rules.normalization import rms_norm
from onnx_mps.compiler.rules.shapes import cut, merge_heads, split_heads
from onnx_mps.compiler.symbols import Unsupported, example
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Opaque, Stored, Value, positions, zeros
from onnx_mps.mps.kernels.attention_gradients import attention_gradients, padded_length
from onnx_mps.mps.workarounds import attention as fused
from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.matmul import LONG_SUM
from onnx_mps.ops.contrib.grouped_attention import group_query_attention
from onnx_mps.ops.internal.fused import fused_attention

_WIDE = torch.float32


@rule(fused.level_mask)
def level_mask(t: Translation, mask: Any, *, blind_rows_are_zero: int = 0) -> tuple[Value, Value | None]:
    mask = t.floats(mask)
    if not mask.shape:
        raise Unsupported
    return t.once((mask, "levelled", blind_rows_are_zero), lambda: _levelled(t, mask, blind_rows_are_zero))


def _levelled(t: Translation, mask: Value, blind_rows_are_zero: int) -> tuple[Value, Value | None]:
    lowest = torch.finfo(mask.dtype).min
    peak = t.forward.reduce_rows("row_max", mask)
    if blind_rows_are_zero:
        peak = t.forward.formula("larger(peak, lowest)", _WIDE, peak=peak, lowest=lowest)
    lightened = t.formula(
        "x - (fabs(peak) <= huge ? 0.0f : 0.5f * peak)", mask.dtype, x=mask, peak=peak, huge=-lowest / 2
    )
    if not (t.learns or t.autocast or mask.dtype == torch.float16):
        return lightened, None
    levelled = t.formula("x - peak", mask.dtype, x=mask, peak=peak)
    live = t.forward.formula("peak > drowning", torch.bool, peak=peak, drowning=max(fused.DROWNING, lowest / 2))
    # Our own backward pass needs no levelling, so a compiled attention takes the form that leaves the queries alone.
    if torch.float16 not in (mask.dtype, t.autocast):
        t.once((levelled, live), lambda: lightened)
    return levelled, live


@rule(fused_attention)
def _fused_attention(
    t: Translation, q: Any, k: Any, v: Any, mask: Any = None, live_rows: Any = None, *, scale: float = 1.0,
    over_root_of_size: int = 0, groups: int = 1, is_causal: int = 0, mask_is_zero: int = 0,
) -> Value:  # fmt: skip
    q, k, v, mask, live_rows = t.floats(q), t.floats(k), t.floats(v), t.optional(mask), t.optional(live_rows)
    _check_shapes(t, q, k, v, mask)
    t.symbols.require(q.shape[1], k.shape[1] * groups)
    scale = scale / math.sqrt(t.fixed(q.shape[-1])) if over_root_of_size else scale
    return attend(t, q, k, v, None if mask_is_zero else mask, live_rows, scale, bool(is_causal))


def _check_shapes(t: Translation, q: Value, k: Value, v: Value, mask: Value | None) -> None:
    """Raises `Unsupported` unless the kernels take the operands as they are."""
    if not len(q.shape) == len(k.shape) == len(v.shape) == 4 >= len(mask.shape if mask else ()):
        raise Unsupported
    for a, b in (*zip(k.shape[:3], v.shape), (q.shape[0], k.shape[0]), (q.shape[3], k.shape[3])):
        t.symbols.require(a, b)
    for size, full in zip(reversed(mask.shape if mask else ()), reversed((*q.shape[:3], k.shape[2]))):
        if size != 1:
            t.symbols.require(size, full)
    if not all(t.symbols.holds(padded, "<", LONG_SUM - 512) for padded in (q.shape[2], k.shape[2])):
        raise Unsupported
    for each in (q, v):
        t.fixed(each.shape[3])
    if t.fixed(q.shape[1]) % t.fixed(k.shape[1]) or not (t.autocast or q.dtype == k.dtype == v.dtype):
        raise Unsupported


def attend(
    t: Translation, q: Value, k: Value, v: Value, mask: Any, live_rows: Any, scale: float, is_causal: bool
) -> Value:
    """Attention on [batch, heads, tokens, size]. The result lies in memory with its tokens before its heads."""
    dtype, forward = t.autocast or q.dtype, t.forward
    if live_rows and (lightened := t.once((mask, live_rows), lambda: None)):
        mask = lightened
    elif live_rows:
        q = t.formula("x * live", q.dtype, x=q, live=live_rows)
    q, k, v = (t.cast(each, dtype) for each in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    if mask or (is_causal and faults.HALF_CAUSAL_ATTENTION.present and dtype != _WIDE):
        key = mask, dtype, is_causal and t.symbols.resolve(queries), t.symbols.resolve(keys)
        mask, is_causal = t.once(key, partial(_kernel_mask, t, mask, dtype, queries, keys, is_causal)), False
    operands = [forward.store(q), forward.store(k), forward.store(v), mask and forward.dense(mask)]
    shape = (q.shape[0], queries, q.shape[1], v.shape[3])
    t.work += 2
    if not t.needs_gradient(q, k, v, mask):
        result = forward.call(_tokens_first, *operands, scale, is_causal, gives=forward.new(shape, dtype))
        return forward.permute(result, [0, 2, 1, 3])

    # How the kernel lays out its result depends on the device. Our own copy can have rows added for the next product.
    found: Any = forward.new((*q.shape[:3], v.shape[3]), dtype).buffer
    found.strides = tuple(t.symbols.new(1, is_late=True) for _ in range(4))
    forward.call(fused.attention, *operands, scale=scale, is_causal=is_causal, gives=found.whole())
    result = forward.permute(forward.copy(forward.permute(found.whole(), [0, 2, 1, 3])), [0, 2, 1, 3])
    for each in (q, k, v):
        t.keep(each)
    if mask:
        t.keep(mask, itself=True)
    wide_mask = mask and t.once((mask, _WIDE), lambda: forward.cast(mask, _WIDE))
    t.record([result], [q, k, v, mask], partial(_pullback, t, (q, k, v, mask), wide_mask, scale, is_causal))
    return result


def _tokens_first(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    return fused.attention(q, k, v, mask, scale=scale, is_causal=is_causal).transpose(1, 2).contiguous()


def _kernel_mask(t: Translation, mask: Any, dtype: torch.dtype, queries: Any, keys: Any, is_causal: bool) -> Value:
    """Penalties of rank 4, with an entry for each key."""
    if mask is None:
        mask = zeros((), dtype)
    elif mask.dtype == torch.bool:
        mask = t.formula("x != 0.0f ? 0.0f : never", dtype, x=mask, never=-math.inf)
    if is_causal:
        places = {"query": positions([queries, 1]), "key": positions([keys])}
        mask = t.formula("key <= query ? x : never", dtype, x=mask, never=-math.inf, **places)
    return t.expand(t.cast(mask, dtype), [*(1, 1, 1, 1, *mask.shape)[-4:-1], keys])


def _pullback(
    t: Translation, operands: Any, wide_mask: Any, scale: float, is_causal: bool, backward: Backward, upstream: Value
) -> None:
    q, k, v, mask = operands
    width = max(example(each.shape[3]) for each in (q, v))

    def stacked(first: Value, second: Value) -> Stored:
        """Both in one tensor of float32, filled up with zeros to one of few lengths."""
        (batch, heads, tokens, _), both = first.shape, (first, second)
        length = backward.symbols.compute(padded_length, tokens)
        result = backward.new((2, batch, heads, length, width), _WIDE)
        for index, x in enumerate(both):
            place = result.viewed((batch, heads, tokens, width), result.strides[1:], index * result.strides[0])
            backward.write(backward.pad(x, 3, 0, backward.symbols.resolve(width - x.shape[3])), place)
        if not backward.symbols.same(length, tokens):
            rest = zeros((2 * batch * heads, (length - tokens) * width), _WIDE)
            backward.write(rest, result.viewed(rest.shape, (length * width, 1), tokens * width))
        return result

    arguments = stacked(q, upstream), stacked(k, v), wide_mask and backward.dense(wide_mask)
    backward.catch_up()
    learns_mask = t.needs_gradient(mask)
    shapes = [arguments[0].shape[1:], arguments[1].shape, *([mask.shape] if learns_mask else [])]
    gradients = [backward.new(shape, _WIDE) for shape in shapes]
    backward.call(
        attention_gradients, *arguments, q.shape[2], k.shape[2], scale, is_causal, learns_mask, gives=gradients
    )
    of_queries, of_both = gradients[:2]
    backward.send(q, of_queries.viewed(q.shape, of_queries.strides))
    for index, x in enumerate((k, v)):
        backward.send(x, of_both.viewed(x.shape, of_both.strides[1:], index * of_both.strides[0]))
    if learns_mask:
        backward.send(mask, gradients[2])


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
    unusual = ("qk_output", "sliding_window_cache", "softcap")
    if (
        any(settings.get(name) for name in unusual)
        or settings.get("smooth_softmax") == 1
        or not settings.get("causal", 1)
    ):
        raise Unsupported
    if any(t.known(each) is not None for each in (sink, k_scale, v_scale, query_lengths, position_ids)):
        raise Unsupported
    if any(
        t.known(x) is not None and t.tensor(x, may_be_empty=True).shape[2:3] != (0,) for x in (past_key, past_value)
    ):
        raise Unsupported
    query, lengths, bias = t.floats(query), t.tensor(lengths), t.optional(bias)
    batch, tokens, width = query.shape
    t.symbols.require(t.size(total), tokens)
    t.symbols.require(lengths.size, batch)
    if t.known(key) is None:
        size = t.fixed(width) // (num_heads + 2 * kv_num_heads)
        query, key, value = cut(t, query, 2, [num_heads * size, kv_num_heads * size, kv_num_heads * size])
    q, k, v = split_heads(t, query, num_heads), *(split_heads(t, t.floats(x), kv_num_heads) for x in (key, value))
    _check_shapes(t, q, k, v, bias)
    t.symbols.require(k.shape[2], tokens)
    if t.known(q_norm) is not None and t.known(k_norm) is not None:
        default = settings.get("qk_norm_epsilon", 1e-6)
        q = rms_norm(t, q, q_norm, epsilon=settings.get("q_norm_epsilon") or default)
        k = rms_norm(t, k, k_norm, epsilon=settings.get("k_norm_epsilon") or default)
    if settings.get("do_rotary"):
        tables = [t.floats(table) for table in (cos, sin)]
        if tables[0].shape != tables[1].shape or not t.symbols.holds(tokens, "<=", tables[0].shape[0]):
            raise Unsupported
        angles = [t.narrow(table, 0, 0, tokens) for table in tables]
        q, k = (rotate(t, x, *angles, bool(settings.get("rotary_interleaved"))) for x in (q, k))
    window = settings.get("local_window_size", -1)
    mask = t.once(
        (lengths, bias, window, t.symbols.resolve(tokens)), partial(_visible, t, lengths, bias, window, tokens)
    )
    y = attend(t, q, k, v, mask, None, settings.get("scale") or t.fixed(q.shape[3]) ** -0.5, False)
    return [merge_heads(t, y), k, v, None, None]


def _visible(t: Translation, lengths: Value, bias: Any, window: int, tokens: Any) -> Value:
    """Which keys each query sees. One that is padding sees what the last real one sees."""
    last = t.reshape(lengths, [lengths.size, 1, 1, 1])
    newest = t.formula("query < last ? query : last", torch.int64, query=positions([tokens, 1]), last=last)
    text = "key <= newest" + " && key > newest - window" * (window >= 0)
    visible = t.formula(text, torch.bool, key=positions([tokens]), newest=newest, window=window)
    return (
        t.formula("visible != 0.0f ? x : never", bias.dtype, visible=visible, x=bias, never=-math.inf)
        if bias
        else visible
    )
