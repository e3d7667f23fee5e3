"""`load(outputs=...)` cuts the graph, and a saved file is the cut one."""

import numpy as np
import onnx
import pytest

import onnx_mps
from tests.support.graphs import assert_same, run_onnxruntime

MODEL = """
<ir_version: 10, opset_import: ["" : 17]>
main (float[N, 2] x, bool flag, float[2] late) => (float[N, 2] y) <float[2] early = {1, 2}, float[2] late = {3, 4}> {
    [scale] h = Mul (x, early)
    r = If (flag) <
        then_branch = left () => (float[N, 2] a) { a = Neg (h) },
        else_branch = right () => (float[N, 2] b) { b = Abs (h) }
    >
    y = Add (r, late)
}
"""
FEEDS = {"x": np.float32([[1, -2]]), "flag": np.array(True)}


def test_the_cut_graph_is_kept_and_saved(path):
    module = onnx_mps.load(onnx.parser.parse_model(MODEL), outputs=["r", "x", "h"])
    saved = onnx.load(onnx_mps.save_onnx(module, path))
    onnx.checker.check_model(saved, full_check=True)
    assert [node.op_type for node in saved.graph.node] == ["Mul", "If"]
    assert [each.name for each in (*saved.graph.input, *saved.graph.initializer)] == ["x", "flag", "early"]
    expected = [np.float32([[-1, 4]]), FEEDS["x"], np.float32([[1, -4]])]
    assert_same(run_onnxruntime(saved, FEEDS), expected)
    assert_same(module.run_numpy(FEEDS), expected)


@pytest.mark.parametrize(("name", "hint"), [("scale", r"\['h'\]"), ("earl", r"\['early'\]"), ("a", "named 'a'")])
def test_an_unknown_name_gets_a_hint(name, hint):
    with pytest.raises(onnx_mps.InputError, match=hint):
        onnx_mps.load(onnx.parser.parse_model(MODEL), outputs=name)
