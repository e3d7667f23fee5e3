"""Sums over any axes: which of them share a launch, and that those which cannot are kept apart."""

import pytest
import torch
from torch import nn

import onnx_mps
from tests.support.compiling import assert_close
from tests.support.devices import COUNTS
from tests.support.nn_models import export
from tests.support.random_programs import Call


def rows(x):
    return x.sum(-1, keepdim=True)


# Each is a function of two tensors, and their shapes.
UNLIKE = {
    "rows of two widths": (lambda a, b: (rows(a.sin()) + rows(b.sin())).sin(), (2, 3, 10), (2, 3, 20)),
    "computed again for wider rows": (lambda a, b: (rows(a * a).sqrt() * b).tanh().sin() * b, (2, 3, 4), (2, 3, 200)),
    "a sum of one number": (lambda a, b: (rows(rows(a.sin()).cos()) * b).cos(), (2, 3, 10), (2, 3, 1)),
    "rows and channels": (lambda a, b: (rows(a * b) + (a + b).mean((0, 2), keepdim=True)) * a, (2, 3, 5), (2, 3, 5)),
}


def results_and_gradients(module, inputs, device):
    inputs = [x.to(device).requires_grad_() for x in inputs]
    y = module(*inputs)
    return y, torch.autograd.grad(y, [*inputs, *module.parameters()], y.detach().cos())


@pytest.mark.parametrize("case", UNLIKE)
def test_unlike_sums_are_each_right(case, accelerator):
    function, *shapes = UNLIKE[case]
    torch.manual_seed(0)
    original, inputs = Call(function), tuple(map(torch.randn, shapes))
    module = onnx_mps.load(export(original, inputs, "torchscript")).to(accelerator)
    assert_close(results_and_gradients(module, inputs, accelerator), results_and_gradients(original, inputs, "cpu"))


# A few channels of many pixels are summed in two stages.
@pytest.mark.parametrize(("shape", "launches"), [((3, 4, 5, 6), 2), ((3, 2, 110, 110), 6)])
def test_a_training_batch_norm_and_its_activation_share_their_launches(shape, launches, accelerator):
    torch.manual_seed(0)
    original, inputs = nn.Sequential(nn.BatchNorm2d(shape[1]), nn.SiLU()), (torch.randn(shape) + 3,)
    for values in original.parameters():
        nn.init.uniform_(values, 0.5, 2)
    module = onnx_mps.load(export(original.eval(), inputs, "torchscript")).to(accelerator).train()
    for _ in range(2):
        expected = results_and_gradients(original.train(), inputs, "cpu")
        if COUNTS:
            COUNTS.clear()
        assert_close(results_and_gradients(module, inputs, accelerator), expected)
    assert not COUNTS or sum(n for name, n in COUNTS.launches.items() if name.startswith("strided")) == launches
    assert_close(module.get_submodule("0").running_var, original[0].running_var)
