"""Random operands and checks that the tests of the neural-network operators share."""

import numpy as np
import torch
from onnx.reference import ReferenceEvaluator

import onnx_mps
from tests.support.graphs import assert_same, node_model, run_onnxruntime


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def ints(rng, low, high, count):
    """`count` integers from `low` to `high`, both included."""
    return rng.integers(low, high, count, endpoint=True).tolist()


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def ours(device, op_type, inputs, **details):
    model, feeds = node_model(op_type, inputs, **details)
    return onnx_mps.load(model).to(device).run_numpy(feeds)


def onnxruntime(op_type, inputs, **details):
    return run_onnxruntime(*node_model(op_type, inputs, **details))


def reference(op_type, inputs, **details):
    model, feeds = node_model(op_type, inputs, **details)
    return ReferenceEvaluator(model).run(None, feeds)


def check(device, op_type, inputs, oracle=onnxruntime, **details):
    assert_same(ours(device, op_type, inputs, **details), oracle(op_type, inputs, **details))


def random_tensors(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def result_and_gradients(function, tensors, device):
    leaves = [t.detach().to(device).requires_grad_(t.is_floating_point()) for t in tensors]
    result = function(*leaves)
    (seed,) = random_tensors(result.shape, dtype=result.dtype)
    gradients = torch.autograd.grad(result, [t for t in leaves if t.requires_grad], seed.to(device))
    return [t.detach().cpu() for t in (result, *gradients)]


def assert_trains_like_cpu(function, tensors, device, on_cpu=None, tolerance=1e-4):
    """The result and its gradients are finite, and equal those of `on_cpu` (by default the function itself)."""
    expected = result_and_gradients(on_cpu or function, tensors, "cpu")
    for actual, wanted in zip(result_and_gradients(function, tensors, device), expected, strict=True):
        assert actual.isfinite().all()
        scale = max(wanted.abs().max().item(), 1) if wanted.numel() else 1
        torch.testing.assert_close(actual, wanted, rtol=tolerance, atol=tolerance * scale)


def assert_stays_on_device(function, tensors, counts):
    tensors = [t.to("mps") for t in tensors]
    counts.clear()
    assert function(*tensors).is_mps
    assert not counts.waits and not counts.uploads


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
