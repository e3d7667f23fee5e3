import json

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

import onnx_mps
from onnx_mps.ir import operators
from tests.support import quantized, zoo
from tests.support.graphs import node_model, run_onnxruntime
from tests.support.tool_models import X, stack


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(operators, "_TABLE", dict(operators._TABLE))


def test_a_right_model_agrees(device):
    report = onnx_mps.check_parity(stack(), device=device, dims={"batch": 5})
    assert report.ok
    assert (report.first_divergence, report.steps, report.inputs["x0"].shape) == (None, [], (5, 16))
    assert report.device.startswith(device)
    assert json.loads(report.to_json())["outputs"][0]["error"] < 1e-5


@pytest.mark.parametrize("inputs", [X, [X], (torch.from_numpy(X),), {"x0": X.astype(np.float64)}])
def test_inputs_in_any_form(inputs):
    report = onnx_mps.check_parity(stack(), inputs)
    assert report.ok
    assert report.inputs["x0"].tolist() == X.tolist()


def test_a_tuned_module_is_held_to_its_current_weights_and_left_as_it_is(accelerator):
    module = onnx_mps.load(stack()).train()
    module.fc1.weight.data *= 2
    assert onnx_mps.check_parity(module).ok
    assert onnx_mps.check_parity(module, device=accelerator).ok
    assert (module.device.type, module.training, module.fc1.training) == ("cpu", True, True)


def test_a_scaled_weight_is_blamed_and_not_those_who_inherit_its_error(device, tmp_path):
    module = onnx_mps.load(stack()).to(device)
    module.fc1.weight.data *= 1.05
    report = onnx_mps.check_parity(module, X, reference=stack())
    assert not report.ok
    assert set(report.first_divergence.nodes) == {"/fc1/MatMul", "/fc1/Add"}
    assert "/fc1/MatMul" in str(report.first_divergence)
    assert report.first_divergence.on_cpu
    assert [step.value for step in report.steps if step.at_fault] == ["a1"]
    assert report.steps[-1].inherited.error > 1e-3 > report.steps[-1].own.error

    folder = report.write_test_case(tmp_path / "case")
    case = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(case)
    given, wanted = (
        numpy_helper.to_array(onnx.load_tensor(next(folder.glob(f"*/{end}_0.pb")))) for end in ("input", "output")
    )
    assert [node.op_type for node in case.graph.node] == ["MatMul", "Add"]
    np.testing.assert_array_equal(run_onnxruntime(case, {"x1": given})[0], wanted)
    with pytest.raises(onnx_mps.SaveError, match="not empty"):
        report.write_test_case(folder)


def test_a_test_case_holds_its_weights_itself(tmp_path):
    module = onnx_mps.load(stack())
    module.fc1.register_forward_hook(lambda layer, inputs, output: -output)
    case = onnx.load(onnx_mps.check_parity(module, X).write_test_case(tmp_path / "case") / "model.onnx")
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in case.graph.initializer}
    np.testing.assert_array_equal(weights["fc1.weight"], module.fc1.weight.detach().T)


@pytest.mark.usefixtures("own_registry")
def test_a_wrong_operator_is_ours(device):
    onnx_mps.register_op("Tanh")(lambda x: x.clamp(-1, 1))
    divergence = onnx_mps.check_parity(stack(), device=device).first_divergence
    assert (divergence.nodes, divergence.on_cpu) == (("/act1",), True)


@pytest.mark.usefixtures("own_registry")
def test_a_fault_of_the_device_is_told_apart(accelerator):
    onnx_mps.register_op("Tanh")(lambda x: x.tanh() if x.is_cpu else x.clamp(-1, 1))
    divergence = onnx_mps.check_parity(stack(), device=accelerator).first_divergence
    assert (divergence.nodes, divergence.on_cpu) == (("/act1",), False)
    assert f"only on {accelerator}" in divergence.text


def test_half_precision_passes_until_it_overflows(device):
    assert onnx_mps.check_parity(onnx_mps.load(stack()).to(device).half(), X).ok
    report = onnx_mps.check_parity(onnx_mps.load(stack("Relu", gain=100)).to(device).half(), X)
    assert not report.ok
    assert "/fc1/MatMul" in report.first_divergence.nodes
    assert "float16 overflow" in report.first_divergence.text


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize(
    ("wrong", "flaw"),
    [(lambda x: x[None].abs(), "shape"), (lambda x: x.abs().half(), "dtype"), (lambda x: x.sqrt() ** 2, "NaN")],
)
def test_a_wrong_shape_dtype_or_nan_never_passes(wrong, flaw):
    onnx_mps.register_op("Abs")(wrong)
    report = onnx_mps.check_parity(*node_model("Abs", [X]), tolerance=1e9)
    assert not report.ok
    assert flaw in report.outputs[0].flaw


def test_inner_values_are_compared_a_window_at_a_time(monkeypatch):
    monkeypatch.setattr("onnx_mps.tools.parity.intermediates.WINDOW_BYTES", 2 * X.nbytes)
    report = onnx_mps.check_parity(stack(), X, reference=stack("Sigmoid"))
    assert [step.at_fault for step in report.steps] == [False, False, False, True, False, False]


def test_nan_on_both_sides_is_no_agreement():
    assert onnx_mps.check_parity(*node_model("Sqrt", [-abs(X)])).status == "unchecked"


def test_random_operators_raise_no_false_alarm_and_hide_no_fault(device):
    model = stack()
    model.graph.node.insert(0, helper.make_node("RandomNormalLike", ["x0"], ["noise"]))
    model.graph.node[1].input[0] = "noise"
    module = onnx_mps.load(model).to(device)
    assert onnx_mps.check_parity(module).ok
    module.fc2.weight.data *= 1.1
    assert "/fc2/MatMul" in onnx_mps.check_parity(module, reference=model).first_divergence.nodes


def test_onnxruntimes_rounding_of_activations_raises_no_false_alarm(device):
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((2, 64), "f"), rng.integers(0, 256, (8, 2, 16), np.uint8), rng.random(16, "f")]
    attributes = {"K": 64, "N": 8, "bits": 4, "block_size": 32, "accuracy_level": 4}
    report = onnx_mps.check_parity(
        *node_model("MatMulNBits", inputs, stored=[1, 2], domain="com.microsoft", **attributes), device=device
    )
    assert report.ok
    assert report.tolerance == 1e-3


@pytest.mark.usefixtures("own_registry")
def test_what_onnxruntime_cannot_run_is_unchecked():
    onnx_mps.register_op("Twice", domain="acme")(lambda x: 2 * x)
    report = onnx_mps.check_parity(node_model("Twice", [X], domain="acme")[0])
    assert (report.ok, report.status) == (False, "unchecked")
    assert "Twice" in report.unchecked


def test_names_stay_text_in_every_rendering():
    model = stack(name=lambda text: f"{text}<script>[/bold]\x1b[2J\n")
    module = onnx_mps.load(model)
    next(module.parameters()).data *= 2
    for report in (onnx_mps.check_parity(module, reference=model), onnx_mps.inspect(module)):
        report.every_node = True
        assert "<script>" not in report._repr_html_()
        assert "&lt;script&gt;" in report._repr_html_()
        assert "<script>[/bold]\\x1b[2J\\n" in str(report)
        assert json.loads(report.to_json())
    assert "<svg" in onnx_mps.check_parity(module, reference=model)._repr_html_()


@pytest.mark.download
@pytest.mark.quick
def test_a_scaled_weight_in_minilm_is_found(accelerator):
    module = onnx_mps.load(path := zoo.build("minilm")).to(accelerator)
    module.get_submodule("encoder.layer.3.output.dense").weight.data *= 1.02
    report = onnx_mps.check_parity(module, reference=path)
    assert "/encoder/layer.3/output/dense/MatMul" in report.first_divergence.nodes
    assert sum(step.at_fault for step in report.steps) == 1


@pytest.mark.download
@pytest.mark.parametrize("name", zoo.ZOO)
def test_every_zoo_model_is_checked_on_made_up_inputs(name):
    report = onnx_mps.check_parity(zoo.build(name))
    assert report.ok, report


def test_a_fault_of_the_fused_code_is_told_from_one_of_a_node(monkeypatch):
    module = onnx_mps.load(stack())
    whole = module._onnx_code.run
    monkeypatch.setattr(module._onnx_code, "run", lambda *arguments: 1.1 * whole(*arguments))
    report = onnx_mps.check_parity(module, X)
    assert (report.status, report.first_divergence) == ("disagrees", None)
    assert "several nodes in one launch" in report.notes[0]


def test_a_recurrent_layer_is_blamed_only_for_its_own_fault():
    file = quantized.exported("speech")
    for path, blamed in (("out.weight", "/out/"), ("lstm.weight_hh_l0", "/lstm/LSTM")):
        module = onnx_mps.load(file)
        module.get_parameter(path).data *= 1.5
        assert blamed in str(onnx_mps.check_parity(module, reference=file).first_divergence)
