"""A decoding step of grouped attention in one launch: rotary embedding, the cache's update and attention itself."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, normals
from onnx_mps.mps.kernels.library import Library, aligned
from onnx_mps.mps.kernels.rotary import rotate

# As in the shader.
LARGEST_HEAD = 256
_LANES, _MOST_GROUPS = 32, 16
_PACKED, _POSITIONS, _BIAS, _SINKS, _NORMS, _IN_PLACE, _WIDE_TABLES, _INTERLEAVED = (1 << bit for bit in range(8))


def _twin(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_keys: Tensor,
    past_values: Tensor,
    lengths: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    sizes: Sequence[int],
    factors: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the next keys and values.

    query, key, value: one token, [batch, 1, heads × size]. Without `key`, `query` holds all three.
    past_keys, past_values: [batch, key heads, rows, size], of which `lengths` (int32) count the rows in use.
    positions: the rows of `cos` and `sin` to rotate by, if not `lengths`.
    sizes: heads, the most tokens of any entry, the rows of the next cache, whether the shader may write that cache
        into the past's own memory, the window (0: none), and whether pairs are interleaved.
    factors: the scale, the soft cap (0: none), and the epsilons of the two norms.
    """
    heads, total, capacity, _, window, interleaved = sizes
    scale, cap, *epsilons = factors
    batch, kv_heads, rows, size = past_keys.shape
    parts = [query] if key is None or value is None else [query, key, value]
    q, k, v = torch.cat(parts, 2).float().view(batch, -1, 1, size).split([heads, kv_heads, kv_heads], 1)
    last = lengths.flatten().clamp(0, total - 1)
    if query_norm is not None and key_norm is not None:
        q, k = (F.rms_norm(x, (size,), w.float(), e) for x, w, e in zip((q, k), (query_norm, key_norm), epsilons))
    if cos is not None and sin is not None:
        at = last.long() if positions is None else positions.flatten()
        turn = [table.index_select(0, at).float()[:, None, None] for table in (cos, sin)]
        q, k = (rotate(x, turn[0], turn[1], interleaved, 2 * cos.shape[1]) for x in (q, k))

    columns, newest = torch.arange(capacity, device=query.device), last[:, None, None, None]

    def extended(past: Tensor, new: Tensor) -> Tensor:
        behind = torch.where(columns[:, None] == newest, new.to(past.dtype), 0)
        return torch.where(columns[:, None] < newest, F.pad(past, (0, 0, 0, capacity - rows)), behind)

    keys, values = extended(past_keys, k), extended(past_values, v)
    scores = (q.reshape(batch, kv_heads, -1, size) @ keys[:, :, :total].float().mT).view(batch, heads, 1, total) * scale
    scores = (scores / cap).tanh() * cap if cap > 0 else scores
    scores = scores if bias is None else scores + bias[..., :total]
    hidden = (columns[:total] > newest) | (columns[:total] <= newest - (window or total))
    # Without sinks, the lowest number gives a row that sees nothing a key to weigh, whose value is zero.
    sink = scores.new_full((heads,), torch.finfo(torch.float32).min) if sinks is None else sinks.float()
    logits = torch.cat([scores.masked_fill(hidden, -torch.inf), sink.view(heads, 1, 1).expand(batch, -1, -1, -1)], 3)
    weights = logits.softmax(3)[..., :-1].reshape(batch, kv_heads, -1, total)
    return (weights @ values[:, :, :total].float()).view(batch, 1, -1).to(query.dtype), keys, values


def _launch(
    library: Library,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_keys: Tensor,
    past_values: Tensor,
    lengths: Tensor,
    cos: Tensor | None,
    sin: Tensor | None,
    positions: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    sizes: Sequence[int],
    factors: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    heads, total, capacity, in_place, window, interleaved = sizes
    batch, kv_heads, rows, size = past_keys.shape
    flags, table_rows, pairs = in_place * _IN_PLACE | interleaved * _INTERLEAVED, 0, 0
    bias_strides: tuple[int, ...] = (0, 0)
    if in_place:
        # Metal forbids binding a buffer that is written to a second argument.
        keys, values, past_keys, past_values = past_keys, past_values, query, query
    else:
        keys, values = (query.new_empty((batch, kv_heads, capacity, size)) for _ in range(2))
        past_keys, past_values = aligned(past_keys), aligned(past_values)
    # Metal binds no None, so any tensor stands in for what is absent.
    if key is None:
        flags, key, value = flags | _PACKED, query, query
    if cos is None:
        cos = sin = query
    else:
        (table_rows, pairs), flags = cos.shape, flags | (cos.dtype == torch.float32) * _WIDE_TABLES
    if bias is not None:
        bias_strides, flags = bias.expand(batch, heads, -1, -1).stride()[:2], flags | _BIAS
    flags |= (positions is not None) * _POSITIONS | (sinks is not None) * _SINKS | (key_norm is not None) * _NORMS
    groups = min(-(-total // _LANES), _MOST_GROUPS, library.max_threads("decode_attention") // _LANES)
    out = query.new_empty((batch, 1, heads * size))
    library.decode_attention(
        out, keys, values, query, key, value, past_keys, past_values, lengths, cos, sin,
        lengths if positions is None else positions,
        query if bias is None else bias,
        query if sinks is None else sinks,
        query if query_norm is None else query_norm,
        query if key_norm is None else key_norm,
        (flags, heads, kv_heads, size, total, rows, capacity, window, pairs, table_rows, groups, *bias_strides),
        factors,
        threads=(heads * groups * _LANES, batch),
        group_size=(groups * _LANES, 1),
    )  # fmt: skip
    return out, keys, values


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    def normal(*shapes: tuple[int, ...]) -> list[Tensor]:
        return normals(dtype, generator, *shapes)

    def tables(rows: int, pairs: int, table_dtype: torch.dtype) -> list[Tensor]:
        angles = torch.randn((rows, pairs), generator=generator)
        return [angles.cos().to(table_dtype), angles.sin().to(table_dtype)]

    def lengths(*counts: int) -> Tensor:
        return torch.tensor(counts, dtype=torch.int32)

    # Packed, with entries of three lengths.
    tensors = [*normal((3, 1, 8 * 40)), None, None, *normal(*[(3, 2, 39, 40)] * 2), lengths(39, 0, 7)]
    yield *tensors, *tables(40, 20, dtype), *[None] * 5, [4, 40, 48, 0, 0, 0], [0.16, 0.0, 0.0, 0.0]

    # Every option, and more keys than threads.
    tensors = [*normal((1, 1, 16), (1, 1, 8), (1, 1, 8), *[(1, 1, 600, 8)] * 2), lengths(580)]
    options = [*tables(5, 2, torch.float32), torch.tensor([[3]]), *normal((1, 2, 1, 590), (2,), (8,), (8,))]
    yield *tensors, *options, [2, 590, 600, 0, 550, 1], [0.35, 3.0, 1e-6, 0.1]

    # In place, with rows of one entry that are no longer in use.
    query, *past = normal((2, 1, 3 * LARGEST_HEAD), *[(2, 1, 5, LARGEST_HEAD)] * 2)
    tensors = [query, None, None, *(F.pad(cache, (0, 0, 0, 3)) for cache in past), lengths(5, 1)]
    yield *tensors, *[None] * 7, [1, 6, 8, 1, 0, 0], [0.06, 0.0, 0.0, 0.0]


decode_attention = built_in_kernel("decode_attention", _launch, _twin, _probe)
