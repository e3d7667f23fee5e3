"""Quantised layers as modules: adapters, memory, conversion and copies."""

import copy
import pickle

import peft
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps.nn.layers.quantized import QuantizedLayer
from tests.support.graphs import assert_same
from tests.support.quantized import error, feeds, quantized

FILES = [("text", "dynamic"), ("text", "4-bit with tables"), ("text", "4-bit qdq"), ("vision", "qdq per channel")]
each_file = pytest.mark.parametrize(("name", "way"), [*FILES, ("vision", "qlinear")])


def example(name, device="cpu"):
    return torch.from_numpy(feeds(name)["x"]).to(device)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(
    ("name", "way", "targets"),
    [
        ("text", "dynamic", ["query", "value"]),
        ("text", "4-bit", "all-linear"),
        ("text", "4-bit with tables", ["embed"]),
        ("text", "nf4", ["gate"]),
        ("vision", "qdq", ["stem", "fc"]),
        ("vision", "qlinear", ["stem"]),
        ("vision", "dynamic", ["stem", "block.2"]),
    ],
)
@pytest.mark.long
def test_lora_learns_and_leaves_the_weights_alone(name, way, targets, device):
    torch.manual_seed(0)
    module, x = onnx_mps.load(quantized(name, way)).to(device), example(name, device)
    before, stored = module(x).detach(), [(buffer, buffer.clone()) for buffer in module.buffers()]
    model = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=targets))
    # Operators that now record a gradient no longer share a shader, and so round apart.
    torch.testing.assert_close(model(x), before)
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01), []
    for _ in range(8):
        losses.append((model(x) - before.mean()).square().mean())
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    assert all(torch.equal(*pair) for pair in stored)


@pytest.mark.parametrize(("name", "way"), FILES)
def test_backward_keeps_no_float_copy_of_a_weight(name, way, device):
    module = onnx_mps.load(quantized(name, way)).to(device)
    for layer in module.modules():
        if isinstance(layer, QuantizedLayer) and not isinstance(layer, nn.Embedding):
            shape = (9, layer.in_features) if isinstance(layer, nn.Linear) else (1, layer.in_channels, 5, 5)
            x, kept = torch.randn(shape).to(device).requires_grad_(), []
            with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t) or t, lambda t: t):
                y = layer(x).relu_()
            own = {id(buffer) for buffer in layer.buffers()}
            assert [tensor.shape for tensor in kept if id(tensor) not in own] == [y.shape]
            y.sum().backward()
            assert x.grad.any()


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize(("name", "way", "target"), [("text", "dynamic", "query"), ("vision", "qdq", "stem")])
def test_merging_an_adapter_says_what_to_do_instead(name, way, target, safe_merge):
    model = peft.get_peft_model(onnx_mps.load(quantized(name, way)), peft.LoraConfig(target_modules=[target]))
    with pytest.raises(onnx_mps.OnnxMpsError, match="dequantize=True"):
        model.merge_and_unload(safe_merge=safe_merge)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.zero_(),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.T[0].fill_(0),
        lambda layer: layer.bias.__setitem__(0, 1),
        lambda layer: layer.weight.requires_grad_(),
        lambda layer: setattr(layer.weight, "data", torch.zeros(5, 8)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.zeros(5, 8))),
        lambda layer: layer.reset_parameters(),
    ],
)
def test_no_change_of_a_weight_is_ignored(change):
    with pytest.raises(onnx_mps.OnnxMpsError, match="cannot be changed"):
        change(onnx_mps.load(quantized("vision", "qdq")).fc)


def test_weight_and_bias_read_as_floats(device):
    file = quantized("vision", "qlinear")
    ours, plain = (onnx_mps.load(file, dequantize=wanted).to(device).fc for wanted in (False, True))
    assert (ours.weight.device.type, ours.weight.dtype) == (device, torch.float32)
    torch.testing.assert_close(ours.weight.clone().cpu(), plain.weight.detach().cpu())
    torch.testing.assert_close(ours.bias.clone().cpu(), plain.bias.detach().cpu())
    assert repr(ours) == "QuantizedLinear(in_features=8, out_features=5, bias=True, weight=int8)"


@pytest.mark.sweep(every=3)
@each_file
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.long
def test_narrowing_leaves_the_scales_exact(name, way, dtype, device):
    module, x = onnx_mps.load(quantized(name, way)).to(device), example(name, device)
    expected, stored = module(x).detach().cpu().numpy(), copy.deepcopy(dict(module.named_buffers()))
    y = module.to(dtype)(x.to(dtype) if x.is_floating_point() else x)
    assert y.dtype == dtype
    assert error(y.detach().cpu().float(), expected) < 5e-2
    assert all(torch.equal(buffer, stored[key]) for key, buffer in module.named_buffers() if "scale" in key)


@pytest.mark.sweep(every=3)
@each_file
def test_autocast_trains(name, way, device):
    module, x = onnx_mps.load(quantized(name, way)).to(device), example(name, device)
    model = peft.get_peft_model(module, peft.LoraConfig(target_modules=["query" if name == "text" else "stem"]))
    with torch.autocast(device):
        y = model(x)
    y.float().square().sum().backward()
    assert all(p.grad.any() for key, p in model.named_parameters() if "lora_B" in key)


@each_file
@pytest.mark.parametrize("trainable", [True, False])
def test_copies(name, way, trainable):
    module, inputs = onnx_mps.load(quantized(name, way), trainable=trainable), feeds(name)
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same(other.run_numpy(inputs), module.run_numpy(inputs), rtol=0, atol=0)


@pytest.mark.sweep(every=3)
@each_file
def test_torch_can_trace_and_transform_a_layer(name, way, device):
    module = onnx_mps.load(quantized(name, way)).to(device)
    layer = module.fc if name == "vision" else module.get_submodule("layers.1.query")
    x = torch.randn(5, 2, layer.in_features).to(device)
    expected = layer(x).detach().cpu().numpy()
    torch.compiler.reset()
    for traced in (torch.export.export(layer, (x,)).module(), torch.compile(layer, backend="eager", fullgraph=True)):
        assert error(traced(x).detach().cpu(), expected) < 1e-5
    gradients = torch.vmap(torch.func.grad(lambda x: layer(x).sum()))(x)
    torch.testing.assert_close(gradients.cpu(), layer.weight.sum(0).cpu().expand(5, 2, -1))
