"""Compiled code gives the plain path's results and gradients for random programs over tensors of many shapes."""

import random

import pytest
import torch

import onnx_mps
from tests.support.compiling import assert_close, plainly
from tests.support.random_programs import Program

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 1)) for seed in range(10)])
def test_a_random_program(seed, accelerator):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    program = Program(rng, 12)
    module = onnx_mps.load(program.exported()).to(accelerator).eval()
    inputs = program.inputs(3, 5)
    with torch.no_grad():
        assert_close(module(*inputs), program(*inputs), 1e-3)
    module.train(rng.random() < 0.5)
    for weight in module.parameters():
        weight.requires_grad_(rng.random() < 0.7)
    learns_input = rng.random() < 0.5

    def run(inputs):
        inputs = [x.to(accelerator).requires_grad_(learns_input) for x in inputs]
        results = module(*inputs)
        loss = sum(y.sin().sum() for y in results)
        sources = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
        gradients = ()
        # A backward pass writes over what was saved for it, which a second one must not notice.
        for retains in (True, False) if loss.requires_grad else ():
            gradients += torch.autograd.grad(loss, sources, retain_graph=retains, materialize_grads=True)
        # As one tensor, since a gradient that cancels out has no size to be measured against.
        joined = torch.cat([torch.zeros(1), *(x.flatten().cpu() for x in gradients)])
        return results, [y.requires_grad for y in results], joined

    # The first sizes are equal to each other and to a width, which must not be taken for a rule.
    for batch, tokens in (4, 4), (3, 70), (2, 3):
        inputs = program.inputs(batch, tokens)
        found = run(inputs)
        with plainly():
            assert_close(found, run(inputs), 1e-3)
