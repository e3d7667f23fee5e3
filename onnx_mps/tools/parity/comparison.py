"""How far one value is from another."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

# Past this a number is a mask's "minus infinity", which half precision holds as its own largest number.
_MASK, _HALF_MASK = 1e30, 6e4
# One element may be off by this many tolerances of the largest; a norm alone would hide it among millions.
_OUTLIER = 10


class Difference(NamedTuple):
    """error: ‖ours − theirs‖ / ‖theirs‖, raised to a tenth of the worst element's error over the largest element.

    largest: the largest absolute difference.
    flaw: what is wrong whatever the tolerance: the shape, the dtype, a NaN, an integer.
    """

    error: float
    largest: float = 0.0
    flaw: str | None = None

    def within(self, tolerance: float) -> bool:
        return self.flaw is None and self.error <= tolerance


def _flawed(flaw: str, largest: float = math.inf) -> Difference:
    return Difference(math.inf, largest, flaw)


def is_float(array: np.ndarray) -> bool:
    return array.dtype.kind in "fc" or "float" in array.dtype.name


def compare(ours: Any, theirs: Any, *, rounded: bool = False, values: bool = True) -> Difference:
    """rounded: 8-bit integers are quantised values, which may be a step off. values: False for random results."""
    if isinstance(theirs, dict) and isinstance(ours, dict) and ours.keys() == theirs.keys():
        ours, theirs = (np.array([mapping[key] for key in theirs]) for mapping in (ours, theirs))
    if isinstance(theirs, list) and isinstance(ours, list):
        if len(ours) != len(theirs):
            return _flawed(f"a sequence of {len(ours)} instead of {len(theirs)}")
        return max(
            (compare(*pair, rounded=rounded, values=values) for pair in zip(ours, theirs)),
            key=lambda d: d.error,
            default=Difference(0),
        )
    if not (isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray)):
        return (
            Difference(0)
            if ours is theirs
            else _flawed(f"a {type(ours).__name__} instead of a {type(theirs).__name__}")
        )
    if ours.shape != theirs.shape:
        return _flawed(f"shape {list(ours.shape)} instead of {list(theirs.shape)}")
    if not values or not theirs.size:
        return Difference(0)
    if is_float(theirs) or (rounded and theirs.dtype in (np.int8, np.uint8)):
        return _compare_numbers(ours, theirs)
    wrong = int(np.count_nonzero(ours != theirs))
    return _flawed(f"{wrong:,} of {theirs.size:,} exact values differ") if wrong else Difference(0)


def _compare_numbers(ours: np.ndarray, theirs: np.ndarray) -> Difference:
    is_half = ours.dtype == np.float16
    wide = theirs.dtype if theirs.dtype.kind == "c" or theirs.dtype == np.float64 else np.dtype(np.float32)
    ours, theirs = ours.astype(wide, copy=False).ravel(), theirs.astype(wide, copy=False).ravel()
    if abs(ours).max() < _MASK and abs(theirs).max() < _MASK:
        return _compare_finite(ours, theirs)
    if (np.isnan(ours) != np.isnan(theirs)).any():
        return _flawed(f"{np.isnan(ours).sum():,} NaN where the reference has {np.isnan(theirs).sum():,}")
    with np.errstate(invalid="ignore", over="ignore"):
        alike = (
            (abs(ours) >= _HALF_MASK) & (np.sign(ours) == np.sign(theirs))
            if is_half
            else np.isclose(ours, theirs, 1e-2)
        )
    kept = ~(alike & (abs(theirs) >= _MASK) | np.isnan(theirs))
    ours, theirs = ours[kept], theirs[kept]
    if np.isinf(ours).any() or np.isinf(theirs).any():
        counts = f"{np.isinf(ours).sum():,} infinite values where the reference has {np.isinf(theirs).sum():,}"
        return _flawed(counts + ", a float16 overflow" * bool(is_half and np.isinf(ours).any()))
    return _compare_finite(ours, theirs)


def _compare_finite(ours: np.ndarray, theirs: np.ndarray) -> Difference:
    gap, size = abs(ours - theirs), abs(theirs)
    largest, scale = float(gap.max(initial=0)), float(size.max(initial=0))
    if not largest or not scale:
        return Difference(math.inf if largest else 0, largest)
    # Each is scaled to at most 1, so that its squares neither overflow nor vanish.
    spread = float(np.linalg.norm(gap / largest) / np.linalg.norm(size / scale))
    return Difference(largest / scale * max(spread, 1 / _OUTLIER), largest)
