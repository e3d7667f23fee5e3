"""The shortcuts to layers and weights must see whatever `getattr` sees."""

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import onnx_mps
from tests.support.pass_models import export


class Forwarding(nn.Module):
    """Like peft's wrapper for `modules_to_save`."""

    def __init__(self, wrapped):
        super().__init__()
        self.wrapped = wrapped

    def forward(self, x):
        return self.wrapped(x)

    def __getattr__(self, name):
        return self._modules[name] if name in self._modules else getattr(self.wrapped, name)


def test_wrapped_pruned_and_parametrised_layers():
    torch.manual_seed(0)
    original, x = nn.Sequential(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))), torch.randn(2, 4)
    module = onnx_mps.load(export(original, (x,), (0,), dynamo=False))
    for model in (original, module):
        prune.l1_unstructured(model.get_submodule("0.0"), "weight", 0.5)
        parametrizations.weight_norm(model.get_submodule("0.2")).parametrizations.weight.original0.data *= 2
    module.add_module("0", Forwarding(module.get_submodule("0")))
    torch.testing.assert_close(module(x), original(x))
