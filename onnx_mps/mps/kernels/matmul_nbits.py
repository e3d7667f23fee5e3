"""The product of a few rows with block-quantised weights, read packed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.byte_weights import readable_scale
from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows, random_matrix, zero_kind
from onnx_mps.mps.kernels.library import Library, aligned
from onnx_mps.mps.workarounds.matmul import linear

# As in the shader.
_LANES, _FEATURES, CHUNK = 32, 4, 16

_SIMD_GROUPS = 2


def _twin(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    block: int,
    bits: int,
    experts: Tensor | None = None,
    features: int = 0,
) -> Tensor:
    """`x @ weight.T + bias` with `weight` as in `dequantize_rows`. All floats but `scales` are of one dtype.

    With `experts`, [rows, routes of a row], the weight is their matrices of `features` rows, one below the other, and
    the result is each route's row times its expert's matrix. There is then no bias, and no padding in a row of codes,
    which must be whole chunks.
    """
    columns = x.shape[-1]
    chosen = None
    if experts is not None:
        chosen = (experts[..., None] * features + torch.arange(features, device=x.device)).flatten()
    weight = dequantize_rows.twin(codes, scales, zeros, chosen, None, columns, block, bits, False, 2 ** (bits - 1))
    if experts is None:
        return linear(x, weight.to(x.dtype), bias)
    return (weight.to(x.dtype).view(len(x), -1, columns) @ x[..., None]).view(-1, features)


def _launch(
    library: Library,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    block: int,
    bits: int,
    experts: Tensor | None = None,
    features: int = 0,
) -> Tensor:
    *leading, columns = x.shape
    out = x.new_empty((*leading, scales.shape[0]) if experts is None else (experts.numel(), features))
    x = aligned(F.pad(x, (0, -columns % CHUNK)) if columns % CHUNK else x)
    matrix = aligned(codes), readable_scale(scales, x.dtype), zeros
    rows, features = math.prod(out.shape[:-1]), out.shape[-1]
    arguments, options = launch_arguments(out, x, bias, [matrix], [features], rows, columns, block, bits, experts)
    library.matmul_nbits(*arguments, **options)
    return out


def launch_arguments(
    out: Any, x: Any, bias: Any, matrices: Sequence[Sequence[Any]], features: Sequence[int], rows: Any, columns: int,
    block: int, bits: int, experts: Tensor | None = None,
) -> tuple[tuple[Any, ...], dict[str, Any]]:  # fmt: skip
    """The arguments and grid of one launch for the codes, scales and zero points of up to three layers.

    Of the layers' tensors it reads only the dtype.
    """
    _, scales, zeros = matrices[0]
    sizes = [*[*features, 0, 0][:3], -(-columns // CHUNK), -(-columns // block), (block // CHUNK).bit_length() - 1]
    sizes += [zero_kind(zeros), int(scales.dtype is torch.float32), bits, int(bias is not None)]
    sizes += [0 if experts is None else experts.shape[1]]
    tables = [codes if each is None else each for codes, *others in ([*matrices] * 3)[:3] for each in (codes, *others)]
    groups = -(-sum(-(-count // _FEATURES) for count in features) // _SIMD_GROUPS)
    grid = {"threads": (groups * _SIMD_GROUPS * _LANES, rows), "group_size": (_SIMD_GROUPS * _LANES, 1)}
    return (out, x, x if bias is None else bias, tuple(sizes), *tables, x if experts is None else experts), grid


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for rows, features, columns, block, bits, zeros in (
        (1, 9, 576, 32, 4, "none"),
        (2, 5, 75, 16, 4, "packed"),
        (3, 4, 160, 64, 8, "float"),
        (1, 3, 80, 16, 2, "packed"),
    ):
        x, bias = (torch.randn(shape, generator=generator).to(dtype) for shape in ((rows, columns), (features,)))
        codes, scales, zero_points = random_matrix(features, columns, block, bits, zeros, dtype, generator)
        scales = scales.float() if zeros == "packed" else scales
        yield x, codes, scales, zero_points, None if zeros == "none" else bias, block, bits
    for experts, features, columns, block, bits, zeros in (
        ([[2, 0]], 9, 576, 32, 4, "none"),
        ([[1], [2], [1]], 5, 80, 32, 2, "packed"),
        ([[0, 2], [1, 0]], 3, 48, 64, 8, "float"),
    ):
        x = torch.randn((len(experts), columns), generator=generator).to(dtype)
        codes, scales, zero_points = random_matrix(3 * features, columns, block, bits, zeros, dtype, generator)
        unpadded = codes[:, : columns * bits // 8].clone()
        yield x, unpadded, scales, zero_points, None, block, bits, torch.tensor(experts), features


matmul_nbits = built_in_kernel("matmul_nbits", _launch, _twin, _probe, non_finite=[torch.nan])
