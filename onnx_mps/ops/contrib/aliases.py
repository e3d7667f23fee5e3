"""Operators that onnxruntime had before ONNX did, or still runs after ONNX dropped them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.ops.helpers.shapes import always, first_shape, keeping
from onnx_mps.ops.registry import Int, Number, contrib_op, with_attributes_of
from onnx_mps.ops.standard.creation import range_
from onnx_mps.ops.standard.gather import gather_nd
from onnx_mps.ops.standard.movement import slice_, trilu
from onnx_mps.ops.standard.normalization import widen
from onnx_mps.ops.standard.pad import pad
from onnx_mps.ops.standard.pool import max_pool, pool_geometry
from onnx_mps.ops.standard.sampling import grid_sample

contrib_op("DynamicSlice", domain="", view=True)(slice_)
contrib_op("GatherND", ranks=None, moves=("data",), axes="gather_nd")(gather_nd)
contrib_op("GridSample", axes="resampled", operands=("x", "grid"))(grid_sample)
contrib_op("Pad", axes="pad")(pad)
contrib_op("Trilu", axes="matrices", shapes=first_shape)(trilu)


@contrib_op("Range", ranks=always(1), grows=True)
@with_attributes_of(range_, without=["stash_type"])
def range_with_default_step(start: Number, limit: Number, delta: Number = 1, **context: Any) -> Tensor:
    return range_(start, limit, delta, **context)


@contrib_op("ExpandDims", ranks=lambda ranks, attributes: [None if ranks[0] is None else ranks[0] + 1], view=True)
def expand_dims(x: Tensor, axis: Int) -> Tensor:
    return x.unsqueeze(axis)


@contrib_op("Inverse", axes="matrices")
def inverse(x: Tensor) -> Tensor:
    """The inverse of each matrix. `inv_ex` does not wait to learn whether a matrix was singular."""
    return torch.linalg.inv_ex(widen(x)).inverse.to(x.dtype) if x.numel() else x


@contrib_op("NhwcMaxPool", axes="pool", shapes=keeping(1))
@with_attributes_of(pool_geometry)
def nhwc_max_pool(x: Tensor, **window: Any) -> Tensor:
    return max_pool(x.movedim(-1, 1), **window)[0].movedim(1, -1)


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
