"""What people do to any nn.Module."""

import copy
import io
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import onnx_mps
from tests.support.nn_models import EXPORTS, assert_close, dynamic_axes, export, inputs, loaded, original, perturbed

HALVES = [(torch.float16, 1e-2), (torch.bfloat16, 6e-2)]
MODELS = ["text", "vision"]


def through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
@pytest.mark.parametrize(("dtype", "tolerance"), HALVES)
@pytest.mark.long
def test_half_precision(name, exporter, dtype, tolerance, device):
    module = loaded(name, exporter).to(device, dtype)
    result = module(*inputs(name))
    assert result.dtype == dtype
    assert_close(result, original(name)(*inputs(name)), tolerance)
    result.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in module.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.long
def test_a_wholly_masked_row_stays_finite(dtype, autocast, device):
    ids, mask = inputs("text")
    module = loaded("text").to(device, None if autocast else dtype)
    with torch.autocast(device, dtype, enabled=autocast):
        assert module(ids, mask * 0).isfinite().all()


def test_a_variance_beyond_float16_survives_half(device):
    module = loaded("vision")
    module.stem[0].weight.data *= 3000
    module.stem[2].running_var.fill_(1e7)
    expected = module(*inputs("vision"))
    assert_close(module.to(device).half()(*inputs("vision")), expected, 1e-2)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("dtype", "tolerance"), HALVES)
def test_autocast(name, dtype, tolerance, device):
    module = loaded(name).to(device)
    with torch.autocast(device, dtype):
        result = module(*inputs(name))
    assert result.dtype == dtype
    assert_close(result, original(name)(*inputs(name)), tolerance)
    result.sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in module.parameters())


@pytest.mark.parametrize("name", MODELS)
def test_double_precision(name):
    assert_close(loaded(name).double()(*inputs(name)), original(name)(*inputs(name)))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save, lambda m: pickle.loads(pickle.dumps(m))])
def test_copies_are_equal_and_independent(name, duplicate, device):
    module = perturbed(loaded(name)).to(device)
    expected, twin = module(*inputs(name, 1)), duplicate(module)
    perturbed(module)
    assert isinstance(twin, onnx_mps.OnnxModule)
    assert (twin.device.type, twin.input_names, str(twin)) == (device, module.input_names, str(module))
    assert_close(twin(*inputs(name, 1)), expected, 0)


@pytest.mark.parametrize("name", MODELS)
def test_state_survives_safetensors(name, device, tmp_path):
    tuned, fresh = perturbed(loaded(name)).to(device), loaded(name).to(device)
    save_file(tuned.state_dict(), tmp_path / "weights.safetensors")
    fresh.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    assert_close(fresh(*inputs(name)), tuned(*inputs(name)), 0)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "exporter"), [("text", "torchscript"), ("vision", "dynamo")])
@pytest.mark.long
def test_compiles_as_one_graph(name, exporter, device):
    torch.compiler.reset()
    module = loaded(name, exporter).to(device)
    result = torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs(name, 0, device))
    assert_close(result, original(name)(*inputs(name)))
    result.sum().backward()
    assert all(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
@pytest.mark.long
def test_exports_with_dynamic_shapes(name, exporter, device):
    shapes = [dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in dynamic_axes(name)]
    program = torch.export.export(loaded(name, exporter).to(device), inputs(name, 0, device), dynamic_shapes=shapes)
    assert_close(program.module()(*inputs(name, 1, device)), original(name)(*inputs(name, 1)))


def test_a_grid_of_float_coordinates_exports():
    """As detectors make their anchors."""

    class Grid(nn.Module):
        def forward(self, x):
            return x + torch.arange(x.shape[1], dtype=torch.float32).expand(x.shape[0], -1)

    module = onnx_mps.load(export(Grid(), (torch.ones(2, 3),), "torchscript", [(0, 1)]))
    shapes = [dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)]
    program = torch.export.export(module, (torch.ones(2, 3),), dynamic_shapes=shapes)
    assert_close(program.module()(torch.ones(4, 7)), Grid()(torch.ones(4, 7)))


def test_functional_call_uses_the_given_weights():
    module, model = loaded("text"), perturbed(original("text"))
    assert_close(torch.func.functional_call(module, model.state_dict(), inputs("text")), model(*inputs("text")))


def test_works_inside_another_module(device):
    outer = nn.Sequential(loaded("vision"), nn.Linear(5, 2))
    expected = outer(*inputs("vision"))
    assert_close(copy.deepcopy(outer).to(device).half()(*inputs("vision")), expected, 1e-2)
