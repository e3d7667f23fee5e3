"""`load(roles=...)` overrides what a tensor is, and `inspect` shows it."""

import pickle

import numpy as np
import pytest
from torch import nn

import onnx_mps
from tests.nn.stored.models import written
from tests.support.graphs import assert_same, run_onnxruntime

rng = np.random.default_rng(0)
FEEDS = {"x": rng.standard_normal((2, 4), np.float32)}
MODEL = written(
    """g(float[N,4] x) => (float[N,4] y) { ["/fc/MatMul"] a = MatMul(x, val_1)  ["/fc/Add"] b = Add(a, "fc.bias")
       c = Mul(b, gain)  d = Div(c, temperature)  y = Reshape(d, shape) }""",
    val_1=rng.standard_normal((4, 4), np.float32),
    fc__bias=rng.standard_normal(4, np.float32),
    gain=rng.standard_normal(4, np.float32),
    temperature=np.float32(2),
    shape=[-1, 4],
)


def roles_in(model):
    return {tensor.name: tensor.role for tensor in onnx_mps.inspect(model).tensors}


def test_inspect_lists_each_tensors_role():
    expected = dict.fromkeys(["fc.weight", "fc.bias", "gain"], "parameter")
    assert roles_in(MODEL) == expected | dict.fromkeys(["temperature", "shape"], "constant")
    report = onnx_mps.inspect(MODEL)
    assert "temperature" in str(report)
    assert report.to_dict()["tensors"][0] == {
        "name": "fc.weight", "in_file": "val_1", "type": "float32[4, 4]", "role": "parameter",
    }  # fmt: skip


@pytest.mark.parametrize("role", ["parameter", "buffer", "constant"])
@pytest.mark.parametrize("name", ["temperature", "gain", "val_1", "fc.weight"])
def test_any_float_tensor_takes_any_role(name, role, device):
    module = pickle.loads(pickle.dumps(onnx_mps.load(MODEL, roles={name: role}))).to(device)
    tensor = next(t for t in onnx_mps.inspect(module).tensors if t.in_file == name.replace("fc.weight", "val_1"))
    assert tensor.role == role
    assert (tensor.name in dict(module.named_parameters())) == (role == "parameter")
    assert (tensor.name in module.state_dict()) == (role != "constant")
    assert_same(module.run_numpy(FEEDS), run_onnxruntime(MODEL, FEEDS))


def test_a_promoted_scalar_trains_and_is_saved(path):
    module = onnx_mps.load(MODEL, roles={"temperature": "parameter"})
    module(**FEEDS).sum().backward()
    module.temperature.data -= module.temperature.grad.sign()
    onnx_mps.save_onnx(module, path)
    assert module.temperature != 2
    assert_same(module.run_numpy(FEEDS), run_onnxruntime(path, FEEDS))


def test_patterns_apply_in_order_and_a_layer_stays_one():
    module = onnx_mps.load(MODEL, roles={"*": "buffer", "*.bias": "parameter"})
    assert (type(module.fc), list(dict(module.named_parameters()))) == (nn.Linear, ["fc.bias"])


@pytest.mark.parametrize(
    ("roles", "message"),
    [({"gian": "buffer"}, "gain"), ({"gain": "frozen"}, '"buffer"'), ({"shape": "parameter"}, "does not hold floats")],
)
def test_a_mistake_is_named(roles, message):
    with pytest.raises(onnx_mps.InputError, match=message):
        onnx_mps.load(MODEL, roles=roles)
