"""Resize and Upsample: `F.interpolate` where it computes the same, the resampling kernel elsewhere."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.kernels.resize import Axis, Filter, resample
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.ops.helpers.resize_geometry import (
    FLOAT32_POSITIONS,
    Extent,
    Mode,
    Policy,
    Rounding,
    Transform,
    is_scale,
    kernel_axis,
    read_extents,
    scaled,
)
from onnx_mps.ops.helpers.shapes import resize_shape
from onnx_mps.ops.registry import Floats, Ints, op

_TORCH_MODES = {
    ("nearest", 3): "nearest",
    ("nearest", 4): "nearest",
    ("nearest", 5): "nearest",
    ("linear", 3): "linear",
    ("linear", 4): "bilinear",
    ("linear", 5): "trilinear",
    ("cubic", 4): "bicubic",
}


def _is_kept(extent: Extent) -> bool:
    if torch.compiler.is_compiling():
        # Imported late, as it loads sympy. A plain comparison would tie the trace to sizes that differ.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(extent.up == extent.down)
    return extent.up == extent.down


def _torch_nearest_matches(extent: Extent, transform: Transform, rounding: Rounding) -> bool:
    """Whether torch's nearest-neighbour mode picks the elements that the node does.

    torch takes element `floor(i * float32(length / size))`, which can fall just short of a whole number.
    """
    compiling = torch.compiler.is_compiling()
    if compiling and (extent.scale is None or extent.down != 1):
        return False
    up, down = extent.up, extent.down
    if transform == "asymmetric":
        floors = rounding == "floor"
    elif transform == "tf_half_pixel_for_nn":
        floors = rounding == "floor" and up % down == 0
    else:
        floors = "half_pixel" in transform and rounding.startswith("round") and up % down == 0
    if not floors or extent.size * down != extent.length * up:
        return False
    common = math.gcd(up, down)
    up, down = up // common, down // common
    if not compiling and extent.size * down >= FLOAT32_POSITIONS:
        return False
    if up & (up - 1) == 0:
        return True
    # Whole positions do no harm if only the first output has one, or if the ratio was rounded up.
    return not compiling and (extent.size == up or _as_float32(down / up) * up >= down)


def _as_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _torch_options(
    extents: list[Extent], mode: Mode, transform: Transform, rounding: Rounding
) -> dict[str, Any] | None:
    """The arguments with which `F.interpolate` computes the same, if there are any."""
    torch_mode = _TORCH_MODES.get((mode, len(extents)))
    if torch_mode is None or any(e.up != e.down for e in extents[:2]):
        return None
    spatial = extents[2:]
    by_size = {"size": [extent.size for extent in spatial], "mode": torch_mode}
    if mode == "nearest":
        return by_size if all(_torch_nearest_matches(extent, transform, rounding) for extent in spatial) else None
    if not torch.compiler.is_compiling() and any(max(e.length, e.size) >= FLOAT32_POSITIONS for e in spatial):
        return None
    if transform == "align_corners":
        return {**by_size, "align_corners": True}
    if transform != "half_pixel" and (transform != "pytorch_half_pixel" or any(e.size == 1 for e in spatial)):
        return None
    scales = [extent.scale for extent in spatial if extent.scale is not None]
    if len(scales) < len(spatial):
        return by_size if all(e.size * e.down == e.length * e.up for e in spatial) else None
    # torch multiplies by the scale in float64, and copies an axis whose size stays.
    if any(e.size != e.length * e.up // e.down or (1 < s < 2 and e.size == e.length) for e, s in zip(spatial, scales)):
        return None
    return {"scale_factor": scales, "mode": torch_mode}


def _torch_has_filter(mode: Mode, antialias: int, cubic_coeff_a: float, exclude_outside: int) -> bool:
    return not antialias and (mode != "cubic" or (cubic_coeff_a == -0.75 and not exclude_outside))


def _torch_suffices(arguments: Sequence[Any], attributes: Attributes) -> bool:
    """Whether `F.interpolate` computes the node. What the file leaves to run time is judged on a typical image."""
    scales = arguments[2] if len(arguments) > 2 else attributes.get("scales")
    if not isinstance(scales, Sequence) or not scales or "axes" in attributes or not all(map(is_scale, scales)):
        scales = [1.0, 1.0, 1.5, 1.5]
    given = {**(resize.__kwdefaults__ or {}), **attributes}
    mode, transform, rounding = given["mode"], given["coordinate_transformation_mode"], given["nearest_mode"]
    return (
        _torch_has_filter(mode, given["antialias"], given["cubic_coeff_a"], given["exclude_outside"])
        and _torch_options([scaled(64, float(scale)) for scale in scales], mode, transform, rounding) is not None
    )


def _resample(x: Tensor, axes: dict[int, Axis], shape: Filter) -> Tensor:
    """Resample from the last axis to the first, two neighbours at a time."""
    y = x.float() if not x.is_floating_point() and any(axis.radius for axis in axes.values()) else x
    pending = dict(axes)
    for dim in sorted(axes, reverse=True):
        if dim not in pending:
            continue
        pair = [pending.pop(neighbour) for neighbour in (dim - 1, dim) if neighbour in pending]
        before, after = y.shape[: dim + 1 - len(pair)], y.shape[dim + 1 :]
        planes = y.reshape(math.prod(before), y.shape[dim - 1] if len(pair) == 2 else 1, y.shape[dim], math.prod(after))
        y = resample(planes, pair, shape).reshape(*before, *(axis.size for axis in pair), *after)
    if y.dtype == x.dtype:
        return y
    limits = torch.iinfo(x.dtype)
    # The upper limit of a wide type is not a float32, and would round out of range.
    return y.round().clamp(float(limits.min), float(limits.max - (limits.max >> 24))).to(x.dtype)


@op("Resize", since=11, shader="resize", torch_suffices=_torch_suffices, axes="resize", shapes=resize_shape)
def resize(
    x: Tensor,
    roi: Floats | None = None,
    scales: Floats | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: Transform = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Mode = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Tensor:
    transform, lengths = coordinate_transformation_mode, list(x.shape)
    dims = [range(x.ndim)[axis] for axis in axes] if axes else list(range(x.ndim))
    extents = read_extents([lengths[dim] for dim in dims], scales, sizes, keep_aspect_ratio_policy)
    if axes:
        extents = [extents[dims.index(dim)] if dim in dims else scaled(n, 1.0) for dim, n in enumerate(lengths)]
    if any(extent.size == 0 for extent in extents):
        return zeros_from([extent.size for extent in extents], x)
    if x.numel() == 0:
        raise ValueError(f"an empty input of shape {lengths} cannot be resized to {[e.size for e in extents]}")

    # Vision transformers resize their positions to the size that they have. torch would copy them, slowly.
    changes = not all(map(_is_kept, extents))
    if changes and x.is_floating_point() and _torch_has_filter(mode, antialias, cubic_coeff_a, exclude_outside):
        options = _torch_options(extents, mode, transform, nearest_mode)
        if options is not None:
            return F.interpolate(x, **options)

    crops, whole = transform == "tf_crop_and_resize", (0.0, 1.0)
    if crops and roi and len(roi) != 2 * len(dims):
        raise ValueError(f"roi must hold {2 * len(dims)} values, but holds {len(roi)}")
    regions = dict(zip(dims, zip(roi, roi[len(dims) :]))) if crops and roi else {}
    resampled = {
        dim: kernel_axis(extent, mode, transform, nearest_mode, antialias, regions.get(dim, whole))
        for dim, extent in enumerate(extents)
        if not _is_kept(extent) or regions.get(dim, whole) != whole
    }
    return _resample(
        x, resampled, Filter(mode == "cubic", bool(exclude_outside), crops, cubic_coeff_a, extrapolation_value)
    )


def _is_nearest(arguments: Sequence[Any], attributes: Attributes) -> bool:
    return attributes.get("mode") != "linear"


@op("Upsample", since=7, shader="resize", torch_suffices=_is_nearest, axes="resize", shapes=resize_shape)
@op("Resize", since=10, shader="resize", torch_suffices=_is_nearest, axes="resize", shapes=resize_shape)
def resize_10(x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    """Resize of opset 10 and Upsample, which name no rounding.

    Like onnxruntime, they round down where an axis grows, and up where it shrinks.
    """
    if mode == "nearest" and any(scale < 1 for scale in scales):
        shrinking = [min(scale, 1.0) for scale in scales]
        x = resize(x, scales=shrinking, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
        scales = [max(scale, 1.0) for scale in scales]
    return resize(x, scales=scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")
