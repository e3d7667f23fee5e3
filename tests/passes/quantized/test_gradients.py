"""Gradients cross quantised layers, and recording them changes no result."""

import numpy as np
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node, tensor_dtype_to_np_dtype

import onnx_mps
from tests.support.contrib_checks import DOMAIN, codes, contrib_model, cosine, floats, tensors_of
from tests.support.graphs import assert_same, make_model, run_onnxruntime

RNG = np.random.default_rng(0)
X = floats(RNG, 2, 4, 6, 6)
WEIGHTS = {
    "s": np.float32(0.04),
    "z": np.uint8(120),
    "wide": np.float32(0.2),
    "fine": np.float32(1 / 256),
    "ws": np.float32(0.01),
    "wz": np.int8(0),
    "matrix": codes(RNG, np.int8, 6, 5),
    "filters": codes(RNG, np.int8, 3, 4, 3, 3),
    "bias": np.array([[[500]], [[-20]], [[7]]], np.int32),
    "shape": np.array([2, -1]),
    "pads": np.array([0, 0, 1, 0, 0, 0, 0, 2]),
    "double": np.array([1, 1, 2, 2], np.float32),
    "per_channel": np.array([0.03, 0.04, 0.05, 0.06], np.float32),
    "zeros": np.zeros(4, np.int8),
}
MATRIX, FILTERS = (torch.from_numpy(WEIGHTS[name] * WEIGHTS["ws"]) for name in ("matrix", "filters"))
F = torch.nn.functional


def node(op, inputs, outputs="r", **attributes):
    domain = DOMAIN if op.startswith("QLinear") and op not in ("QLinearConv", "QLinearMatMul") else ""
    return make_node(op, [name.strip("_") for name in inputs.split()], outputs.split(), domain=domain, **attributes)


def static(*nodes, scale="s"):
    return [node("QuantizeLinear", "x s z", "q"), *nodes, node("DequantizeLinear", f"r {scale} z", "y")]


def dynamic(*nodes):
    scaling = [node("Cast", "r", "f", to=TensorProto.FLOAT), node("Mul", "qs ws", "both"), node("Mul", "f both", "y")]
    return [node("DynamicQuantizeLinear", "x", "q qs qz"), *nodes, *scaling]


CHAINS = {
    "pair": (static(node("Identity", "q")), lambda x: x),
    "pair per channel": (
        [node("QuantizeLinear", "x per_channel zeros", "q"), node("DequantizeLinear", "q per_channel zeros", "y")],
        lambda x: x,
    ),
    "pool and reshape": (
        static(node("MaxPool", "q", "p", kernel_shape=[2, 2]), node("Reshape", "p shape")),
        lambda x: F.max_pool2d(x, 2, 1).flatten(1),
    ),
    "split and concat": (
        static(node("Split", "q", "a b", axis=1, num_outputs=2), node("Concat", "b a", axis=1)),
        lambda x: x.roll(2, 1),
    ),
    "pad": (static(node("Pad", "q pads z")), lambda x: F.pad(x, (0, 2, 1, 0))),
    "nearest": (static(node("Resize", "q _ double")), lambda x: F.interpolate(x, scale_factor=2)),
    "linear": (
        static(node("Resize", "q _ double", mode="linear")),
        lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    ),
    "conv": (static(node("QLinearConv", "q s z filters ws wz wide z"), scale="wide"), lambda x: F.conv2d(x, FILTERS)),
    "matmul": (static(node("QLinearMatMul", "q s z matrix ws wz wide z"), scale="wide"), lambda x: x @ MATRIX),
    "sigmoid, mul and add": (
        static(
            node("QLinearSigmoid", "q s z fine", "g"),
            node("QLinearMul", "q s z g fine _ s z", "m"),
            node("QLinearAdd", "m s z q s z wide z"),
            scale="wide",
        ),
        lambda x: F.silu(x) + x,
    ),
    "concat and average": (
        static(node("QLinearConcat", "s z q s z q s z", "c", axis=1), node("QLinearGlobalAveragePool", "c s z s z")),
        lambda x: torch.cat([x, x], 1).mean((2, 3), keepdim=True),
    ),
    "dynamic matmul": (dynamic(node("MatMulInteger", "q matrix qz wz")), lambda x: x @ MATRIX),
    "dynamic conv with a bias": (
        dynamic(node("ConvInteger", "q filters qz wz", "sum", kernel_shape=[3, 3]), node("Add", "sum bias")),
        lambda x: F.conv2d(x, FILTERS),
    ),
}


def direction_of(y):
    return torch.from_numpy(floats(np.random.default_rng(1), *y.shape)).to(y.device)


def gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y.detach().cpu(), torch.autograd.grad(y, x, direction_of(y))[0].cpu()


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize("name", CHAINS)
def test_chain(name, optimize, device):
    nodes, float_function = CHAINS[name]
    model = make_model(nodes, {"x": X}, ["y"], WEIGHTS)
    module = onnx_mps.load(model, optimize=optimize).to(device)
    y, ours = gradient(module, torch.from_numpy(X).to(device))
    (plain,) = module.run_numpy({"x": X})
    np.testing.assert_array_equal(y, plain)
    if name != "sigmoid, mul and add":  # onnxruntime's type inference wants every zero point
        assert_same([plain], run_onnxruntime(model, {"x": X}), atol=0.041 if name == "linear" else 1e-6)
    expected = gradient(float_function, torch.from_numpy(X))[1]
    assert cosine(ours, expected) > 0.97
    assert ours.norm() / expected.norm() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("to", [TensorProto.INT4, TensorProto.UINT16, TensorProto.FLOAT8E4M3FN])
@pytest.mark.parametrize("block_size", [0, 4])
def test_pairs_of_other_types(to, block_size, device):
    shape, layout = (2, 4, 6, 2) if block_size else (6,), {"axis": -1, "block_size": block_size}
    weights = {"s": np.full(shape, 0.75, np.float32)}
    weights["z"] = np.full(shape, 9 if to == TensorProto.UINT16 else 0, tensor_dtype_to_np_dtype(to))
    nodes = [node("QuantizeLinear", "x s z", "q", **layout), node("DequantizeLinear", "q s z", "y", **layout)]
    module = onnx_mps.load(make_model(nodes, {"x": X}, ["y"], weights)).to(device)
    y, ours = gradient(module, torch.from_numpy(X).to(device))
    np.testing.assert_array_equal(y, module.run_numpy({"x": X})[0])
    torch.testing.assert_close(ours, direction_of(y))


def test_saturated_values_pass_no_gradient(device):
    nodes = [node("QuantizeLinear", "x s", "q"), node("DequantizeLinear", "q s", "y")]
    module = onnx_mps.load(make_model(nodes, {"x": X}, ["y"], WEIGHTS)).to(device)
    x = torch.from_numpy(X * 5)
    torch.testing.assert_close(gradient(module, x.to(device))[1], gradient(lambda x: x.clamp(0, 255 * 0.04), x)[1])


def test_other_readers_still_get_integers(device):
    nodes = [*static(node("Transpose", "q")), node("Add", "r r", "wrapped")]
    model = make_model(nodes, {"x": X}, ["y", "r", "wrapped"], WEIGHTS)
    results = onnx_mps.load(model).to(device)(torch.from_numpy(X).to(device).requires_grad_())
    assert results[0].requires_grad
    assert_same([result.detach().cpu().numpy() for result in results], run_onnxruntime(model, {"x": X}))


def test_sums_beyond_half_precision_survive_half(device):
    weights = WEIGHTS | {"matrix": np.full((600, 5), 100, np.int8), "ws": np.float32(1e-3)}
    x = np.abs(floats(np.random.default_rng(0), 2, 600)) / 10
    model = make_model(dynamic(node("MatMulInteger", "q matrix qz wz")), {"x": x}, ["y"], weights)
    y = onnx_mps.load(model).to(device).half()(torch.from_numpy(x).to(device).half())
    assert y.dtype == torch.float16
    np.testing.assert_allclose(y.cpu().float(), run_onnxruntime(model, {"x": x})[0], rtol=5e-3)


def test_backward_pass_keeps_no_float_weights(device):
    w = codes(np.random.default_rng(0), np.int8, 300, 200)
    model, feeds = contrib_model("DynamicQuantizeMatMul", [floats(RNG, 2, 300), w, np.float32(0.01)], stored=(1, 2))
    module, (x,), kept = onnx_mps.load(model).to(device), tensors_of(feeds, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        _, ours = gradient(module, x)
    assert max(t.numel() for t in kept if t.is_floating_point()) <= x.numel()
    torch.testing.assert_close(ours, gradient(lambda x: x @ torch.from_numpy(w * np.float32(0.01)), x.cpu())[1])


def test_dynamic_quantize_lstm(device):
    rng = np.random.default_rng(0)
    x, (w, r) = floats(rng, 5, 2, 3), (codes(rng, np.int8, 1, rows, 16) for rows in (3, 4))
    scale, zero = np.array([0.01], np.float32), np.zeros(1, np.int8)
    inputs = [x, w, r, *[None] * 5, scale, zero, scale, zero]
    quantized, _ = contrib_model("DynamicQuantizeLSTM", inputs, stored=range(1, 12), hidden_size=4)
    exact, _ = contrib_model("LSTM", [x, w.mT * scale, r.mT * scale], "", stored=(1, 2), hidden_size=4)
    ours, expected = (
        gradient(onnx_mps.load(m).to(device), torch.from_numpy(x).to(device))[1] for m in (quantized, exact)
    )
    assert cosine(ours, expected) > 0.999
