"""What a tensor's values show. Training leaves irregular numbers; a formula or a person leaves a pattern."""

from __future__ import annotations

import math

import numpy as np

HUGE = 1e4  # from here on a number stands for infinity

# What the constants in formulas are made of, besides short decimals.
_FAMOUS = (1, math.pi, math.e, math.log(2), math.log(10), math.log(10000), math.sqrt(math.pi))
_SELU = (1.6732632423543772, 1.0507009873554805, 1.7580993408473766)


def is_uniform(array: np.ndarray) -> bool:
    return bool((array == array.flat[0]).all())


def is_formula(array: np.ndarray) -> bool:
    """Whether the values are a mask, a grid, a window, a blur, a filterbank or sines. Equal values show nothing."""
    if not np.isfinite(array).all() or (np.abs(array).max() >= HUGE and len(np.unique(array)) <= 3):
        return True
    if is_uniform(array):
        return False
    return bool((array % 0.5 == 0).all()) or _is_mirrored(array.ravel()) or is_transform(array)


def is_transform(array: np.ndarray) -> bool:
    """Whether the matrix holds sinusoids, as a Fourier transform does, or overlapping bands, as a mel scale does."""
    array = array.squeeze()
    if array.ndim < 2:
        return False
    matrix = array.reshape(-1, array.shape[-1])
    is_bands = matrix.min() == 0 and np.count_nonzero(matrix) < matrix.size / 3 and (matrix % 0.5).any()
    # The first rows may be set aside, for padding or a class token.
    return bool(is_bands) or any(_has_waves(rows[first : first + 4]) for rows in (matrix, matrix.T) for first in (0, 2))


def _has_waves(rows: np.ndarray) -> bool:
    """Whether four rows follow sinusoids, along which (previous + next) / current is constant."""
    spread = rows.std(axis=0).max() if len(rows) == 4 and rows.shape[1] >= 4 else 0
    if not spread or np.allclose(np.diff(rows, 2, axis=0), 0, atol=1e-3 * spread):
        return False
    a, b, c, d = rows
    return bool(np.abs((a + c) * c - (b + d) * b).max() < 5e-3 * spread * np.abs(rows).max())


def _is_mirrored(flat: np.ndarray) -> bool:
    """Whether the values are symmetric, or are so without the first, as a periodic window is."""
    return any(len(part) > 2 and np.abs(part - part[::-1]).max() < 1e-4 * np.ptp(part) for part in (flat, flat[1:]))


def is_progression(array: np.ndarray) -> bool:
    """Whether a vector only rises or only falls, too regularly for chance, as frequencies and schedules do."""
    if array.size != max(array.shape, default=1) or array.size < 3:
        return False
    flat = array.ravel().astype(np.float64)
    steps = np.diff(flat)
    if not steps.any() or not ((steps >= 0).all() or (steps <= 0).all()):
        return False
    is_geometric = np.allclose(flat[1:-1] ** 2, flat[:-2] * flat[2:], rtol=5e-3, atol=0)
    return len(flat) >= 8 or is_geometric or np.allclose(steps, steps[0], rtol=1e-3, atol=0)


def is_repetitive(array: np.ndarray) -> bool:
    """Whether values recur, as in anchor boxes. Only the first count, since half precision has few in all."""
    first = array.ravel()[:64]
    return not is_uniform(array) and (2 * len(np.unique(first)) <= len(first) or bool((array * 32 % 1 == 0).all()))


def is_grid(array: np.ndarray) -> bool:
    """Whether the rows are points or boxes laid out over an image, so that each coordinate recurs."""
    array = array.squeeze()
    if array.ndim < 2 or array.size < 16 or is_uniform(array):
        return False
    coordinates = array.reshape(-1, array.shape[-1]).T if array.shape[-1] <= 4 else array.reshape(len(array), -1)
    if len(coordinates) > 4:
        return False
    # A long tensor in half precision repeats its values by chance, but not among its first few.
    repeats_early = any(2 * len(np.unique(each[:64])) <= len(each[:64]) for each in coordinates)
    return repeats_early and all(2 * len(np.unique(each)) <= len(each) for each in coordinates)


def is_typed(array: np.ndarray) -> bool:
    """Whether a person could have written each number: 0.485, 1 / 255, sqrt(2 / pi)."""
    return array.size <= 64 and all(map(_is_typed, np.abs(array).ravel().tolist()))


def _is_typed(number: float) -> bool:
    if not 1e-5 < number < HUGE or _is_short(number, 5) or _is_short(1 / number, 4):
        return True
    if any(math.isclose(number, known, rel_tol=1e-4) for known in _SELU):
        return True
    bases = [number * famous**sign for famous in _FAMOUS for sign in (1, -1)]
    multiples = any(_is_short(base**power, 2) for base in bases for power in (1, -1, 2, -2))
    wholes = [number**power for power in (-1, 2, -2, -4)]
    return multiples or any(whole < 1e5 and math.isclose(whole, round(whole), rel_tol=5e-7) for whole in wholes)


def _is_short(number: float, digits: int) -> bool:
    return math.isclose(number, float(f"{number:.{digits}g}"), rel_tol=2e-7)
