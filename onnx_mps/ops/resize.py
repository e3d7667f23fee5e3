"""Resize and Upsample: `F.interpolate` where it computes the same, the resampling kernel elsewhere."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.metal.resize import Axis, Filter, resample
from onnx_mps.ops.registry import Floats, Ints, op
from onnx_mps.workarounds.hollow import hollow

Mode = Literal["nearest", "linear", "cubic"]
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]
Transform = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]

_TORCH_MODES = {
    ("nearest", 3): "nearest",
    ("nearest", 4): "nearest",
    ("nearest", 5): "nearest",
    ("linear", 3): "linear",
    ("linear", 4): "bilinear",
    ("linear", 5): "trilinear",
    ("cubic", 4): "bicubic",
}
# The transforms of the form `(i + shift) / scale + offset`.
_SHIFT_AND_OFFSET = {
    "half_pixel": (0.5, -0.5),
    "pytorch_half_pixel": (0.5, -0.5),
    "asymmetric": (0.0, 0.0),
    "tf_half_pixel_for_nn": (0.5, 0.0),
}
# As in onnxruntime, a float32 position within 1e-6 of a half counts as a tie.
_THRESHOLDS = {"floor": 1.0, "ceil": 0.0, "round_prefer_floor": 0.5 + 1e-6, "round_prefer_ceil": 0.5 - 1e-6}
# Below this, float32 has bits to spare for a position's fraction.
_FLOAT32_POSITIONS = 2**22
# A scale with a larger denominator, such as 0.7, was rounded when it was stored. Exact arithmetic would let that error
# move sizes and ties by a whole element, so these are computed in float32, the scale's own type.
_ROUNDED_ABOVE = 1024


class _Extent(NamedTuple):
    """An axis goes from `length` to `size` elements at the scale `up / down`; `scale` is the node's, if it has one."""

    length: int
    size: int
    up: int
    down: int
    scale: float | None = None


def _scaled(length: int, scale: float) -> _Extent:
    up, down = scale.as_integer_ratio()
    size = length * up // down
    if down > _ROUNDED_ABOVE and size < _FLOAT32_POSITIONS:
        # The product in float32, as in onnxruntime: add half of its last bit, so that 10 * 0.7 is 7.
        power = next(2**bits for bits in range(24) if size < 2**bits)
        size = (length * up * 2**25 + power * down) // (down * 2**25)
    return _Extent(length, size, up, down, scale)


def _extents(lengths: list[int], scales: Floats | None, sizes: Ints | None, policy: Policy) -> list[_Extent]:
    given = scales or sizes or ()
    if (scales and sizes) or len(given) != len(lengths):
        raise ValueError(f"exactly one of scales and sizes must be given, with {len(lengths)} values")
    if scales:
        if not all(0 < scale < math.inf for scale in scales):
            raise ValueError(f"scales must be positive and finite, but are {list(scales)}")
        return [_scaled(length, float(scale)) for length, scale in zip(lengths, scales)]
    assert sizes
    if any(size < 0 for size in sizes):
        raise ValueError(f"sizes must not be negative, but are {list(sizes)}")
    if policy == "stretch":
        return [_Extent(length, size, size, length) for length, size in zip(lengths, sizes)]
    choose = min if policy == "not_larger" else max
    up, down = choose(((size, n) if n else (1, 1) for size, n in zip(sizes, lengths)), key=lambda r: r[0] / r[1])
    return [_Extent(length, (2 * length * up + down) // (2 * down), up, down) for length in lengths]


def _is_kept(extent: _Extent) -> bool:
    if torch.compiler.is_compiling():
        # Imported late, as it loads sympy. A plain comparison would tie the trace to sizes that differ.
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        return statically_known_true(extent.up == extent.down)
    return extent.up == extent.down


def _torch_nearest_matches(extent: _Extent, transform: Transform, rounding: Rounding) -> bool:
    """torch takes element `floor(i * float32(length / size))`, which can fall just short of a whole number."""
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
    if not compiling and extent.size * down >= _FLOAT32_POSITIONS:
        return False
    if up & (up - 1) == 0:
        return True
    # Whole positions do no harm if only the first output has one, or if the ratio was rounded up.
    return not compiling and (extent.size == up or _as_float32(down / up) * up >= down)


def _as_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]


def _interpolate(
    x: Tensor, extents: list[_Extent], mode: Mode, transform: Transform, rounding: Rounding
) -> Tensor | None:
    """The result through `F.interpolate`, if that computes the same."""
    torch_mode = _TORCH_MODES.get((mode, x.ndim))
    if torch_mode is None or not x.is_floating_point() or any(e.up != e.down for e in extents[:2]):
        return None
    spatial = extents[2:]
    sizes = [extent.size for extent in spatial]
    if mode == "nearest":
        matches = all(_torch_nearest_matches(extent, transform, rounding) for extent in spatial)
        return F.interpolate(x, sizes) if matches else None
    if not torch.compiler.is_compiling() and max(*sizes, *x.shape[2:]) >= _FLOAT32_POSITIONS:
        return None
    if transform == "align_corners":
        return F.interpolate(x, sizes, mode=torch_mode, align_corners=True)
    if transform != "half_pixel" and (transform != "pytorch_half_pixel" or any(size == 1 for size in sizes)):
        return None
    scales = [extent.scale for extent in spatial if extent.scale is not None]
    if len(scales) < len(spatial):
        whole = all(e.size * e.down == e.length * e.up for e in spatial)
        return F.interpolate(x, sizes, mode=torch_mode) if whole else None
    # torch multiplies by the scale in float64, and copies an axis whose size stays.
    if any(e.size != e.length * e.up // e.down or (1 < s < 2 and e.size == e.length) for e, s in zip(spatial, scales)):
        return None
    return F.interpolate(x, scale_factor=scales, mode=torch_mode)


def _positions(extent: _Extent, transform: Transform, region: tuple[float, float]) -> tuple[int, int, int]:
    """The transform as the step, start and denominator of an `Axis`."""
    length, size, up, down, _ = extent
    if transform == "asymmetric":
        return down, 0, up
    if transform == "tf_half_pixel_for_nn":
        return 2 * down, down, 2 * up
    if transform == "half_pixel_symmetric":
        return 2 * down, (length - 1) * up - (size - 1) * down, 2 * up
    if transform == "tf_crop_and_resize":
        # The finest grid for the region's ends on which every position fits in 64 bits.
        grid = 2 ** (60 - int(length * size * (1 + max(map(abs, region)))).bit_length())
        first, last = (round(end * grid) * (length - 1) for end in region)
        return (last - first, first * (size - 1), grid * (size - 1)) if size > 1 else (0, first + last, 2 * grid)
    if transform != "half_pixel" and size == 1:
        return 0, 0, 1
    return (length - 1, 0, size - 1) if transform == "align_corners" else (2 * down, down - up, 2 * up)


def _axis(
    extent: _Extent, mode: Mode, transform: Transform, rounding: Rounding, antialias: int, region: tuple[float, float]
) -> Axis:
    step, start, denominator = _positions(extent, transform, region)
    axis = Axis(extent.size, step, start, denominator)
    if mode != "nearest":
        support = 2 if mode == "cubic" else 1
        if antialias and extent.up < extent.down:
            return axis._replace(radius=-(-support * extent.down // extent.up), stretch=extent.up / extent.down)
        return axis._replace(radius=support)
    if extent.scale is not None and extent.down > _ROUNDED_ABOVE and step != 0 and transform in _SHIFT_AND_OFFSET:
        shift, offset = _SHIFT_AND_OFFSET[transform]
        return axis._replace(scale=extent.scale, shift=shift, offset=offset, threshold=_THRESHOLDS[rounding])
    limits = {"floor": 2 * denominator, "ceil": 0, "round_prefer_floor": denominator}
    return axis._replace(round_above=limits.get(rounding, denominator - 1))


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


@op("Resize", since=11, shader="resize")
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
    extents = _extents([lengths[dim] for dim in dims], scales, sizes, keep_aspect_ratio_policy)
    if axes:
        extents = [extents[dims.index(dim)] if dim in dims else _scaled(n, 1.0) for dim, n in enumerate(lengths)]
    if any(extent.size == 0 for extent in extents):
        return hollow([extent.size for extent in extents], x)
    if x.numel() == 0:
        raise ValueError(f"an empty input of shape {lengths} cannot be resized to {[e.size for e in extents]}")

    if not antialias and (mode != "cubic" or (cubic_coeff_a == -0.75 and not exclude_outside)):
        y = _interpolate(x, extents, mode, transform, nearest_mode)
        if y is not None:
            return y

    crops, whole = transform == "tf_crop_and_resize", (0.0, 1.0)
    if crops and roi and len(roi) != 2 * len(dims):
        raise ValueError(f"roi must hold {2 * len(dims)} values, but holds {len(roi)}")
    regions = dict(zip(dims, zip(roi, roi[len(dims) :]))) if crops and roi else {}
    resampled = {
        dim: _axis(extent, mode, transform, nearest_mode, antialias, regions.get(dim, whole))
        for dim, extent in enumerate(extents)
        if not _is_kept(extent) or regions.get(dim, whole) != whole
    }
    return _resample(
        x, resampled, Filter(mode == "cubic", bool(exclude_outside), crops, cubic_coeff_a, extrapolation_value)
    )


@op("Upsample", since=7, shader="resize")
@op("Resize", since=10, shader="resize")
def resize_10(x: Tensor, scales: Floats, *, mode: Literal["nearest", "linear"] = "nearest") -> Tensor:
    """These versions name no rounding. Like onnxruntime, round down where an axis grows, up where it shrinks."""
    if mode == "nearest" and any(scale < 1 for scale in scales):
        shrinking = [min(scale, 1.0) for scale in scales]
        x = resize(x, scales=shrinking, coordinate_transformation_mode="asymmetric", nearest_mode="ceil")
        scales = [max(scale, 1.0) for scale in scales]
    return resize(x, scales=scales, coordinate_transformation_mode="asymmetric", mode=mode, nearest_mode="floor")
