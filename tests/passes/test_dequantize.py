"""`load(path, dequantize=True)` gives the float model."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_node

import onnx_mps
from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.importer.protos import origin_of
from onnx_mps.nn.layers.quantized import QuantizedLayer
from tests.support.graphs import assert_same, make_model, node_model, run_onnxruntime
from tests.support.quantized import CASES, error, exported, feeds, quantized


def shapes(module):
    return {name: parameter.shape for name, parameter in module.named_parameters()}


@pytest.mark.parametrize(("name", "way"), CASES)
def test_it_is_the_float_model_with_rounded_weights(name, way):
    module, original = onnx_mps.load(quantized(name, way), dequantize=True), onnx_mps.load(exported(name))
    assert shapes(module) == shapes(original)
    assert not any(isinstance(layer, QuantizedLayer) for layer in module.modules())
    for key, weight in module.state_dict().items():
        assert error(weight, original.state_dict()[key].numpy()) < 0.15
    # Three times the range of the calibration data: a Relu must be back, and nothing else may saturate.
    inputs = {"x": feeds(name)["x"] * (1 if name == "text" else 3)}
    original.load_state_dict(module.state_dict())
    assert_same(module.run_numpy(inputs), original.run_numpy(inputs))


@pytest.mark.parametrize(("name", "way"), [("text", "4-bit"), ("vision", "qlinear"), ("speech", "dynamic")])
def test_it_trains_pickles_and_saves_as_a_float_file(name, way, device, path):
    module, inputs = onnx_mps.load(quantized(name, way), dequantize=True).to(device), feeds(name)
    before = module.run_numpy(inputs)[0]
    module(torch.from_numpy(inputs["x"]).to(device)).square().mean().backward()
    assert all(parameter.grad.any() for key, parameter in module.named_parameters() if "key.bias" not in key)
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    after = module.run_numpy(inputs)
    assert np.square(after[0]).mean() < np.square(before).mean()
    assert_same(pickle.loads(pickle.dumps(module.cpu())).run_numpy(inputs), after)
    onnx_mps.save_onnx(module, path)
    onnx.checker.check_model(path, full_check=True)
    assert QUANTIZED.isdisjoint(origin_of(node).op for node in onnx.load(path).graph.node)
    assert_same(run_onnxruntime(path, inputs), after)


def test_integer_inputs_and_outputs_stay_integers():
    weights = {"s": np.float32(0.1), "z": np.uint8(100), "w": np.arange(-6, 6, dtype=np.int8).reshape(4, 3)}
    weights |= {"ws": np.float32(0.07), "wz": np.int8(0)}
    node = make_node("QLinearMatMul", ["x", "s", "z", "w", "ws", "wz", "s", "z"], ["y"])
    inputs = {"x": np.array([[90, 101, 133, 7]], np.uint8)}
    model = make_model([node], inputs, ["y"], weights)
    module = onnx_mps.load(model, dequantize=True)
    assert [parameter.shape for parameter in module.parameters()] == [(3, 4)]
    assert_same(module.run_numpy(inputs), run_onnxruntime(model, inputs))


def test_a_float_file_is_left_alone():
    module, original = (onnx_mps.load(exported("vision"), dequantize=wanted) for wanted in (True, False))
    torch.testing.assert_close(module.state_dict(), original.state_dict(), rtol=0, atol=0)


def test_a_product_without_scales_is_refused():
    model, _ = node_model("MatMulInteger", [np.ones((2, 3), np.uint8), np.ones((3, 4), np.int8)], stored=[1])
    with pytest.raises(onnx_mps.UnsupportedError, match=r"node 'node' \(MatMulInteger\): dequantize=True"):
        onnx_mps.load(model, dequantize=True)
