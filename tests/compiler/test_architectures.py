"""Compiled code gives the plain path's results and gradients for the exports of real architectures."""

import pytest
import torch

import onnx_mps
from tests.support.architectures import CASES, exported, joined
from tests.support.compiling import assert_close, plainly


@pytest.mark.slow
@pytest.mark.parametrize(("name", "exporter", "batch"), [each for each in CASES if each.values[2] == 1])
def test_results_and_gradients(name, exporter, batch, accelerator):
    path, samples = exported(name, exporter)
    module = onnx_mps.load(path).to(accelerator)

    def run(count, learns):
        module.zero_grad()
        with torch.set_grad_enabled(learns):
            results = module(*joined(name, samples[:count]))
        if not learns:
            return results
        sum(y.sin().sum() for y in (results if isinstance(results, tuple) else [results])).backward()
        return results, torch.cat([x.grad.flatten() for x in module.parameters() if x.grad is not None])

    for count, learns in (2, True), (3, True), (3, False):
        found = run(count, learns)
        with plainly():
            assert_close(found, run(count, learns), 1e-3)
