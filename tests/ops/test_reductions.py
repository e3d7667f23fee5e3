import math

import numpy as np
import pytest

from tests.support.graphs import assert_same
from tests.support.layer_checks import check, normal, ours, pick, reference
from tests.support.samples import int64, random_array, random_axes, random_axis, random_shape

KINDS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]
OF_NOTHING = {"LogSum": -np.inf, "LogSumExp": -np.inf, "Max": -np.inf, "Min": np.inf, "Prod": 1, "Mean": np.nan}


@pytest.mark.parametrize("kind", KINDS)
def test_reductions(kind, device):
    rng = np.random.default_rng(0)
    for _ in range(12):
        x = np.asarray(rng.uniform(0.5, 1.5, random_shape(rng, 0, 6, empty=False)), np.float32)
        axes, keepdims = random_axes(rng, x.ndim), int(rng.integers(2))
        if axes and rng.random() < 0.5:
            check(device, f"Reduce{kind}", [x], opset=pick(rng, 11, 12), axes=axes, keepdims=keepdims)
        else:
            check(device, f"Reduce{kind}", [x, int64(axes)], stored=pick(rng, [], [1]), keepdims=keepdims)


@pytest.mark.parametrize("kind", KINDS)
def test_reductions_of_empty_tensors(kind, device):
    """These are the specification's values: onnxruntime mistakes negative axes of empty tensors."""
    x = np.zeros((2, 0, 3), np.float32)
    filled = np.full((2, 3), OF_NOTHING.get(kind, 0), np.float32)
    assert_same(ours(device, f"Reduce{kind}", [x, int64([-2])], keepdims=0), [filled])
    assert_same(ours(device, f"Reduce{kind}", [x, int64([0])]), [x[:1]])


@pytest.mark.parametrize(("kind", "function"), [("SumSquare", np.square), ("L2", np.abs), ("Max", np.positive)])
def test_reducing_no_axis_keeps_the_other_steps(kind, function, device):
    x = normal(np.random.default_rng(0), 2, 3)
    assert_same(ours(device, f"Reduce{kind}", [x], noop_with_empty_axes=1), [function(x)])


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint32, np.uint64])
def test_integer_reductions_are_exact(dtype, device):
    x = random_array(np.random.default_rng(0), [8, 5], dtype)

    def assert_rows(kind, x, expected):
        assert_same(ours(device, f"Reduce{kind}", [x, int64([1])], keepdims=0), [np.array(expected, dtype)])

    assert_rows("Sum", x, x.sum(1, dtype))
    assert_rows("L1", x, np.abs(x).sum(1, dtype))
    assert_rows("Prod", x, x.prod(1, dtype))
    assert_rows("SumSquare", x, (x * x).sum(1, dtype))
    assert_rows("Max", x, x.max(1))
    assert_rows("Min", x, x.min(1))
    assert_rows("Max", x[:, :0], [np.iinfo(dtype).min] * 8)
    eighths, small = x >> 3, x >> (np.iinfo(dtype).bits // 2 + 2)
    assert_rows("Mean", eighths, [abs(sum(row)) // 5 * (1 if sum(row) > 0 else -1) for row in eighths.tolist()])
    assert_rows("L2", small, [math.isqrt(sum(value**2 for value in row)) for row in small.tolist()])


@pytest.mark.parametrize(("kind", "expected"), [("Mean", 300), ("L2", 19200), ("LogSum", math.log(300 * 4096))])
def test_float16_does_not_overflow_on_the_way(kind, expected, device):
    x = np.full(4096, 300, np.float16)
    assert_same(ours(device, f"Reduce{kind}", [x]), [np.float16([expected])], rtol=1e-3)


@pytest.mark.parametrize("seed", range(24))
def test_running_sums_and_products(seed, device):
    rng = np.random.default_rng(seed)
    x = random_array(rng, random_shape(rng, 1, 6, empty=False), pick(rng, np.float32, np.int64, np.uint64))
    axis = int64(random_axis(rng, x.ndim))
    details = {"exclusive": seed % 2, "reverse": seed // 2 % 2, "opset": 26, "stored": [1]}
    check(device, pick(rng, "CumSum", "CumProd"), [x, axis], reference, **details)


def test_running_sum_of_nothing(device):
    x = np.zeros((2, 0), np.int32)
    assert_same(ours(device, "CumSum", [x, int64(1)], exclusive=1, reverse=1), [x])
