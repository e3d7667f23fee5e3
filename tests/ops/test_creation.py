import numpy as np
import pytest
import torch
from onnx import TensorProto

import onnx_mps
from tests.support.graphs import assert_same, node_model
from tests.support.layer_checks import check, ours
from tests.support.samples import int64

MANY = np.zeros((100, 100), np.float32)
# Inputs, attributes, and the mean and standard deviation of the result.
RANDOM = {
    "RandomNormal": ([], {"shape": MANY.shape, "mean": 2.0, "scale": 0.5}, 2, 0.5),
    "RandomNormalLike": ([MANY], {"mean": -1.0}, -1, 1),
    "RandomUniform": ([], {"shape": MANY.shape, "low": 1.0, "high": 3.0}, 2, 3**-0.5),
    "RandomUniformLike": ([MANY.astype(np.int32)], {"dtype": TensorProto.FLOAT}, 0.5, 12**-0.5),
    "Bernoulli": ([MANY + 0.2], {}, 0.2, 0.4),
    "Multinomial": ([np.float32([[0, -np.inf, np.log(4)]])], {"sample_size": MANY.size}, 1.6, 0.8),
    "Dropout": ([MANY + 1, np.float32(0.2), np.bool_(True)], {}, 1, 0.5),
}


@pytest.mark.parametrize("bounds", [(0, 5, 1), (5, 0, 1), (7, -3, -2), (2, 2, 3), (0, 5, -1), (1, 11, 4)])
@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.int64, np.float32])
def test_range(bounds, dtype, device):
    check(device, "Range", [dtype(bound) for bound in bounds])


def test_range_of_large_integers_is_exact(device):
    start = 2**60 + 1
    assert_same(ours(device, "Range", [int64(start), int64(start + 3), int64(1)]), [start + np.arange(3)])


@pytest.mark.parametrize("axis", [0, 1, -1, -3])
def test_one_hot(axis, device):
    check(device, "OneHot", [int64([[0, -1, 3], [-4, 2, -3]]), int64(3), np.float32([-2, 5])], axis=axis, stored=[1, 2])


def test_one_hot_ignores_negative_indices_before_opset_11(device):
    """As the specification says; onnxruntime wraps them at every opset."""
    assert_same(ours(device, "OneHot", [int64([-1]), int64(2), int64([0, 1])], opset=9), [int64([[0, 0]])])


@pytest.mark.parametrize("name", RANDOM)
def test_random_operators(name, device):
    inputs, attributes, mean, deviation = RANDOM[name]

    def module_and_feeds(**seed):
        model, feeds = node_model(name, inputs, **attributes, **seed)
        return onnx_mps.load(model).to(device), feeds

    def draw(seed):
        module, feeds = module_and_feeds(seed=seed if name == "Dropout" else seed / 10)
        return module.run_numpy(feeds)[0]

    first = draw(1)
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.04)
    assert np.array_equal(first, draw(1)) and not np.array_equal(first, draw(2))

    module, feeds = module_and_feeds()
    torch.manual_seed(0)
    unseeded = [module.run_numpy(feeds)[0] for _ in range(2)]
    torch.manual_seed(0)
    assert np.array_equal(unseeded[0], module.run_numpy(feeds)[0]) and not np.array_equal(*unseeded)


def test_dropout_mask_says_what_was_kept(device):
    y, mask = ours(device, "Dropout", [MANY + 3, np.float32(0.25), np.bool_(True)], outputs=2, stored=[1, 2])
    assert_same([y], [mask * np.float32(4)])
