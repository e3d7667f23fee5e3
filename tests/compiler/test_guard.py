"""Whatever a user does to a module that has been compiled takes effect at its next call."""

import copy
import gc
import io
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from onnx_mps.nn import compiling
from tests.support import originals
from tests.support.compiling import assert_close, plainly
from tests.support.devices import ACCELERATOR


@pytest.fixture
def resnet():
    """A module that has been compiled, and its input."""
    module, (x,) = originals.pair("resnet", device=ACCELERATOR)[0], originals.arguments("resnet", ACCELERATOR)
    with torch.no_grad():
        module(x)
    return module, x


@pytest.fixture
def traces(monkeypatch):
    """The blocks that are traced."""
    seen, trace = [], compiling.trace
    monkeypatch.setattr(compiling, "trace", lambda block, *others: seen.append(type(block)) or trace(block, *others))
    return seen


class Negate(nn.ReLU):
    def forward(self, x):
        return -x


def swap_hooks(module):
    layer = module.layer1[0].conv1
    layer._forward_hooks = type(layer._forward_hooks)()
    with torch.no_grad():
        module(*originals.arguments("resnet", ACCELERATOR))
    layer.register_forward_hook(lambda _, __, y: -y)


def edit_graph(module):
    block = module.layer1[0]
    result = block.graph.output_node()
    with block.graph.inserting_before(result):
        result.args = (block.graph.call_function(torch.neg, result.args),)
    block.recompile()


CHANGES = {
    "hook": lambda m: m.layer1[0].conv1.register_forward_hook(lambda _, __, y: -y),
    "pre-hook on a block": lambda m: m.layer2.register_forward_pre_hook(lambda _, x: (-x[0],)),
    "hook in a new table": swap_hooks,
    "layer": lambda m: setattr(m.layer1[0], "relu", nn.GELU()),
    "child of the root": lambda m: setattr(m, "fc", nn.Linear(32, 2).to(ACCELERATOR)),
    "class": lambda m: setattr(m.layer1[0].relu, "__class__", Negate),
    "forward": lambda m: setattr(m.layer1[0].relu, "forward", torch.neg),
    "deleted block": lambda m: m.layer2.__delitem__(1),
    "appended block": lambda m: m.layer4.append(nn.Tanh()),
    "setting": lambda m: setattr(m.conv1, "stride", (1, 1)),
    "setting from NumPy": lambda m: setattr(m.conv1, "dilation", (np.int64(2), np.int64(2))),
    "parameter": lambda m: setattr(m.fc, "bias", nn.Parameter(m.fc.bias + 1)),
    "no bias": lambda m: setattr(m.fc, "bias", None),
    "values": lambda m: m.conv1.weight.data.neg_(),
    "data": lambda m: setattr(m.conv1.weight, "data", -m.conv1.weight.data),
    "data, transposed in place": lambda m: setattr(m.conv1.weight, "data", m.conv1.weight.data.mT),
    "data, cut in place": lambda m: setattr(m.conv1.weight, "data", m.conv1.weight.data[:, :, :5, :5]),
    "state_dict": lambda m: m.load_state_dict({k: x * 2 for k, x in m.state_dict().items()}, assign=True),
    "training": lambda m: m.train(),
    "half": lambda m: m.half(),
    "parametrisation": lambda m: parametrizations.spectral_norm(m.fc).eval(),
    "graph": edit_graph,
}


@pytest.mark.long
def test_a_global_hook_and_pruning_take_effect(resnet):
    (module, x), seen = resnet, []
    with torch.no_grad():
        before = module(x)
        with nn.modules.module.register_module_forward_hook(lambda layer, *_: seen.append(layer)):
            module(x)
        prune.l1_unstructured(module.fc, "weight", 0.5)
        assert module.fc in seen and not torch.equal(module(x), before)


def test_a_users_module_runs_at_every_call(resnet):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            Counting.calls += 1
            return x

    module, x = resnet
    module.layer1[1] = Counting()
    for _ in range(3):
        with torch.no_grad():
            module(x)
    assert Counting.calls == 3


@pytest.mark.parametrize("path", ["relu", "layer1.0.relu"])
def test_a_function_in_a_layers_place_runs_at_every_call(resnet, path):
    (module, x), calls = resnet, []
    parent = module.get_submodule(path.rpartition(".")[0])
    del parent.relu
    parent.relu = lambda x: calls.append(1) or x
    for _ in range(2):
        calls.clear()
        with torch.no_grad():
            module(x)
        assert calls


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_takes_effect_at_once(resnet, change):
    module, x = resnet
    with torch.no_grad():
        before = module(x).cpu()
        CHANGES[change](module)
        after = module(x).cpu()
        assert before.shape != after.shape or not torch.equal(before, after.float())
        with plainly():
            assert_close(after, module(x), 2e-2 if change == "half" else 1e-4)


def test_a_setting_that_is_edited_in_place_takes_effect(resnet):
    module, x = resnet
    module.conv1.stride = [2, 2]
    before = module(x)
    module.conv1.stride[0] = 1
    assert not torch.equal(module(x), before)


@pytest.mark.parametrize("method", ["forward", "_conv_forward"])
def test_a_method_that_is_patched_on_a_class_takes_effect(resnet, method):
    (module, x), own = resnet, getattr(nn.Conv2d, method)
    with torch.no_grad():
        before = module(x)
        with mock.patch.object(nn.Conv2d, method, lambda *arguments: F.relu(own(*arguments))):
            assert not torch.allclose(module(x), before)
        assert torch.equal(module(x), before)


@pytest.mark.long
def test_a_backward_hook_takes_effect(resnet):
    (module, x), seen = resnet, []
    module(x).sum().backward()
    module.layer2.register_full_backward_hook(lambda *_: seen.append(1))
    module(x).sum().backward()
    assert seen == [1]


@pytest.mark.long
def test_freezing_takes_effect(resnet):
    module, x = resnet
    assert not module.requires_grad_(False)(x).requires_grad
    module.conv1.requires_grad_()
    module(x).sum().backward()
    module.requires_grad_(False)(x.requires_grad_()).sum().backward()
    assert module.conv1.weight.grad.abs().sum() > 0 and x.grad.abs().sum() > 0 and module.fc.weight.grad is None


def test_the_neighbours_of_a_hooked_block_stay_compiled(resnet, counts):
    def launches():
        module(x)
        counts.clear()
        module(x)
        return counts.launches.total()

    module, x = resnet
    with torch.no_grad():
        whole = launches()
        with plainly():
            plain = launches()
        module.layer2[0].conv1.register_forward_hook(lambda *_: None)
        assert whole < launches() < (whole + plain) / 2


def test_new_weights_and_earlier_states_need_no_new_trace(resnet, traces, mps_device):
    module, x = resnet
    with torch.no_grad():
        for _ in range(3):
            module.train()(x)
            module.eval()(x)
            for layer in (module.conv1, module.fc):
                layer.weight = nn.Parameter(layer.weight * 0.9)
    assert len(traces) == 1


def test_a_module_that_keeps_changing_is_traced_ever_less(resnet, monkeypatch, traces, mps_device):
    monkeypatch.setattr(compiling, "_FREE_TRACES", 3)
    block, x = resnet[0].layer4[1], torch.ones(1, 32, 2, 2, device=ACCELERATOR)
    with torch.no_grad():
        for step in range(20):
            block.bn1.eps = 1 + step
            block(x)
    assert len(traces) == 3


@pytest.mark.parametrize("event", ["dropped", "moved", "replaced"])
def test_compiled_code_keeps_no_weight_alive(event):
    module, (x,) = originals.pair("resnet", device=ACCELERATOR)[0], originals.arguments("resnet", ACCELERATOR)
    gc.collect()
    gc.disable()
    try:
        module(x).sum().backward()
        weight = weakref.ref(module.fc.weight.untyped_storage())
        if event == "dropped":
            del module
        elif event == "moved":
            module.cpu()
        else:
            module.fc = nn.Identity()
            module(x)
        assert weight() is None
    finally:
        gc.enable()


def test_pickles_and_copies_hold_no_compiled_code(resnet):
    module, x = resnet
    torch.save(module, file := io.BytesIO())
    assert b"compiler" not in file.getvalue() and b"Compilations" not in file.getvalue()
    with torch.no_grad():
        for again in torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(module):
            assert not again.onnx_graph_edited and torch.equal(again(x), module(x))
