"""Weights of one byte an element as the shaders read them (byte_weights.h), and the same in torch operators.

There is one scale for the whole tensor, or one for each channel. `distance` counts the elements from one channel to
the next. Zero points have the type of the codes and the shape of the scales.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from onnx_mps.mps.kernels.integers import random_integers, random_scales


def readable_scale(scale: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales in a type that a shader for `dtype` reads: that type or float32 (`scale_at` in common.h)."""
    return scale if scale.dtype is torch.float32 or scale.dtype is dtype else scale.float()


def describe_bytes(codes: Tensor, scale: Tensor, zero: Tensor | None, distance: int) -> tuple[int, ...]:
    sign = 128 if codes.dtype is torch.int8 else 0
    return codes.numel(), scale.numel(), distance, sign, int(zero is not None), int(scale.dtype is torch.float32)


def centered_bytes(codes: Tensor, zero: Tensor | None, distance: int) -> Tensor:
    """The codes less their zero points, as a fresh float32 tensor."""
    steps = codes.float()
    if zero is None:
        return steps
    return steps.reshape(-1, zero.numel(), distance).sub_(zero.reshape(-1, 1).float()).reshape(codes.shape)


def dequantized_bytes(codes: Tensor, scale: Tensor, zero: Tensor | None, distance: int, dtype: torch.dtype) -> Tensor:
    steps = centered_bytes(codes, zero, distance).reshape(-1, scale.numel(), distance)
    # In place, since each further copy would be as large as the float weights.
    return steps.mul_(scale.reshape(-1, 1).float()).to(dtype).reshape(codes.shape)


def random_bytes(dtype: torch.dtype, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor | None, int]]:
    """Random codes, scales, zero points and distances, for probes."""
    for shape, scale_shape, distance, held, scale_type, has_zeros in (
        ((5, 3, 3), (5,), 9, torch.int8, torch.float32, True),
        ((7, 5), (5,), 1, torch.uint8, dtype, True),
        ((5, 16), (), 1, torch.int8, dtype, False),
    ):
        zero = random_integers(scale_shape, held, generator) if has_zeros else None
        scale = random_scales(scale_shape, 0.01, scale_type, generator)
        yield random_integers(shape, held, generator), scale, zero, distance
