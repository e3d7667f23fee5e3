"""Operators that the rewrites for speed introduce. No file contains them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.mps.workarounds.attention import attention, level_mask
from onnx_mps.mps.workarounds.matmul import matmul
from onnx_mps.ops.helpers.shapes import first_shape
from onnx_mps.ops.registry import Ints, op
from onnx_mps.ops.standard.binary import where
from onnx_mps.ops.standard.shape import reshape

Shape = tuple[int, ...]

op(
    "LevelMask",
    domain="onnx_mps",
    outputs=2,
    types=lambda types, _: (types[0], TensorProto.BOOL),
    ranks=lambda ranks, _: [ranks[0]] * 2,
)(level_mask)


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
    mask_is_zero: int = 0,
    dropout: float = 0.0,
    drops: int = 0,
) -> Tensor:
    """`softmax(q @ k.mT * scale + mask) @ v`, with all the broadcasting of that formula.

    Each head of `k` and `v` stands for `groups` consecutive ones. With `mask_is_zero` only its shape counts.
    `dropout` and `drops` are the rate and the mode of a Dropout on the weights.
    """
    rate = dropout if drops else 0.0
    if over_root_of_size:
        scale /= math.sqrt(q.shape[-1] or 1)
    if live_rows is not None:
        q = q * live_rows
    if _is_plain(q.shape, k.shape, v.shape, () if mask is None else mask.shape, groups):
        return attention(
            q, k, v, None if mask_is_zero else mask, scale=scale, is_causal=bool(is_causal), dropout_p=rate
        )
    if groups > 1:
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    return _broadcast_attention(q, k, v, mask, scale, bool(is_causal), rate)


def _is_plain(q: Shape, k: Shape, v: Shape, mask: Shape, groups: int) -> bool:
    """Whether the kernels take operands of these shapes as they are."""
    if not len(q) == len(k) == len(v) == 4 >= len(mask):
        return False
    if not (q[0] == k[0] == v[0] and q[1] == k[1] * groups and k[1] == v[1] and k[2] == v[2]):
        return False
    batch, heads, queries, keys = (1, 1, 1, 1, *mask)[-4:]
    return batch in (q[0], 1) and heads in (1, q[1]) and queries in (q[2], 1) and keys in (k[2], 1)


def _broadcast_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, is_causal: bool, rate: float
) -> Tensor:
    """Attention on operands whose leading axes broadcast.

    The kernels take exactly two leading axes, of the same sizes in all operands.
    """
    shapes = [(*q.shape[:-1], 1), (*k.shape[:-2], 1, k.shape[-2]), (*v.shape[:-2], 1, v.shape[-2])]
    *leading, queries, keys = _common_shape(shapes if mask is None else [*shapes, tuple(mask.shape)])

    def spread(x: Tensor, rows: int, columns: int) -> Tensor:
        return x.expand(*leading, rows, columns).reshape(math.prod(leading[:-1]), *leading[-1:] or [1], rows, columns)

    if mask is not None and mask.dim() > 2 and len(leading) > 2:
        mask = spread(mask, *mask.shape[-2:])
    q, k, v = spread(q, queries, q.shape[-1]), spread(k, keys, k.shape[-1]), spread(v, keys, v.shape[-1])
    result = attention(q, k, v, mask, scale=scale, is_causal=is_causal, dropout_p=rate)
    return result.reshape(*leading, queries, v.shape[-1])


def _common_shape(shapes: list[Shape]) -> list[int]:
    """The shape that these broadcast to.

    `torch.broadcast_shapes` would cost more than a launch. Sizes that disagree fail when they are expanded.
    """
    common = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if shape[axis] != 1:
                common[axis] = shape[axis]
    return common


@op("ReshapedAttention", domain="onnx_mps")
def reshaped_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    shape: Ints,
    mask: Tensor,
    restored: Ints,
    bias: Tensor | None = None,
    *,
    scale: float,
    allow_zeros: Sequence[int],
    restores_first: int,
    fill: float | None = None,
    dropout: float = 0.0,
    drops: int = 0,
) -> Tensor:
    """Attention whose scores, `q @ k.mT * scale + bias`, are masked in `shape` and then reshaped to `restored`.

    The mask is added, or with `fill` it tells which scores that huge penalty replaces. `restores_first` puts the second
    reshape before the softmax. The bias takes the detour in place of the scores, if it comes back in their shape.
    """

    def masked(x: Tensor) -> Tensor:
        x = reshape(x, shape, allowzero=allow_zeros[0])
        return x + mask if fill is None else where(mask, fill, x)

    def restore(x: Tensor) -> Tensor:
        return reshape(x, restored, allowzero=allow_zeros[1])

    terms = q.new_zeros(()) if bias is None else bias
    sizes = _common_shape([(*q.shape[:-1], 1), (*k.shape[:-2], 1, k.shape[-2]), tuple(terms.shape)])
    penalties = masked(terms.expand(sizes))
    if penalties.shape[-1] == sizes[-1] and list((penalties := restore(penalties)).shape) == sizes:
        return fused_attention(q, k, v, *level_mask(penalties), scale=scale, dropout=dropout, drops=drops)
    scores = masked(matmul(q, k.mT) * scale + terms)
    weights = restore(scores).softmax(-1) if restores_first else restore(scores.softmax(-1))
    return matmul(torch.dropout(weights, dropout, bool(drops)), v)


@op("NegateFirstHalf", domain="onnx_mps", shapes=first_shape)
def negate_first_half(x: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([-first, second], -1)


@op("AddProduct", domain="onnx_mps", expression="x + a * b")
def add_product(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.addcmul(x, a, b)
