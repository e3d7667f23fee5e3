"""Dynamic quantisation, which rounds a tensor to 256 steps that span its own range, in two launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import INFINITIES, Cases, built_in_kernel, divided
from onnx_mps.mps.kernels.integers import GROUP, spread_threads
from onnx_mps.mps.kernels.library import Library


def dynamic_range(lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and the zero point, as floats, that spread a range and zero over 0 to 255."""
    lowest = lowest.clamp(max=0)
    span = highest.clamp(min=0) - lowest
    scale = divided(span, 255).masked_fill(span == 0, 1)
    return scale, (lowest / scale).neg().round()


def dynamic_codes(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, the scale and the zero point, all in float32."""
    x = x.detach().float()
    scale, zero = dynamic_range(*(x.flatten() if x.numel() else x.new_zeros(1)).aminmax())
    return ((x / scale).round() + zero).clamp(0, 255), scale, zero


def find_ranges(library: Library, x: Tensor) -> tuple[Tensor, tuple[Any, ...]]:
    """Launch the search for the range of `x`.

    Gives the partial ranges, with a spare place behind them, and the `sizes` of dynamic_range.h.
    """
    threads = spread_threads(x.numel() + 1)  # an empty tensor has a range too
    count = torch.sym_min(threads // GROUP, GROUP)
    ranges, sizes = x.new_empty(2 * GROUP + 1, dtype=torch.float32), (x.numel(), count, threads)
    library.find_ranges(ranges, x, sizes, threads=count * GROUP, group_size=GROUP)
    return ranges, sizes


def _twin(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DynamicQuantizeLinear: uint8 codes, a float32 scale and a uint8 zero point."""
    codes, scale, zero = dynamic_codes(x)
    return codes.to(torch.uint8), scale, zero.to(torch.uint8)


def _launch(library: Library, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ranges, sizes = find_ranges(library, x)
    codes = torch.empty_like(x, dtype=torch.uint8)
    scale, zero = ranges.new_empty(()), codes.new_empty(())
    library.dynamic_quantize(codes, scale, zero, x, ranges, sizes, threads=sizes[2], group_size=GROUP)
    return codes, scale, zero


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    yield (torch.randn(3, 1500, generator=generator).to(dtype),)
    yield (torch.rand(37, generator=generator).to(dtype) + 1,)
    yield (torch.zeros(2, 3, dtype=dtype),)


dynamic_quantize = built_in_kernel("dynamic_quantize", _launch, _twin, _probe, non_finite=INFINITIES)
