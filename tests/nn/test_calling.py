import gc
import inspect
import weakref

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper

import onnx_mps
from tests.support.graphs import make_model, node_model

X = np.arange(6, dtype=np.float32).reshape(2, 3)
IDS = np.array([2, 0])


@pytest.fixture
def lookup():
    nodes = [
        helper.make_node("Gather", ["table.1", "ids"], ["picked"], name="pick", axis=1),
        helper.make_node("Shape", ["picked"], ["shape"]),
    ]
    return onnx_mps.load(make_model(nodes, {"table.1": X, "ids": IDS}, ["picked", "shape"]))


def test_load_gives_a_graph_module_on_the_cpu_in_eval_mode(lookup):
    assert isinstance(lookup, onnx_mps.OnnxModule)
    assert isinstance(lookup, torch.fx.GraphModule)
    assert (lookup.device.type, lookup.training) == ("cpu", False)
    assert (lookup.input_names, lookup.output_names) == (["table.1", "ids"], ["picked", "shape"])
    assert list(inspect.signature(lookup.forward).parameters)[:2] == ["table_1", "ids"]
    lookup.graph.lint()


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m(X, IDS),
        lambda m: m(torch.from_numpy(X), ids=torch.from_numpy(IDS)),
        lambda m: m(**{"ids": IDS, "table.1": X}),
        lambda m: m.forward(**{"ids": IDS, "table.1": X}),
        lambda m: m(X.astype(np.float64), IDS.astype(np.int32)),
        lambda m: m([[0, 1, 2], [3, 4, 5]], [2, 0]),
        lambda m: m(X[::-1][::-1].astype(">f4"), IDS[::-1].copy()[::-1]),
    ],
)
def test_inputs_are_accepted_and_moved(lookup, device, call):
    picked, shape = call(lookup.to(device))
    assert (picked.device.type, shape.device.type) == (device, device)
    assert (picked.dtype, shape.dtype) == (torch.float32, torch.int64)
    assert (picked.tolist(), shape.tolist()) == ([[2, 0], [5, 3]], [2, 2])


def test_a_module_comes_back_from_the_device(lookup, accelerator):
    picked, _ = lookup.to(accelerator).cpu()(torch.from_numpy(X).to(accelerator), IDS)
    assert picked.is_cpu


@pytest.mark.parametrize(
    ("inputs", "named", "message"),
    [
        ((X,), {}, r"Missing input 'ids'.*int64\[\?\]"),
        ((X, IDS), {"mask": X}, r"Unknown input 'mask'.*'table.1'"),
        ((X, IDS, X), {}, "Got 3 inputs"),
        ((X, IDS), {"table.1": X}, "'table.1' was given twice"),
        ((X[0], IDS), {}, r"'table.1' must be float32\[\?, \?\].*rank 1"),
        ((X, IDS.astype(np.float32)), {}, "'ids' must be int64.*float32"),
        ((X.astype(np.int64), IDS), {}, "'table.1' must be float32.*int64"),
        (({"ids": IDS}, IDS), {}, r"a dict.*\*\*"),
    ],
)
def test_a_wrong_call_names_the_input(lookup, inputs, named, message):
    with pytest.raises(onnx_mps.InputError, match=message):
        lookup(*inputs, **named)


def test_a_cut_model_takes_all_the_inputs_or_only_those_it_reads():
    nodes = [helper.make_node("Neg", ["x"], ["negated"]), helper.make_node("Gather", ["negated", "ids"], ["y"], axis=1)]
    module = onnx_mps.load(make_model(nodes, {"ids": IDS, "x": X}, ["y"]), outputs=["negated"])
    assert module(IDS, X).tolist() == module(x=X).tolist() == (-X).tolist()
    assert onnx_mps.check_parity(module).ok


def test_integers_that_do_not_fit_the_declared_type_are_refused():
    module = onnx_mps.load(node_model("Identity", [np.zeros(1, np.uint8)])[0])
    assert module(np.array([255])).dtype == torch.uint8
    with pytest.raises(onnx_mps.InputError, match="do not fit"):
        module(np.array([256]))


def test_a_failure_names_the_node_and_its_input_shapes(device, capsys):
    module = onnx_mps.load(node_model("MatMul", [X, X.T])[0]).to(device)
    with pytest.raises(onnx_mps.ExecutionError, match=r"node 'node' \(MatMul\).*\[2, 3\].*\[2, 3\]"):
        module(X, X)
    assert not capsys.readouterr().err


def test_a_declared_size_is_never_relied_on(device):
    nodes = [helper.make_node("Shape", ["x"], ["s"]), helper.make_node("ConstantOfShape", ["s"], ["y"])]
    model = make_model(nodes, {}, ["y"])
    model.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 3]))
    assert onnx_mps.load(model).to(device)(X).shape == (2, 3)


def test_changing_a_result_does_not_change_the_model():
    nodes = [helper.make_node("Transpose", ["w"], ["y"])]
    module = onnx_mps.load(make_model(nodes, {}, ["y", "w"], {"w": X}))
    with torch.no_grad():
        for result in module():
            result.zero_()
    assert module()[1].tolist() == X.tolist()


HOSTILE = ["self", "class", "a'b\"c", "line\nbreak", "__class__", "print", "torch", "x); raise SystemExit #", "é", "0"]


@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(name, device):
    nodes = [
        helper.make_node("MatMul", [name, f"{name}.{name}.weight"], [f"{name}/y"], name=name),
        helper.make_node("Mul", [f"{name}/y", f"forward.{name}.gamma"], [f"{name}/z"], name=name),
    ]
    weights = {f"{name}.{name}.weight": X.T, f"forward.{name}.gamma": X[:, 1]}
    module = onnx_mps.load(make_model(nodes, {name: X}, [f"{name}/z"], weights)).to(device)
    assert module(**{name: X}).tolist() == (X @ X.T * X[:, 1]).tolist()
    with pytest.raises(onnx_mps.ExecutionError) as failure:
        module(X.T)
    assert repr(name) in str(failure.value)
    assert "\n" not in str(failure.value)


@pytest.mark.parametrize("form", [str, lambda path: path, lambda path: path.read_bytes(), onnx.load])
def test_every_kind_of_source_loads(form, tmp_path):
    weight = np.random.default_rng(0).standard_normal((3, 2000), np.float32)
    model, _ = node_model("MatMul", [X, weight], stored=[1])
    model.graph.initializer[0].data_location = TensorProto.DEFAULT  # as after loading external data
    onnx.save(model, tmp_path / "m.onnx")
    source = form(tmp_path / "m.onnx")
    module = onnx_mps.load(source)
    assert not isinstance(source, onnx.ModelProto) or source == onnx.load(tmp_path / "m.onnx")
    (tmp_path / "m.onnx").unlink()
    np.testing.assert_allclose(module.run_numpy({"x0": X})[0], X @ weight, atol=1e-5)


@pytest.mark.parametrize("trainable", [True, False])
def test_dropping_a_module_frees_its_weights_at_once(trainable):
    model, feeds = node_model("MatMul", [X, X.T], stored=[1])
    gc.disable()
    try:
        module = onnx_mps.load(model, trainable=trainable)
        module(**feeds)
        weight = weakref.ref(next(module.parameters()))
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_a_default_device_does_not_reach_into_load(accelerator):
    model, feeds = node_model("MatMul", [X, np.ones((3, 2000), np.float32)], stored=[1])
    with torch.device(accelerator):
        module = onnx_mps.load(model)
    assert {tensor.device.type for tensor in (*module.parameters(), *module.buffers())} == {"cpu"}
    assert module(**feeds).shape == (2, 2000)


def test_loading_under_inference_mode_gives_trainable_weights():
    with torch.inference_mode():
        module = onnx_mps.load(node_model("MatMul", [X, X.T], stored=[1])[0])
    module(X).sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())
