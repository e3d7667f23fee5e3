"""GroupQueryAttention for one new token on mps, as a single launch.

A step returns a new cache and leaves its past alone. Only inside `owning_caches` does it append to the past in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.weak import WeakIdKeyDictionary

from onnx_mps.mps.kernels.decode_attention import LARGEST_HEAD, decode_attention
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.kernels.watching import is_transformed, is_watched

# The tensors of `decode_attention`, from the query to the key's norm. Most may be None.
Operands = tuple[Any, ...]

_SPARE_ROWS = 128
# Inside `owning_caches`: the buffer with spare rows behind each tensor of keys or values that a step has returned.
_buffers: ContextVar[WeakIdKeyDictionary | None] = ContextVar("cache_buffers", default=None)


@contextmanager
def owning_caches() -> Iterator[None]:
    """Let decoding steps append in place to the caches that earlier steps of this `with` block returned.

    It is for a loop that shows its caches to nobody until it ends, as `generate` does. A cache from before the block is
    copied by the first step, and the last one is never written again once the block is left.
    """
    token = _buffers.set(WeakIdKeyDictionary())
    try:
        yield
    finally:
        _buffers.reset(token)


class Settings(NamedTuple):
    heads: int
    kv_heads: int
    total: int
    window: int
    slides: int  # whether a full cache drops its oldest tokens
    rotates: int
    interleaved: int


def decode_step(
    operands: Operands, settings: Settings, factors: tuple[float, ...]
) -> tuple[Tensor, Tensor, Tensor] | None:
    """The result and the next cache, or None for a call that the shader does not serve. See `decode_attention`."""
    query, key, value, past_key, past_value, lengths, *options = operands
    heads, _, total, window, _, _, interleaved = settings
    if _is_recorded(operands) or not _fits(operands, settings):
        return None
    _, _, rows, size = past_key.shape
    rows, factors = max(rows, total), (float(factors[0] or size**-0.5), *factors[1:])
    buffers, capacity, in_place = _buffers.get(), rows, False
    if buffers is not None:
        key_buffer, value_buffer = _take_buffer(buffers, past_key), _take_buffer(buffers, past_value)
        capacity = rows + _SPARE_ROWS
        if key_buffer is not None and value_buffer is not None:
            past_key, past_value, in_place = key_buffer, value_buffer, key_buffer.shape[2] >= rows
            capacity = key_buffer.shape[2] if in_place else capacity
    sizes = (heads, total, capacity, int(in_place), max(window, 0), 1 if interleaved else 0)
    result, keys, values = decode_attention.run(
        (query, key, value, past_key, past_value, lengths, *options, sizes, factors)
    )
    if buffers is None:
        return result, keys, values
    # `narrow` gives the same views at over twice the cost.
    shape, strides = (*keys.shape[:2], rows, size), keys.stride()
    present_key, present_value = keys.as_strided(shape, strides), values.as_strided(shape, strides)
    buffers[present_key], buffers[present_value] = keys, values
    return result, present_key, present_value


def _take_buffer(buffers: WeakIdKeyDictionary, past: Tensor) -> Tensor | None:
    """The buffer whose first rows are `past`. Of two steps that continue one cache, only the first gets it."""
    buffer = buffers.pop(past, None)
    if buffer is None:
        return None
    # An assignment to `.data` keeps a tensor's identity, and gives it other memory or another part of the same.
    is_view = past.untyped_storage() is buffer.untyped_storage() and past.storage_offset() == 0
    return buffer if is_view and past.stride() == buffer.stride() and past.size(0) == buffer.size(0) else None


def _is_recorded(operands: Operands) -> bool:
    """Whether a tracer or autograd records the call. A mode that only observes sees what really runs."""
    if is_watched(operands) and (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or is_transformed()
        or get_proxy_mode() is not None  # make_fx
        or any(type(tensor) not in (Tensor, torch.nn.Parameter) for tensor in operands if tensor is not None)
    ):
        return True
    return wants_gradient(*operands)


def _fits(operands: Operands, settings: Settings) -> bool:
    """Whether the shader can take these operands.

    Metal checks no shape and no type, so whatever is unusual goes to the general operator, which does.
    """
    query, key, value, past_key, past_value, lengths, cos, sin, positions, bias, sinks, query_norm, key_norm = operands
    heads, kv_heads, total, window, slides, rotates, _ = settings
    if past_value is None or past_key.ndim != 4:
        return False
    (batch, past_heads, rows, size), dtype = past_key.shape, query.dtype
    if key is None or value is None:
        tokens_fit = key is value and query.shape == (batch, 1, (heads + 2 * kv_heads) * size)
    else:
        tokens_fit = query.shape == (batch, 1, heads * size) and key.shape == value.shape == (batch, 1, kv_heads * size)
        tokens_fit = tokens_fit and key.dtype == value.dtype == dtype
    if not (
        tokens_fit
        and 1 < total <= rows + 1
        and (not slides or (0 < window <= rows and total <= rows))
        and size % 4 == 0
        and 0 < size <= LARGEST_HEAD
        and heads % kv_heads == 0
        and past_heads == kv_heads
        and past_value.shape == past_key.shape
        and past_key.dtype == past_value.dtype == dtype
        and (lengths.dtype, lengths.numel(), lengths.is_mps) == (torch.int32, batch, True)
    ):
        return False
    if rotates:
        if (
            cos is None
            or sin is None
            or sin.shape != cos.shape
            or not (sin.dtype == cos.dtype in (dtype, torch.float32))
        ):
            return False
        if cos.ndim != 2 or 2 * cos.shape[1] > size or (positions is None and total > cos.shape[0]):
            return False
    if positions is not None and (positions.dtype, positions.numel(), positions.is_mps) != (torch.int64, batch, True):
        return False
    if bias is not None and (bias.ndim != 4 or bias.dtype != dtype or bias.shape[2] != 1 or bias.shape[3] < total):
        return False
    if sinks is not None and (sinks.shape, sinks.dtype) != ((heads,), dtype):
        return False
    return (query_norm is None and key_norm is None) or all(
        norm is not None and (norm.shape, norm.dtype) == ((size,), dtype) for norm in (query_norm, key_norm)
    )
