"""The product of a few rows with block-quantised weights, read packed."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.byte_weights import readable_scale
from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows, random_matrix
from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel
from onnx_mps.mps.kernels.library import Library, aligned
from onnx_mps.mps.kernels.tensors import with_non_finite
from onnx_mps.mps.workarounds.matmul import linear

# As in the shader.
_LANES, _FEATURES, CHUNK = 32, 4, 16
_NO_ZEROS, _PACKED_ZEROS, _FLOAT_ZEROS = range(3)

_SIMD_GROUPS = 2


def _twin(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None, bias: Tensor | None, block: int, bits: int
) -> Tensor:
    """`x @ weight.T + bias` with `weight` as in `dequantize_rows`. All floats but `scales` are of one dtype."""
    weight = dequantize_rows.twin(codes, scales, zeros, None, None, x.shape[-1], block, bits, False, 2 ** (bits - 1))
    return linear(x, weight.to(x.dtype), bias)


def _launch(
    library: Library,
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    block: int,
    bits: int,
) -> Tensor:
    (*leading, columns), features = x.shape, scales.shape[0]
    out = x.new_empty((*leading, features))
    x = aligned(F.pad(x, (0, -columns % CHUNK)) if columns % CHUNK else x)
    matrix = aligned(codes), readable_scale(scales, x.dtype), zeros
    arguments, options = launch_arguments(out, x, bias, [matrix], [features], math.prod(leading), columns, block, bits)
    library.matmul_nbits(*arguments, **options)
    return out


def launch_arguments(
    out: Any, x: Any, bias: Any, matrices: Sequence[Sequence[Any]], features: Sequence[int], rows: Any, columns: int,
    block: int, bits: int,
) -> tuple[tuple[Any, ...], dict[str, Any]]:  # fmt: skip
    """The arguments and grid of one launch for the codes, scales and zero points of up to three layers.

    It reads only the dtype of a tensor.
    """
    _, scales, zeros = matrices[0]
    zero_kind = _NO_ZEROS if zeros is None else _FLOAT_ZEROS if zeros.dtype.is_floating_point else _PACKED_ZEROS
    sizes = [*[*features, 0, 0][:3], -(-columns // CHUNK), -(-columns // block), (block // CHUNK).bit_length() - 1]
    sizes += [zero_kind, int(scales.dtype is torch.float32), bits, int(bias is not None)]
    tables = [codes if each is None else each for codes, *others in ([*matrices] * 3)[:3] for each in (codes, *others)]
    groups = -(-sum(-(-count // _FEATURES) for count in features) // _SIMD_GROUPS)
    grid = {"threads": (groups * _SIMD_GROUPS * _LANES, rows), "group_size": (_SIMD_GROUPS * _LANES, 1)}
    return (out, x, x if bias is None else bias, tuple(sizes), *tables), grid


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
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


matmul_nbits = MetalKernel(
    "matmul_nbits",
    source=Path(__file__).with_suffix(".metal"),
    launcher=_launch,
    twin=_twin,
    probe=with_non_finite(_probe, [torch.nan]),
)
