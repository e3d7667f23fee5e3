import numpy as np
import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.formulas import assert_equivalent, model_of, operators, random
from tests.support.pass_models import export

X = {"x": random(2, 6, 4, 6) + 3}
WEIGHTS = {"norm.weight": random(6), "norm.bias": random(6, seed=1)}
MOMENTS = "m = ReduceMean(x, [-1]); d = Sub(x, m); v = Add(ReduceMean(Pow(d, 2), [-1]), 1e-3)"
AFFINE = "y = Add(Mul(n, w), b)"
KERAS = "m = ReduceMean(x, [3]); d = Sub(x, m); r = Reciprocal(Sqrt(Add(ReduceMean(Mul(d, d), [3]), 1e-3)))"
FLAX = "m = ReduceMean(x, [-1]); v = Max(0, Sub(ReduceMean(Mul(x, x), [-1]), Mul(m, m)))"
MEAN_SQUARE = "v = Add(ReduceMean(Pow(x, 2), [-1]), 1e-3)"


def norm_model(text, feeds=X, shape=(6,), dtype=np.float32, **options):
    """`w` and `b` are the weights of a layer called norm."""
    model = model_of(text, feeds, {key[5]: x.reshape(shape).astype(dtype) for key, x in WEIGHTS.items()}, **options)
    names = {"w": "norm.weight", "b": "norm.bias"}
    for tensor in model.graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in model.graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
    return model


@pytest.mark.parametrize(
    ("text", "layer"),
    [
        (f"{MOMENTS}; n = Div(d, Sqrt(v)); {AFFINE}", nn.LayerNorm),
        (f"{MOMENTS}; y = Add(b, Mul(w, Div(Sub(x, m), Sqrt(v))))", nn.LayerNorm),
        (f"{MOMENTS}; n = Mul(Div(1, Sqrt(v)), d); {AFFINE}", nn.LayerNorm),
        (f"{MOMENTS}; y = Mul(Mul(d, Pow(v, -0.5)), w)", nn.LayerNorm),
        (f"{KERAS}; f = Mul(r, w); y = Add(Mul(x, f), Sub(b, Mul(m, f)))", nn.LayerNorm),
        (f"{KERAS}; f = Mul(r, w); y = Add(Mul(x, f), Add(Mul(Neg(m), f), b))", nn.LayerNorm),
        (f"{FLAX}; y = Add(Mul(Sub(x, m), Mul(Reciprocal(Sqrt(Add(v, 1e-3))), w)), b)", nn.LayerNorm),
        (f"{MEAN_SQUARE}; y = Mul(w, Mul(x, Div(1, Sqrt(v))))", nn.RMSNorm),
        (f"{MEAN_SQUARE}; y = Mul(Div(x, Sqrt(v)), w)", nn.RMSNorm),
        (f"{MEAN_SQUARE}; y = Mul(x, Mul(w, Reciprocal(Sqrt(v))))", nn.RMSNorm),
    ],
)
@pytest.mark.parametrize("shape", [(6,), (1, 1, 1, 6)])
def test_spellings_become_one_stock_layer(text, layer, shape, device):
    model = norm_model(text, shape=shape)
    module = assert_equivalent(model, X, device, optimize=False)
    assert type(module.norm) is layer
    assert len(operators(model, optimize=False)) == 1


def test_channels_first(device):
    model = norm_model(f"{MOMENTS.replace('-1', '1')}; n = Div(d, Sqrt(v)); {AFFINE}", shape=(6, 1, 1))
    assert assert_equivalent(model, X, device).norm.normalized_shape == (6,)
    assert operators(model) == ["Transpose", "LayerNormalization", "Transpose"]


@pytest.mark.parametrize("axes", ["[-1]", "[2, 3]", "[1, 3]", "[0]"])
def test_without_weights(axes, device):
    model = model_of(f"{MOMENTS.replace('[-1]', axes)}; y = Div(d, Sqrt(v))", X)
    assert_equivalent(model, X, device)
    assert set(operators(model)) - {"Transpose", "SwapAxes"} == {"LayerNormalization"}


@pytest.mark.parametrize(
    "text",
    [
        f"{MOMENTS.replace('[-1]', '[1]', 1)}; y = Div(d, Sqrt(v))",
        f"{MOMENTS.replace('Pow(d, 2)', 'Pow(d, 4)')}; y = Div(d, Sqrt(v))",
        f"{MOMENTS}; y = Div(x, Sqrt(v))",
        f"{MOMENTS}; y = Mul(d, Div(2, Sqrt(v)))",
        f"{MOMENTS}; y = Div(d, Add(Sqrt(ReduceMean(Mul(d, d), [-1])), 0.1))",
        f"{MOMENTS}; y = Div(d, Sqrt(Add(ReduceMean(Mul(d, d), [-1]), Reshape(0.1, [1, 1, 1, 1, 1]))))",
        f"{MOMENTS}; y = Div(d, Cast<to=1>(Cast<to=10>(Sqrt(v))))",
        f"{KERAS}; y = Add(Mul(x, Mul(r, w)), Sub(b, Mul(m, r)))",
    ],
)
def test_near_misses_are_no_layer_norm(text):
    model = norm_model(text)
    assert_equivalent(model, X, "cpu", rtol=2e-3)
    assert "LayerNormalization" not in operators(model)


def test_computed_axes():
    feeds = X | {"axes": np.array([3])}
    assert_equivalent(model_of(f"{MOMENTS.replace('[-1]', 'axes')}; y = Div(d, Sqrt(v))", feeds), feeds, "cpu")


def test_weights_along_another_axis_stay_outside(device):
    model = norm_model(f"{MOMENTS}; n = Div(d, Sqrt(v)); {AFFINE}", shape=(6, 1, 1))
    assert_equivalent(model, X, device)
    assert operators(model) == ["LayerNormalization", "Mul", "Add"]


def test_intermediates_can_be_returned(device):
    model = norm_model(f"{MOMENTS}; n = Div(d, Sqrt(v)); {AFFINE}", outputs=("y", "n", "m", "v"))
    assert_equivalent(model, X, device)


@pytest.mark.parametrize(
    "text",
    [
        f"{MOMENTS}; n = Div(d, Sqrt(v)); {AFFINE}",
        "f = Cast<to=1>(x); v = Add(ReduceMean(Mul(f, f), [-1]), Cast<to=1>(1e-3))\n"
        "y = Mul(w, Cast<to=10>(Mul(Cast<to=1>(x), Reciprocal(Sqrt(v)))))",
        "f = Cast<to=1>(x); d = Sub(f, ReduceMean(f, [-1])); v = Add(ReduceMean(Mul(d, d), [-1]), Cast<to=1>(1e-3))\n"
        "y = Cast<to=10>(Add(Mul(Div(d, Sqrt(v)), Cast<to=1>(w)), Cast<to=1>(b)))",
    ],
)
def test_half_precision_squares_do_not_overflow(text, device):
    feeds = {"x": (random(3, 6) * 2000).astype(np.float16)}
    module = onnx_mps.load(norm_model(text, feeds, dtype=np.float16), trainable=False, optimize=False).to(device)
    exact = module.norm.forward(torch.from_numpy(feeds["x"]).to(device)).detach().cpu()
    assert exact.isfinite().all() and exact.abs().max() > 0.5
    np.testing.assert_array_equal(module.run_numpy(feeds)[0], exact.numpy())


@pytest.mark.parametrize("axes", [(), (0, 2)])
def test_exported_group_norm(axes, device):
    torch.manual_seed(0)
    original, x = nn.Sequential(nn.GroupNorm(2, 6), nn.Conv1d(6, 4, 1), nn.GroupNorm(4, 4)), torch.randn(2, 6, 5)
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    module = onnx_mps.load(export(original.eval(), (x,), axes, dynamo=False), optimize=False)
    torch.testing.assert_close(dict(module.state_dict()), dict(original.state_dict()))
    assert type(module.get_submodule("0")) is type(module.get_submodule("2")) is nn.GroupNorm
    torch.testing.assert_close(module.to(device)(x).cpu(), original(x), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("grouping", "scales", "back", "fused"),
    [
        ("[0, 2, -1]", [1, 1], "Shape(x)", True),
        ("[0, 2, -1]", [1, 1], "[2, 6, 4, 6]", True),
        ("[0, 2, -1]", [1, 2], "Shape(x)", False),
        ("[0, 4, -1]", [1, 1, 1, 1], "Shape(x)", False),
        ("[1, 2, -1]", [1, 1], "Shape(x)", False),
        ("[0, 2, -1]", [1, 1], "[1, 12, 4, 6]", False),
    ],
)
def test_group_norm_needs_whole_channels_of_one_sample(grouping, scales, back, fused):
    stored = {"kernel": random(6, 6, 1, 1), "s": np.float32(scales), "z": np.zeros(len(scales), np.float32)}
    feeds = {"image": X["x"]}
    text = f"x = Conv(image, kernel); y = Reshape(InstanceNormalization(Reshape(x, {grouping}), s, z), {back})"
    model = model_of(text, feeds, stored)
    assert_equivalent(model, feeds, "cpu")
    assert ("GroupNormalization" in operators(model)) == fused
