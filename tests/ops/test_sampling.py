import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnx_mps.ops.standard.sampling import grid_sample
from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, normal, ours, pick, random_tensors, reference

PADDINGS = ["zeros", "border", "reflection"]


def random_operands(rng, rank, batch, reach=2.5):
    grid = rng.uniform(-reach, reach, (batch, *ints(rng, 2, 3, rank), rank)).astype(np.float32)
    return [normal(rng, batch, 2, *ints(rng, 2, 5, rank)), grid]


@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample_matches_onnxruntime(device, mode, padding_mode):
    rng = np.random.default_rng(0)
    for align_corners in (0, 1) * 3:
        opset = pick(rng, 16, 20, 22)
        rank = 2 if opset == 16 or mode == "cubic" else pick(rng, 2, 3)
        name = "bi" + mode if opset == 16 and mode != "nearest" else mode
        operands = random_operands(rng, rank, pick(rng, 0, 1, 2, 2))
        check(
            device,
            "GridSample",
            operands,
            opset=opset,
            mode=name,
            padding_mode=padding_mode,
            align_corners=align_corners,
        )


@pytest.mark.parametrize("padding_mode", PADDINGS)
@pytest.mark.parametrize("align_corners", [0, 1])
def test_nearest_settles_ties_like_onnxruntime(device, padding_mode, align_corners):
    size = 4 + align_corners
    x = np.arange(1, size + 1, dtype=np.float32).reshape(1, 1, 1, size).repeat(2, 2)
    grid = np.stack([np.arange(-4, 4, 0.25), np.zeros(32)], -1).astype(np.float32)[None, None]
    check(device, "GridSample", [x, grid], mode="nearest", padding_mode=padding_mode, align_corners=align_corners)


@pytest.mark.parametrize(("rank", "mode"), [(1, "nearest"), (1, "linear"), (1, "cubic"), (3, "cubic"), (4, "linear")])
@pytest.mark.parametrize("padding_mode", PADDINGS)
def test_ranks_that_onnxruntime_lacks(device, rank, mode, padding_mode):
    rng = np.random.default_rng(0)
    x, grid = random_operands(rng, rank, 1, reach=1 if padding_mode == "border" else 1.5)
    attributes = {"mode": mode, "padding_mode": padding_mode, "align_corners": pick(rng, 0, 1)}
    check(device, "GridSample", [x[:, :1], grid], reference, **attributes)


def test_integers_are_picked_exactly_or_truncated(device):
    grid = np.float32([[[[-1, 0], [0, 0], [3, 0]]]])
    large = ours(device, "GridSample", [np.int64([[[[2**60 + 1, 5]]]]), grid], mode="nearest", align_corners=1)
    assert_same(large, [np.int64([[[[2**60 + 1, 2**60 + 1, 0]]]])])
    small = ours(device, "GridSample", [np.uint8([[[[2, 5]]]]), grid], mode="linear", align_corners=1)
    assert_same(small, [np.uint8([[[[2, 3, 0]]]])])


@pytest.mark.parametrize("padding_mode", PADDINGS)
def test_a_grid_that_is_not_finite_reads_nothing_out_of_range(device, padding_mode):
    grid = torch.tensor([[[torch.nan], [torch.inf], [-1e30], [0]]]).to(device)
    assert grid_sample(torch.ones(1, 1, 3).to(device), grid, padding_mode=padding_mode)[0, 0, 3].item() == 1


@pytest.mark.parametrize("size", [(2, 1, 3, 4), (2, 1, 2, 3, 4)])
@pytest.mark.parametrize("align_corners", [0, 1])
def test_affine_grid_equals_torch(device, size, align_corners):
    (theta,) = random_tensors((2, len(size) - 2, len(size) - 1))
    result = ours(device, "AffineGrid", [theta.numpy(), np.array(size)], align_corners=align_corners)
    assert_same(result, [F.affine_grid(theta, size, bool(align_corners)).numpy()])
