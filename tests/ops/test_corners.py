"""Corners where the specification is silent or old files differ, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, parser

import onnx_mps
from tests.support.graphs import assert_matches_onnxruntime, node_model

X = np.random.default_rng(0).standard_normal((2, 3, 4, 4)).astype(np.float32)


def graph(text, opset=17):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> {text}')


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, np.int64, np.bool_])
def test_cast_to_string(device, dtype):
    x = np.array([1, -3, 2.5, 0.1, 1e-7, 60000, 0] + [np.nan, np.inf, -np.inf] * (dtype not in (np.int64, np.bool_)))
    assert_matches_onnxruntime(*node_model("Cast", [x.astype(dtype)], to=TensorProto.STRING), device)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_cdist(device, metric):
    assert_matches_onnxruntime(
        *node_model("CDist", [X[0, 0], X[1, 0, :3]], domain="com.microsoft", metric=metric), device
    )


@pytest.mark.parametrize("op_type", ["Relu", "GroupNormalization", "SoftmaxCrossEntropyLoss", "Identity"])
def test_attributes_with_two_underscores_are_annotations(device, op_type):
    more = {"GroupNormalization": [X[0, :, 0, 0]] * 2, "SoftmaxCrossEntropyLoss": [np.zeros((2, 4, 4), np.int64)]}
    attributes = {"__scope": "a"} | ({"num_groups": 1} if op_type == "GroupNormalization" else {})
    assert_matches_onnxruntime(*node_model(op_type, [X, *more.get(op_type, ())], **attributes), device)


@pytest.mark.parametrize(
    ("counter", "condition"), [("int64[1]", "bool"), ("int64", "bool[1]"), ("int64[1]", "bool[1]")]
)
def test_a_loop_body_may_declare_vectors(device, counter, condition):
    text = f"""g(float[3,2] x) => (y, z) <int64[1] n = {{3}}, {condition} go = {{1}}> {{
        y, z = Loop(n, go) <body = b({counter} i, {condition} c) => (c2, row, seen) {{
            c2 = Identity(c)  row = Gather(x, i)  seen = Not(c) }}> }}"""
    assert_matches_onnxruntime(graph(text), {"x": X[0, :, 0, :2]}, device)


@pytest.mark.parametrize(("across_channels", "normalize_variance"), [(0, 1), (1, 1), (0, 0), (1, 0)])
def test_mean_variance_normalization_before_opset_9(device, across_channels, normalize_variance):
    settings = {"across_channels": across_channels, "normalize_variance": normalize_variance}
    assert_matches_onnxruntime(*node_model("MeanVarianceNormalization", [X], opset=8, **settings), device)


@pytest.mark.parametrize("is_stored", [True, False])
def test_squeeze_with_empty_axes_drops_every_axis_of_one(device, is_stored):
    inputs, stored = ("", "<int64[0] a = {}>") if is_stored else (", int64[0] a", "")
    text = f"""g(float[2,1,4,1] x{inputs}) => (y, shape, shape_of_shape) {stored} {{
        y = Squeeze(x, a)  shape = Shape(y)  shape_of_shape = Squeeze(shape, a) }}"""
    feeds = {"x": X[:, :1, :, :1]} | ({} if is_stored else {"a": np.zeros(0, np.int64)})
    assert_matches_onnxruntime(graph(text), feeds, device)


@pytest.mark.parametrize("stored", [(), (1,)])
@pytest.mark.parametrize(("dtype", "odd"), [(np.float32, 2**24 + 1), (np.float16, 2049), (np.float64, 2**53 + 1)])
def test_pow_keeps_an_odd_exponent_odd(device, stored, dtype, odd):
    for exponent, expected in ((odd, [-1, 1]), (-odd, [-1, 1]), (odd + 1, [1, 1])):
        model, feeds = node_model("Pow", [np.array([-1, 1], dtype), np.int64(exponent)], stored=stored)
        assert onnx_mps.load(model).to(device).run_numpy(feeds)[0].tolist() == expected
