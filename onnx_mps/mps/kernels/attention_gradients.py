"""The backward pass of attention, a block of queries at a time, so that it never holds all tokens × tokens at once.

The products are torch's. Operands come stacked in pairs, so that three products do the work of five.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel
from onnx_mps.mps.kernels.library import Library
from onnx_mps.mps.workarounds.attention import DROWNING

_SIMD_WIDTH, _GROUP, _LONG_ROW = 32, 256, 768
# A block has at most so many queries, and fewer if it would have more scores than this.
_MOST_QUERIES, _MOST_SCORES, _STEP = 512, 1 << 23, 64


def padded_length(tokens: int) -> int:
    """Round a number of tokens up to one of a few sizes.

    MPSGraph compiles a product for each shape and keeps it for good.
    """
    step = 16 if tokens <= 256 else 32 if tokens <= 512 else _STEP
    return -(-tokens // step) * step


def attention_gradients(
    queries: Tensor, keys: Tensor, mask: Tensor | None, query_count: int, key_count: int, scale: float, is_causal: bool,
    learns_mask: bool, gives_result: bool = False,
) -> list[Tensor]:  # fmt: skip
    """The gradients of the queries and of the keys and values as a pair, maybe that of the mask, and maybe the result.

    queries: [2, batch, heads, tokens, size], the queries and the upstream gradient. keys: the keys and the values,
    maybe with fewer heads. Both are float32, and zeros from `query_count` and `key_count` tokens on.
    """
    (_, batch, heads, length, size), (_, _, key_heads, columns, _) = queries.shape, keys.shape
    matrices, groups = batch * key_heads, heads // key_heads
    most = min(max(_MOST_SCORES // (batch * heads * columns * _STEP), 1) * _STEP, _MOST_QUERIES)
    most = min(most, _MOST_QUERIES // 2) if columns > 2 * _MOST_QUERIES else most
    # Under a causal mask, a block needs only the keys up to its last query. That halves the work on a long text.
    skips = is_causal and not learns_mask
    step = _STEP if skips else 16
    height = math.ceil(length / math.ceil(length / most) / step) * step
    every_key = keys.view(2 * matrices, columns, size)
    of_queries, of_keys, of_mask = [], None, []
    # The gradient of the scores times the keys, and beside it the softmax times the values, which is the result.
    halves = 1 + gives_result
    for first in range(0, length, height):
        rows = min(height, length - first)
        left = (queries if rows == length else queries.narrow(3, first, rows)).reshape(
            2 * matrices, groups * rows, size
        )
        seen = min(first + rows, columns) if skips else columns
        right = every_key if seen == columns else every_key[:, :seen].contiguous()
        products = torch.bmm(left, right.mT).view(2, batch, heads, rows, seen)
        counts = query_count, min(key_count, seen)
        products = softmax_gradient.run((products, mask, first, *counts, scale, is_causal, True))
        if learns_mask and mask is not None and first < query_count:
            real = products[0, :, :, : query_count - first, :key_count]
            of_mask.append(real.sum_to_size(*mask.shape[:2], min(mask.shape[2], real.shape[2]), key_count) / scale)
        products = products.view(2 * matrices, groups * rows, seen)
        factors = (products, right) if gives_result else (products[:matrices], right[:matrices])
        of_queries.append(torch.bmm(*factors).view(halves, batch, heads, rows, size))
        of_keys = torch.bmm(products.mT, left) if of_keys is None else _grown(of_keys, seen).baddbmm_(products.mT, left)
        del products, factors
    assert of_keys is not None
    first_half, *result = (torch.cat(of_queries, 3) if len(of_queries) > 1 else of_queries[0]).unbind()
    results = [first_half, _grown(of_keys, columns).view(keys.shape)]
    if of_mask and mask is not None:
        results.append((torch.cat(of_mask, 2) if len(of_mask) > 1 else of_mask[0]).sum_to_size(mask.shape).contiguous())
    return results + result


def _grown(x: Tensor, rows: int) -> Tensor:
    """A batch of matrices, filled up with zeros to this many rows."""
    return x if x.shape[1] == rows else F.pad(x, (0, 0, 0, rows - x.shape[1]))


def _twin(
    products: Tensor, mask: Tensor | None, first: int, queries: int, keys: int, scale: float, is_causal: bool,
    in_place: bool = False,
) -> Tensor:  # fmt: skip
    """The gradient of the scores and their softmax, stacked in that order.

    `products` is [2, batch, heads, rows, columns]: the scores, and the gradient of their softmax.

    The rows are the queries from `first` on. Only `queries` and `keys` of them all are real. The mask has a column for
    each real key. With `in_place` the shader overwrites the products.
    """
    rows, columns = products.shape[3:]
    real = max(min(rows, queries - first), 0)
    scores, upstream = products[..., :real, :keys]
    scores = scores * scale
    if mask is not None:
        scores = scores + (mask if mask.shape[2] == 1 else mask[:, :, first : first + real])[..., :keys]
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(real, keys, dtype=torch.bool).triu(first + 1), -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    gradient = weights * (upstream - (weights * upstream).sum(-1, keepdim=True)) * scale
    gradient = gradient * (scores.amax(-1, keepdim=True) > DROWNING)
    return torch.stack([F.pad(each, (0, columns - keys, 0, rows - real)) for each in (gradient, weights)])


def _launch(
    library: Library, products: Tensor, mask: Tensor | None, first: int, queries: int, keys: int, scale: float,
    is_causal: bool, in_place: bool = False,
) -> Tensor:  # fmt: skip
    (_, batch, heads, rows, columns), out = products.shape, products if in_place else products.clone()
    strides = (0, 0, 0) if mask is None else [mask.stride(axis) * (mask.shape[axis] > 1) for axis in range(3)]
    lanes = _GROUP if columns >= _LONG_ROW else _SIMD_WIDTH
    height = _GROUP // lanes
    shape = heads, rows, columns, products.stride(0)
    sizes = *shape, first, queries, keys, int(is_causal), int(mask is not None), *strides, lanes
    given = out, out.new_empty(1) if mask is None else mask, sizes, scale
    threads = lanes, -(-rows // height) * height, batch * heads
    library.softmax_gradient(*given, threads=threads, group_size=(lanes, height, 1))
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
    products, mask = (torch.randn(shape, generator=generator) for shape in ((2, 2, 3, 5, 48), (2, 1, 7, 41)))
    mask[0, 0, 4], mask[1, 0, 5, :20], mask[1, 0, 6] = -math.inf, -math.inf, -1e30
    yield products, mask, 3, 7, 41, 0.5, False
    yield products, None, 36, 40, 40, 0.25, True
    yield 3 * torch.randn(2, 1, 1, 3, 1100, generator=generator), None, 1090, 1092, 1095, 1.0, True


softmax_gradient = MetalKernel(
    "softmax_gradient",
    source=Path(__file__).with_suffix(".metal"),
    launcher=_launch,
    twin=_twin,
    probe=_probe,
    dtypes=(torch.float32,),
)
