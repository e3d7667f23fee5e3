import copy
import functools

import numpy as np
import pytest
import torch
from onnx import helper

import onnx_mps
from onnx_mps.ir import operators
from tests.support.graphs import make_model, node_model

X = np.float32([[-1, 2], [3, -4]])


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(operators, "_TABLE", dict(operators._TABLE))


def test_a_plain_function_serves_an_operator(device):
    @onnx_mps.register_op("ScaleAndRank", domain="acme")
    def scale_and_rank(x, *, factor=1.0):
        return x * factor, x.argmax(1)

    module = onnx_mps.load(node_model("ScaleAndRank", [X], outputs=2, domain="acme", factor=3.0)[0]).to(device)
    scaled, best = copy.deepcopy(module)(X)
    assert (scaled.tolist(), best.tolist(), best.dtype) == ((X * 3).tolist(), [1, 0], torch.int64)
    with pytest.raises(onnx_mps.UnsupportedError, match="colour"):
        onnx_mps.load(node_model("ScaleAndRank", [X], domain="acme", colour=1)[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, factor=1.0: x * factor,
        lambda x, **given: x * given["factor"],
        functools.partial(lambda k, x, factor: k * x * factor, 1),
    ],
)
def test_any_callable_will_do(function):
    onnx_mps.register_op("Scale", domain="acme")(function)
    assert onnx_mps.load(node_model("Scale", [X], domain="acme", factor=2.0)[0])(X).tolist() == (X * 2).tolist()


def test_a_standard_operator_can_be_replaced():
    onnx_mps.register_op("Identity")(lambda x: x + 1)
    assert onnx_mps.load(node_model("Identity", [X])[0])(X).tolist() == (X + 1).tolist()


def test_an_attribute_name_never_becomes_code():
    onnx_mps.register_op("Any", domain="acme")(lambda x, **given: x)
    with pytest.raises(onnx_mps.UnsupportedError, match="unsupported attribute"):
        onnx_mps.load(node_model("Any", [X], domain="acme", **{"a=print(1), b": 1})[0])


def test_an_onnx2torch_converter_serves_an_operator_that_we_lack(device):
    converters = pytest.importorskip("onnx2torch.node_converters.registry")
    from onnx2torch.utils.common import OnnxMapping, OperationConverterResult, get_const_value

    class Shift(torch.nn.Module):
        def __init__(self, amount):
            super().__init__()
            self.register_buffer("amount", amount)

        def forward(self, x):
            return x + self.amount

    @converters.add_converter(operation_type=f"Shift_{device}", version=1, domain="acme")
    def _(node, graph):
        amount = get_const_value(node.input_values[1], graph) * node.attributes["times"]
        return OperationConverterResult(Shift(amount), OnnxMapping(node.input_values[:1], node.output_values))

    nodes = [
        helper.make_node(f"Shift_{device}", ["x", "by"], ["shifted"], domain="acme", times=2),
        helper.make_node("Relu", ["shifted"], ["y"]),
    ]
    module = onnx_mps.convert(make_model(nodes, {"x": X}, ["y"], {"by": X[0]})).to(device)
    assert module(X).tolist() == np.maximum(X + 2 * X[0], 0).tolist()


def test_convert_takes_the_arguments_of_onnx2torch():
    model, _ = node_model("MatMul", [X, X], stored=[1])
    module = onnx_mps.convert(onnx_model_or_path=model, save_input_names=True, attach_onnx_mapping=True)
    assert module(x0=X).tolist() == (X @ X).tolist()
    assert [layer.onnx_mapping for layer in module.children()] == [(("x0",), ("y0",))]


def test_an_operator_tells_inference_its_shapes():
    @onnx_mps.register_op("Widen", domain="acme", shapes=lambda node, x: [(x[0], node.attributes["width"])])
    def widen(x, *, width):
        return x[:, :1].expand(-1, width)

    module = onnx_mps.load(node_model("Widen", [X], domain="acme", width=5)[0])
    assert module.onnx_source.graph().outputs[0].shape[1] == module(X).shape[1] == 5
