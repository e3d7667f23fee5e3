import numpy as np
import onnx
import pytest
import torch
from onnx import helper

import onnx_mps
from onnx_mps.demo_model import export_unet
from tests.support.graphs import make_model, node_model
from tests.support.nn_models import exported
from tests.support.tool_models import X, stack


def placements(report):
    return {node.name: node.placement for node in report.nodes}


def test_every_node_has_a_placement_and_every_wait_a_reason(counts):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        g (float[?,2] x) => (float[?,?] y, int64[?,?] z, uint8[?,?] q)
        <float[2,2] w = {1.1, 2.2, 3.3, 4.4}, float[2] b = {0.1, 0.2}, float k = {2},
         int64[1] i = {0}, int64[1] m = {-1}> {
        [product] p = MatMul(x, w)  [bias] a = Add(p, b)  [root] r = Sqrt(k)  [scale] s = Mul(a, r)
        [shape] h = Shape(s)  [rows] n = Gather(h, i)  [join] t = Concat<axis=0>(m, n)  [view] v = Reshape(s, t)
        [wide] d = Cast<to=11>(v)  [narrow] y = Cast<to=1>(d)
        [where] z = NonZero(x)  [round] q = QuantizeLinear(x, k) }""")
    report = onnx_mps.inspect(model)
    assert placements(report) == {
        **dict.fromkeys(["product", "bias"], "fused"),
        **dict.fromkeys(["scale", "view", "where"], "torch"),
        **dict.fromkeys(["shape", "rows", "join", "wide", "narrow"], "host"),
        "root": "folded",
        "round": "shader",
    }
    assert "float64" in next(node.reason for node in report.nodes if node.name == "wide")
    assert [port.name for port in (*report.inputs, *report.outputs)] == ["x", "y", "z", "q"]

    module = onnx_mps.load(model).to("mps")
    x = torch.from_numpy(X[:, :2]).to("mps")
    module(x)
    counts.clear()
    module(x)
    if counts:
        assert len(report.waits) == (counts.waits + counts.uploads).total() == 3
    assert onnx_mps.inspect(module).to_dict() == report.to_dict()


def test_a_shader_is_reported_only_where_it_is_launched(counts):
    image, scales = X.reshape(1, 1, 8, 8), np.float32([1, 1, 2, 2])
    steps, weights = X.reshape(4, 1, 16), [np.ones((1, 8, 16), "f"), np.ones((1, 8, 2), "f")]
    for model, feeds in [
        node_model("Resize", [image, None, scales], stored=[2], mode="linear"),
        node_model(
            "Resize", [image, None, scales], stored=[2], mode="linear", coordinate_transformation_mode="asymmetric"
        ),
        node_model(
            "Resize",
            [image, None, scales],
            stored=[2],
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        ),
        node_model("LSTM", [steps, *weights], hidden_size=2),
        node_model("LSTM", [steps, *weights], hidden_size=2, clip=1.0),
    ]:
        counts.clear()
        onnx_mps.load(model).to("mps").run_numpy(feeds)
        launched = any(name.startswith(("resize", "resample", "lstm_")) for name in counts.launches)
        assert placements(onnx_mps.inspect(model)) == {"node": "shader" if launched else "torch"}


def test_a_model_that_fails_to_load_is_still_placed():
    model = stack()
    model.graph.node[2].domain, model.graph.node[5].op_type = "acme", "Wobble"
    report = onnx_mps.inspect(model)
    assert [name for name, place in placements(report).items() if place == "unsupported"] == ["/act0", "/act1"]
    assert placements(report)["/act2"] == "torch"
    assert ["acme.Relu" in report.unsupported[0], "Wobble" in report.unsupported[1]] == [True, True]


def test_a_model_that_cannot_be_read_still_shows_its_ports():
    report = onnx_mps.inspect(make_model([helper.make_node("Relu", ["x"], ["y"])], {"x": X}, ["y"], opset=999))
    assert "opset 999" in report.unsupported[0]
    assert (report.inputs[0].name, placements(report)) == ("x", {"y": "unknown"})


def test_a_layer_inside_a_block_is_named_by_its_whole_path():
    report = onnx_mps.inspect(exported("vision"))
    assert not report.unsupported
    assert any(node.reason.endswith("Conv2d stem.0") for node in report.nodes)


@pytest.mark.long
def test_the_demos_model_never_replaces_another_file(path):
    path.write_bytes(b"the user's own model")
    with pytest.raises(onnx_mps.SaveError, match="already exists"):
        export_unet(path)
    assert path.read_bytes() == b"the user's own model"
