"""Operators that the rewrites for speed introduce. No file contains them."""

from __future__ import annotations

import math

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ops.registry import op
from onnx_mps.workarounds.attention import attention, level_mask

op("LevelMask", domain="onnx_mps", outputs=2, types=lambda types, _: (types[0], TensorProto.BOOL))(level_mask)


@op("FusedAttention", domain="onnx_mps")
def fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    live_rows: Tensor | None = None,
    *,
    scale: float = 1.0,
    over_root_of_size: int = 0,
    groups: int = 1,
    is_causal: int = 0,
) -> Tensor:
    """`softmax(q @ k.mT * scale + mask) @ v`, with all the broadcasting of that formula.

    Each head of `k` and `v` stands for `groups` consecutive ones.
    """
    if over_root_of_size:
        scale /= math.sqrt(q.shape[-1] or 1)
    if live_rows is not None:
        q = q * live_rows
    if q.dim() == k.dim() == v.dim() == 4:
        batch, heads, queries, _ = q.shape
        keys = k.shape[:3]
        alike = keys[0] == batch and keys[1] * groups == heads and v.shape[:3] == keys
        if alike and (mask is None or _fits(mask, (batch, heads, queries, keys[2]))):
            return attention(q, k, v, mask, scale=scale, is_causal=bool(is_causal))
    if groups > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    return _broadcast_attention(q, k, v, mask, scale, bool(is_causal))


def _fits(mask: Tensor, scores: tuple[int, ...]) -> bool:
    if mask.dim() > len(scores):
        return False
    return all([have == need or have == 1 for have, need in zip(mask.shape[::-1], scores[::-1])])


def _broadcast_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool) -> Tensor:
    """The kernels take exactly two leading axes, of the same sizes in all operands."""
    shapes = [(*q.shape[:-1], 1), (*k.shape[:-2], 1, k.shape[-2]), (*v.shape[:-2], 1, v.shape[-2])]
    *leading, queries, keys = _common_shape(shapes if mask is None else [*shapes, tuple(mask.shape)])

    def spread(x: Tensor, rows: int, columns: int) -> Tensor:
        return x.expand(*leading, rows, columns).reshape(math.prod(leading[:-1]), *leading[-1:] or [1], rows, columns)

    if mask is not None and mask.dim() > 2 and len(leading) > 2:
        mask = spread(mask, *mask.shape[-2:])
    q, k, v = spread(q, queries, q.shape[-1]), spread(k, keys, k.shape[-1]), spread(v, keys, v.shape[-1])
    return attention(q, k, v, mask, scale=scale, is_causal=is_causal).reshape(*leading, queries, v.shape[-1])


def _common_shape(shapes: list[tuple[int, ...]]) -> list[int]:
    """`torch.broadcast_shapes` costs more than a launch. Sizes that disagree fail when they are expanded."""
    common = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                common[axis] = shape[axis]
    return common


@op("NegateFirstHalf", domain="onnx_mps")
def negate_first_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-first, second], -1)


@op("AddProduct", domain="onnx_mps")
def add_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.addcmul(x, a, b)
