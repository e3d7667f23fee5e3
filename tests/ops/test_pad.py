import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.standard.pad import pad
from tests.support.graphs import assert_same
from tests.support.layer_checks import assert_trains_like_cpu, check, ints, normal, ours, pick, random_tensors

MODES = ["constant", "reflect", "edge", "wrap"]


@pytest.mark.parametrize("mode", MODES)
def test_pad_matches_onnxruntime(device, mode):
    rng = np.random.default_rng(0)
    for _ in range(25):
        rank, opset = pick(rng, 1, 2, 3, 4, 5), pick(rng, 19, 21, *(() if mode == "wrap" else (7, 11, 18)))
        dtype = pick(rng, np.float32, np.float64, *((np.int32, np.int64, np.uint8) if opset >= 11 else ()))
        shape = ints(rng, 4, 5, rank)
        if mode == "constant":
            shape[0] = pick(rng, 0, 2, 3)
        x = abs(normal(rng, *shape) * 20).astype(dtype)
        axes = (rng.permutation(rank)[: rng.integers(rank) + 1] - pick(rng, 0, rank)) if opset >= 18 else None
        lowest = pick(rng, 0, -1) if x.size else 0
        pads = np.array(ints(rng, lowest, 2, 2 * (rank if axes is None else len(axes))))
        if opset < 11:
            check(device, "Pad", [x], opset=opset, mode=mode, pads=pads.tolist(), value=1.5)
        else:
            operands = [x, pads, pick(rng, None, dtype(7)), *(() if axes is None else (axes,))]
            check(device, "Pad", operands, opset=opset, mode=mode, stored=pick(rng, (), (1, 3), (1, 2, 3)))


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("shape", [(1, 3), (2, 1, 4)])
def test_pads_larger_than_the_axis(device, mode, shape):
    """The specification defers to numpy.pad; onnxruntime refuses to reflect more than once."""
    x = normal(np.random.default_rng(0), *shape)
    pads = np.array([7] * len(shape) + [9] * len(shape))
    assert_same(ours(device, "Pad", [x, pads], mode=mode, stored=(1,)), [np.pad(x, (7, 9), mode)])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.uint32, np.uint64, np.float16, np.complex64])
@pytest.mark.parametrize("shape", [(3,), (2, 3)])
def test_element_types(device, mode, dtype, shape):
    x = np.arange(np.prod(shape)).reshape(shape).astype(dtype)
    (result,) = ours(device, "Pad", [x, np.array([1] * len(shape) + [2] * len(shape))], mode=mode, stored=(1,))
    np.testing.assert_array_equal(result, np.pad(x, (1, 2), mode), strict=True)


@pytest.mark.parametrize("stored", [(1,), (1, 2)])
def test_large_integer_value_is_exact(device, stored):
    operands = [np.int64([1]), np.int64([1, 0]), np.int64(2**62 + 1)]
    assert_same(ours(device, "Pad", operands, stored=stored), [np.int64([2**62 + 1, 1])])


def test_crop_may_reach_into_the_padding(device):
    assert pad(torch.ones(3).to(device), [-4, 3], 5.0).tolist() == [5, 5]
    with pytest.raises(ValueError, match="remove more"):
        pad(torch.ones(3).to(device), [-2, -2])


@pytest.mark.parametrize("mode", MODES)
def test_large_planes_above_rank_four(device, mode):
    x = normal(np.random.default_rng(0), 1, 1, 2, 256, 256)
    for widths in ([0, 0, 1, 0, 0], [0, 0, 0, 1, 1]):
        result = ours(device, "Pad", [x, np.array(widths * 2)], mode=mode, stored=(1,))
        assert_same(result, [np.pad(x, np.transpose([widths, widths]), mode)])


@pytest.mark.parametrize("shape", [(2, 3), (2, 2, 2, 3, 3), (0, 3), (2, 0, 3)])
def test_pad_constant_equals_torch(accelerator, shape):
    assert_trains_like_cpu(
        lambda x: pad_constant(x, [1, -1], [2, 1], 3.0),
        random_tensors(shape),
        accelerator,
        on_cpu=lambda x: F.pad(x, (-1, 1, 1, 2), value=3.0),
    )
