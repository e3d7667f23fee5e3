"""A node computes the same under the opset that it is converted to."""

import numpy as np
import onnx
import pytest

from onnx_mps import SaveError
from onnx_mps.importer.files import open_model
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.writer import write
from tests.support.graphs import assert_same, node_model, run_onnxruntime

X = np.random.default_rng(0).standard_normal((2, 4, 3, 5), np.float32)
ROW, EMPTY = X[0, 0, 0], np.zeros(0, np.float32)


def converted(op, inputs, opset, target, attributes):
    original, feeds = node_model(op, [X, *inputs], stored=range(1, 5), opset=opset, **attributes)
    for dimension, size in zip(original.graph.input[0].type.tensor_type.shape.dim, X.shape):
        dimension.dim_value = size
    model = import_model(open_model(original))
    model.graph.inputs[0].facts = model.graph.inputs[0].facts._replace(shape=X.shape)
    model.opsets[""] = target
    proto = write(model).proto
    for node in proto.graph.node:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = proto.ir_version, {"": proto.opset_import[0].version}
        onnx.checker.check_node(node, context)
    assert_same(run_onnxruntime(proto, feeds), run_onnxruntime(original, feeds))
    return proto.opset_import[0].version


@pytest.mark.parametrize(
    ("op", "inputs", "opset", "target", "attributes"),
    [
        ("ReduceMean", [[1, -1]], 18, 11, {"keepdims": 0, "noop_with_empty_axes": 0}),
        ("ReduceSum", [], 11, 21, {"axes": [2]}),
        ("Unsqueeze", [[0]], 21, 9, {}),
        ("Clip", [np.float32(0), np.float32(1)], 13, 9, {}),
        ("Clip", [], 9, 13, {"max": 0.5}),
        ("Pad", [[0, 0, 1, 1, 0, 0, 2, 0], np.float32(3)], 18, 10, {}),
        ("Pad", [], 10, 18, {"pads": [0, 0, 1, 1, 0, 0, 2, 0], "value": 3.0}),
        ("Slice", [[1], [3], [1], [1]], 13, 9, {}),
        ("Slice", [], 9, 13, {"starts": [1], "ends": [3], "axes": [1]}),
        ("TopK", [], 9, 11, {"k": 2, "outputs": 2}),
        ("Reshape", [[2, -1]], 18, 11, {"allowzero": 1}),
        ("Shape", [], 18, 11, {"start": 1, "end": -1}),
        ("Softmax", [], 13, 11, {}),
        ("Softmax", [], 13, 11, {"axis": 1}),
        ("LogSoftmax", [], 11, 13, {}),
        ("Split", [], 18, 11, {"axis": 3, "num_outputs": 2, "outputs": 2}),
        ("Split", [], 13, 18, {"axis": 1, "outputs": 2}),
        ("LayerNormalization", [ROW, -ROW], 17, 11, {"epsilon": 0.1, "outputs": 1}),
        ("HardSwish", [], 14, 11, {}),
        ("Mish", [], 18, 11, {}),
        ("CastLike", [np.int32(0)], 15, 11, {}),
        ("Resize", [None, None, [2, 4, 6, 7]], 18, 11, {"mode": "linear", "antialias": 0}),
        ("Resize", [EMPTY, EMPTY, [2, 4, 6, 7]], 11, 18, {}),
        ("GridSample", [X[:, :, :, :2].copy()], 20, 16, {"mode": "cubic"}),
        ("AveragePool", [], 19, 11, {"kernel_shape": [2, 2], "dilations": [1, 1]}),
    ],
)
def test_a_node_is_written_at_the_models_opset(op, inputs, opset, target, attributes):
    assert converted(op, inputs, opset, target, attributes) == target


@pytest.mark.parametrize(
    ("op", "inputs", "opset", "lowest", "attributes"),
    [
        ("Trilu", [], 18, 14, {}),
        ("Pow", [np.int64(2)], 18, 12, {}),
        ("Pad", [[0, 0, 1, 1, 0, 0, 2, 0]], 21, 19, {"mode": "wrap"}),
        ("Resize", [None, None, [2, 4, 2, 2]], 19, 18, {"mode": "linear", "antialias": 1}),
    ],
)
def test_the_opset_rises_no_further_than_a_node_needs(op, inputs, opset, lowest, attributes):
    assert converted(op, inputs, opset, 11, attributes) == lowest


def test_a_change_of_meaning_without_a_rule_is_refused():
    with pytest.raises(SaveError, match="Resize of opset 10"):
        converted("Resize", [np.float32([1, 1, 2, 2])], 10, 13, {})


def test_an_opset_that_is_ruled_out_leaves_nothing_in_the_graph():
    """Mish could be spelt in opset 11, but the Pad after it needs 19."""
    text = """<ir_version: 9, opset_import: ["": 19]> g (float[3] x) => (float[5] y) <int64[2] pads = {1, 1}> {
        hidden = Mish(x)
        y = Pad<mode = "wrap">(hidden, pads)
    }"""
    model = import_model(open_model(onnx.parser.parse_model(text)))
    model.opsets[""] = 11
    assert [node.op_type for node in write(model).proto.graph.node] == ["Mish", "Pad"]
    assert model.opsets[""] == 19
    assert model.graph.inputs[0].users == {model.graph.nodes[0]: 1}
