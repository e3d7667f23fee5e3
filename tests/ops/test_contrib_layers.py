import math

import numpy as np
import pytest

import onnx_mps
from tests.support.contrib_checks import OLD_RUNTIME, check, codes, contrib_model, floats, maybe, pick, run
from tests.support.graphs import assert_same, node_model, run_onnxruntime

erf = np.vectorize(math.erf, otypes=[np.float32])


def draws(*shapes):
    rng = np.random.default_rng(0)
    return [floats(rng, *shape) if isinstance(shape, tuple) else shape for shape in shapes]


@pytest.mark.parametrize(
    ("name", "inputs", "details"),
    [
        ("Gelu", [(2, 5)], {}),
        ("BiasGelu", [(2, 3, 5), (5,)], {}),
        ("FastGelu", [(2, 5)], {}),
        ("FastGelu", [(2, 5), (5,)], {}),
        ("QuickGelu", [(2, 5)], {}),
        ("QuickGelu", [(2, 5)], {"alpha": 1.0}),
        ("SimplifiedLayerNormalization", [(2, 3, 5), (5,)], {"domain": "", "outputs": 2}),
        ("SimplifiedLayerNormalization", [(2, 3, 5), (3, 5)], {"domain": "", "axis": 1, "epsilon": 0.1, "outputs": 2}),
        ("SkipLayerNormalization", [(2, 3, 5), (2, 3, 5), (5,)], {}),
        ("SkipLayerNormalization", [(2, 3, 5), (3, 5), (5,), (5,), (5,)], {"outputs": 4, "epsilon": 0.1}),
        ("SkipLayerNormalization", [(3, 5), (3, 5), (5,), None, (5,)], {}),
        ("SkipSimplifiedLayerNormalization", [(2, 3, 5), (1, 3, 5), (5,)], {}),
        ("SkipSimplifiedLayerNormalization", [(2, 3, 5), (2, 3, 5), (5,), (5,)], {"outputs": 4, "epsilon": 0.1}),
        ("FusedMatMul", [(2, 3, 4), (4, 5)], {"alpha": 0.3}),
        ("FusedMatMul", [(2, 4, 3), (2, 5, 4)], {"transA": 1, "transB": 1}),
        ("FusedMatMul", [(4,), (5, 4)], {"transA": 1, "transB": 1}),
        ("FusedMatMul", [(3, 2, 6, 4), (4, 2, 6, 5)], {"transBatchA": 1, "transBatchB": 1}),
        ("FusedMatMul", [(4, 2, 6, 3), (2, 6, 4, 5)], {"transBatchA": 1, "transA": 1}),
        ("TransposeMatMul", [(3, 4), (5, 4)], {"transB": 1}),
        ("CausalConvWithState", [(2, 4, 5), (4, 1, 3), (4,), (2, 4, 2)], {"outputs": 2, "activation": "silu"}),
        ("CausalConvWithState", [(2, 5, 2, 3), (6, 1, 3), None, (2, 2, 2, 3)], {"outputs": 2, "channels_last": 1}),
        ("GatedAdd", [(2, 5), (2, 5), (2, 1)], {}),
        ("GatedRMSNorm", [(2, 8), (4,), (2, 8)], {}),
        ("GatedRMSNorm", [(2, 8), (8,), (2, 8)], {"activation": "sigmoid", "epsilon": 0.1}),
        ("LinearAttentionGate", [(2, 3, 4), (4,), (4,), (2, 3, 4)], {"outputs": 2}),
        ("ExpandDims", [(2, 3), np.int32(-2)], {}),
        ("GatherND", [(3, 4), np.array([[2], [0]], np.int32)], {}),
        ("GridSample", [(1, 2, 4, 5), (1, 3, 3, 2)], {"mode": "bilinear", "padding_mode": "border"}),
        ("Inverse", [(2, 3, 3)], {}),
        ("Pad", [(2, 3), np.array([1, 0, 0, 2]), (1,)], {"stored": (1,)}),
        ("Range", [np.int32(2), np.int32(6)], {}),
        ("Trilu", [(2, 3, 4), np.int64(1)], {"upper": 0}),
        ("NhwcMaxPool", [codes(np.random.default_rng(0), np.int8, 2, 5, 6, 3)], {"kernel_shape": [2, 3]}),
        ("Affine", [(2, 5)], {"domain": "", "opset": 9, "alpha": 2.0, "beta": 0.5}),
        ("Crop", [(1, 2, 6, 7)], {"domain": "", "opset": 9, "border": [1, 2, 0, 1]}),
        ("Crop", [(1, 2, 6, 7)], {"domain": "", "opset": 9, "border": [1, 2, 0, 0], "scale": [2, 3]}),
        ("DynamicSlice", [(4, 5), np.array([1]), np.array([-1]), np.array([1])], {"domain": "", "opset": 9}),
        ("ImageScaler", [(1, 2, 3, 3)], {"domain": "", "opset": 9, "scale": 0.5, "bias": [1.0, 2.0]}),
        ("ParametricSoftplus", [(2, 5)], {"domain": "", "opset": 9, "alpha": 2.0, "beta": 0.5}),
        ("Scale", [(2, 5)], {"domain": "", "opset": 9, "scale": 3.0}),
        ("ScaledTanh", [(2, 5)], {"domain": "", "opset": 9, "alpha": 2.0, "beta": 0.5}),
    ],
)
def test_against_onnxruntime(name, inputs, details, device):
    if OLD_RUNTIME and name == "GatedRMSNorm" and "activation" in details:
        pytest.skip("this onnxruntime lacks the attribute")
    check(device, name, draws(*inputs), **details)


@pytest.mark.parametrize("seed", range(6))
def test_embed_layer_normalization(seed, device):
    rng = np.random.default_rng(seed)
    ids, segment_ids = (rng.integers(0, n, (3, 4), np.int32) for n in (9, 2))
    words, positions, segments, gamma, beta = draws((9, 8), (6, 8), (2, 8), (8,), (8,))
    if seed % 2:
        segment_ids = segments = None
    mask = maybe(rng, rng.integers(0, 2, (3, 4), np.int32))
    position_ids = maybe(rng, rng.integers(0, 6, (pick(rng, 1, 3), 4), np.int32))
    inputs = [ids, segment_ids, words, positions, segments, gamma, beta, mask, position_ids]
    check(device, "EmbedLayerNormalization", inputs, stored=range(2, 7), outputs=3, float_outputs=[2])


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, {}) for name in ("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh")),
        *((name, {"alpha": 0.3}) for name in ("Elu", "LeakyRelu", "ThresholdedRelu")),
        *((name, {"alpha": 0.3, "beta": 0.6}) for name in ("HardSigmoid", "ParametricSoftplus", "ScaledTanh")),
        ("Selu", {"alpha": 0.3, "gamma": 2.0}),
    ],
)
def test_fused_gemm(activation, parameters, device):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    inputs = draws((3, 4), (5, 4), (5,))
    check(device, "FusedGemm", inputs, activation=activation, alpha=0.5, beta=2.0, transB=1, **attributes)


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        *((name, None) for name in (None, "Relu", "Sigmoid", "Tanh")),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.3, 0.6]),
        ("Clip", [-0.5, 1.0]),
    ],
)
def test_fused_conv(activation, parameters, device):
    inputs = draws((2, 4, 5, 5), (6, 2, 3, 3), (6,), (2, 6, 4, 4))
    attributes = {"activation": activation, "activation_params": parameters, "group": 2, "pads": [1, 0, 0, 1]}
    check(device, "FusedConv", inputs, **attributes)
    check(device, "FusedConv", inputs[:2], **attributes)


def test_nhwc_conv(device):
    x, w, b = draws((2, 4, 5, 6), (6, 4, 3, 2), (6,))
    (expected,) = run_onnxruntime(*node_model("Conv", [x, w, b], strides=[2, 1]))
    ours = run(device, "NhwcConv", [np.moveaxis(x, 1, -1).copy(), np.moveaxis(w, 1, -1).copy(), b], strides=[2, 1])
    assert_same(ours, [np.moveaxis(expected, 1, -1)])


@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize("activation", [0, 1])
@pytest.mark.parametrize("skip_shape", [(2, 3, 4, 6), (2, 1, 1, 6), (2, 6)])
def test_group_norms(skip_shape, activation, channels_last, device):
    x, gamma, beta, skip, bias = draws((2, 3, 4, 6), (6,), (6,), skip_shape, (6,))
    total = x + (skip[:, None, None] if skip.ndim == 2 else skip) + bias
    groups = total.reshape(2, 12, 3, 2)
    y = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 0.1)
    y = y.reshape(x.shape) * gamma + beta
    y = y / (1 + np.exp(-y)) if activation else y
    if not channels_last:
        x, skip, total, y = (np.moveaxis(t, -1, 1).copy() for t in (x, skip, total, y))
    attributes = {"groups": 3, "epsilon": 0.1, "activation": activation, "channels_last": channels_last}
    assert_same(run(device, "SkipGroupNorm", [x, gamma, beta, skip, bias], outputs=2, **attributes), [y, total])
    assert_same(run(device, "GroupNorm", [total, gamma, beta], **attributes), [y])


def test_bias_fusions(device):
    x, bias, skip, w = draws((2, 3, 8), (8,), (2, 3, 8), (8, 8))
    assert_same(run(device, "BiasAdd", [x, bias, skip]), [x + bias + skip])
    value, gate = np.split(x + bias, 2, -1)
    assert_same(run(device, "BiasSplitGelu", [x, bias]), [value * gate * (1 + erf(gate / math.sqrt(2))) / 2])
    assert_same(run(device, "GemmFastGelu", [x, w, bias]), run_onnxruntime(*contrib_model("FastGelu", [x @ w, bias])))


@pytest.mark.parametrize(("shape", "inner"), [((2, 1, 1, 5), 1), ((1, 3, 4, 5), 0)])
def test_bias_softmax(shape, inner, device):
    x, bias = draws((2, 3, 4, 5), shape)
    powers = np.exp(x + bias)
    ours = run(device, "BiasSoftmax", [x, bias], axis=3, is_inner_broadcast=inner)
    assert_same(ours, [powers / powers.sum(-1, keepdims=True)])


def test_stored_weights_become_parameters():
    model, _ = contrib_model("SkipLayerNormalization", draws((1, 2, 8), (1, 2, 8), (8,), (8,), (8,)), stored=(2, 3, 4))
    assert len(list(onnx_mps.load(model).parameters())) == 3


def test_unknown_fused_activation_is_refused():
    model, _ = contrib_model("FusedGemm", draws((2, 2), (2, 2)), activation="Swoosh")
    with pytest.raises(onnx_mps.UnsupportedError, match="Swoosh"):
        onnx_mps.load(model)
