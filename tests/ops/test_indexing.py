import numpy as np
import pytest

from onnx_mps.errors import ExecutionError
from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, ours, pick, reference
from tests.support.samples import INTEGERS, int64, random_array, random_axis, random_shape

DTYPES = (np.float32, np.float32, np.int32, np.int64, np.uint16, np.uint64, np.bool_)
COMBINE = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def random_indices(rng, shape, length, dtype=np.int64):
    return np.asarray(rng.integers(-length, length, shape, dtype))


def random_data(rng, dtypes=DTYPES):
    return random_array(rng, random_shape(rng, 1, empty=False), pick(rng, *dtypes))


@pytest.mark.parametrize("seed", range(30))
def test_gather(seed, device):
    rng = np.random.default_rng(seed)
    x = random_data(rng)
    axis = random_axis(rng, x.ndim)
    indices = random_indices(rng, random_shape(rng, 0, 2), x.shape[axis], pick(rng, np.int32, np.int64))
    check(device, "Gather", [x, indices], stored=pick(rng, [], [0], [1]), axis=axis, opset=pick(rng, 11, 13))


def test_gather_from_an_empty_tensor(device):
    check(device, "Gather", [np.zeros((3, 0), np.float32), int64([[2, -1]])])
    check(device, "Gather", [np.zeros((0, 3), np.float32), int64([])])


def element_indices(rng, x, axis):
    shape = [int(rng.integers(1, size, endpoint=True)) for size in x.shape]
    shape[axis] = int(rng.integers(0, 7))
    return random_indices(rng, shape, x.shape[axis], pick(rng, np.int32, np.int64))


@pytest.mark.parametrize("seed", range(20))
def test_gather_elements(seed, device):
    rng = np.random.default_rng(seed)
    x = random_data(rng)
    axis = random_axis(rng, x.ndim)
    check(device, "GatherElements", [x, element_indices(rng, x, axis)], axis=axis)


def coordinates(rng, leading, sizes):
    return np.stack([random_indices(rng, leading, size) for size in sizes], -1)


@pytest.mark.parametrize("seed", range(30))
def test_gather_nd(seed, device):
    rng = np.random.default_rng(seed)
    x = random_data(rng)
    batch = int(rng.integers(x.ndim))
    depth = rng.integers(1, x.ndim - batch, endpoint=True)
    indices = coordinates(rng, [*x.shape[:batch], *random_shape(rng, 0, 2)], x.shape[batch : batch + depth])
    check(device, "GatherND", [x, indices], batch_dims=batch)


@pytest.mark.parametrize("seed", range(30))
def test_scatter_elements(seed, device):
    rng = np.random.default_rng(seed)
    x = random_data(rng, [np.float32, np.int32, np.int64])
    axis, reduction = random_axis(rng, x.ndim), pick(rng, "none", *COMBINE)
    indices = element_indices(rng, x, axis)
    if reduction == "none":
        # The outcome of writing twice to one place is undefined.
        indices = indices.take(range(min(indices.shape[axis], 1)), axis)
    inputs = [x, indices, random_array(rng, indices.shape, x.dtype.type)]
    check(device, "ScatterElements", inputs, axis=axis, reduction=reduction)


@pytest.mark.parametrize("seed", range(30))
def test_scatter_nd(seed, device):
    rng = np.random.default_rng(seed)
    x = random_data(rng, [np.float32, np.int32, np.int64])
    depth, reduction = rng.integers(1, x.ndim, endpoint=True), pick(rng, "none", *COMBINE)
    leading = pick(rng, [], [1], [0]) if reduction == "none" else random_shape(rng, 0, 2)
    updates = random_array(rng, [*leading, *x.shape[depth:]], x.dtype.type)
    check(device, "ScatterND", [x, coordinates(rng, leading, x.shape[:depth]), updates], reduction=reduction)


@pytest.mark.parametrize("dtype", [*INTEGERS, np.bool_])
def test_scatter_reductions_of_integers_are_exact(dtype, device):
    rng = np.random.default_rng(0)
    x, indices, updates = random_array(rng, [6], dtype), random_indices(rng, 13, 6), random_array(rng, [13], dtype)
    for reduction, combine in COMBINE.items():
        expected = x.copy()
        combine.at(expected, indices, updates)
        assert_same(ours(device, "ScatterElements", [x, indices, updates], reduction=reduction), [expected])
    if dtype is not np.bool_:
        groups = [[int(x[i]), *updates[indices % 6 == i].tolist()] for i in range(6)]
        means = np.array([sum(group) // len(group) for group in groups], dtype)
        assert_same(ours(device, "ScatterElements", [x, indices, updates], opset=29, reduction="mean"), [means])


@pytest.mark.parametrize("index", [3, -4])
def test_indices_out_of_range_are_errors(index):
    x = np.zeros((3, 3), np.float32)
    for name, inputs, attributes in [
        ("Gather", [x, int64([index])], {}),
        ("GatherElements", [x, int64([[index]])], {}),
        ("ScatterElements", [x, int64([[index]]), x[:1, :1]], {}),
        ("ScatterND", [x, int64([[1, index]]), x[0, :1]], {"reduction": "add"}),
    ]:
        with pytest.raises(ExecutionError, match=name):
            ours("cpu", name, inputs, **attributes)


@pytest.mark.parametrize("seed", range(20))
def test_ties_go_to_the_lowest_index(seed, device):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 3, random_shape(rng, 1, 5, empty=False)).astype(pick(rng, np.float32, np.int32))
    axis = random_axis(rng, x.ndim)
    k = int64(ints(rng, 0, x.shape[axis], 1))
    check(device, "TopK", [x, k], outputs=2, axis=axis, largest=seed % 2, stored=[1])
    check(device, pick(rng, "ArgMax", "ArgMin"), [x], axis=axis, keepdims=seed % 2, select_last_index=seed // 2 % 2)


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32, np.uint64])
def test_unsigned_order(dtype, device):
    x = random_array(np.random.default_rng(0), [30], dtype)
    order = np.argsort(x, kind="stable")
    assert_same(ours(device, "TopK", [x, int64([30])], outputs=2, largest=0), [x[order], order])
    assert_same(ours(device, "ArgMax", [x]), [x.argmax(keepdims=True)])
    assert_same(ours(device, "Unique", [x]), [np.unique(x)])


@pytest.mark.parametrize("seed", range(16))
def test_results_whose_size_depends_on_the_data(seed, device):
    rng = np.random.default_rng(seed)
    x = rng.integers(0, 2, random_shape(rng, 1, 3)).astype(pick(rng, np.float32, np.int64))
    axis = {"axis": random_axis(rng, x.ndim)} if seed % 2 else {}
    check(device, "NonZero", [x])
    condition = random_array(rng, [x.shape[axis["axis"]] if axis else x.size // 2], np.bool_)
    check(device, "Compress", [x, condition], reference, **axis)
    if x.size:
        check(device, "Unique", [x], outputs=4, sorted=seed // 2 % 2, **axis)


def test_unique_of_nothing(device):
    x = np.zeros(0, np.float32)
    assert_same(ours(device, "Unique", [x], outputs=4), [x, *[int64([])] * 3])
