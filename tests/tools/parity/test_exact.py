"""The reference never multiplies unsigned by signed bytes, which saturates on x86 without VNNI."""

import copy

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnx_mps
from onnx_mps.tools.parity.exact import make_products_exact
from tests.support import quantized
from tests.support.graphs import node_model, run_onnxruntime

# Each pair of these products is beyond 16 bits.
LEFT, RIGHT = np.full((2, 64), 255, np.uint8), np.full((64, 3), -128, np.int8)


def operand_types(model):
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    return [types[name] for name in graph.node[-1].input if name]


@pytest.mark.parametrize("stored", [(), (1,)])
@pytest.mark.parametrize("zero", [None, np.int8(5), np.array([-128, 0, 127], np.int8)])
def test_the_largest_products_are_exact(zero, stored):
    model, feeds = node_model("MatMulInteger", [LEFT, RIGHT, None, zero], stored=stored)
    expected = LEFT.astype(np.int32) @ (RIGHT.astype(np.int32) - (0 if zero is None else zero))
    np.testing.assert_array_equal(run_onnxruntime(model, feeds)[0], expected)
    assert make_products_exact(model)
    assert set(operand_types(model)) == {TensorProto.UINT8}


def test_two_signed_operands_stay():
    model, _ = node_model("MatMulInteger", [RIGHT.T, RIGHT])
    before = copy.deepcopy(model)
    make_products_exact(model)
    assert model == before


def test_a_product_in_a_branch_is_rewritten():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        g (bool c, uint8[1,2] a) => (int32[1,1] y) <int8[2,1] b = {-128, -128}> {
          y = If(c) <then_branch = t () => (int32[1,1] p) { p = MatMulInteger(a, b) },
                     else_branch = e () => (int32[1,1] q) { q = Constant<value = int32[1,1] {0}>() }>
        }""")
    assert run_onnxruntime(model, {"c": np.array(True), "a": LEFT[:1, :2]})[0].item() == -2 * 128 * 255
    make_products_exact(model)
    assert "b" not in model.graph.node[0].attribute[0].g.node[-1].input


@pytest.mark.parametrize(
    ("name", "way"), [("text", "dynamic per channel"), ("vision", "qlinear"), ("speech", "dynamic")]
)
def test_parity_of_weights_in_the_full_range(name, way):
    report = onnx_mps.check_parity(quantized.quantized(name, way), quantized.feeds(name), device="cpu")
    assert report.ok
    assert not report.unchecked
