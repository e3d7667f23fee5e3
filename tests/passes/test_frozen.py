import numpy as np
import pytest
import torch

import onnx_mps
from tests.support.formulas import assert_equivalent, model_of, operators, random
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.pass_models import exported, inputs

X = {"x": random(2, 4, 5, 5)}
STORED = {
    "kernel": random(4, 4, 3, 3),
    "matrix": random(100, 4),
    "bias": random(4),
    "gamma": np.float32([0, -1, 2, 0.5]),
    "beta": random(4, seed=1),
    "mean": random(4, seed=2),
    "var": np.abs(random(4, seed=3)),
    "norm_weight": random(5),
}
NORM = "BatchNormalization<epsilon=0.01>({}, gamma, beta, mean, var)"


def assert_saves_what_it_computes(module, feeds, folder):
    """Also once its weights have changed."""
    for name in ("loaded.onnx", "changed.onnx"):
        onnx_mps.save_onnx(module, folder / name)
        assert_same(module.run_numpy(feeds), run_onnxruntime(folder / name, feeds), atol=1e-4)
        for parameter in module.parameters():
            parameter.add_(torch.from_numpy(random(*parameter.shape) / 10).to(parameter.device))


@pytest.mark.parametrize(
    "layer",
    ["Conv(x, kernel)", "Conv(x, kernel, bias)", "ConvTranspose(x, kernel, bias)", "MatMul(Flatten(x), matrix)"],
)
def test_batch_norm_is_folded(layer, device, tmp_path):
    model = model_of(f"y = {NORM.format(layer)}", X, STORED)
    assert "BatchNormalization" in operators(model)
    assert "BatchNormalization" in operators(model, trainable=False, optimize=False)
    assert "BatchNormalization" not in operators(model, trainable=False)
    assert_saves_what_it_computes(assert_equivalent(model, X, device, atol=1e-4, trainable=False), X, tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        f"c = Conv(x, kernel); y = Add(c, {NORM.format('c')})",
        f"y = Conv({NORM.format('Conv(x, kernel)')}, kernel)",
        f"y = Add({NORM.format('Conv(x, kernel)')}, ReduceSum(mean))",
        f"y = {NORM.format('MatMul(Reshape(Tile(x, [1, 4, 1, 1]), [2, 4, 100]), matrix)')}",
    ],
)
def test_batch_norm_stays_if_anything_is_shared_or_the_axes_differ(text):
    model = model_of(text, X, STORED)
    assert "BatchNormalization" in operators(model, trainable=False)
    assert_equivalent(model, X, "cpu", atol=1e-3, trainable=False)


@pytest.mark.parametrize(
    ("name", "path"), [("bert", "encoder.layer.1.attention.self"), ("llama", "layers.1.self_attn")]
)
def test_projections_are_packed(name, path, device, tmp_path):
    file = exported(name, "eager", False)
    feeds = {f"input{index}": x.numpy() for index, x in enumerate(inputs(name, 3, 7))}
    trainable, frozen = onnx_mps.load(file), onnx_mps.load(file, trainable=False).to(device)
    assert type(frozen.get_submodule(f"model.{path}.qkv")) is torch.nn.Linear
    assert sum(p.numel() for p in frozen.parameters()) == sum(p.numel() for p in trainable.parameters())
    assert_same(frozen.run_numpy(feeds), trainable.run_numpy(feeds))
    assert_saves_what_it_computes(frozen, feeds, tmp_path)


def test_heads_on_one_feature_are_not_packed():
    stored = {"first": random(5, 3), "second": random(5, 3, seed=1)}
    model = model_of("y = MatMul(x, first); z = MatMul(x, second)", X, stored, outputs=("y", "z"))
    assert operators(model, trainable=False) == ["Linear", "Linear"]


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("y = Mul(x, Exp(Add(norm_weight, 1)))", ["Mul"]),
        ("y = Mul(Sub(x, norm_weight), Add(norm_weight, 1))", ["Sub", "Add", "Mul"]),
    ],
)
def test_weight_arithmetic_is_hoisted_unless_the_weight_stays(text, left, device, tmp_path):
    model = model_of(text, X, STORED)
    assert operators(model, trainable=False) == left and "Add" in operators(model)
    assert_saves_what_it_computes(assert_equivalent(model, X, device, trainable=False), X, tmp_path)
