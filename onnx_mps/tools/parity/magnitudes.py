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
    """The typical size around each element.

    It is the median of its band, or the mean of its slice along any axis if that is smaller.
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
