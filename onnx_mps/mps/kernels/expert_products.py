"""The products of a few rows with the block-quantised weights of their experts, read packed."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from onnx_mps.mps.kernels.byte_weights import readable_scale
from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows, random_matrix
from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel
from onnx_mps.mps.kernels.library import Library, aligned
from onnx_mps.mps.kernels.tensors import with_non_finite

# As in the shader, which takes only rows of whole chunks.
CHUNK = 16
_LANES, _FEATURES = 32, 4
_NO_ZEROS, _PACKED_ZEROS, _FLOAT_ZEROS = range(3)

_SIMD_GROUPS = 2


def _twin(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    experts: Tensor,
    features: int,
    block: int,
    bits: int,
) -> Tensor:
    """For each of `experts`, [rows, routes of a row], that row of `x` times the expert's matrix: [routes, features].

    codes, scales, zeros: the matrices one below the other, as in `dequantize_rows`, with no padding in a row of codes.
    """
    chosen = (experts[..., None] * features + torch.arange(features, device=x.device)).flatten()
    columns = x.shape[1]
    weights = dequantize_rows.twin(codes, scales, zeros, chosen, None, columns, block, bits, False, 2 ** (bits - 1))
    return (weights.to(x.dtype).view(len(x), -1, columns) @ x[..., None]).view(-1, features)


def _launch(
    library: Library,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    experts: Tensor,
    features: int,
    block: int,
    bits: int,
) -> Tensor:
    scales = readable_scale(scales, x.dtype)
    zero_kind = _NO_ZEROS if zeros is None else _FLOAT_ZEROS if zeros.is_floating_point() else _PACKED_ZEROS
    chunks, chunks_per_block_log2 = x.shape[1] // CHUNK, (block // CHUNK).bit_length() - 1
    is_wide, groups = int(scales.dtype is torch.float32), -(-features // (_FEATURES * _SIMD_GROUPS))
    out = x.new_empty((experts.numel(), features))
    library.expert_products(
        out,
        aligned(x),
        aligned(codes),
        scales,
        codes if zeros is None else zeros,
        experts,
        (features, chunks, scales.shape[1], chunks_per_block_log2, zero_kind, is_wide, bits, experts.shape[1]),
        threads=(groups * _SIMD_GROUPS * _LANES, experts.numel()),
        group_size=(_SIMD_GROUPS * _LANES, 1),
    )
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
    for experts, features, columns, block, bits, zero_kind in (
        ([[2, 0]], 9, 576, 32, 4, "none"),
        ([[1], [2], [1]], 5, 80, 32, 2, "packed"),
        ([[0, 2], [1, 0]], 3, 48, 64, 8, "float"),
    ):
        x = torch.randn((len(experts), columns), generator=generator).to(dtype)
        codes, scales, zeros = random_matrix(3 * features, columns, block, bits, zero_kind, dtype, generator)
        yield x, codes[:, : columns * bits // 8].clone(), scales, zeros, torch.tensor(experts), features, block, bits


expert_products = MetalKernel(
    "expert_products",
    source=Path(__file__).with_suffix(".metal"),
    launcher=_launch,
    twin=_twin,
    probe=with_non_finite(_probe, [torch.nan]),
)
