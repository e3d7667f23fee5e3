"""Dynamic quantisation, which rounds a tensor to 256 steps that span its own range, in two launches."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from onnx_mps.mps.kernels.byte_weights import dequantized_bytes, describe_bytes, random_bytes, readable_scale
from onnx_mps.mps.kernels.integers import GROUP, RUN, runs
from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel, wants_gradient
from onnx_mps.mps.kernels.library import Library
from onnx_mps.mps.kernels.tensors import divided

_SOURCE = Path(__file__).with_suffix(".metal")


def dynamic_range(lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, as floats, that spread a range and zero over 0 to 255."""
    lowest = lowest.clamp(max=0)
    span = highest.clamp(min=0) - lowest
    scale = divided(span, 255).masked_fill(span == 0, 1)
    return scale, (lowest / scale).neg().round()


def _rounded(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scale and the zero point, all in float32."""
    x = x.detach().float()
    scale, zero = dynamic_range(*(x.flatten() if x.numel() else x.new_zeros(1)).aminmax())
    return ((x / scale).round() + zero).clamp(0, 255), scale, zero


def _find_ranges(library: Library, x: Tensor) -> tuple[Tensor, tuple[int, int, int]]:
    """The ranges, and the shader's `sizes`."""
    elements = x.numel()
    groups = elements // (RUN * GROUP) + 1
    count = torch.sym_min(groups, GROUP)
    ranges, sizes = x.new_empty(2 * GROUP, dtype=torch.float32), (elements, count, groups * GROUP)
    library.find_ranges(ranges, x, sizes, threads=count * GROUP, group_size=GROUP)
    return ranges, sizes


def _codes_twin(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DynamicQuantizeLinear: uint8 codes, a float32 scale and a uint8 zero point."""
    codes, scale, zero = _rounded(x)
    return codes.to(torch.uint8), scale, zero.to(torch.uint8)


def _launch_codes(library: Library, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ranges, sizes = _find_ranges(library, x)
    codes = torch.empty_like(x, dtype=torch.uint8)
    scale, zero = ranges.new_empty(()), codes.new_empty(())
    library.dynamic_quantize(codes, scale, zero, x, ranges, sizes, threads=sizes[2], group_size=GROUP)
    return codes, scale, zero


def _operands_twin(
    x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None, distance: int
) -> tuple[Tensor, Tensor]:
    """What a dynamically quantised layer multiplies: `x` rounded, and its weights (see `byte_weights`), as floats."""
    x_codes, x_scale, x_zero = _rounded(x)
    rounded = ((x_codes - x_zero) * x_scale).to(x.dtype)
    if wants_gradient(x):
        rounded = rounded + (x - x.detach())
    return rounded, dequantized_bytes(codes, scale, zero, distance, x.dtype)


def _launch_operands(
    library: Library, x: Tensor, codes: Tensor, scale: Tensor, zero: Tensor | None, distance: int
) -> tuple[Tensor, Tensor]:
    ranges, sizes = _find_ranges(library, x)
    scale = readable_scale(scale, x.dtype)
    rounded, weight = torch.empty_like(x), x.new_empty(codes.shape)
    library.dynamic_operands(
        rounded,
        weight,
        x,
        ranges,
        codes,
        scale,
        codes if zero is None else zero,
        sizes,
        describe_bytes(codes, scale, zero, distance),
        threads=sizes[2] + runs(codes.numel()),
        group_size=GROUP,
    )
    return rounded, weight


def _probe_codes(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
    yield (torch.randn(3, 1500, generator=generator).to(dtype),)
    yield (torch.rand(37, generator=generator).to(dtype) + 1,)
    yield (torch.zeros(2, 3, dtype=dtype),)


def _probe_operands(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
    for (x,), weight in zip(_probe_codes(dtype, generator), random_bytes(dtype, generator)):
        yield x, *weight


dynamic_quantize = MetalKernel(
    "dynamic_quantize", source=_SOURCE, launcher=_launch_codes, twin=_codes_twin, probe=_probe_codes
)
dynamic_operands = MetalKernel(
    "dynamic_operands", source=_SOURCE, launcher=_launch_operands, twin=_operands_twin, probe=_probe_operands
)
