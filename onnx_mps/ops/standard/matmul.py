"""Matrix products and determinants."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.einsum import einsum
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.matmul import linear, matmul
from onnx_mps.mps.workarounds.unsigned import on_bits
from onnx_mps.ops.helpers.shapes import einsum_shape, matmul_shape
from onnx_mps.ops.helpers.widening import widen, widest_float
from onnx_mps.ops.registry import op


@op("MatMul", weights=("a", "b"), axes="matmul", shapes=matmul_shape)
@on_bits
def mat_mul(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a, b)


@op("Gemm", weights=("a", "b", "c"), axes="matmul", operands=("a", "b", "c"))
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a = a.mT if transA and a.dim() > 1 else a
    c = None if beta == 0 else c
    if not a.is_floating_point():
        return _scaled_integer_sum(mat_mul(a, b.t() if transB else b), alpha, c, beta)
    weight = b if transB else b.t()
    if alpha == 1 and (c is None or (beta == 1 and c.shape == weight.shape[:1])):
        return linear(a, weight, c)
    product = linear(a, weight) if alpha == 1 else linear(a, weight) * alpha
    return product if c is None else product.add(c, alpha=beta)


def _scaled_integer_sum(product: Tensor, alpha: float, c: Tensor | None, beta: float) -> Tensor:
    terms = [(product, alpha)] if c is None else [(product, alpha), (c, beta)]
    if all(scale == int(scale) for _, scale in terms):
        scaled = [x.long() * int(scale) for x, scale in terms]
    else:
        scaled = [x.to(widest_float(x)) * scale for x, scale in terms]
    return sum(scaled[1:], scaled[0]).to(product.dtype)


@op("Einsum", weights=("inputs",), axes="einsum", shapes=einsum_shape)
def einstein_sum(*inputs: Tensor, equation: str) -> Tensor:
    return einsum(equation, *inputs)


@op("Det", axes="matrices")
def det(x: Tensor) -> Tensor:
    if x.numel() == 0:
        return x.new_ones(x.shape[:-2])
    matrices = widen(x).reshape(-1, *x.shape[-2:])
    return torch.linalg.det(matrices).reshape(x.shape[:-2]).to(x.dtype)


@op("GroupedMatMul", weights=("weights", "bias"))
def grouped_mat_mul(
    x: Tensor, weights: Tensor, group_indices: Tensor, bias: Tensor | None = None, *, transB: int = 0
) -> Tensor:
    weights = weights.mT if transB else weights
    shape = (*group_indices.shape, weights.shape[-1])
    groups = group_indices.flatten().long()
    if len(groups) == 0:
        return zeros_from(shape, x, weights)
    slots, block_count, block_size = _slots_in_blocks(groups, len(weights))
    rows = x[:, None].expand(-1, shape[1], -1).flatten(0, 1)
    blocks = x.new_zeros(block_count * block_size, x.shape[1]).index_put((slots,), rows)
    group_of_block = groups.new_zeros(block_count).scatter(0, slots // block_size, groups)
    products = matmul(blocks.unflatten(0, (block_count, block_size)), weights[group_of_block]).flatten(0, 1)[slots]
    return (products if bias is None else products + bias[groups]).reshape(shape)


def _slots_in_blocks(groups: Tensor, group_count: int) -> tuple[Tensor, int, int]:
    """Place rows in equal blocks that each serve one group.

    The number of blocks is bounded from the shapes alone, so nothing waits, and about half of the slots are used.
    """
    row_count = groups.shape[0]
    block_size = (row_count + group_count - 1) // group_count
    seen = (groups[:, None] == torch.arange(group_count, device=groups.device)).cumsum(0)
    blocks = (seen[-1] + (block_size - 1)) // block_size
    slots = (blocks.cumsum(0) - blocks)[groups] * block_size + seen.gather(1, groups[:, None])[:, 0] - 1
    return slots, min(row_count, row_count // block_size + group_count), block_size
