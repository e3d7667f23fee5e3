import numpy as np
import pytest
from onnx import helper
from typer.testing import CliRunner

import onnx_mps
from onnx_mps.tools.cli import app
from tests.support.graphs import make_model, node_model
from tests.support.parity_models import graph, normal
from tests.support.tool_models import X


def test_made_up_inputs_are_valid_and_seeded():
    nodes = [
        helper.make_node("Gather", ["table.weight", "ids"], ["rows"]),
        helper.make_node("Cast", ["attention_mask"], ["keep"], to=1),
        helper.make_node("MatMul", ["keep", "rows"], ["y"]),
    ]
    model = make_model(nodes, {}, ["y"], {"table.weight": X[:3]})
    model.graph.input.extend(helper.make_tensor_value_info(name, 7, ["b", "n"]) for name in ("ids", "attention_mask"))
    first, second = (onnx_mps.check_parity(model, dims={"b": 2}) for _ in range(2))
    assert first.ok
    assert first.inputs["ids"].shape == first.inputs["attention_mask"].shape == (2, 16)
    assert (set(first.inputs["ids"].flat), set(first.inputs["attention_mask"].flat)) == ({0, 1, 2}, {1})
    assert first.inputs["ids"].tolist() == second.inputs["ids"].tolist()
    with pytest.raises(onnx_mps.InputError, match=r"'batch'.*\['b', 'n'\]"):
        onnx_mps.check_parity(model, dims={"batch": 2})


def test_inputs_that_cannot_be_guessed_are_asked_for():
    report = onnx_mps.check_parity(node_model("Reshape", [X, np.array([7, 11])], stored=[1])[0])
    assert report.status == "unchecked"
    assert "pass real values for 'x0'" in report.unchecked


def test_the_report_says_what_was_made_up():
    model = graph("g(float[N,T] x, float[N,T] z, int64 sr) => (y) { r = Cast<to=1>(sr)  s = Mul(x, r)  y = Add(s, z) }")
    report = onnx_mps.check_parity(model, {"x": X[:3, :7], "sr": 8000})
    assert (report.ok, report.made_up, report.inputs["sr"]) == (True, ["z"], 8000)
    assert "made up: z [3, 7]" in str(report)
    assert "made up" not in str(onnx_mps.check_parity(model, [X, X, 1]))


def test_a_number_on_the_command_line_fills_an_input(path):
    path.write_bytes(graph("g(int64[2,T] n, float[2,T] x) => (y) { y = Add(n, n) }").SerializeToString())
    assert "1.6e+04" in CliRunner().invoke(app, ["run", str(path), "--input", "n=8000"]).stdout
    assert CliRunner().invoke(app, ["check", str(path), "--input", "n=8000"]).exit_code == 0
    assert "cannot hold 0.5" in CliRunner().invoke(app, ["check", str(path), "--input", "n=0.5"]).stderr


def test_made_up_inputs_stay_within_a_memory_bound():
    model = graph("g(float[?,?,?,?,?,?,?,?,?] x) => (y) { y = Softmax(x) }")
    report = onnx_mps.check_parity(model, device="cpu")
    assert report.ok
    assert report.inputs["x"].nbytes <= 2**24
    with pytest.raises(onnx_mps.InputError, match="too large to make up"):
        onnx_mps.check_parity(graph("g(float[100000,100000] x) => (y) { y = Relu(x) }"))


def test_an_output_that_made_up_inputs_leave_at_zero_is_unchecked():
    def model(threshold):
        return graph("g(float[N,64] x) => (y, z) { d = Sub(x, k)  y = Relu(d)  z = Neg(x) }", k=np.float32(threshold))

    report = onnx_mps.check_parity(model(1000))
    assert (report.ok, report.status) == (False, "unchecked")
    assert [output.status for output in report.outputs] == ["unchecked", "agrees"]
    assert onnx_mps.check_parity(model(1000), {"x": 2000}).status == "agrees"
    # Bolder inputs are tried before it gives up.
    assert onnx_mps.check_parity(model(3)).status == "agrees"
    assert onnx_mps.check_parity(model(3.5), reference=model(3)).status == "disagrees"


def test_an_empty_output_is_unchecked():
    model = graph("g(float[N,64] x) => (y) { g = Greater(x, k)  y = NonZero(g) }", k=np.float32(1000))
    assert "is left empty" in onnx_mps.check_parity(model).unchecked


def test_an_input_with_a_default_value_is_fed_to_both_sides():
    def model(default):
        return graph("g(float[N,16] x, float[16] w) => (y) { y = Mul(x, w) }", w=np.full(16, default, "f"))

    assert onnx_mps.check_parity(model(2), reference=model(3)).status == "disagrees"
    report = onnx_mps.check_parity(model(2), {"w": 5}, reference=model(3))
    assert (report.status, report.made_up) == ("agrees", ["x"])


def test_a_batch_for_a_file_of_one_sample_is_held_to_each_samples_result():
    text = 'g(float[1,16] x) => (y) { r = Reshape(x, s)  m = MatMul(r, "fc.weight")  y = Softmax(m) }'
    file = graph(text, s=np.array([1, 4, 4]), fc__weight=normal(4, 3))
    module = onnx_mps.load(file)
    assert onnx_mps.check_parity(module, X).status == "agrees"
    mixing = module.register_forward_hook(lambda module, inputs, output: output.flip(0))
    assert "as a batch" in onnx_mps.check_parity(module, X).notes[-1]
    mixing.remove()
    module.fc.weight.data *= 1.1
    assert onnx_mps.check_parity(module, X, reference=file).first_divergence.value == "m"
