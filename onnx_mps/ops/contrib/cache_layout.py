"""Where a GroupQueryAttention call finds its keys, and which of them each query sees.

Every batch entry has its own length, which is only ever read on the device.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from onnx_mps.ops.standard.binary import where
from onnx_mps.ops.standard.integer_codes import round_to_codes


class TokenCounts(NamedTuple):
    queries: int
    new_keys: int
    capacity: int
    total: int


class CacheRows(NamedTuple):
    """Which rows of keys and values a call reads and keeps, and the mask over them.

    Rows index the new tokens, one row of zeros, and the past, laid end to end. First axes are the batch, or 1.

    present_rows: what the next cache holds.
    attended_rows: what attention reads, if not the start of that cache.
    keys: the position of each key that attention reads.
    positions: that of each query.
    mask: [batch, 1, queries, keys].
    rotation: the cosines and sines for the queries, once they have been looked up.
    """

    sizes: TokenCounts
    present_rows: Tensor
    attended_rows: Tensor | None
    keys: Tensor
    positions: Tensor
    mask: Tensor
    rotation: tuple[Tensor, Tensor] | None = None


def lay_out(
    sizes: TokenCounts, seqlens_k: Tensor, query_seqlens: Tensor | None, causal: int, window: int, sliding: int
) -> CacheRows:
    length, device = sizes.queries, seqlens_k.device
    last = seqlens_k.reshape(-1, 1)
    valid = None if query_seqlens is None else query_seqlens.reshape(-1, 1)
    if valid is not None:
        before = last + 1 - valid
    elif length == 1:
        before = last
    else:
        before = (last + (1 - length)).clamp(min=0)
    positions = before if length == 1 else before + torch.arange(length, device=device)
    # A padding query sees what the last real one sees.
    newest = last if not causal or length == 1 else positions.minimum(last)
    if valid is not None:
        positions = positions.minimum(last)
    if sizes.new_keys == 0:
        # The layer reads another layer's cache, which holds the new tokens already.
        before, valid = last + 1, None

    def rows(wanted: Tensor, past_start: Tensor | int = 0) -> Tensor:
        offsets, zeros = wanted - before, sizes.new_keys
        new = offsets.clamp(max=zeros) if valid is None else offsets.masked_fill(offsets >= valid, zeros)
        return where(offsets < 0, wanted + (zeros + 1 - past_start), new)

    if sliding:
        start, next_start = (_first_resident(tokens, sizes.capacity, window) for tokens in (before, last + 1))
        slots = torch.arange(sizes.capacity + length, device=device)
        keys = start + slots
        present_rows, attended_rows = rows(next_start + slots[: sizes.capacity], start), rows(keys, start)
    else:
        slots = torch.arange(max(sizes.capacity, sizes.total), device=device)[None]
        keys, present_rows, attended_rows = slots[:, : sizes.total], rows(slots), None
    return CacheRows(sizes, present_rows, attended_rows, keys, positions, _visible(keys, newest, window))


def _first_resident(tokens: Tensor, capacity: int, window: int) -> Tensor:
    """The position in row 0 of a sliding-window cache, which evicts whole strides once it is full."""
    if not 0 < window <= capacity:
        raise ValueError(f"a cache of {capacity} rows cannot hold a sliding window of {window}")
    stride = capacity - window + 1
    return (tokens - window).clamp(min=0) // stride * stride


def _visible(keys: Tensor, newest: Tensor, window: int) -> Tensor:
    keys, newest = keys[:, None, None, :], newest[:, None, :, None]
    return (keys <= newest) & (keys > newest - window) if window >= 0 else keys <= newest


def update_cache(
    layout: CacheRows, k: Tensor, v: Tensor, past_key: Tensor | None, past_value: Tensor | None
) -> tuple[list[Tensor], list[Tensor]]:
    """The keys and values to attend to, and the next cache.

    Unused rows come out as zeros, so whatever a preallocated cache holds there, NaN included, is never read.
    """
    zeros = k.new_zeros(*k.shape[:2], 1, k.shape[3])
    sources = [
        torch.cat([new, zeros] if past is None else [new, zeros, past.to(new.dtype)], 2)
        for new, past in ((k, past_key), (v, past_value))
    ]

    def read(rows: Tensor) -> list[Tensor]:
        index = rows[:, None, :, None].expand(-1, k.shape[1], -1, k.shape[3])
        return [source.gather(2, index) for source in sources]

    present = read(layout.present_rows)
    if layout.attended_rows is not None:
        return read(layout.attended_rows), present
    return [cache[:, :, : layout.sizes.total] for cache in present], present


def update_quantized_cache(
    layout: CacheRows, k: Tensor, v: Tensor, past_key: Tensor | None, past_value: Tensor | None, *scales: Tensor
) -> tuple[list[Tensor], list[Tensor]]:
    """Write new keys and values into an int8 cache. Their scales are each one number, or one for every channel."""
    sizes = [scale.detach().float().reshape(k.shape[1] if scale.numel() > 1 else 1, 1, -1) for scale in scales]
    zero = k.new_zeros((), dtype=torch.int8)
    key_codes, value_codes = (round_to_codes(new / size, zero) for new, size in zip((k, v), sizes))
    attended, present = update_cache(layout, key_codes, value_codes, past_key, past_value)
    return [(codes * size).to(k.dtype) for codes, size in zip(attended, sizes)], [c.to(torch.int8) for c in present]
