import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.ops.standard import normalization
from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, normal, onnxruntime, ours, pick, random_tensors, reference


def random_input(rng, lowest_rank, channels=None):
    shape = [pick(rng, 0, 1, 2, 2, 3, 3), *ints(rng, 2, 4, rng.integers(lowest_rank, 7) - 1)]
    shape[1] = channels or shape[1]
    return normal(rng, *shape) * 2 + 1


def batch_operands(rng, x, shape):
    return [x, *(normal(rng, *shape) for _ in range(3)), abs(normal(rng, *shape)) + 0.1]


def test_batch_normalization_matches_onnxruntime(device):
    rng = np.random.default_rng(0)
    for _ in range(20):
        x = random_input(rng, 2)
        details = {"opset": pick(rng, 7, 9, 14, 15), "stored": pick(rng, (), (1, 2, 3, 4), (3, 4))}
        check(device, "BatchNormalization", batch_operands(rng, x, x.shape[1:2]), epsilon=0.01, **details)


@pytest.mark.parametrize("stored", [(), (1, 2, 3, 4)])
def test_batch_normalization_per_activation(device, stored):
    rng = np.random.default_rng(0)
    operands = batch_operands(rng, normal(rng, 2, 3, 4, 5), (3, 4, 5))
    check(device, "BatchNormalization", operands, opset=7, spatial=0, stored=stored)


@pytest.mark.parametrize("stored", [(), (1, 2, 3, 4)])
def test_batch_normalization_in_training_mode(device, stored):
    rng = np.random.default_rng(0)
    operands = batch_operands(rng, normal(rng, 2, 3, 4), (3,))
    expected = onnxruntime("BatchNormalization", operands, opset=15, outputs=3, training_mode=1, momentum=0.75)
    details = {"stored": stored, "momentum": 0.75}
    assert_same(ours(device, "BatchNormalization", operands, opset=15, outputs=3, training_mode=1, **details), expected)
    batch = [operands[0].mean((0, 2)), operands[0].var((0, 2))]
    assert_same(ours(device, "BatchNormalization", operands, opset=9, outputs=5, **details), expected + batch)


@pytest.mark.parametrize("shape", [(4, 3), (2, 3, 4), (2, 3, 2, 2, 2, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_batch_norm_updates_its_statistics_like_torch(accelerator, shape, dtype):
    x, mean, var, weight, bias = random_tensors(shape, *[(3,)] * 4, dtype=dtype)
    moved = [t.to(accelerator) for t in (x, mean, var, weight, bias)]
    wide = [t.float() for t in (x, mean, var, weight, bias)]
    actual = [batch_norm(*moved, True, 0.25, 1e-5), *moved[1:3]]
    expected = [F.batch_norm(*wide, True, 0.25, 1e-5), *wide[1:3]]
    torch.testing.assert_close([t.cpu() for t in actual], [t.to(dtype) for t in expected])


@pytest.mark.parametrize(("op_type", "opset"), [("LayerNormalization", 17), ("RMSNormalization", 23)])
def test_layer_norms_match_onnxruntime(device, op_type, opset):
    rng = np.random.default_rng(0)
    for _ in range(25):
        x = random_input(rng, 2)
        axis = int(rng.integers(1 if x.size == 0 else 0, x.ndim)) - pick(rng, 0, x.ndim)
        shape = pick(rng, x.shape[axis:], x.shape[axis:], x.shape[-1:], (1,), (1, *x.shape[1:]))
        operands, outputs = [x, normal(rng, *shape)], 1
        if op_type == "LayerNormalization":
            operands, outputs = operands + pick(rng, [], [normal(rng, *shape)]), pick(rng, 1, 1, 3)
        details = {"opset": opset, "outputs": outputs, "stored": pick(rng, (), (1, 2))}
        check(device, op_type, operands, axis=axis, epsilon=0.01, **details)


def test_instance_normalization_matches_onnxruntime(device):
    rng = np.random.default_rng(0)
    for x in [normal(rng, 1, 2, 1), *(random_input(rng, 3) for _ in range(12))]:
        operands = [x, normal(rng, x.shape[1]), normal(rng, x.shape[1])]
        check(device, "InstanceNormalization", operands, stored=pick(rng, (), (1, 2)), epsilon=0.01)


def test_group_normalization_matches_onnxruntime(device):
    """Opset 18 has one scale and bias per group, which onnxruntime gets repeated under opset 21."""
    rng = np.random.default_rng(0)
    for _ in range(16):
        groups, opset = pick(rng, 1, 2, 3, 6), pick(rng, 18, 21)
        x, count = random_input(rng, 3, channels=6), groups if opset == 18 else 6
        weights, details = [normal(rng, count), normal(rng, count)], {"num_groups": groups, "epsilon": 0.01}
        repeated = [weight.repeat(6 // count) for weight in weights]
        expected = onnxruntime("GroupNormalization", [x, *repeated], **details) if x.size else [x]
        result = ours(device, "GroupNormalization", [x, *weights], opset=opset, stored=pick(rng, (), (1, 2)), **details)
        assert_same(result, expected)


def test_weightless_norms_match_onnxruntime(device):
    rng = np.random.default_rng(0)
    for _ in range(8):
        x = normal(rng, 2, *ints(rng, 2, 5, 3))
        x[0, 0, 0] = 0
        check(device, "LpNormalization", [x], axis=int(rng.integers(-4, 4)), p=pick(rng, 1, 2))
        check(device, "LRN", [x], size=pick(rng, 1, 3, 5), alpha=0.5, beta=0.6, bias=2.0)
        check(device, "MeanVarianceNormalization", [x], opset=13, **pick(rng, {}, {"axes": [2, 3]}, {"axes": [1, 3]}))


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 2, 2, 2)])
def test_lrn_with_an_even_size_at_any_rank(device, shape):
    """onnxruntime takes odd sizes and rank 4 only."""
    x = normal(np.random.default_rng(0), *shape)
    squares = np.stack([(x[:, max(c - 1, 0) : c + 3] ** 2).sum(1) for c in range(5)], 1)
    assert_same(ours(device, "LRN", [x], size=4, alpha=1.0), [x / (1 + squares / 4) ** 0.75])


def test_mean_variance_normalization_over_all_axes(device):
    x = normal(np.random.default_rng(0), 2, 3)
    result = normalization.mean_variance_normalization(torch.tensor(x).to(device), axes=[], epsilon=0.5)
    assert_same([result.cpu().numpy()], [(x - x.mean()) / (x.std() + 0.5)])


@pytest.mark.parametrize(
    ("op_type", "weights", "attributes"),
    [
        ("LayerNormalization", 2, {}),
        ("RMSNormalization", 1, {}),
        ("GroupNormalization", 2, {"num_groups": 2}),
        ("InstanceNormalization", 2, {}),
        ("LpNormalization", 0, {}),
        ("MeanVarianceNormalization", 0, {}),
        ("LRN", 0, {"size": 3}),
    ],
)
@pytest.mark.parametrize("stored", [(), (1, 2)])
def test_half_precision_squares_do_not_overflow(device, op_type, weights, attributes, stored):
    rng = np.random.default_rng(0)
    operands = [normal(rng, 2, 4, 3, 4, dtype=np.float16) * 2000]
    operands += [normal(rng, 4, dtype=np.float16) for _ in range(weights)]
    oracle = reference if op_type == "RMSNormalization" else onnxruntime
    (expected,) = oracle(op_type, [a.astype(np.float32) for a in operands], opset=23, **attributes)
    result = ours(device, op_type, operands, opset=23, stored=stored, **attributes)
    assert_same(result, [expected.astype(np.float16)], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: normalization.layer_normalization(x, w, w)[0],
        lambda x, w: normalization.group_normalization(x, w, w, num_groups=2),
        lambda x, w: normalization.batch_normalization(x, w, w, w, w.abs())[0],
        lambda x, w: normalization.rms_normalization(x, w).half(),
    ],
)
def test_half_precision_input_with_float32_weights(device, function):
    x, weight = random_tensors((2, 4, 4), (4,))
    result = function(x.half().to(device), weight.to(device))
    torch.testing.assert_close(result.cpu(), function(x.half().float(), weight).half(), rtol=2e-3, atol=2e-3)
