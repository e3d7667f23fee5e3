"""Rotary embeddings that look their angles up by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ops.contrib.domain import contrib_op
from onnx_mps.ops.standard.attention import rotary_embedding


def _look_up(position_ids: Tensor, width: int, *caches: Tensor) -> list[Tensor]:
    return [F.embedding(position_ids, cache)[..., : width // 2 or None] for cache in caches]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int, heads: int) -> Tensor:
    width = 2 * cos.shape[-1]
    heads = heads or x.shape[-1] // width
    return rotary_embedding(x, cos, sin, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width)


@contrib_op("RotaryEmbedding")
def rotary_embedding_by_position(
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    interleaved: int = 0,
    is_packed_batching: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """A lone position is that of the first token. Like onnxruntime's kernel, this leaves `scale` to the caches."""
    if position_ids.dim() < 2:
        position_ids = position_ids + torch.arange(input.shape[-2], device=input.device)[None]
    cos, sin = _look_up(position_ids, rotary_embedding_dim, cos_cache, sin_cache)
    return _rotate(input, cos, sin, interleaved, num_heads)


@contrib_op("MRotaryEmbedding")
def multimodal_rotary_embedding(
    input: Tensor,
    position_ids: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    *,
    mrope_section: Sequence[int],
    interleaved: int = 0,
    is_packed_batching: Literal[0] = 0,
    mrope_layout: Literal[0, 1] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Tensor:
    """Each token has a time, a row and a column, and each pair of elements turns by one of them."""
    time, rows, columns = mrope_section
    pairs = torch.arange(time + rows + columns, device=input.device)
    if mrope_layout:
        by_row, by_column = ((pairs % 3 == turn) & (pairs < 3 * count) for turn, count in ((1, rows), (2, columns)))
    else:
        by_row, by_column = pairs >= time, pairs >= time + rows
    cos, sin = (
        torch.where(by_column, found[2], torch.where(by_row, found[1], found[0])) * scale
        for found in _look_up(position_ids, rotary_embedding_dim, cos_cache, sin_cache)
    )
    return _rotate(input, cos, sin, interleaved, num_heads)
