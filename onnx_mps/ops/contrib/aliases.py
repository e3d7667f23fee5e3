"""Operators that onnxruntime had before ONNX did, or still runs after ONNX dropped them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from onnx_mps.ops.contrib.domain import contrib_op
from onnx_mps.ops.helpers.shapes import always, first_shape, keeping
from onnx_mps.ops.helpers.windows import AutoPad, PerAxis
from onnx_mps.ops.registry import Int, Number
from onnx_mps.ops.standard.creation import range_
from onnx_mps.ops.standard.gather import gather_nd
from onnx_mps.ops.standard.movement import slice_, trilu
from onnx_mps.ops.standard.normalization import widen
from onnx_mps.ops.standard.pad import pad
from onnx_mps.ops.standard.pool import max_pool
from onnx_mps.ops.standard.sampling import grid_sample

contrib_op("DynamicSlice", domain="", view=True)(slice_)
contrib_op("GatherND", ranks=None, moves=("data",), axes="gather_nd")(gather_nd)
contrib_op("GridSample", axes="resampled", operands=("x", "grid"))(grid_sample)
contrib_op("Pad", axes="pad")(pad)
contrib_op("Trilu", axes="matrices", shapes=first_shape)(trilu)


@contrib_op("Range", ranks=always(1), grows=True)
def range_with_default_step(
    start: Number,
    limit: Number,
    delta: Number = 1,
    *,
    device: torch.device,
    input_types: tuple[int | None, ...],
    torch_types: Mapping[int, torch.dtype],
) -> Tensor:
    return range_(start, limit, delta, device=device, input_types=input_types, torch_types=torch_types)


@contrib_op("ExpandDims", ranks=lambda ranks, attributes: [None if ranks[0] is None else ranks[0] + 1], view=True)
def expand_dims(x: Tensor, axis: Int) -> Tensor:
    return x.unsqueeze(axis)


@contrib_op("Inverse", axes="matrices")
def inverse(x: Tensor) -> Tensor:
    """The inverse of each matrix. `inv_ex` does not wait to learn whether a matrix was singular."""
    return torch.linalg.inv_ex(widen(x)).inverse.to(x.dtype) if x.numel() else x


@contrib_op("NhwcMaxPool", axes="pool", shapes=keeping(1))
def nhwc_max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    pooled = max_pool(
        x.movedim(-1, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        pads=pads,
        strides=strides,
    )
    return pooled[0].movedim(1, -1)


@contrib_op("Affine", domain="", expression="x * alpha + beta")
def affine(x: Tensor, *, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    return x * alpha + beta


@contrib_op("Scale", domain="", expression="input * scale")
def scale_by(input: Tensor, *, scale: float = 1.0) -> Tensor:
    return input * scale


@contrib_op("ImageScaler", domain="", axes="batched", shapes=first_shape)
def image_scaler(input: Tensor, *, bias: Sequence[float] = (), scale: float = 1.0) -> Tensor:
    scaled = input * scale
    if not bias:
        return scaled
    return torch.stack([channel + shift for channel, shift in zip(scaled.unbind(1), bias, strict=True)], 1)


@contrib_op("Crop", domain="", axes="batched")
def crop(input: Tensor, *, border: Sequence[int], scale: Sequence[int] = ()) -> Tensor:
    """Cut the borders off images.

    `border` is left, top, right, bottom. `scale`, a height and a width, replaces the last two.
    """
    left, top, right, bottom = border
    height, width = scale or (input.shape[2] - top - bottom, input.shape[3] - left - right)
    return input.narrow(2, top, height).narrow(3, left, width)
