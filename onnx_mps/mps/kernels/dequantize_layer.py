"""The 8-bit weights and the 32-bit bias of a layer, dequantised in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.byte_weights import dequantized_bytes, describe_bytes, random_bytes, readable_scale
from onnx_mps.mps.kernels.integers import GROUP, random_integers, random_scales, runs
from onnx_mps.mps.kernels.library import Library


def _twin(
    like: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    distance: int,
    bias: Tensor | None,
    bias_scale: Tensor,
    bias_zero: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The weights (see `byte_weights`) and `(bias - bias_zero) * bias_scale`, in the dtype of `like`.

    Without a bias the second result is empty.
    """
    weight = dequantized_bytes(codes, scale, zero, distance, like.dtype)
    if bias is None:
        return weight, like.new_empty(0)
    steps = (bias if bias_zero is None else bias - bias_zero).float()
    return weight, (steps * bias_scale.float()).to(like.dtype)


def _launch(
    library: Library,
    like: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    distance: int,
    bias: Tensor | None,
    bias_scale: Tensor,
    bias_zero: Tensor | None,
) -> tuple[Tensor, Tensor]:
    scale, bias_scale = readable_scale(scale, like.dtype), readable_scale(bias_scale, like.dtype)
    features = 0 if bias is None else bias.shape[0]
    weight, real_bias = like.new_empty(codes.shape), like.new_empty(features)
    library.dequantize_layer(
        weight,
        real_bias if features else weight,
        codes,
        scale,
        codes if zero is None else zero,
        codes if bias is None else bias,
        bias_scale,
        codes if bias_zero is None else bias_zero,
        describe_bytes(codes, scale, zero, distance),
        (bias_scale.numel(), int(bias_zero is not None), int(bias_scale.dtype is torch.float32)),
        threads=runs(codes.numel()) + features,
        group_size=GROUP,
    )
    return weight, real_bias


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    like = torch.zeros(1, dtype=dtype)
    each, one, without = random_bytes(dtype, generator)
    bias, zero = (random_integers((5,), torch.int32, generator) for _ in range(2))
    yield like, *each, bias, random_scales((5,), 1e-6, torch.float32, generator), zero
    yield like, *one, bias // 1024, random_scales((), 1e-3, dtype, generator), None
    yield like, *without, None, without[1], None


dequantize_layer = built_in_kernel("dequantize_layer", _launch, _twin, _probe)
