"""An initializer that is also listed as an input is that input's default value."""

import io
import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.text_graphs import normal, parsed

GAIN = "g(float[2,3] x, float gain) => (y) { two = Add(gain, gain)  y = Mul(x, two) }"
CASES = {
    "scalar": (GAIN, {"gain": np.float32(0.5)}, {"gain": np.array(3, "f")}),
    "flag": ("g(float[2,3] x, bool c) => (y) { n = Neg(x)  y = Where(c, x, n) }", {"c": True}, {"c": np.array(False)}),
    "shape": (
        "g(float[2,3] x, int64[2] s) => (y, t) { r = Reshape(x, s)  y = Reshape(r, k)  t = Shape(r) }",
        {"s": [3, 2], "k": [3, 2]},
        {"s": np.array([1, 6])},
    ),
    "weights": (
        """g(float[2,3] x, float[3,4] w, float[4] b, float gain) => (y) {
           p = MatMul(x, w)  h = Add(p, b)  y = Mul(h, gain) }""",
        {"w": normal(3, 4), "b": normal(4), "gain": np.float32(1)},
        {"w": normal(3, 4), "b": normal(4), "gain": np.array(2, "f")},
    ),
}


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_a_default_can_be_fed_and_comes_back(name, trainable, device):
    text, defaults, others = CASES[name]
    model, x = parsed(text, **defaults), {"x": normal(2, 3)}
    module = pickle.loads(pickle.dumps(onnx_mps.load(model, trainable=trainable))).to(device)
    assert module.input_names == ["x"]
    for feeds in (x, x | others, *(x | {key: value} for key, value in others.items()), x):
        assert_same(module.run_numpy(feeds), run_onnxruntime(model, feeds))


def test_a_default_that_became_several_weights_is_refused_and_a_session_takes_it():
    text = "g(float[2,3] x, float[3] b) => (y) { c = Identity(b)  p = Add(x, b)  q = Sin(p)  y = Add(q, c) }"
    model, feeds = parsed(text, b=normal(3)), {"x": normal(2, 3), "b": 3 * normal(3)}
    model.producer_name, model.graph.node[0].name = "pytorch", "Identity_0"
    with pytest.raises(onnx_mps.InputError, match="several weights"):
        onnx_mps.load(model).run_numpy(feeds)
    assert_same(onnx_mps.InferenceSession(model.SerializeToString()).run(None, feeds), run_onnxruntime(model, feeds))


def test_a_fed_value_gets_its_gradient():
    module, gain = onnx_mps.load(parsed(GAIN, gain=np.float32(1))), torch.tensor(3.0, requires_grad=True)
    module(torch.ones(2, 3), gain=gain).sum().backward()
    assert gain.grad == 12


def test_a_saved_file_keeps_its_default_and_an_older_state_dict_loads(path):
    text = "g(float[2,3] x, float gain) => (y) { h = MatMul(x, w)  y = Mul(h, gain) }"
    model, x = parsed(text, w=normal(3, 3), gain=np.float32(1)), {"x": normal(2, 3)}
    module = onnx_mps.load(model)
    module.load_state_dict({key: value for key, value in module.state_dict().items() if key != "gain"})
    onnx_mps.save_onnx(module, path)
    for feeds in (x, x | {"gain": np.array(2, "f")}):
        assert_same(run_onnxruntime(path, feeds), run_onnxruntime(model, feeds))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_file_that_lists_every_weight_keeps_its_layers_and_ignores_no_feed():
    original, x = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3)).eval(), torch.randn(1, 2, 4)
    options = {"keep_initializers_as_inputs": True, "do_constant_folding": False, "dynamo": False}
    torch.onnx.export(original, (x,), file := io.BytesIO(), **options)
    assert len(onnx.load_from_string(file.getvalue()).graph.input) == 7
    module, zeros = onnx_mps.load(file.getvalue()), {"0.weight": torch.zeros(3, 2, 1)}
    assert [type(layer) for layer in module.children()] == [nn.Conv1d, nn.BatchNorm1d]
    assert dict(module.named_parameters()).keys() == dict(original.named_parameters()).keys()
    torch.testing.assert_close(module(x, **zeros), torch.func.functional_call(original, zeros, x))

    with pytest.raises(onnx_mps.InputError, match=r"'0.weight' cannot be fed.*shape \[3, 2, 2\]"):
        module(x, **{"0.weight": torch.zeros(3, 2, 2)})
    with pytest.raises(onnx_mps.InputError, match=r"'0.weight' cannot be fed.*merged"):
        onnx_mps.load(file.getvalue(), trainable=False)(x, **zeros)


def assert_fed_like_onnxruntime(model, inputs, names):
    module = onnx_mps.load(model)
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in names):
        feeds = inputs | {tensor.name: normal(*tensor.dims)}
        assert_same(module.run_numpy(feeds), run_onnxruntime(model, feeds), atol=1e-5)
    return module


def test_a_scale_that_the_module_holds_less_one_is_fed_as_the_file_has_it():
    text = """g(int64[2] x, float[4] "input_layernorm.weight_folded") => (y) {
        ["/embed_tokens/Gather"] e = Gather("embed_tokens.weight", x)  ["/Mul"] h = Mul(e, root)
        ["/input_layernorm/Mul"] y = Mul(h, "input_layernorm.weight_folded") }"""
    weights = {"embed_tokens.weight": normal(5, 4), "input_layernorm.weight_folded": normal(4)}
    model = parsed(text, root=np.float32(2), **weights)
    module = assert_fed_like_onnxruntime(model, {"x": np.array([1, 3])}, ["input_layernorm.weight_folded"])
    assert "input_layernorm.weight" in module.state_dict()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
@pytest.mark.parametrize("bidirectional", [False, True])
def test_a_recurrent_layers_weights_are_fed_in_the_files_order_of_gates(kind, bidirectional):
    original, x = kind(3, 4, bidirectional=bidirectional), torch.randn(5, 1, 3)
    torch.onnx.export(original, (x,), file := io.BytesIO(), keep_initializers_as_inputs=True, dynamo=False)
    model = onnx.load_from_string(file.getvalue())
    inputs, names = {model.graph.input[0].name: x.numpy()}, [port.name for port in model.graph.input[1:]]
    assert kind in map(type, assert_fed_like_onnxruntime(model, inputs, names).modules())
