"""How far one value is from another."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

# Around zero, approximations and the cancellation in sums leave no relative accuracy.
NOISE = 1e-6
# Past this a number is a mask's "minus infinity", which half precision holds as its own largest number.
_MASK, _HALF_MASK = 1e30, 6e4
# The worst element may be off by this many tolerances of the largest; a norm alone would hide it among millions.
_OUTLIER = 10
# Any element may be off by one tolerance of itself and this many of the typical size around it.
_NEIGHBOURS = 5
# A lenient comparison allows each element this many times as much.
_LENIENCY = 5
# Where values lie close together far from zero, their spread is the scale, down to this share of their size.
_LEAST_SPREAD = 0.05
# What a float32 sum may be off by, as a share of the largest, in a channel where its terms cancel.
_SUM_NOISE = 1e-5
# Fewer than this have no meaningful spread or median.
_ENOUGH_ELEMENTS = 8
# A channel with fewer non-zero elements, such as a nearly dead one after a ReLU, says nothing about its usual size.
_SMALLEST_CHANNEL = 8
# Elements fall into separate bands where this many powers of two between them are empty.
_BAND_GAP = 5
# In a tensor larger than this, a lone small element is near zero by chance and not a band of its own.
_FEW = 16
# About this many elements are enough for a median.
_SAMPLE = 1 << 16


class Difference(NamedTuple):
    """How far our value is from the reference's.

    error: the relative error, over the whole value or in its worst element, whichever is more.
    largest: the largest absolute difference.
    flaw: what is wrong whatever the tolerance: the shape, the dtype, a NaN, an integer.
    flipped: for whole numbers, the share of them that differ.
    worst: the element that decides the error, if one does.
    """

    error: float
    largest: float = 0.0
    flaw: str | None = None
    flipped: float = 0.0
    worst: str | None = None

    def within(self, tolerance: float) -> bool:
        return self.flaw is None and self.error <= tolerance

    @property
    def is_one_step(self) -> bool:
        """Whether whole numbers differ, and each by no more than one."""
        return self.flipped > 0 and self.largest <= 1


class Measure(NamedTuple):
    """How two values are compared.

    lenient: single elements are judged less strictly, as suits half precision and quantised activations.
    floor: a difference below this share of the largest element counts only towards the norm.
    channels: an axis along which each channel's median error counts too, whatever the floor.
    codes: 8-bit integers are quantised values, and are compared like floats.
    values: False for random results, of which only the shapes can be compared.
    """

    lenient: bool = False
    floor: float = 0.0
    channels: int | None = None
    codes: bool = False
    values: bool = True


def _flawed(flaw: str) -> Difference:
    return Difference(math.inf, math.inf, flaw)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def compare(ours: Any, theirs: Any, measure: Measure = Measure()) -> Difference:  # noqa: B008 (it is immutable)
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        ours, theirs = (np.array([mapping[key] for key in theirs]) for mapping in (ours, theirs))
    if isinstance(theirs, list) and isinstance(ours, list):
        if len(ours) != len(theirs):
            return _flawed(f"a sequence of {len(ours)} instead of {len(theirs)}")
        differences = (compare(*pair, measure) for pair in zip(ours, theirs))
        return max(differences, key=lambda each: (each.error, each.largest), default=Difference(0))
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        if ours is theirs:
            return Difference(0)
        return _flawed(f"a {type(ours).__name__} instead of a {type(theirs).__name__}")
    if ours.shape != theirs.shape:
        return _flawed(f"shape {list(ours.shape)} instead of {list(theirs.shape)}")
    if not measure.values or not theirs.size:
        return Difference(0)
    if is_float(theirs) or (measure.codes and theirs.dtype in (np.int8, np.uint8)):
        return _compare_numbers(ours, theirs, measure)
    return _compare_exactly(ours, theirs)


def _compare_exactly(ours: np.ndarray, theirs: np.ndarray) -> Difference:
    wrong = np.asarray(ours != theirs)
    if not (count := int(wrong.sum())):
        return Difference(0)
    is_text = theirs.dtype.kind in "OSU" or ours.dtype.kind in "OSU"
    largest = math.inf if is_text else float(abs(ours[wrong].astype(float) - theirs[wrong].astype(float)).max())
    return Difference(math.inf, largest, f"{count:,} of {theirs.size:,} exact values differ", count / theirs.size)


def _compare_numbers(ours: np.ndarray, theirs: np.ndarray, measure: Measure) -> Difference:
    is_half = ours.dtype == np.float16
    wide = theirs.dtype if theirs.dtype.kind == "c" or theirs.dtype == np.float64 else np.dtype(np.float32)
    ours, theirs = np.atleast_1d(ours.astype(wide, copy=False), theirs.astype(wide, copy=False))
    if abs(ours).max() < _MASK and abs(theirs).max() < _MASK:
        return _compare_finite(ours, theirs, measure)
    if (np.isnan(ours) != np.isnan(theirs)).any():
        return _flawed(f"{np.isnan(ours).sum():,} NaN where the reference has {np.isnan(theirs).sum():,}")
    with np.errstate(invalid="ignore", over="ignore"):
        if is_half:
            alike = (abs(ours) >= _HALF_MASK) & (np.sign(ours) == np.sign(theirs))
        else:
            alike = np.isclose(ours, theirs, 1e-2)
    settled = alike & (abs(theirs) >= _MASK) | np.isnan(theirs)
    ours, theirs = np.where(settled, 0, ours), np.where(settled, 0, theirs)
    if np.isinf(ours).any() or np.isinf(theirs).any():
        counts = f"{np.isinf(ours).sum():,} infinite values where the reference has {np.isinf(theirs).sum():,}"
        return _flawed(counts + ", a float16 overflow" * bool(is_half and np.isinf(ours).any()))
    exact = np.promote_types(wide, np.float64)  # in which what is left of the huge values cannot overflow
    return _compare_finite(ours.astype(exact), theirs.astype(exact), measure)


def _compare_finite(ours: np.ndarray, theirs: np.ndarray, measure: Measure) -> Difference:
    gap, size = abs(ours - theirs), abs(theirs)
    largest, top = float(gap.max()), float(size.max())
    if not largest or not top:
        return Difference(math.inf if largest else 0, largest)
    # Each is scaled to at most 1, so that its squares neither overflow nor vanish.
    norm = float(np.linalg.norm(size / top))
    if not measure.lenient and theirs.size >= _ENOUGH_ELEMENTS:
        scaled = theirs / top
        norm = max(float(np.linalg.norm(scaled - scaled.mean())), _LEAST_SPREAD * norm)
    error = largest / top * float(np.linalg.norm(gap / largest)) / norm
    is_whole = largest % 1 == 0 and not (abs(theirs) % 1).any() and not (gap % 1).any()
    overall = Difference(error, largest, flipped=float(np.mean(gap > 0)) if is_whole else 0.0)
    if measure.channels is not None and gap.ndim > 1 and largest > _SUM_NOISE * top:
        channel = _worst_channel(overall, gap - _SUM_NOISE * top, size, measure.channels)
        overall = max(overall, channel, key=lambda each: each.error)

    floor = max(measure.floor * top, NOISE * min(top, 1))
    if largest <= floor:
        return overall
    allowed = (size + _NEIGHBOURS * typical_magnitudes(size)) * (_LENIENCY if measure.lenient else 1)
    with np.errstate(over="ignore"):
        errors = (gap - floor) / np.minimum(allowed, _OUTLIER * top)
    index = np.unravel_index(errors.argmax(), errors.shape)
    if errors[index] <= overall.error:
        return overall
    worst = f"{ours[index]:.6g} instead of {theirs[index]:.6g} at {list(map(int, index))}"
    return overall._replace(error=float(errors[index]), worst=worst)


def _worst_channel(overall: Difference, gap: np.ndarray, size: np.ndarray, axis: int) -> Difference:
    """The median error of the worst channel.

    Flipped roundings are scattered, while a wrong weight or scale moves most elements of its channel.
    """
    relative = np.divide(gap, size, out=np.zeros_like(gap), where=size > 0)
    channels = np.moveaxis(relative, axis, 0).reshape(gap.shape[axis], -1)
    if channels.shape[1] < _ENOUGH_ELEMENTS:
        return overall
    medians = np.median(channels, axis=1)
    return overall._replace(error=float(medians.max()), worst=f"most of channel {medians.argmax()}")


def typical_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """The typical size around each element.

    It is the median of its band, or the mean of its slice along any axis if that is smaller. An element's own size
    will not do, since one that happens to be near zero carries the rounding of its neighbours. Nor will the whole
    tensor's, since boxes in pixels or a mask of -1e4 would hide wrong scores beside them.
    """
    present = magnitudes > 0
    typical = _band_medians(magnitudes, magnitudes[present])
    for axis in range(magnitudes.ndim):
        others = tuple(other for other in range(magnitudes.ndim) if other != axis)
        counts = present.sum(others, keepdims=True)
        means = magnitudes.sum(others, np.float64, keepdims=True) / np.maximum(counts, 1)
        typical = np.minimum(typical, np.where(counts >= _SMALLEST_CHANNEL, means, np.inf).astype(typical.dtype))
    return typical


def _band_medians(magnitudes: np.ndarray, non_zero: np.ndarray) -> np.ndarray:
    """For each element, the median of its band of similar magnitudes.

    Bands are peeled off from the top, and zeros count as part of what is left.
    """
    exponents = np.frexp(non_zero)[1]
    occupied = np.flatnonzero(np.bincount(exponents - exponents.min())) + exponents.min()
    rest = non_zero
    bands: list[tuple[float, np.ndarray]] = []
    for edge in reversed(np.ldexp(0.5, occupied[1:][np.diff(occupied) > _BAND_GAP])):
        above, below = rest[rest >= edge], rest[rest < edge]
        # Values that trail off towards zero leave such a gap by chance, with more of their own beneath it.
        trails_off = edge * 2**_BAND_GAP < _median(above)
        if trails_off or (below.size == 1 and magnitudes.size > _FEW):
            break
        rest, bands = below, [(edge, _median(above)), *bands]
    medians = _median(rest)
    for edge, median in bands:
        medians = np.where(magnitudes >= edge, median, medians)
    return medians


def _median(values: np.ndarray) -> np.ndarray:
    return np.median(values[:: values.size // _SAMPLE | 1])
