from functools import partial

import numpy as np
import pytest
import torch

from onnx_mps.ops.standard.detection import align_regions, max_roi_pool, non_max_suppression
from tests.support import shader_checks
from tests.support.graphs import assert_matches_onnxruntime, node_model
from tests.support.layer_checks import normal, pick
from tests.support.shader_checks import work_of

pytestmark = shader_checks.STRICT_SHADERS


def random_boxes(rng, *shape, spread=20):
    corner = rng.uniform(-3, spread, (*shape, 2))
    return np.concatenate([corner, corner + rng.uniform(-2, 14, (*shape, 2))], -1).astype(np.float32)


@pytest.mark.long
def test_suppression_matches_onnxruntime(device):
    rng = np.random.default_rng(0)
    for _ in range(50):
        batches, classes, count = pick(rng, 1, 2), pick(rng, 1, 3), pick(rng, 0, 1, 7, 40, 256, 257, 700)
        # Few distinct scores, so that ties are common.
        scores = (rng.integers(-5, 30, (batches, classes, count)) / 30).astype(np.float32)
        settings = [
            np.array([pick(rng, 0, 1, 10, 300, 2**63 - 1, 2**63 - 1)]),
            np.array([pick(rng, 0, 0.3, 0.7, 1)], np.float32),
            np.array([pick(rng, 0, 0.5, 2)], np.float32),
        ]
        inputs = [random_boxes(rng, batches, count), scores, *settings[: pick(rng, 0, 1, 2, 2, 3, 3, 3)]]
        attributes = {
            "stored": pick(rng, (), (2, 3, 4)),
            "opset": pick(rng, 10, 11),
            "center_point_box": pick(rng, 0, 1),
        }
        assert_matches_onnxruntime(*node_model("NonMaxSuppression", inputs, **attributes), device)


@pytest.mark.long
def test_a_chain_of_overlaps_keeps_every_other_box(device):
    """Each box's fate hangs on the one before it, across the blocks in which the candidates are taken."""
    left = torch.arange(1100.0)
    boxes = torch.stack([0 * left, left, 0 * left + 1, left + 2], 1)[None].to(device)
    selected = non_max_suppression(boxes, -left[None, None].to(device), 2000, 0.3)
    assert selected[:, 2].tolist() == list(range(0, 1100, 2))


def test_nan_scores_pass_no_threshold(device):
    boxes = torch.arange(12.0).reshape(1, 3, 4).to(device)
    scores = torch.tensor([[[0.5, torch.nan, 0.9]]]).to(device)
    assert non_max_suppression(boxes, scores, 3, 0.5, 0.1)[:, 2].tolist() == [2, 0]


def test_suppression_is_one_shader_launch_and_one_wait(counts):
    rng = np.random.default_rng(1)
    function = partial(non_max_suppression, max_output_boxes_per_class=20, iou_threshold=0.5, score_threshold=0.0)
    work = work_of(function, [random_boxes(rng, 2, 300), normal(rng, 2, 3, 300)], counts)
    assert (work.launches["nms"], work.waits.total(), work.uploads) == (1, 1, {})


def test_roi_align_matches_onnxruntime(device):
    rng = np.random.default_rng(2)
    for _ in range(60):
        x = normal(rng, 2, pick(rng, 1, 3, 8, 11), *rng.integers(1, 14, 2))
        regions, opset = pick(rng, 0, 1, 5, 9), pick(rng, 10, 16)
        attributes = {
            "mode": pick(rng, "avg", "max"),
            "output_height": pick(rng, 1, 2, 7),
            "output_width": pick(rng, 1, 3),
            "sampling_ratio": pick(rng, 0, 0, 1, 2, 3),
            "spatial_scale": pick(rng, 1.0, 0.5, 0.3),
        }
        if opset > 10 and rng.random() < 0.7:
            attributes["coordinate_transformation_mode"] = pick(rng, "half_pixel", "output_half_pixel")
        rois = random_boxes(rng, regions)
        rois[:, 2:] = np.maximum(rois[:, 2:], rois[:, :2])
        inputs = [x, rois, rng.integers(0, 2, regions)]
        assert_matches_onnxruntime(*node_model("RoiAlign", inputs, opset=opset, **attributes), device)


def test_max_roi_pool_matches_onnxruntime(device):
    rng = np.random.default_rng(3)
    for _ in range(40):
        x, regions = normal(rng, 2, 3, *rng.integers(1, 24, 2)), pick(rng, 0, 1, 9)
        boxes = random_boxes(rng, regions).round(pick(rng, 0, 3))
        rois = np.concatenate([rng.integers(0, 2, (regions, 1)).astype(np.float32), boxes], 1)
        attributes = {"pooled_shape": [pick(rng, 1, 2, 7), pick(rng, 1, 3)], "spatial_scale": pick(rng, 1.0, 0.5)}
        assert_matches_onnxruntime(*node_model("MaxRoiPool", [x, rois], **attributes), device)


_rng = np.random.default_rng(4)
FEATURES, ROIS, BATCHES = normal(_rng, 2, 9, 12, 10), random_boxes(_rng, 5, spread=8), np.array([0, 1, 1, 0, 1])
align = partial(align_regions, output_height=2, output_width=3)
POOLS = {
    "fixed": (partial(align, sampling_ratio=2), [FEATURES, ROIS, BATCHES]),
    "adaptive": (align, [FEATURES, ROIS, BATCHES]),
    "maximum": (partial(align, mode="max"), [FEATURES, ROIS, BATCHES]),
    "pool": (partial(max_roi_pool, pooled_shape=[2, 3]), [FEATURES, np.c_[BATCHES, ROIS].astype(np.float32)]),
}


@pytest.mark.parametrize("name", POOLS)
def test_gradients_halves_and_strides(name, accelerator):
    shader_checks.assert_gradients_match_cpu(*POOLS[name], accelerator)
    shader_checks.assert_half_follows_float(*POOLS[name], accelerator)
    shader_checks.assert_ignores_strides(*POOLS[name], accelerator)


@pytest.mark.parametrize("name", POOLS)
def test_pooling_is_one_shader_launch(name, counts):
    work = work_of(*POOLS[name], counts)
    assert (work.launches, work.waits, work.uploads) == ({"roi_pool" if name == "pool" else "roi_align": 1}, {}, {})


def test_no_regions_give_a_zero_gradient(device):
    x = torch.tensor(FEATURES).to(device).requires_grad_()
    align(x, torch.empty(0, 4, device=device), torch.empty(0, dtype=torch.int64, device=device)).sum().backward()
    assert not x.grad.any()


def test_wild_regions_neither_stall_the_shader_nor_read_outside(mps_device):
    rois = torch.tensor([[-1e8, -1e8, 1e8, 1e8], [0, 0, torch.inf, torch.nan], [1, 1, 5, 5], [1, 1, 5, 5]])
    y = align(*(t.to("mps") for t in (torch.tensor(FEATURES), rois, torch.tensor([0, 0, 2, -1])))).cpu()
    assert y[:2].abs().max() < 1e-6 and y[2:].isnan().all()


def test_a_detection_head_exports():
    class Head(torch.nn.Module):
        def forward(self, features, boxes, scores):
            batch, _, box = non_max_suppression(boxes, scores, 3, 0.5).unbind(1)
            return align(features, boxes[batch, box], batch)

    def arguments(count):
        rng = np.random.default_rng(count)
        return tuple(map(torch.tensor, (FEATURES, random_boxes(rng, 2, count), normal(rng, 2, 1, count))))

    free = torch.export.Dim.DYNAMIC
    exported = torch.export.export(Head(), arguments(6), dynamic_shapes=(None, {1: free}, {2: free}))
    torch.testing.assert_close(exported.module()(*arguments(9)), Head()(*arguments(9)))
