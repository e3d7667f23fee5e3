"""Random arrays of every dtype, and shapes that include scalars and empty tensors."""

import ml_dtypes
import numpy as np

SIGNED = [np.int8, np.int16, np.int32, np.int64]
UNSIGNED = [np.uint8, np.uint16, np.uint32, np.uint64]
INTEGERS = SIGNED + UNSIGNED
FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]


def random_shape(rng, min_rank=0, max_rank=4, empty=True):
    sizes = [0, *[1, 2, 3, 4, 5] * 3][0 if empty else 1 :]
    return rng.choice(sizes, rng.integers(min_rank, max_rank, endpoint=True)).tolist()


def random_array(rng, shape, dtype=np.float32):
    """Integers span their whole range, at every order of magnitude."""
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        values = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        shifts = rng.integers(0, limits.bits, shape, dtype) * rng.integers(0, 2, shape, dtype)
        return np.asarray(values >> shifts, dtype)
    return np.asarray(rng.random(shape) < 0.5 if dtype is np.bool_ else rng.standard_normal(shape)).astype(dtype)


def broadcastable_shapes(rng, count):
    shape = random_shape(rng)
    suffixes = [shape[rng.integers(len(shape), endpoint=True) :] for _ in range(count)]
    return [[1 if rng.random() < 0.3 else size for size in suffix] for suffix in suffixes]


def random_axis(rng, rank):
    return int(rng.integers(-rank, rank))


def random_axes(rng, rank, at_least=0):
    """Distinct axes in any order, some counted from the back."""
    axes = rng.permutation(rank)[: rng.integers(at_least, rank, endpoint=True)]
    return [int(axis - rank * rng.integers(2)) for axis in axes]


def int64(values):
    return np.array(values, np.int64)
