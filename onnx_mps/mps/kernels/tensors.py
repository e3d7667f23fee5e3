"""Small tensor helpers that twins and probes share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from onnx_mps.mps.kernels.kernel import Arguments, Probe

# For kernels whose result on a NaN is not defined, as ONNX leaves its quantised code.
INFINITIES = (torch.inf, -torch.inf)


def widened(x: Tensor) -> Tensor:
    """Half-precision values as float32, in which the shaders compute."""
    return x.float() if x.element_size() < 4 else x


def divided(x: Tensor, divisor: float) -> Tensor:
    """The correctly rounded quotient. Given a number, some devices multiply by its reciprocal instead."""
    return x / x.new_full((), divisor)


def normals(dtype: torch.dtype, generator: torch.Generator, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def with_non_finite(probe: Probe, values: Sequence[float] = (torch.nan, *INFINITIES)) -> Probe:
    """The probe, followed by its first case with each of these values in its first float tensor.

    Under PYTORCH_MPS_FAST_MATH, Metal's compiler may assume that there are no such values.
    """

    def cases(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
        first, *others = probe(dtype, generator)
        yield from (first, *others)
        position = next(i for i, x in enumerate(first) if isinstance(x, Tensor) and x.is_floating_point())
        for value in values:
            planted = first[position].clone(memory_format=torch.contiguous_format)
            planted.view(-1)[planted.numel() // 2] = value
            yield *first[:position], planted, *first[position + 1 :]

    return cases


def pixel_rows(images: Tensor) -> Tensor:
    """From `[batch, channels, height, width]`, a row of channels for each pixel."""
    return images.permute(0, 2, 3, 1).reshape(-1, images.shape[1]).contiguous()
