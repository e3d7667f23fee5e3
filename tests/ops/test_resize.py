import math
from fractions import Fraction
from functools import partial

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import onnx_mps
from onnx_mps.ops.standard.resize import resize
from tests.support import shader_checks
from tests.support.graphs import assert_matches_onnxruntime, assert_same, node_model, run_onnxruntime
from tests.support.layer_checks import normal, pick
from tests.support.shader_checks import work_of

pytestmark = shader_checks.STRICT_SHADERS

TRANSFORMS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "half_pixel_symmetric")
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda x: math.ceil(x - Fraction(1, 2)),
    "round_prefer_ceil": lambda x: math.floor(x + Fraction(1, 2)),
}
SCALES = (0.3, 0.5, 0.6, 0.75, 1, 1.05, 1.5, 1.7, 2, 2.1, 3, 4)
IMAGE = normal(np.random.default_rng(0), 2, 3, 6, 7)
VARIANTS = {
    "nearest": {"sizes": [2, 3, 9, 5]},
    "asymmetric": {"scales": [1, 1, 2, 1.5], "mode": "linear", "coordinate_transformation_mode": "asymmetric"},
    "cubic": {"sizes": [2, 3, 9, 11], "mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    "antialias": {"sizes": [2, 3, 2, 3], "mode": "linear", "antialias": 1},
    "crop": {
        "roi": [-0.25, 0.25, 0.75, 1.5],
        "sizes": [5, 4],
        "axes": [2, 3],
        "mode": "linear",
        "coordinate_transformation_mode": "tf_crop_and_resize",
    },
}
PYTORCH_EXPORTS = [
    {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    {"mode": "linear", "coordinate_transformation_mode": "half_pixel"},
    {"mode": "linear", "coordinate_transformation_mode": "pytorch_half_pixel"},
    {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    {"mode": "cubic", "coordinate_transformation_mode": "half_pixel"},
]


def run(model, feeds, device):
    return onnx_mps.load(model).to(device).run_numpy(feeds)


def resize_model(x, roi=None, scales=None, sizes=None, opset=19, **attributes):
    kinds = (roi, np.float32), (scales, np.float32), (sizes, np.int64)
    inputs = [None if values is None else np.array(values, dtype) for values, dtype in kinds]
    if opset < 13:
        inputs[:2] = [np.zeros(0, np.float32) if values is None else values for values in inputs[:2]]
    return node_model("Resize", [x, *inputs], stored=(1, 2, 3), opset=opset, **attributes)


@pytest.mark.long
def test_images_match_onnxruntime(device):
    rng = np.random.default_rng(1)
    for _ in range(100):
        x = normal(rng, pick(rng, 0, 1, 1, 2, 2), 2, *rng.integers(4, 14, 2))
        opset, mode = pick(rng, 11, 13, 18, 19), pick(rng, "nearest", "linear", "cubic")
        transform = pick(rng, *TRANSFORMS[: 5 if opset == 19 and mode != "nearest" else 4])
        settings = {"mode": mode, "coordinate_transformation_mode": transform, "nearest_mode": pick(rng, *ROUNDINGS)}
        if mode == "cubic":
            settings |= {"cubic_coeff_a": pick(rng, -0.75, -0.5), "exclude_outside": pick(rng, 0, 1)}
        if mode == "nearest" or rng.random() < 0.5:
            # onnxruntime copies the input if no size changes; the specification still applies the scale.
            settings["scales"] = [1, 1, *(pick(rng, *(s for s in SCALES if s != 1.05)) for _ in range(2))]
        else:
            settings["sizes"] = [*x.shape[:2], *rng.integers(1, 20, 2)]
        assert_matches_onnxruntime(*resize_model(x, opset=opset, **settings), device, atol=3e-5)


@pytest.mark.long
def test_any_rank_matches_the_reference(device):
    """onnxruntime has no kernel for most of these, and its antialiasing ignores some transforms."""
    rng = np.random.default_rng(2)
    for _ in range(100):
        x = normal(rng, *rng.integers(1, 7, rng.integers(1, 6)))
        axes = [int(axis) - pick(rng, 0, x.ndim) for axis in rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]]
        settings = {
            "axes": axes,
            "mode": pick(rng, "linear", "cubic"),
            "antialias": pick(rng, 0, 1),
            "exclude_outside": pick(rng, 0, 1),
            "coordinate_transformation_mode": pick(rng, *TRANSFORMS, "tf_crop_and_resize"),
            "extrapolation_value": 7.0,
            "roi": [*rng.uniform(-0.2, 0.4, len(axes)), *rng.uniform(0.5, 1.2, len(axes))],
        }
        if settings["coordinate_transformation_mode"] != "tf_crop_and_resize":
            del settings["roi"]
        if rng.random() < 0.5:
            settings["scales"] = [pick(rng, *SCALES[:9]) for _ in axes]
        else:
            settings["sizes"] = rng.integers(1, 8, len(axes))
            settings["keep_aspect_ratio_policy"] = pick(rng, "stretch", "not_larger", "not_smaller")
        model, feeds = resize_model(x, **settings)
        assert_same(run(model, feeds, device), ReferenceEvaluator(model).run(None, feeds), atol=3e-5)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_nearest_ties_follow_the_specification(rounding, device):
    """With `sizes` the scale is an exact fraction. onnxruntime rounds it to float32 and misses some ties."""
    half = Fraction(1, 2)
    positions = {
        "asymmetric": lambda i, length, size: Fraction(i * length, size),
        "half_pixel": lambda i, length, size: (i + half) * length / size - half,
        "tf_half_pixel_for_nn": lambda i, length, size: (i + half) * length / size,
        "align_corners": lambda i, length, size: Fraction(i * (length - 1), size - 1),
    }
    pairs = [(14, 46), (26, 22), (2, 82), (3, 141), (20, 6), (13, 25), (5, 15), (4, 8), (8, 4), (6, 4), (1, 3)]
    for transform, position in positions.items():
        for length, size in pairs:
            x = torch.arange(length, device=device).float()[None, None]
            y = resize(x, sizes=[1, 1, size], coordinate_transformation_mode=transform, nearest_mode=rounding)
            expected = [min(max(ROUNDINGS[rounding](position(i, length, size)), 0), length - 1) for i in range(size)]
            assert y.flatten().tolist() == expected, (transform, length, size)


def test_a_long_axis_keeps_exact_positions(device):
    length = 100_003
    x = (torch.arange(length, device=device) % 2).float()
    y = resize(x, sizes=[3 * length], mode="linear", coordinate_transformation_mode="asymmetric")
    torch.testing.assert_close(y[-9:-3].cpu(), torch.tensor([0, 1, 2, 3, 2, 1]) / 3)


@pytest.mark.parametrize(("name", "opset"), [("Upsample", 7), ("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_early_versions(name, opset, mode, device):
    for scales in ([2, 3], [1.5, 1.7], *([[0.6, 0.5], [0.6, 2.5]] if name == "Resize" else [])):
        scales = np.array([1, 1, *scales], np.float32)
        inputs, attributes = ([IMAGE], {"scales": scales.tolist()}) if opset == 7 else ([IMAGE, scales], {})
        assert_matches_onnxruntime(*node_model(name, inputs, opset=opset, mode=mode, **attributes), device)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint16, np.int32, np.uint32, np.int64])
@pytest.mark.parametrize("variant", VARIANTS)
def test_integers(dtype, variant, device):
    """Integers round and saturate, as in ONNX's reference; onnxruntime truncates them."""
    x = np.random.default_rng(3).integers(0, 128, IMAGE.shape).astype(dtype)
    model, feeds = resize_model(x, **VARIANTS[variant])
    (ours,) = run(model, feeds, device)
    (exact,) = ReferenceEvaluator(resize_model(x.astype(float), **VARIANTS[variant])[0]).run(None, {"x0": x * 1.0})
    assert ours.dtype == dtype
    np.testing.assert_allclose(ours, exact.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), rtol=0, atol=0.5001)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_float64_is_exact(mode, device):
    x = IMAGE[0, 0].astype(np.float64)
    expected = torch.nn.functional.interpolate(torch.tensor(x)[None, None], (11, 5), mode=f"bi{mode}")[0, 0]
    assert_same(run(*resize_model(x, sizes=[11, 5], mode=mode), device), [expected.numpy()], rtol=0, atol=1e-13)


def test_a_rounded_scale_gives_the_size_that_float32_does():
    """ONNX's reference multiplies in float64, and makes 10 * 0.7 six; PyTorch and onnxruntime make it seven."""
    for scale in np.array([0.1, 0.7, 0.9, 1 / 3, 10 / 3, 1.3, 2.1, 5 / 7], np.float32):
        for length in range(1, 200):
            assert len(resize(torch.zeros(length), scales=[float(scale)])) == int(np.float32(length) * scale)


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.uint16, np.int64, np.uint64])
def test_nearest_moves_any_type_unchanged(dtype, device):
    x = np.array([True, True] if dtype == np.bool_ else [np.iinfo(dtype).max, 3], dtype)
    settings = {"roi": [0, 2], "sizes": [3], "coordinate_transformation_mode": "tf_crop_and_resize"}
    assert_same(run(*resize_model(x, **settings), device), [np.array([*x, 0], dtype)])


def test_antialias_matches_onnxruntime(device):
    x = normal(np.random.default_rng(4), 1, 2, 31, 24)
    for mode in ("linear", "cubic"):
        for exclude in (0, 1):
            model, feeds = resize_model(x, sizes=[1, 2, 7, 10], mode=mode, antialias=1, exclude_outside=exclude)
            assert_same(run(model, feeds, device), run_onnxruntime(model, feeds))


@pytest.mark.parametrize("variant", VARIANTS)
def test_gradients_halves_and_strides(variant, accelerator):
    function = partial(resize, **VARIANTS[variant])
    shader_checks.assert_gradients_match_cpu(function, [IMAGE], accelerator)
    shader_checks.assert_half_follows_float(function, [IMAGE], accelerator)
    shader_checks.assert_ignores_strides(function, [IMAGE], accelerator)


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_modes_are_one_shader_launch(variant, counts):
    work = work_of(partial(resize, **VARIANTS[variant]), [IMAGE], counts)
    assert (work.launches, work.waits, work.uploads) == ({"resize": 1}, {}, {})


@pytest.mark.parametrize("attributes", PYTORCH_EXPORTS)
@pytest.mark.parametrize("target", [{"scales": [1, 1, 2, 2]}, {"scales": [1, 1, 3, 3]}, {"sizes": [2, 3, 11, 13]}])
def test_pytorch_exports_are_one_torch_launch(attributes, target, counts):
    ((name, launches),) = work_of(partial(resize, **attributes, **target), [IMAGE], counts).launches.items()
    assert name.startswith("upsample_") and launches == 1


@pytest.mark.parametrize(
    "attributes",
    [PYTORCH_EXPORTS[0], PYTORCH_EXPORTS[2], {"mode": "linear", "coordinate_transformation_mode": "asymmetric"}],
)
@pytest.mark.long
def test_export_keeps_sizes_symbolic(attributes):
    class Upsampler(torch.nn.Module):
        def forward(self, x, like):
            scaled = [resize(x, scales=[1.0, 1.0, scale, scale], **attributes) for scale in (0.5, 1.5, 2.0)]
            return *scaled, resize(x, sizes=[*x.shape[:2], *like.shape], **attributes)

    free = torch.export.Dim.DYNAMIC
    shapes = {0: free, 2: free, 3: free}, {0: free, 1: free}
    exported = torch.export.export(Upsampler(), (torch.tensor(IMAGE), torch.empty(9, 11)), dynamic_shapes=shapes)
    for other in (torch.empty(20, 3), torch.empty(5, 4)):
        arguments = torch.randn(4, 3, 5, 4), other
        torch.testing.assert_close(exported.module()(*arguments), Upsampler()(*arguments))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one of scales and sizes"),
        ({"sizes": [3, 3]}, "with 4 values"),
        ({"scales": [1, 1, 0, 2]}, "positive and finite"),
        ({"sizes": [2, 3, -1, 2]}, "negative"),
    ],
)
def test_bad_arguments_are_named(settings, message):
    with pytest.raises(ValueError, match=message):
        resize(torch.tensor(IMAGE), **settings)
