"""The levelling of an additive attention mask for inference, in one launch. See `workarounds.attention.level_mask`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel
from onnx_mps.mps.kernels.library import Library

_LANES = 32


def _twin(mask: Tensor, blind_rows_are_zero: bool) -> Tensor:
    """A row of huge penalties loses half of the smallest. A row of -inf becomes NaN, unless it is to give zeros."""
    lowest = torch.finfo(mask.dtype).min
    peak = mask.detach().amax(-1, keepdim=True)
    if blind_rows_are_zero:
        peak = peak.clamp_min(lowest)
    return mask.sub(peak.hardshrink(-lowest / 2), alpha=0.5)


def _launch(library: Library, mask: Tensor, blind_rows_are_zero: bool) -> Tensor:
    result, lowest, length = torch.empty_like(mask), torch.finfo(mask.dtype).min, mask.shape[-1]
    least_peak = lowest if blind_rows_are_zero else -math.inf
    threads = mask.numel() // length * _LANES
    library.lighten_mask(result, mask, length, least_peak, -lowest / 2, threads=threads, group_size=_LANES)
    return result


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
    for length, blind_rows_are_zero in ((70, True), (5, False)):
        mask = torch.randn(2, 3, length, generator=generator).to(dtype)
        mask[0, 0], mask[0, 1], mask[1, 0, :-1] = -math.inf, torch.finfo(dtype).min, torch.finfo(dtype).min
        yield mask, blind_rows_are_zero


lighten_mask = MetalKernel(
    "lighten_mask",
    source=Path(__file__).with_suffix(".metal"),
    launcher=_launch,
    twin=_twin,
    probe=_probe,
    dtypes=(torch.float32, torch.bfloat16),
)
