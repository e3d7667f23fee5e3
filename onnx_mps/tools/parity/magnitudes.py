"""The size against which each element's error is judged.

An element's own size will not do, since one that happens to be near zero carries the rounding of its neighbours. Nor
will the whole tensor's, since boxes in pixels or a mask of -1e4 would hide wrong scores beside them.
"""

from __future__ import annotations

import numpy as np

# A channel with fewer non-zero elements, such as a nearly dead one after a ReLU, says nothing about its usual size.
_SMALLEST_CHANNEL = 8
# Elements fall into separate bands where this many powers of two between them are empty.
_BAND_GAP = 5
# In a tensor larger than this, a lone small element is near zero by chance and not a band of its own.
_FEW = 16
# About this many elements are enough for a median.
_SAMPLE = 1 << 16


def typical_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """For each element: the median of its band, or the mean of its slice along any axis if that is smaller."""
    present = magnitudes > 0
    typical = _band_medians(magnitudes, magnitudes[present])
    for axis in range(magnitudes.ndim):
        others = tuple(other for other in range(magnitudes.ndim) if other != axis)
        counts = present.sum(others, keepdims=True)
        means = magnitudes.sum(others, np.float64, keepdims=True) / np.maximum(counts, 1)
        typical = np.minimum(typical, np.where(counts >= _SMALLEST_CHANNEL, means, np.inf).astype(typical.dtype))
    return typical


def _band_medians(magnitudes: np.ndarray, non_zero: np.ndarray) -> np.ndarray:
    """Zeros count as part of the lowest band."""
    exponents = np.frexp(non_zero)[1]
    occupied = np.flatnonzero(np.bincount(exponents - exponents.min())) + exponents.min()
    starts = occupied[1:][np.diff(occupied) > _BAND_GAP]
    if not starts.size:
        return np.median(non_zero[:: non_zero.size // _SAMPLE | 1])
    bands = np.searchsorted(starts, exponents, side="right")
    medians: list[float] = []
    for band in reversed(range(starts.size + 1)):
        members = non_zero[bands == band]
        is_stray = bool(medians) and members.size == 1 and magnitudes.size > _FEW
        medians.insert(0, medians[0] if is_stray else float(np.median(members)))
    edges = np.ldexp(0.5, starts)
    return np.array(medians, magnitudes.dtype)[np.searchsorted(edges, magnitudes, side="right")]
