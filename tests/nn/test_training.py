"""Modes, freezing, hooks, new layers and feature extraction."""

import numpy as np
import pytest
import torch
from onnx import helper
from torch import nn

import onnx_mps
from tests.nn.stored.models import written
from tests.support.graphs import make_model, node_model, run_onnxruntime
from tests.support.nn_models import EXPORTERS, assert_close, export, inputs, loaded, original


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_training_follows_the_original_step_for_step(exporter, device):
    module, model = loaded("vision", exporter).to(device).train(), original("vision").train()
    for each in (module, model):
        optimizer = torch.optim.SGD(each.parameters(), lr=0.1)
        for variant in (0, 1, 0):
            optimizer.zero_grad()
            each(*inputs("vision", variant)).square().mean().backward()
            optimizer.step()
    for name, tensor in model.state_dict().items():
        assert_close(module.state_dict()[name], tensor.float())
    assert_close(module.eval()(*inputs("vision")), model.eval()(*inputs("vision")))


@pytest.mark.parametrize("opset", [11, 21])
def test_train_and_eval_govern_dropout(opset, device):
    ones = np.ones((50, 40), np.float32)
    ratio = {"ratio": 0.25} if opset < 12 else {}
    model, _ = node_model("Dropout", [ones, np.float32(0.25)][: 2 - len(ratio)], stored=[1], opset=opset, **ratio)
    module = onnx_mps.load(model).to(device)
    assert module(ones).eq(1).all()
    assert module.train()(ones).eq(0).float().mean().item() == pytest.approx(0.25, abs=0.06)
    assert module.eval()(ones).eq(1).all()


def test_a_file_exported_for_training_starts_so_and_is_saved_as_it_is_left(path):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5)), torch.randn(8, 4)
    mode = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    module = onnx_mps.load(export(model, (x,), "torchscript", **mode))
    assert [layer.training for layer in module.children()] == [False, True, True]
    assert (module(x) == 0).any()
    onnx_mps.save_onnx(module.eval(), path)
    assert_close(module(x), torch.from_numpy(run_onnxruntime(path, {"x0": x.numpy()})[0]))


def test_frozen_parameters_get_no_gradient(device):
    module = loaded("text").to(device)
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name.startswith("head"))
    module.blocks[-1].requires_grad_(True)
    module(*inputs("text")).sum().backward()
    for name, parameter in module.named_parameters():
        assert (parameter.grad is not None) == name.startswith(("head", "blocks.2"))


def test_a_frozen_module_still_passes_gradients_to_its_input(device):
    module, (x,) = loaded("vision", trainable=False).to(device), inputs("vision")
    assert not any(parameter.requires_grad for parameter in module.parameters())
    ours, theirs = (torch.autograd.grad(each(x.requires_grad_()).sum(), x)[0] for each in (module, original("vision")))
    assert_close(ours, theirs)


def test_hooks_see_and_change_what_the_originals_do(device):
    module, model, seen = loaded("text").to(device), original("text"), []
    for each in (module, model):
        each.blocks[1].key.register_forward_hook(lambda layer, arguments, result: seen.append(result))
        each.blocks[2].value.register_forward_hook(lambda layer, arguments, result: result * 2)
        each.twice.register_forward_pre_hook(lambda layer, arguments: arguments[0] + 1)
    assert_close(module(*inputs("text")), model(*inputs("text")))
    assert_close(*seen)


def test_a_hook_that_could_never_fire_is_refused():
    with pytest.raises(onnx_mps.OnnxMpsError, match="outputs="):
        loaded("text", trainable=False).blocks[0].register_forward_hook(print)


def test_any_module_can_replace_a_layer(device):
    module, model = loaded("vision"), original("vision")
    module.fc = model.fc = nn.Sequential(nn.Linear(12, 7), nn.ReLU(), nn.Linear(7, 3))
    module.stem[2] = model.stem[2] = nn.GroupNorm(2, 8)
    expected = model(*inputs("vision"))
    assert_close(module.to(device)(*inputs("vision")), expected)


def test_replacing_a_group_of_layers_says_what_to_do_instead():
    module = loaded("vision", trainable=False)
    with pytest.raises(onnx_mps.OnnxMpsError, match=r"one by one, such as 'stem\.2'"):
        module.stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.BatchNorm2d(8), nn.Tanh())
    with pytest.raises(onnx_mps.OnnxMpsError, match="trainable=False"):
        module.stem[1] = nn.Tanh()


def test_outputs_cut_the_graph_and_its_weights(device, path):
    module, (x,) = loaded("vision", outputs=["/stem/stem.1/Relu_output_0"]).to(device), inputs("vision")
    assert list(module.state_dict()) == ["stem.0.weight", "stem.0.bias"]
    model = original("vision")
    assert_close(module(x), model.stem[:2](x - model.shift))
    onnx_mps.save_onnx(module, path)
    assert_close(module(x), torch.from_numpy(run_onnxruntime(path, {"x0": x.numpy()})[0]))


def test_a_weight_read_by_several_operators_is_one_parameter(device):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node("Gemm", ["h", "w"], ["g"], transB=1),
        helper.make_node("Mul", ["g", "w"], ["y"]),
    ]
    x, w = torch.randn(3, 3), torch.randn(3, 3, requires_grad=True)
    module = onnx_mps.load(make_model(nodes, {"x": x.numpy()}, ["y"], {"w": w.detach().numpy()})).to(device)
    (parameter,) = module.parameters()
    module(x).sum().backward()
    (x @ w @ w.T * w).sum().backward()
    assert_close(parameter.grad, w.grad)


@pytest.mark.parametrize(
    "norm", ["BatchNormalization(x, scale, bias, bias, scale)", "InstanceNormalization(x, scale, bias)"]
)
def test_a_norm_passes_on_the_gradient_of_one_sample_that_comes_through_a_transpose(norm, device):
    text = f"g(float[N,8,2,2] x) => (y) {{ a = {norm}  b = Reshape(a, shape)  y = Transpose<perm=[0,2,1]>(b) }}"
    file = written(text, scale=np.linspace(1, 2, 8, dtype="f") ** 2, bias=np.zeros(8, "f"), shape=np.array([0, 8, 4]))
    module, x, weights = onnx_mps.load(file).to(device), torch.randn(2, 8, 2, 2), torch.randn(2, 4, 8, device=device)
    x.requires_grad_()
    alone, both = (torch.autograd.grad((module(x[:n]) * weights[:n]).sum(), x)[0] for n in (1, 2))
    torch.testing.assert_close(alone[0], both[0], rtol=1e-4, atol=1e-4)
