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

from onnx_mps.compiler.rules import elementwise
from onnx_mps.compiler.rules.counting import hides_future
from onnx_mps.compiler.rules.normalization import softmax
from onnx_mps.compiler.rules.products import multiply_batches
from onnx_mps.compiler.schedule import Call
from onnx_mps.compiler.symbols import Unsupported, example
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Called, Formula, Opaque, Stored, Value, positions, zeros
from onnx_mps.mps.kernels.attention_gradients import attention_gradients, padded_length
from onnx_mps.mps.workarounds import attention as fused
from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.matmul import LONG_SUM
from onnx_mps.ops.internal.fused import fused_attention, reshaped_attention
from onnx_mps.ops.internal.layers import swap_axes
from onnx_mps.ops.standard.shape import transpose

_WIDE = torch.float32
_TOKENS_FIRST = [0, 2, 1, 3]
# With up to this many keys, weighing the values again costs little beside the layer's other products.
_FEW_KEYS = 256


@rule(fused.level_mask)
def level_mask(t: Translation, mask: Any, *, blind_rows_are_zero: int = 0) -> tuple[Value, Value | None]:
    mask = t.floats(mask)
    if not mask.shape:
        raise Unsupported
    return t.once((mask, "levelled", blind_rows_are_zero), lambda: _levelled(t, mask, blind_rows_are_zero))


def _levelled(t: Translation, mask: Value, blind_rows_are_zero: int) -> tuple[Value, Value | None]:
    lowest = torch.finfo(mask.dtype).min
    peak = t.forward.reduce("row_max", mask)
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
def fuse_attention(
    t: Translation, q: Any, k: Any, v: Any, mask: Any = None, live_rows: Any = None, *, scale: float = 1.0,
    over_root_of_size: int = 0, groups: int = 1, is_causal: int = 0, mask_is_zero: int = 0, dropout: float = 0.0,
    drops: int = 0,
) -> Value:  # fmt: skip
    q, k, v, mask, live_rows = t.floats(q), t.floats(k), t.floats(v), t.optional(mask), t.optional(live_rows)
    # Some models keep the batch and the heads in one axis.
    if is_flat := len(q.shape) == len(k.shape) == len(v.shape) == 3:
        q, k, v = (t.reshape(x, [x.shape[0], 1, *x.shape[1:]]) for x in (q, k, v))
        mask, live_rows = (x and _with_one_head(t, x) for x in (mask, live_rows))
    check_shapes(t, q, k, v, mask)
    t.symbols.require(q.shape[1], k.shape[1] * groups)
    scale = scale / math.sqrt(t.fixed(q.shape[-1])) if over_root_of_size else scale
    mask, rate = None if mask_is_zero else mask, dropout if drops else 0.0
    y = attend(t, q, k, v, mask, live_rows, scale, bool(is_causal), rate)
    return t.reshape(y, [y.shape[0], *y.shape[2:]]) if is_flat else y


def _with_one_head(t: Translation, x: Value) -> Value:
    if len(x.shape) > 3:
        raise Unsupported
    return t.reshape(x, [x.shape[0], 1, *x.shape[1:]]) if len(x.shape) == 3 else x


def check_shapes(t: Translation, q: Value, k: Value, v: Value, mask: Value | None) -> None:
    """Raise `Unsupported` unless the attention kernels take the operands as they are."""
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
    t: Translation,
    q: Value,
    k: Value,
    v: Value,
    mask: Any,
    live_rows: Any,
    scale: float,
    is_causal: bool,
    rate: float = 0.0,
) -> Value:
    """Attention on [batch, heads, tokens, size]."""
    dtype, forward, sees_no_future = t.autocast or q.dtype, t.forward, is_causal
    if live_rows and not rate and (lightened := t.once((mask, live_rows), lambda: None)):
        mask = lightened
    elif live_rows:
        q = t.formula("x * live", q.dtype, x=q, live=live_rows)
    q, k, v = (t.cast(each, dtype) for each in (q, k, v))
    queries, keys = q.shape[2], k.shape[2]
    if mask or (is_causal and (rate or (faults.HALF_CAUSAL_ATTENTION.present and dtype != _WIDE))):
        key = mask, dtype, is_causal and t.symbols.resolve(queries), t.symbols.resolve(keys)
        mask, is_causal = t.once(key, partial(_kernel_mask, t, mask, dtype, queries, keys, is_causal)), False
    if rate:
        return _attend_with_dropout(t, q, k, v, mask, scale, rate)
    operands = [forward.store(x) for x in (q, k, v)]
    operands.append(mask and t.once((mask, "stored"), partial(_stored, t, mask)))
    t.work += 2
    if t.needs_gradient(q, k, v, mask):
        sees_no_future = sees_no_future or bool(mask and hides_future(t.symbols, mask))
        return _LearningAttention(t, (q, k, v, mask), scale, sees_no_future).translate(operands)
    order, shape = _order_of_reader(t), (*q.shape[:3], v.shape[3])
    result = forward.new([shape[axis] for axis in order], dtype)
    forward.call(attend_in_order, *operands, scale, is_causal, order, gives=result)
    return forward.permute(result, [order.index(axis) for axis in range(4)])


def _attend_with_dropout(t: Translation, q: Value, k: Value, v: Value, mask: Any, scale: float, rate: float) -> Value:
    """Attention with dropout, as products and formulas, since no fused kernel takes dropout.

    Of all that has tokens × tokens elements, only the mask of what was dropped is saved.
    """
    if not rate < 1:
        raise Unsupported
    (batch, heads, queries, size), (_, key_heads, keys, _), dtype = q.shape, k.shape, q.dtype
    rows, columns = (t.symbols.compute(padded_length, tokens) for tokens in (queries, keys))
    q, k, v = (t.pad(x, 2, 0, length - x.shape[2]) for x, length in ((q, rows), (k, columns), (v, columns)))
    for each in (q, k, v):
        t.forward.store(each)
    grouped = batch, key_heads, example(heads) // example(key_heads) * rows
    scores = multiply_batches(t, t.reshape(q, (*grouped, size)), t.permute(k, [0, 1, 3, 2]))
    scores = t.narrow(t.narrow(t.reshape(scores, (batch, heads, rows, columns)), 2, 0, queries), 3, 0, keys)
    scores = t.formula("x * scale + mask", _WIDE, x=scores, scale=scale, mask=mask or 0.0)
    weights = softmax(t, scores, dtype, blind_rows_are_zero=True)
    weights = t.pad(t.pad(elementwise.dropout(t, weights, rate), 3, 0, columns - keys), 2, 0, rows - queries)
    result = multiply_batches(t, t.reshape(weights, (*grouped, columns)), v)
    return t.narrow(t.reshape(result, (batch, heads, rows, v.shape[3])), 2, 0, queries)


def _order_of_reader(t: Translation) -> list[int]:
    """The order of axes that the result is about to be put in. Usually the tokens come before the heads."""
    order = [0, 1, 2, 3] if t.node.function in (fused_attention, reshaped_attention) else [*_TOKENS_FIRST]
    for reader in t.node.users:
        if reader.function is swap_axes:
            first, second = reader.keywords["first"], reader.keywords["second"]
            order[first], order[second] = order[second], order[first]
        elif reader.function is transpose and sorted(reader.keywords.get("perm") or ()) == sorted(order):
            order = list(reader.keywords["perm"])
    return order


def attend_in_order(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, scale: float, is_causal: bool, order: list[int]
) -> Tensor:
    """Attention whose result is contiguous with its axes in this order.

    How the kernel lays out its result depends on the device, and so does whether this takes a copy.
    """
    return fused.call_kernel(q, k, v, mask, scale, is_causal).permute(order).contiguous()


def _kernel_mask(t: Translation, mask: Any, dtype: torch.dtype, queries: Any, keys: Any, is_causal: bool) -> Value:
    """The mask as the kernel takes it: penalties of rank 4, with an entry for each key."""
    if mask is None:
        mask = zeros((), dtype)
    elif mask.dtype == torch.bool:
        mask = t.formula("x != 0.0f ? 0.0f : never", dtype, x=mask, never=-math.inf)
    if is_causal:
        places = {"query": positions([queries, 1]), "key": positions([keys])}
        mask = t.formula("key <= query ? x : never", dtype, x=mask, never=-math.inf, **places)
    return t.expand(t.cast(mask, dtype), [*(1, 1, 1, 1, *mask.shape)[-4:-1], keys])


def _stored(t: Translation, mask: Value) -> Any:
    """The mask in memory. A single row gets strides of 0, or a kernel that wants aligned rows would copy it."""
    x = t.forward.dense(mask)
    if x.shape[:3] != (1, 1, 1):
        return x
    return t.forward.call(Tensor.as_strided, x, x.shape, (0, 0, 0, 1), gives=Opaque())


class _LearningAttention:
    """An attention whose operands need gradients. If it is causal and has a mask, the mask says so too."""

    def __init__(self, t: Translation, operands: tuple[Any, ...], scale: float, is_causal: bool) -> None:
        self.t, self.operands, self.scale, self.is_causal = t, operands, scale, is_causal
        q, _, v, mask = operands
        self.shape = q.shape[0], q.shape[2], q.shape[1], v.shape[3]
        self.wide_mask = mask and t.once((mask, _WIDE), lambda: t.forward.cast(mask, _WIDE))
        self.gradient_calls: dict[Backward, Call] = {}

    def translate(self, stored: list[Any]) -> Value:
        t, forward, (q, k, v, mask) = self.t, self.t.forward, self.operands
        found: Any = forward.new((*q.shape[:3], v.shape[3]), q.dtype).buffer
        found.strides = tuple(t.symbols.new(1, is_late=True) for _ in range(4))
        forward.call(fused.call_kernel, *stored, self.scale, self.is_causal and not mask, gives=found.whole())
        # Our own copy of the result can have rows added for the next product.
        copy: Any = forward.copy(forward.permute(found.whole(), _TOKENS_FIRST))
        if example(k.shape[2]) <= _FEW_KEYS:
            again = Called(self.shape, q.dtype, self._result_again, [x for x in self.operands if x])
            copy.buffer.recipe = Formula(self.shape, q.dtype, "x", {"x": again})
        for each in (q, k, v):
            t.keep(each)
        if mask:
            t.keep(mask, itself=True)
        result = forward.permute(copy, _TOKENS_FIRST)
        t.record([result], self.operands, self._pullback)
        return result

    def _result_again(self, backward: Backward) -> Any:
        """The result, for the gradient of the next layer's weight. Usually it is a by-product of our own gradients."""
        if (call := self.gradient_calls.get(backward)) is None:
            arguments = *self.operands[:3], self.operands[3] and backward.dense(self.operands[3]), self.scale
            result = backward.new(self.shape, self.operands[0].dtype)
            is_causal = self.is_causal and not self.operands[3]
            return backward.call(attend_in_order, *arguments, is_causal, _TOKENS_FIRST, gives=result)
        result = backward.new(call.arguments[0].shape[1:], _WIDE)
        call.keywords, call.results = {"gives_result": True}, [*call.results, result.buffer]  # type: ignore[misc,list-item]
        return result.viewed(self.shape, [result.strides[axis] for axis in _TOKENS_FIRST])

    def _pullback(self, backward: Backward, upstream: Value) -> None:
        q, k, v, mask = self.operands
        width, learns_mask = max(example(each.shape[3]) for each in (q, v)), self.t.needs_gradient(mask)
        pairs = _stacked(backward, q, upstream, width), _stacked(backward, k, v, width)
        arguments = *pairs, self.wide_mask and backward.dense(self.wide_mask), q.shape[2], k.shape[2]
        shapes = [pairs[0].shape[1:], pairs[1].shape, *([mask.shape] if learns_mask else [])]
        gradients = [backward.new(shape, _WIDE) for shape in shapes]
        backward.call(attention_gradients, *arguments, self.scale, self.is_causal, learns_mask, gives=gradients)
        self.gradient_calls[backward] = backward.steps[-1]  # type: ignore[assignment]
        of_queries, of_both = gradients[:2]
        backward.send(q, of_queries.viewed(q.shape, of_queries.strides))
        for index, x in enumerate((k, v)):
            backward.send(x, of_both.viewed(x.shape, of_both.strides[1:], index * of_both.strides[0]))
        if learns_mask:
            backward.send(mask, gradients[2])


def _stacked(backward: Backward, first: Value, second: Value, width: int) -> Stored:
    """Both in one tensor of float32, filled up with zeros to one of few lengths."""
    batch, heads, tokens, _ = first.shape
    length = backward.symbols.compute(padded_length, tokens)
    result = backward.new((2, batch, heads, length, width), _WIDE)
    for index, x in enumerate((first, second)):
        place = result.viewed((batch, heads, tokens, width), result.strides[1:], index * result.strides[0])
        backward.write(backward.pad(x, 3, 0, backward.symbols.resolve(width - x.shape[3])), place)
    if not backward.symbols.same(length, tokens):
        rest = zeros((2 * batch * heads, (length - tokens) * width), _WIDE)
        backward.write(rest, result.viewed(rest.shape, (length * width, 1), tokens * width))
    return result
