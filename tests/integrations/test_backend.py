import numpy as np
import pytest
from onnx import helper, parser

from onnx_mps import InputError, OnnxMpsError, backend
from tests.support.graphs import assert_same, node_model

X = np.float32([[1, -2, 3]])


def test_inputs_go_by_position_by_name_or_alone(device):
    model, _ = node_model("Add", [X, X], stored=[1])
    model.graph.input.append(helper.make_tensor_value_info("x1", 1, X.shape))
    prepared = backend.prepare(model, device.upper())
    for inputs in ([X], {"x0": X}, X):
        outputs = prepared.run(inputs)
        assert_same([outputs[0], outputs["y0"]], [2 * X, 2 * X])
    with pytest.raises(InputError, match="Expected 1 inputs"):
        prepared.run([X, X])


def test_run_node(device):
    clip = helper.make_node("Clip", ["x", "", "max"], ["y"])
    assert_same(backend.run_node(clip, [X, np.float32(2)], device.upper()), [np.minimum(X, 2)])
    square = helper.make_node("Mul", ["x", "x"], ["y"])
    assert_same(backend.run_node(square, [X, X], device.upper()), [X * X])
    join = helper.make_node("ConcatFromSequence", ["parts"], ["y"], axis=0)
    assert_same(backend.run_node(join, [[X, X]], device.upper()), [np.concatenate([X, X])])


def test_run_node_at_an_older_opset():
    node = helper.make_node("Softmax", ["x"], ["y"], axis=0)
    assert backend.run_node(node, [X], opset_version=11)[0].sum() == pytest.approx(1)
    assert backend.run_node(node, [X])[0].sum() == pytest.approx(3)


def test_options_reach_load():
    model, _ = node_model("Neg", [X.astype(np.float64)])
    (y,) = backend.run_model(model, [np.full((1, 1), 1 + 1e-12)], float64="narrow", rtol=1e-3)
    assert y == -1


def test_outputs_of_a_cut_graph_have_their_own_names():
    model = parser.parse_model(
        '<ir_version: 9, opset_import: ["": 18]> g (float[1, 3] x) => (float[1, 3] y) { h = Neg(x) y = Relu(h) }'
    )
    assert backend.run_model(model, [X], outputs=["h"])._fields == ("h",)
    outputs = backend.run_model(model, [X], outputs=["h", "y"])
    assert_same([outputs["h"], outputs["y"]], [-X, np.maximum(-X, 0)])


def test_devices(accelerator):
    assert backend.supports_device("CPU") and backend.supports_device(f"{accelerator.upper()}:0")
    assert not any(map(backend.supports_device, ["TPU", "CUDA:99", "CPU:x"]))
    with pytest.raises(OnnxMpsError, match="'TPU' is not available"):
        backend.prepare(node_model("Neg", [X])[0], "TPU")


def test_is_compatible():
    assert backend.is_compatible(node_model("Neg", [X])[0])
    assert not backend.is_compatible(node_model("Unheard", [X], domain="com.example")[0])
