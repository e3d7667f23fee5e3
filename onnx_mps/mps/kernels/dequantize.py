"""DequantizeLinear of integers, in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.granularity import PROBE_LAYOUTS, align, describe_granularity
from onnx_mps.mps.kernels.integers import (
    GROUP,
    describe,
    random_integers,
    random_packed,
    random_scales,
    runs,
    unpack_like,
)
from onnx_mps.mps.kernels.library import Library


def _twin(
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    shape: list[int],
    axis: int,
    block: int,
    code_bits: int,
    zero_bits: int,
    signed: bool,
) -> Tensor:
    """`(codes - zero) * scale`. Codes and zero points whose bits are not 0 are flat bytes of packed elements."""
    codes = unpack_like(codes, shape, code_bits, signed)
    # Even bfloat16 holds the difference of two bytes exactly.
    exact = scale.dtype if codes.element_size() == 1 else torch.int32
    if zero is None:
        steps, scales = align(codes.to(exact), [scale], axis, block)
    else:
        zero = unpack_like(zero, scale.shape, zero_bits, signed)
        steps, scales, zeros = align(codes.to(exact), [scale, zero.to(exact)], axis, block)
        steps = steps - zeros
    if exact == torch.int32:
        steps, scales = steps.float(), scales.float()
    return (steps * scales).to(scale.dtype).reshape(shape)


def _launch(
    library: Library,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    shape: list[int],
    axis: int,
    block: int,
    code_bits: int,
    zero_bits: int,
    signed: bool,
) -> Tensor:
    out = scale.new_empty(shape)
    library.dequantize(
        out,
        codes,
        scale,
        codes if zero is None else zero,
        out.numel(),
        describe_granularity(shape, scale, axis, block),
        describe(codes, code_bits, signed),
        describe(zero, zero_bits, signed),
        threads=runs(out.numel()),
        group_size=GROUP,
    )
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    plain = (torch.int8, torch.uint8, torch.int32, torch.int16, torch.uint16)
    packed = ((4, True), (2, False), (2, True), (4, False), (4, True))
    for (shape, scale_shape, axis, block), held, (bits, signed) in zip(PROBE_LAYOUTS, plain, packed):
        scale = random_scales(scale_shape, 0.02, dtype, generator)
        codes = random_integers(shape, held, generator)
        zero = None if held == torch.int32 else random_integers(scale_shape, held, generator)
        yield codes, scale, zero, list(shape), axis, block, 0, 0, held.is_signed
        codes, zero = (random_packed(t.numel(), bits, generator) for t in (codes, scale))
        yield codes, scale * 50, zero, list(shape), axis, block, bits, bits, signed


dequantize = built_in_kernel("dequantize", _launch, _twin, _probe)
