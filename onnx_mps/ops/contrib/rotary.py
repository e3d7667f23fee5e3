"""Rotary embeddings that look their angles up by position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.kernels.rotary import rotary
from onnx_mps.ops.helpers.shapes import first_shape
from onnx_mps.ops.registry import contrib_op
from onnx_mps.ops.standard.attention import rotary_embedding


def _look_up(position_ids: Tensor, width: int, *caches: Tensor) -> list[Tensor]:
    return [F.embedding(position_ids, cache)[..., : width // 2 or None] for cache in caches]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int, heads: int) -> Tensor:
    width = 2 * cos.shape[-1]
    heads = heads or x.shape[-1] // width
    return rotary_embedding(x, cos, sin, interleaved=interleaved, num_heads=heads, rotary_embedding_dim=width)


def _in_one_launch(
    x: Tensor, position_ids: Tensor, cos: Tensor, sin: Tensor, interleaved: int, heads: int, width: int
) -> Tensor | None:
    """The shader's result, or None for operands that it must not see, since it checks nothing."""
    if not (x.dtype == cos.dtype == sin.dtype and position_ids.dtype == torch.int64 and position_ids.is_mps):
        return None
    if cos.ndim != 2 or cos.shape != sin.shape or x.ndim not in (3, 4):
        return None
    pairs, heads_first = width // 2 or cos.shape[1], x.ndim == 4
    split = x if heads_first else x.unflatten(2, (heads or x.shape[2] // (2 * pairs), -1))
    tokens = x.shape[-2]
    if position_ids.shape not in ((x.shape[0], tokens), (1, tokens)) or pairs > min(cos.shape[1], split.shape[3] // 2):
        return None
    return rotary(split, cos, sin, position_ids, pairs, bool(interleaved), heads_first).view(x.shape)


@contrib_op("RotaryEmbedding", axes="rotary", shapes=first_shape)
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
    """A rotary embedding.

    A lone position is that of the first token. Like onnxruntime's kernel, this leaves `scale` to the caches.
    """
    if position_ids.dim() < 2:
        position_ids = position_ids + torch.arange(input.shape[-2], device=input.device)[None]
    if input.is_mps and input.numel() and not wants_gradient(input, cos_cache, sin_cache):
        turned = _in_one_launch(input, position_ids, cos_cache, sin_cache, interleaved, num_heads, rotary_embedding_dim)
        if turned is not None:
            return turned
    cos, sin = _look_up(position_ids, rotary_embedding_dim, cos_cache, sin_cache)
    return _rotate(input, cos, sin, interleaved, num_heads)


@contrib_op("MRotaryEmbedding", shapes=first_shape)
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
    """A rotary embedding for text, images and video.

    Each token has a time, a row and a column, and each pair of elements turns by one of them.
    """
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
