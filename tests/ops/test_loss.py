import numpy as np
import pytest

from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, normal, ours, pick, reference


@pytest.mark.parametrize(("op_type", "outputs"), [("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 2)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_losses_match_the_reference(device, op_type, outputs, reduction):
    rng = np.random.default_rng(0)
    for _ in range(8):
        spatial, ignored = ints(rng, 1, 3, pick(rng, 0, 1, 4)), pick(rng, None, 1, -100, 9)
        labels = rng.integers(2, 4, (3, *spatial)).astype(pick(rng, np.int32, np.int64))
        labels[0] = 0 if ignored is None else ignored
        operands = [normal(rng, 3, 4, *spatial), labels, *pick(rng, [], [abs(normal(rng, 4))])]
        check(device, op_type, operands, reference, outputs=outputs, reduction=reduction, ignore_index=ignored)


def test_an_ignored_impossible_class_adds_nothing(device):
    operands = [np.float32([[-np.inf, 0], [-2, -1]]), np.int64([0, 1])]
    assert_same(ours(device, "NegativeLogLikelihoodLoss", operands, ignore_index=0), [np.float32(1)])


def test_a_half_precision_mean_does_not_overflow(device):
    operands = [np.full((70_000, 2), -2, np.float16), np.zeros(70_000, np.int64)]
    assert_same(ours(device, "NegativeLogLikelihoodLoss", operands), [np.float16(2)])


def test_a_confident_prediction_keeps_its_tiny_loss(device):
    result = ours(device, "SoftmaxCrossEntropyLoss", [np.float32([[30, 0]]), np.int64([0])])
    assert_same(result, [np.float32(np.exp(-30))], atol=0)
