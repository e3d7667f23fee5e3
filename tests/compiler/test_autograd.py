"""Compiled code bears what a caller may do with the plain path's results, weights and backward pass."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from tests.support.compiling import assert_close, plainly
from tests.support.nn_models import export
from tests.support.random_programs import Call

pytestmark = pytest.mark.usefixtures("mps_device")


def loaded(function, layers=0, inputs=1):
    """The module of a function of so many linear layers, and then of so many tensors of [batch, tokens, 4]."""
    torch.manual_seed(0)
    original = Call(function, *(nn.Linear(4, 4) for _ in range(layers)))
    examples = tuple(torch.randn(inputs, 2, 3, 4))
    return onnx_mps.load(export(original, examples, "torchscript", [(0, 1)] * inputs)).to("mps")


def normal(*shape):
    return torch.randn(shape).to("mps")


def assert_as_plain(run):
    torch.manual_seed(0)
    found = run()
    torch.manual_seed(0)
    with plainly():
        assert_close(found, run())


def test_the_results_of_layers_that_share_a_product_are_apart():
    module = loaded(lambda first, second, x: (first(x), second(x), x.sin()), layers=2)

    def run():
        first, second, _ = module(normal(2, 3, 4))
        loss = second.square().sum() + first.view(-1).mul_(3).sum()
        return torch.autograd.grad(loss, list(module.parameters()))

    assert_as_plain(run)


def test_a_frozen_result_may_be_edited_before_the_backward_pass():
    module = loaded(lambda frozen, head, x: (hidden := frozen(x), head((hidden * 2).sin())), layers=2)
    module.held0.requires_grad_(False)

    def run():
        hidden, y = module(normal(2, 3, 4))
        return hidden.mul_(3), torch.autograd.grad(y.sum(), module.held1.weight)

    assert_as_plain(run)


@pytest.mark.parametrize(
    "same", [lambda x: x.sum(1, keepdim=True), lambda x: torch.cat([x.sin(), x], 1)[:, 1:]], ids=["sum", "slice"]
)
def test_a_result_that_equals_an_input_is_a_copy(same):
    module, x = loaded(lambda x: (same(x), x.sin().cos().exp())), normal(2, 1, 4)
    assert not module(x)[0].add_(1).equal(x)


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_frozen_part_that_is_cut_out_of_a_join_stays_frozen(create_graph):
    def program(layer, prompt, x):
        return layer(x).sin(), torch.cat([prompt.sin(), x], 1)[:, prompt.shape[1] :].cos(), x.exp()

    module = loaded(program, layers=1, inputs=2)

    def run():
        prompt = normal(2, 5, 4).requires_grad_()
        results = module(prompt, normal(2, 5, 4))
        gradients = torch.autograd.grad(sum(results).sum(), [prompt, module.held0.weight], create_graph=create_graph)
        return [y.requires_grad for y in results], gradients

    assert_as_plain(run)


def test_a_second_derivative_of_a_segment_that_ends_before_a_product():
    def program(x, y):
        matrix = y[0].T.atan()
        return (x.atan().sin() * 2).tanh() @ matrix

    module = loaded(program, inputs=2)

    def run():
        inputs = [normal(2, 3, 4).requires_grad_() for _ in range(2)]
        return torch.autograd.grad(module(*inputs).sum(), inputs, create_graph=True)

    assert_as_plain(run)


def test_a_second_derivative_after_a_layer_has_been_frozen():
    module = loaded(lambda layer, x: layer(x).sin() * x, layers=1)

    def run():
        y = module.requires_grad_()(x := normal(2, 3, 4).requires_grad_())
        module.requires_grad_(False)
        return torch.autograd.grad(y.sum(), x, create_graph=True)

    assert_as_plain(run)


def test_a_strided_input_may_be_saved_on_the_cpu():
    module = loaded(lambda layer, x: layer(x.sin()) * x, layers=1)

    def run():
        x = normal(2, 3, 8).requires_grad_()
        with torch.autograd.graph.save_on_cpu():
            y = module(x[..., ::2])
        return torch.autograd.grad(y.sum(), [x, *module.parameters()])

    assert_as_plain(run)


def test_a_vectorised_jacobian():
    module = loaded(lambda layer, x: layer(x).sin() * x, layers=1)
    assert_as_plain(lambda: torch.autograd.functional.jacobian(module, normal(1, 2, 4), vectorize=True))


class Doubling(torch.Tensor):
    """A weight that changes what a linear layer does, as a quantiser's does."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        with torch._C.DisableTorchFunctionSubclass():
            y = function(*arguments, **keywords or {})
        return y * 2 if function is F.linear else y.as_subclass(cls) if function is torch.Tensor.detach else y


def test_a_weight_of_a_subclass_has_its_say():
    module, x = loaded(lambda first, second, x: first(x).sin() * second(x), layers=2), normal(2, 3, 4)
    before, weight = module(x), module.held0.weight
    module.held0.weight = nn.Parameter(weight.detach().as_subclass(Doubling))
    assert_as_plain(lambda: module(x))
    module.held0.weight = weight
    assert_close(module(x), before)


def test_a_chain_pools_an_image_without_a_batch():
    original = nn.Sequential(nn.Sequential(nn.Tanh(), nn.ReLU(), nn.AdaptiveAvgPool2d(1)), nn.Conv2d(2, 2, 1))
    module, x = onnx_mps.load(export(original, (torch.randn(2, 2, 4, 4),), "torchscript")).to("mps"), normal(2, 4, 4)
    assert_close(module[0](x), original[0](x.cpu()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_lowest_number_stays_finite_under_autocast(dtype):
    def pooled(layer, x):
        return layer(x).masked_fill(x > 0, torch.finfo(x.dtype).min).softmax(1) * x

    module, x = loaded(pooled, layers=1), normal(2, 3, 4).abs()
    for path in nullcontext, plainly:
        with path(), torch.autocast("mps", dtype):
            assert_close(module(x), x / 3)
