"""Whole architectures, as PyTorch's exporters write them."""

import copy
import itertools

import pytest
import torch

import onnx_mps
from tests.support import zoo
from tests.support.formulas import operators
from tests.support.pass_models import ARCHITECTURES, exported, inputs, original

UNEXPORTABLE = {("t5", "sdpa", True), ("llama", "sdpa", False)}
CASES = sorted(set(itertools.product(ARCHITECTURES, ("eager", "sdpa"), (False, True))) - UNEXPORTABLE)
# The dynamo exporter takes seconds for each, so all but one of its exports run with the real models.
SLOW = [case for case in CASES if case[2] and case != ("llama", "sdpa", True)]
EXPORTS = [pytest.param(*case, marks=[pytest.mark.download] * (case in SLOW)) for case in CASES]
ZOO_ORIGINALS = {
    "distilbert": "distilbert/distilbert-base-uncased",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper_enc": "openai/whisper-tiny",
    "unet": "unet",
    "resnet18": "resnet18",
    "mobilenetv3": "mobilenet",
}
FLOAT_EXPORTS = [name for name in zoo.ZOO if name.rpartition("_")[0] in ZOO_ORIGINALS and not name.endswith("qdq")]


def other_inputs(name):
    """The TorchScript exporter fixes the length in nn.MultiheadAttention."""
    return inputs(name, 3, 5 if name == "multihead" else 7)


def launches(module, arguments, counts):
    module, arguments = module.to("mps"), [x.to("mps") for x in arguments]
    counts.clear()
    with torch.no_grad():
        module(*arguments)
    return counts.launches.total()


def assert_same_gradients(module, model):
    """Each tensor of the original is found by its values, since exporters rename, transpose and split them."""
    ours = [(p.detach().cpu(), p.grad.cpu()) for p in module.parameters() if p.grad is not None]
    ours += [(weight.T, gradient.T) for weight, gradient in ours if weight.ndim == 2]
    theirs = {name: p for name, p in model.named_parameters() if p.grad is not None}
    # A key's bias has no effect, so its gradient is only the rounding of the others.
    noise = 1e-5 * max(p.grad.norm() for p in theirs.values())

    def gradient_of(values):
        return next((gradient for weight, gradient in ours if torch.equal(weight, values)), None)

    for name, parameter in theirs.items():
        gradient = gradient_of(parameter)
        if gradient is None and "in_proj" in name:
            gradient = torch.cat([gradient_of(part) for part in parameter.chunk(3)])
        assert gradient is not None, name
        assert (gradient - parameter.grad).norm() <= 1e-3 * parameter.grad.norm() + noise, name


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(("name", "attention", "dynamo"), EXPORTS)
@pytest.mark.long
def test_results_and_gradients_are_the_originals(name, attention, dynamo, device):
    file, arguments = exported(name, attention, dynamo), other_inputs(name)
    left = operators(file)
    assert left.count("FusedAttention") == 2 and not {"Softmax", "Erf", "Tanh", "Sigmoid", "ReduceMean"} & set(left)
    module, model = onnx_mps.load(file).to(device), original(name, attention)
    ours, theirs = module(*arguments).cpu(), model(*arguments)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    for result in (ours, theirs):
        result.sin().sum().backward()
    assert_same_gradients(module, model)


@pytest.mark.parametrize(("name", "attention", "dynamo"), [c for c in CASES if c not in SLOW and c[0] != "multihead"])
@pytest.mark.long
def test_no_more_launches_than_the_original(name, attention, dynamo, counts):
    most = launches(original(name, attention), other_inputs(name), counts)
    assert launches(onnx_mps.load(exported(name, attention, dynamo)), other_inputs(name), counts) <= most
    assert not counts.waits and not counts.uploads


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "attention"), [("bert", "eager"), ("gpt2", "sdpa"), ("llama", "eager")])
@pytest.mark.long
def test_half_precision_is_finite_with_an_empty_sample(name, attention, device):
    module, (ids, mask) = onnx_mps.load(exported(name, attention, False)).to(device), other_inputs(name)
    mask[0], mask[1, :2] = 0, 0
    with torch.autocast(device, torch.float16):
        mixed = module(ids, mask)
    for result in (mixed, copy.deepcopy(module).half()(ids, mask)):
        torch.testing.assert_close(result.float().cpu(), module(ids, mask).cpu(), rtol=0, atol=0.05)


@pytest.mark.parametrize(("name", "attention"), [("llama", "eager"), ("multihead", "eager")])
@pytest.mark.long
def test_compile_and_export_with_dynamic_shapes(name, attention):
    module = onnx_mps.load(exported(name, attention, False))
    axes = dict.fromkeys((0,) if name == "multihead" else (0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, inputs(name), dynamic_shapes=(axes, axes)).module()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    for traced in (program, compiled):
        torch.testing.assert_close(traced(*other_inputs(name)), module(*other_inputs(name)))


def zoo_inputs(name):
    return [torch.from_numpy(x) for x in zoo.feeds(name).values()]


@pytest.mark.download
@pytest.mark.parametrize("name", FLOAT_EXPORTS)
def test_zoo_launches(name, counts):
    theirs = launches(zoo.torch_model(ZOO_ORIGINALS[name.rpartition("_")[0]]).eval(), zoo_inputs(name), counts)
    assert launches(onnx_mps.load(zoo.build(name)), zoo_inputs(name), counts) <= 1.1 * theirs
    assert not counts.waits and not counts.uploads
