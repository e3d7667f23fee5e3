"""Small tensor helpers that twins and probes share."""

from __future__ import annotations

import torch
from torch import Tensor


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
