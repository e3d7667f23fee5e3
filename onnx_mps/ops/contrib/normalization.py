"""Normalisations fused with the sum or the embeddings before them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes
from onnx_mps.ir.graph import Node
from onnx_mps.ir.sizes import broadcast_shapes
from onnx_mps.ops.helpers.shapes import always, first_shape, like
from onnx_mps.ops.registry import contrib_op, with_attributes_of
from onnx_mps.ops.standard.integer_codes import real_values
from onnx_mps.ops.standard.normalization import (
    EPSILON,
    group_normalization,
    layer_normalization,
    rms_normalization,
    widen,
)

BERT_EPSILON = 9.999999960041972e-13


def _inverse_rms(x: Tensor, axes: Sequence[int], epsilon: float) -> Tensor:
    return (widen(x).square().mean(tuple(axes), keepdim=True) + epsilon).rsqrt()


@contrib_op(
    "SimplifiedLayerNormalization",
    domain="",
    outputs=2,
    weights=("scale",),
    types=lambda types, attributes: [types[1], TensorProto.FLOAT],
    ranks=like(0, 0),
    axes="trailing",
    shapes=first_shape,
)
def simplified_layer_normalization(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = EPSILON,
    stash_type: int = 1,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor, ...]:
    """RMSNorm under onnxruntime's own name, which files put in the standard domain."""
    y = rms_normalization(x, scale, axis=axis, epsilon=epsilon)
    return (y, _inverse_rms(x, range(axis % x.dim(), x.dim()), epsilon).float()) if True in wanted[1:] else (y,)


def _skip_sum(x: Tensor, skip: Tensor, bias: Tensor | None) -> Tensor:
    return x + skip if bias is None else x + skip + bias


def _skip_norm_shapes(node: Node, x: Shape, skip: Shape, *_: Any) -> Shapes:
    return [broadcast_shapes(x, skip), None, None, broadcast_shapes(x, skip)]


_SKIP_NORM: dict[str, Any] = {
    "outputs": 4,
    "types": lambda types, attributes: [types[0], TensorProto.FLOAT, TensorProto.FLOAT, types[0]],
    "ranks": like(0, 0, 0, 0),
    "axes": "rows",
    "operands": ("input", "skip"),
    "shapes": _skip_norm_shapes,
}


@contrib_op("SkipLayerNormalization", weights=("gamma", "beta", "bias"), **_SKIP_NORM)
def skip_layer_normalization(
    input: Tensor,
    skip: Tensor,
    gamma: Tensor,
    beta: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor | None, ...]:
    total = _skip_sum(input, skip, bias)
    y, *statistics = layer_normalization(total, gamma, beta, epsilon=epsilon, wanted=wanted[:3])
    return y, *(statistics or (None, None)), total


@contrib_op("SkipSimplifiedLayerNormalization", weights=("gamma", "bias"), **_SKIP_NORM)
def skip_simplified_layer_normalization(
    input: Tensor,
    skip: Tensor,
    gamma: Tensor,
    bias: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
    wanted: tuple[bool, ...] = (True,),
) -> tuple[Tensor | None, ...]:
    total = _skip_sum(input, skip, bias)
    y = rms_normalization(total, gamma, epsilon=epsilon)
    if True not in wanted[1:3]:
        return y, None, None, total
    inverse = _inverse_rms(total, [-1], epsilon).float()
    return y, torch.zeros_like(inverse), inverse, total


@contrib_op(
    "TokenCounts",
    domain="onnx_mps",
    types=always(TensorProto.INT32),
    ranks=always(1),
    axes="batched",
    operands=("input_ids", "mask"),
    shapes=lambda node, ids, *_: [ids[:1]],
)
def token_counts(input_ids: Tensor, mask: Tensor | None = None) -> Tensor:
    if mask is None:
        return input_ids.new_zeros(input_ids.shape[0], dtype=torch.int32)
    return (mask == 1).sum(1, dtype=torch.int32)


def _embedding_shapes(node: Node, ids: Shape, segments: Any, words: Shape, *_: Any) -> Shapes:
    return [(*ids, words[1]), ids[:1], (*ids, words[1])]


@contrib_op(
    "EmbedLayerNormalization",
    outputs=3,
    weights=("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"),
    types=lambda types, attributes: [types[2], TensorProto.INT32, types[2]],
    ranks=always(3, 1, 3),
    axes="batched",
    operands=("input_ids", "segment_ids", "mask"),
    shared={"position_ids": 2},
    shapes=_embedding_shapes,
)
def embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    word_embedding: Tensor,
    position_embedding: Tensor,
    segment_embedding: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    epsilon: float = BERT_EPSILON,
    mask_index_type: int = 1,
    wanted: tuple[bool, ...] = (True, True),
) -> tuple[Tensor | None, ...]:
    if position_ids is None:
        position_ids = torch.arange(input_ids.shape[1], device=input_ids.device)
    total = F.embedding(input_ids, word_embedding) + F.embedding(position_ids, position_embedding)
    if segment_ids is not None and segment_embedding is not None:
        total = total + F.embedding(segment_ids, segment_embedding)
    counts = token_counts(input_ids, mask) if True in wanted[1:2] else None
    return layer_normalization(total, gamma, beta, epsilon=epsilon)[0], counts, total


@contrib_op(
    "QEmbedLayerNormalization",
    outputs=2,
    types=always(TensorProto.FLOAT, TensorProto.INT32),
    ranks=always(3, 1),
    quantized=True,
    axes="batched",
    operands=("input_ids", "segment_ids", "mask"),
    shapes=_embedding_shapes,
)
def quantized_embed_layer_normalization(
    input_ids: Tensor,
    segment_ids: Tensor | None,
    words: Tensor,
    positions: Tensor,
    segments: Tensor | None,
    gamma: Tensor,
    beta: Tensor,
    mask: Tensor | None,
    word_scale: Tensor,
    position_scale: Tensor,
    segment_scale: Tensor | None,
    gamma_scale: Tensor,
    beta_scale: Tensor,
    word_zero_point: Tensor,
    position_zero_point: Tensor,
    segment_zero_point: Tensor | None,
    gamma_zero_point: Tensor,
    beta_zero_point: Tensor,
    *,
    epsilon: float = BERT_EPSILON,
) -> tuple[Tensor, Tensor]:
    total = real_values(F.embedding(input_ids, words), word_scale, word_zero_point)
    total = total + real_values(positions.narrow(0, 0, input_ids.shape[1]), position_scale, position_zero_point)
    if segment_ids is not None and segments is not None and segment_scale is not None:
        total = total + real_values(F.embedding(segment_ids, segments), segment_scale, segment_zero_point)
    gamma, beta = real_values(gamma, gamma_scale, gamma_zero_point), real_values(beta, beta_scale, beta_zero_point)
    y = layer_normalization(total, gamma, beta, epsilon=epsilon)[0]
    return y.to(word_scale.dtype), token_counts(input_ids, mask)


@contrib_op("GroupNorm", weights=("gamma", "beta"), axes="batched", shapes=first_shape)
def group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = EPSILON,
) -> Tensor:
    y = group_normalization(x.movedim(-1, 1) if channels_last else x, gamma, beta, num_groups=groups, epsilon=epsilon)
    if activation:
        y = F.silu(y)
    return y.movedim(1, -1) if channels_last else y


@contrib_op(
    "SkipGroupNorm",
    outputs=2,
    weights=("gamma", "beta", "bias"),
    ranks=like(0, 0),
    axes="batched",
    operands=("x", "skip"),
    shapes=first_shape,
)
@with_attributes_of(group_norm)
def skip_group_norm(
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    skip: Tensor,
    bias: Tensor | None = None,
    *,
    channels_last: int = 1,
    **attributes: Any,
) -> tuple[Tensor, Tensor]:
    if skip.dim() == 2:
        skip = skip[:, None, None, :] if channels_last else skip[:, :, None, None]
    total = _skip_sum(x, skip, bias if bias is None or channels_last else bias[:, None, None])
    return group_norm(total, gamma, beta, channels_last=channels_last, **attributes), total
