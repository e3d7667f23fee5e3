"""All or chosen rows of a matrix that is quantised in blocks along each row, dequantised in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.granularity import align
from onnx_mps.mps.kernels.integers import GROUP, random_integers, random_scales, runs, unpack
from onnx_mps.mps.kernels.library import Library

# As in the shader.
_OUT_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}


def zero_kind(zeros: Tensor | None) -> int:
    """The number by which the shaders know zero points that are absent, packed like the codes, or floats."""
    return 0 if zeros is None else 2 if zeros.dtype.is_floating_point else 1


def _twin(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    chosen_rows: Tensor | None,
    block_of_column: Tensor | None,
    columns: int,
    block: int,
    bits: int,
    signed: bool,
    default_zero: int,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`(codes - zeros) * scales`, of shape [rows, columns], and of the scales' dtype unless `dtype` is given.

    codes: [rows, ...], bytes with `bits` an element. scales: [rows, blocks], one for each `block` columns, a power of
        two from 8. zeros: floats like `scales`, or [rows, bytes] like `codes`.
    chosen_rows: int64. Negative ones count from the end; one out of range gives a row of zeros.
    block_of_column: int32, for blocks whose columns are not consecutive.
    """
    rows, blocks = scales.shape
    codes = codes.flatten(1)
    if chosen_rows is not None:
        picked = chosen_rows.remainder(rows)
        missing = ((chosen_rows < -rows) | (chosen_rows >= rows))[:, None]
        codes, scales = codes.index_select(0, picked), scales.index_select(0, picked).masked_fill(missing, 0)
        zeros = None if zeros is None else zeros.index_select(0, picked)
    # Even bfloat16 holds the difference of two bytes exactly.
    is_mixed = (zeros is not None and zeros.is_floating_point()) or dtype not in (None, scales.dtype)
    exact = torch.float32 if is_mixed else scales.dtype
    parameters = [scales]
    if zeros is not None:
        parameters.append((zeros if zeros.is_floating_point() else unpack(zeros, bits, signed)[:, :blocks]).to(exact))
    steps = unpack(codes, bits, signed)[:, :columns].to(exact)
    if block_of_column is None:
        steps, *parameters = align(steps, parameters, 1, block)
    else:
        parameters = [parameter.index_select(1, block_of_column) for parameter in parameters]
    # `steps` is a fresh copy, and each further one would be as large as the float weights.
    steps.sub_(default_zero if zeros is None else parameters[1]).mul_(parameters[0])
    return steps.to(dtype or scales.dtype).reshape(scales.shape[0], columns)


def _launch(
    library: Library,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    chosen_rows: Tensor | None,
    block_of_column: Tensor | None,
    columns: int,
    block: int,
    bits: int,
    signed: bool,
    default_zero: int,
    dtype: torch.dtype | None = None,
) -> Tensor:
    rows, blocks = scales.shape
    out_rows, runs_per_row = rows if chosen_rows is None else chosen_rows.shape[0], runs(columns)
    out = scales.new_empty((out_rows, columns), dtype=dtype)
    # fmt: off
    sizes = (
        rows, columns, runs_per_row, blocks, block.bit_length() - 1,
        codes.numel() // (rows or 1) * 8 // bits, 0 if zeros is None else zeros.shape[1] * 8 // bits,
        0 if chosen_rows is None else 1, 0 if block_of_column is None else 1,
        zero_kind(zeros), default_zero, _OUT_TYPES[out.dtype], bits, 1 << (bits - 1) if signed else 0,
    )
    # fmt: on
    library.dequantize_rows(
        out,
        codes,
        scales,
        codes if zeros is None else zeros,
        codes if chosen_rows is None else chosen_rows,
        codes if block_of_column is None else block_of_column,
        sizes,
        threads=out_rows * runs_per_row,
        group_size=GROUP,
    )
    return out


def random_matrix(
    rows: int, columns: int, block: int, bits: int, zeros: str, dtype: torch.dtype, generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and zero points ("none", "packed" or "float") of weights that keep a product's size near 1."""
    blocks = -(-columns // block)
    codes = random_integers((rows, blocks * block * bits // 8), torch.uint8, generator)
    scales = random_scales((rows, blocks), 2.0**-bits / columns**0.5, dtype, generator)
    if zeros == "packed":
        return codes, scales, random_integers((rows, (blocks * bits + 7) // 8), torch.uint8, generator)
    return codes, scales, random_scales((rows, blocks), 2 ** (bits - 1), dtype, generator) if zeros == "float" else None


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    chosen = torch.tensor([2, -1, 3, 0, -4])
    scattered = torch.randint(3, (41,), generator=generator, dtype=torch.int32)
    for columns, bits, kind, signed, rows, groups in (
        (48, 4, "none", False, None, None),
        (41, 4, "packed", True, chosen, None),
        (44, 2, "packed", False, chosen, None),
        (41, 8, "float", False, None, scattered),
    ):
        codes, scales, zeros = random_matrix(3, columns, 16, bits, kind, dtype, generator)
        yield codes, scales * 32, zeros, rows, groups, columns, 16, bits, signed, 2 ** (bits - 1)
    if dtype is torch.float32:
        for narrow in (torch.float16, torch.bfloat16):
            yield codes, scales * 32, None, None, None, columns, 16, bits, False, 2 ** (bits - 1), narrow


dequantize_rows = built_in_kernel("dequantize_rows", _launch, _twin, _probe)
