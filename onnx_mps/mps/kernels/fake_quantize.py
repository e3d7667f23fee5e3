"""QuantizeLinear and DequantizeLinear with the same scale, in one launch and without the integers in between."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, divided
from onnx_mps.mps.kernels.integers import GROUP, spread_threads
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.kernels.library import Library


def _twin(x: Tensor, scale: float, lowest: float, highest: float) -> Tensor:
    """`x` rounded to a multiple of `scale`, from `lowest` to `highest` times it.

    The gradient goes straight through the rounding. None passes where `x` saturates: quantisers fold Relu into that.
    """
    rounded = (divided(x.detach().float(), scale).round().clamp(lowest, highest) * scale).to(x.dtype)
    if not wants_gradient(x):
        return rounded
    smooth = x.float().clamp(lowest * scale, highest * scale)
    return rounded + (smooth - smooth.detach()).to(x.dtype)


def _launch(library: Library, x: Tensor, scale: float, lowest: float, highest: float) -> Tensor:
    out, count = torch.empty_like(x), x.numel()
    library.fake_quantize(out, x, count, (scale, lowest, highest), threads=spread_threads(count), group_size=GROUP)
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    yield torch.randn(3, 737, generator=generator).to(dtype), 0.013671875, -100.0, 155.0
    yield (torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, 300, torch.inf, -torch.inf]) * 3).to(dtype), 3.0, -128.0, 127.0


fake_quantize = built_in_kernel("fake_quantize", _launch, _twin, _probe, non_finite=())
