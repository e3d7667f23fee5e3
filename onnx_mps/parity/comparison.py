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
    mask_from = _HALF_MASK if ours.dtype == np.float16 else _MASK
    wide = np.complex128 if theirs.dtype.kind == "c" else np.float64
    ours, theirs = ours.astype(wide).ravel(), theirs.astype(wide).ravel()
    if (np.isnan(ours) != np.isnan(theirs)).any():
        return _flawed(f"{np.isnan(ours).sum():,} NaN where the reference has {np.isnan(theirs).sum():,}")
    with np.errstate(invalid="ignore", over="ignore"):
        masked = (abs(theirs) >= _MASK) & (abs(ours) >= mask_from) & (np.sign(ours) == np.sign(theirs))
        if mask_from == _MASK:
            masked &= np.isclose(ours, theirs, rtol=1e-2)
    kept = ~(masked | np.isnan(theirs))
    ours, theirs = ours[kept], theirs[kept]
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        overflow = ", a float16 overflow" if mask_from == _HALF_MASK and np.isinf(ours).any() else ""
        return _flawed(
            f"{np.isinf(ours).sum():,} infinite values where the reference has {np.isinf(theirs).sum():,}{overflow}"
        )
    gap = abs(ours - theirs)
    largest, scale = float(gap.max(initial=0)), float(abs(theirs).max(initial=0))
    if not largest or not scale:
        return Difference(math.inf if largest else 0, largest)
    error = np.linalg.norm(gap / scale) / np.linalg.norm(theirs / scale)
    return Difference(max(float(error), largest / scale / _OUTLIER), largest)
