import numpy as np
import pytest

from onnx_mps.errors import ExecutionError
from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, normal, ours, pick, reference
from tests.support.samples import broadcastable_shapes, int64, random_array, random_axes, random_axis, random_shape

LARGEST = np.iinfo(np.int64).max


@pytest.mark.parametrize("seed", range(100))
def test_slice(seed, device):
    rng = np.random.default_rng(seed)
    x = random_array(rng, random_shape(rng, 1), pick(rng, np.float32, np.uint32, np.int64, np.bool_))
    axes = random_axes(rng, x.ndim, at_least=1)
    steps = [pick(rng, 1, 1, 2, 3, -1, -1, -2, LARGEST, -LARGEST) for _ in axes]
    starts = [pick(rng, *range(-7, 8), LARGEST, -LARGEST - 1) for _ in axes]
    ends = [pick(rng, *range(-7, 8), LARGEST - 1, -LARGEST - 1) for _ in axes]
    if seed % 5 == 0:
        check(device, "Slice", [x], opset=9, starts=starts, ends=ends, axes=[axis % x.ndim for axis in axes])
    else:
        inputs = [x, *map(int64, (starts, ends, axes, steps))]
        check(device, "Slice", inputs, stored=pick(rng, [], [1, 2, 3, 4]), opset=pick(rng, 11, 13))


def test_backward_slice_to_the_largest_end_is_empty(device):
    """The specification clamps the end to the last element. onnxruntime reads it as "through the first"."""
    x = np.arange(4, dtype=np.float32)
    assert_same(ours(device, "Slice", [x, *map(int64, ([3], [LARGEST], [0], [-1]))]), [x[:0]])


@pytest.mark.parametrize("seed", range(15))
def test_views_and_copies(seed, device):
    rng = np.random.default_rng(seed)
    x = random_array(rng, random_shape(rng, 1), pick(rng, np.float32, np.uint16, np.uint64, np.bool_))
    axis = random_axis(rng, x.ndim)
    check(device, "Flatten", [x], axis=axis)
    check(device, "Transpose", [x], perm=rng.permutation(x.ndim).tolist())
    check(device, "Concat", [x, np.take(x, [], axis), x], axis=axis)
    check(device, "Tile", [x, int64(ints(rng, 0, 3, x.ndim))], stored=[1])
    check(device, "Unsqueeze", [x, int64(rng.permutation(x.ndim + 2)[:2] - (x.ndim + 2) * (seed % 2))], stored=[1])
    check(device, "CenterCropPad", [x, int64(ints(rng, 1, 7, x.ndim))], reference, stored=[1])
    first, second = broadcastable_shapes(rng, 2)
    check(device, "Expand", [random_array(rng, first), int64(second)], reference, stored=[1])


@pytest.mark.parametrize("length", [0, 4, 7, 8])
def test_split_into_equal_parts_leaves_the_last_short(length, device):
    x = np.arange(length, dtype=np.float32)
    size = -(-length // 3)
    assert_same(ours(device, "Split", [x], outputs=3, num_outputs=3), np.split(x, [size, 2 * size]))


def test_squeeze_refuses_an_axis_that_is_not_one(device):
    with pytest.raises(ExecutionError, match="size 3, not 1"):
        ours(device, "Squeeze", [np.zeros((1, 3), np.float32), int64([1])], stored=[1])


@pytest.mark.parametrize("dtype", [np.float32, np.uint32, np.bool_])
@pytest.mark.parametrize("time_axis", [0, 1])
def test_reverse_sequence(dtype, time_axis, device):
    x = random_array(np.random.default_rng(0), [4, 4, 2], dtype)
    check(device, "ReverseSequence", [x, int64([0, 1, 3, 4])], time_axis=time_axis, batch_axis=1 - time_axis)


@pytest.mark.parametrize("k", [-LARGEST // 4, -1, 0, 2, LARGEST // 4])
def test_trilu(k, device):
    x = normal(np.random.default_rng(0), 2, 3, 4)
    for upper in (0, 1):
        check(device, "Trilu", [x, int64(k)], stored=[1], upper=upper)


@pytest.mark.parametrize("output_type", [2, 12])
@pytest.mark.parametrize("spelling", [{"bits": 3}, {"bits": 8}, {"radix": 3, "group_size": 39}])
def test_pack_and_unpack(output_type, spelling, device):
    codes = np.random.default_rng(0).integers(0, spelling.get("radix", 8), (41, 2), np.uint8)
    (packed,) = reference("Pack", [codes], opset=29, axis=0, output_type=output_type, **spelling)
    assert_same(ours(device, "Pack", [codes], opset=29, axis=0, output_type=output_type, **spelling), [packed])
    assert_same(ours(device, "Unpack", [packed, int64(41)], opset=29, axis=0, **spelling), [codes])


def test_concat_ignores_the_other_sizes_of_an_empty_input(device):
    check(device, "Concat", [np.ones((1, 0, 3), np.float32), np.ones((2, 4, 3), np.float32)], axis=1)
    with pytest.raises(ExecutionError, match="Concat"):
        ours(device, "Concat", [np.ones((1, 1, 3), np.float32), np.ones((2, 4, 3), np.float32)], axis=1)


def test_reshape_infers_a_size_beside_an_empty_axis(device):
    check(device, "Reshape", [np.ones((0, 4, 3), np.float32), int64([0, -1, 2])], allowzero=1)


def test_squeeze_of_no_axes_drops_every_axis_of_one(device):
    """The specification is silent, and onnxruntime takes an empty list for an omitted one."""
    x = np.zeros((1, 3), np.float32)
    assert_same(ours(device, "Squeeze", [x, int64([])]), [x[0]])
