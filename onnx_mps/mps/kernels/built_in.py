"""What the package's own kernels share: how they are declared, and small helpers for their twins and probes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel, Probe

Cases = Iterator[Arguments]

# For kernels whose result on a NaN is not defined, as ONNX leaves its quantised code.
INFINITIES = (torch.inf, -torch.inf)


def built_in_kernel(
    name: str,
    launcher: Callable[..., Any],
    twin: Callable[..., Any],
    probe: Probe,
    *,
    file: str = "",
    non_finite: Sequence[float] = (torch.nan, *INFINITIES),
    **options: Any,
) -> MetalKernel:
    """The kernel whose shader is in this folder, in the `.metal` file of its own name unless `file` gives another.

    The probe's first case is repeated with each of `non_finite` in its first float tensor. Under
    PYTORCH_MPS_FAST_MATH, Metal's compiler may assume that there are no such values.
    """

    def cases(dtype: torch.dtype, generator: torch.Generator) -> Cases:
        first, *others = probe(dtype, generator)
        yield from (first, *others)
        position = next(i for i, x in enumerate(first) if isinstance(x, Tensor) and x.is_floating_point())
        for value in non_finite:
            planted = first[position].clone(memory_format=torch.contiguous_format)
            planted.view(-1)[planted.numel() // 2] = value
            yield *first[:position], planted, *first[position + 1 :]

    source = Path(__file__).with_name(f"{file or name}.metal")
    return MetalKernel(name, source=source, launcher=launcher, twin=twin, probe=cases, **options)


def widened(x: Tensor) -> Tensor:
    """Half-precision values as float32, in which the shaders compute."""
    return x.float() if x.element_size() < 4 else x


def divided(x: Tensor, divisor: float) -> Tensor:
    """The correctly rounded quotient. Given a number, some devices multiply by its reciprocal instead."""
    return x / x.new_full((), divisor)


def normals(dtype: torch.dtype, generator: torch.Generator, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def pixel_rows(images: Tensor) -> Tensor:
    """From `[batch, channels, height, width]`, a row of channels for each pixel."""
    return images.permute(0, 2, 3, 1).reshape(-1, images.shape[1]).contiguous()
