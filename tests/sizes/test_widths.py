"""A last layer is replaced by one of another width, and the constants behind it follow, also in a saved file."""

import copy
import io

import onnx
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps.torch_internals import pytree
from tests.support.graphs import run_onnxruntime

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


def joined_and_split(m, x, classes):
    both = torch.cat([m.box(x), m.cls(x)], 1).view(x.shape[0], 8 + classes, -1)
    boxes, scores = both.split([8, classes], 1)
    return torch.cat([m.bins(boxes.view(x.shape[0], 4, 2, -1).transpose(1, 2))[:, 0], scores.sigmoid()], 1)


def joined_and_sliced(m, x, classes):
    both = torch.cat([m.cls(x), m.box(x)], 1).flatten(2).transpose(1, 2)
    return torch.cat([both[..., classes : classes + 8].exp(), both[..., :classes].sigmoid()], -1)


def by_anchor(m, x, classes):
    """YOLOv5."""
    y = m.cls(x).view(x.shape[0], 3, classes + 5, *x.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
    centre, size, scores = y.split([2, 2, classes + 1], 4)
    return torch.cat([centre * 2, size**2, scores], 4).view(x.shape[0], -1, classes + 5)


def rows_of_anchors(m, x, classes):
    """SSD."""
    return m.cls(x).permute(0, 2, 3, 1).reshape(x.shape[0], -1, classes).softmax(-1)


def best_of_all(m, x, classes):
    """A detector without non-maximum suppression."""
    scores = m.cls(x).view(x.shape[0], classes, -1).transpose(1, 2)
    rows = scores.amax(-1).topk(6)[1]
    best, index = scores.gather(1, rows[..., None].expand(-1, -1, classes)).flatten(1).topk(3)
    return torch.stack([best, (index % classes).float(), rows.gather(1, index // classes).float()], -1)


def halves(m, x, classes):
    mean, spread = m.cls(x).split(classes + 4, 1)
    return mean + spread.exp()


# Each with the width of the class convolution for a number of classes.
HEADS = {
    joined_and_split: lambda classes: classes,
    joined_and_sliced: lambda classes: classes,
    by_anchor: lambda classes: 3 * (classes + 5),
    rows_of_anchors: lambda classes: 6 * classes,
    best_of_all: lambda classes: classes,
    halves: lambda classes: 2 * (classes + 4),
}


class Detector(nn.Module):
    def __init__(self, head, classes):
        super().__init__()
        self.head, self.classes = head, classes
        self.stem, self.box, self.bins = nn.Conv2d(3, 7, 3, 2, 1), nn.Conv2d(7, 8, 1), nn.Conv2d(2, 1, 1)
        self.cls = nn.Conv2d(7, HEADS[head](classes), 1)

    def forward(self, x):
        return self.head(self, self.stem(x).tanh(), self.classes)


def exported(original, way):
    x = torch.randn(1, 3, 8, 10)
    if way == "dynamo":
        return torch.onnx.export(original, (x,), input_names=["x"], verbose=False).model_proto
    options = {"dynamic_axes": {"x": [0, 2, 3]}} if way == "dynamic" else {"opset_version": 12}
    torch.onnx.export(original, (x,), file := io.BytesIO(), dynamo=False, input_names=["x"], **options)
    return file.getvalue()


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("old", "new"), [(11, 3), (1, 9), pytest.param(8, 20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("way", ["fixed", "dynamic", pytest.param("dynamo", marks=pytest.mark.slow)])
@pytest.mark.parametrize("head", HEADS)
def test_a_width_follows_its_layer(head, way, old, new, tmp_path):
    if (head, way, old) == (best_of_all, "dynamo", 1):
        pytest.skip("that exporter drops `index // 1`, so the file does not hold the program")
    torch.manual_seed(0)
    original, x = Detector(head, old).eval(), torch.randn(2, 3, 8, 10)
    module = onnx_mps.load(exported(original, way))
    torch.testing.assert_close(module(x), original(x))

    module.cls = original.cls = nn.Conv2d(7, HEADS[head](new), 1)
    original.classes = new
    torch.testing.assert_close(module(x), original(x))
    path = onnx_mps.save_onnx(module, tmp_path / "new.onnx")
    (saved,) = run_onnxruntime(path, {"x": x[:1].numpy()})
    torch.testing.assert_close([torch.from_numpy(saved), onnx_mps.load(path)(x)], [original(x[:1]), original(x)])


def test_boxes_keep_their_four_numbers_when_anchors_are_added():
    original, x = Detector(rows_of_anchors, 4).eval(), torch.randn(2, 3, 8, 10)
    module = onnx_mps.load(exported(original, "fixed"))
    module.cls = original.cls = nn.Conv2d(7, 12 * 4, 1)
    torch.testing.assert_close(module(x), original(x))


@pytest.mark.parametrize(
    ("config", "dynamic"),
    [
        ("yolov8n.yaml", False),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("yolo11n.yaml", True), ("yolov10n.yaml", False)]),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [("yolo26n.yaml", True), ("yolo11n-seg.yaml", False)]
        ),
    ],
)
@pytest.mark.long
def test_yolo_with_new_classes_computes_and_learns_like_the_original(config, dynamic, tmp_path):
    original, x = yolo(config), torch.rand(2, 3, 64, 64)
    theirs, axes = original.model[-1], {"x": [0, 2, 3]} if dynamic else None
    theirs.dynamic = dynamic
    torch.onnx.export(original, (x[:1],), tmp_path / "old.onnx", dynamo=False, input_names=["x"], dynamic_axes=axes)
    module = onnx_mps.load(tmp_path / "old.onnx", batch_norms=False)
    *_, ours = module.model.children()

    name = "one2one_cv3" if theirs.end2end else "cv3"
    for mine, branch in zip(getattr(ours, name), getattr(theirs, name), strict=True):
        branch[2] = nn.Conv2d(branch[2].in_channels, 5, 1)
        branch[2].weight.data *= 0.1  # or the best scores all round to 1, and a top-k may order them either way
        mine[2] = copy.deepcopy(branch[2])
    theirs.nc = 5
    found, expected = (pytree.tree_leaves(model(x))[0] for model in (module, original))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)
    (found.square().mean() + expected.square().mean()).backward()
    torch.testing.assert_close(mine[2].weight.grad, branch[2].weight.grad, rtol=1e-3, atol=1e-6)

    path = onnx_mps.save_onnx(module, tmp_path / "new.onnx", metadata={"names": "five"})
    saved = run_onnxruntime(path, {"x": x[:1].numpy()})[0]
    torch.testing.assert_close(torch.from_numpy(saved), expected[:1], rtol=1e-3, atol=1e-3)
    assert onnx.load(path).metadata_props[0].value == "five"


def yolo(config):
    """A narrow network, whose BatchNorms have seen a batch so that its activations do not vanish."""
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    torch.manual_seed(0)
    description = tasks.yaml_model_load(config) | {"scales": {"n": [0.1, 0.125, 1024]}, "scale": "n", "nc": 7}
    model = (tasks.SegmentationModel if "seg" in config else tasks.DetectionModel)(description, verbose=False)
    for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    model.train()(torch.rand(8, 3, 64, 64))
    head = model.eval().model[-1]
    head.export, head.format, head.max_det = True, "onnx", 10
    if getattr(head, "one2one_cv2", None) is not None:
        head.end2end = True
    return model.fuse(verbose=False).requires_grad_()
