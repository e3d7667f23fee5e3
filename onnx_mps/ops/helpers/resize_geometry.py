"""Where Resize samples: each axis's new size, and the position of each output in the input."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from onnx_mps.mps.kernels.resize import Axis
from onnx_mps.ops.registry import Floats, Ints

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
FLOAT32_POSITIONS = 2**22
# A scale with a larger denominator, such as 0.7, was rounded when it was stored. Exact arithmetic would let that error
# move sizes and ties by a whole element, so these are computed in float32, the scale's own type.
_ROUNDED_ABOVE = 1024


class Extent(NamedTuple):
    """How one axis is resized: from `length` to `size` elements, at the scale `up / down`.

    `scale` is the node's own, if it has one.
    """

    length: int
    size: int
    up: int
    down: int
    scale: float | None = None


def is_scale(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def scaled(length: int, scale: float) -> Extent:
    up, down = scale.as_integer_ratio()
    size = length * up // down
    if down > _ROUNDED_ABOVE and size < FLOAT32_POSITIONS:
        # The product in float32, as in onnxruntime: add half of its last bit, so that 10 * 0.7 is 7.
        power = next(2**bits for bits in range(24) if size < 2**bits)
        size = (length * up * 2**25 + power * down) // (down * 2**25)
    return Extent(length, size, up, down, scale)


def read_extents(lengths: list[int], scales: Floats | None, sizes: Ints | None, policy: Policy) -> list[Extent]:
    given = scales or sizes or ()
    if (scales and sizes) or len(given) != len(lengths):
        raise ValueError(f"exactly one of scales and sizes must be given, with {len(lengths)} values")
    if scales:
        if not all(map(is_scale, scales)):
            raise ValueError(f"scales must be positive and finite, but are {list(scales)}")
        return [scaled(length, float(scale)) for length, scale in zip(lengths, scales)]
    assert sizes is not None
    if any(size < 0 for size in sizes):
        raise ValueError(f"sizes must not be negative, but are {list(sizes)}")
    if policy == "stretch":
        return [Extent(length, size, size, length) for length, size in zip(lengths, sizes)]
    choose = min if policy == "not_larger" else max
    up, down = choose(((size, n) if n else (1, 1) for size, n in zip(sizes, lengths)), key=lambda r: r[0] / r[1])
    return [Extent(length, (2 * length * up + down) // (2 * down), up, down) for length in lengths]


def _positions(extent: Extent, transform: Transform, region: tuple[float, float]) -> tuple[int, int, int]:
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


def kernel_axis(
    extent: Extent, mode: Mode, transform: Transform, rounding: Rounding, antialias: int, region: tuple[float, float]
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
