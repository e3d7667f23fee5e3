"""Checks for operators that launch a shader, made on the operator's function."""

import pytest
import torch

STRICT_SHADERS = pytest.mark.filterwarnings("error::onnx_mps.ShaderFallbackWarning")
HALF_TOLERANCES = [(torch.float16, 1e-2), (torch.bfloat16, 6e-2)]


def _results(function, arrays, device, prepare=lambda tensor: tensor):
    tensors = [None if array is None else torch.tensor(array).to(device) for array in arrays]
    tensors = [prepare(t) if t is not None and t.is_floating_point() else t for t in tensors]
    results = function(*tensors)
    return tensors, [results] if isinstance(results, torch.Tensor) else list(results)


def assert_gradients_match_cpu(function, arrays, accelerator):
    def gradients(device):
        tensors, results = _results(function, arrays, device, torch.Tensor.requires_grad_)
        loss = sum((y * torch.arange(y.numel(), device=device).reshape(y.shape).float().cos()).sum() for y in results)
        wanted = [t for t in tensors if t is not None and t.requires_grad]
        return [g.cpu() for g in torch.autograd.grad(loss, wanted, materialize_grads=True)]

    expected = gradients("cpu")
    assert expected[0].any()
    torch.testing.assert_close(gradients(accelerator), expected, rtol=1e-4, atol=1e-4)


def assert_half_follows_float(function, arrays, device):
    for dtype, tolerance in HALF_TOLERANCES:
        tensors, results = _results(function, arrays, device, lambda t, dtype=dtype: t.to(dtype))
        widened = [t if t is None else t.cpu().float() if t.is_floating_point() else t.cpu() for t in tensors]
        _, expected = _results(function, [t if t is None else t.numpy() for t in widened], "cpu")
        assert {y.dtype for y in results} == {dtype}
        torch.testing.assert_close([y.cpu().float() for y in results], expected, rtol=tolerance, atol=tolerance)


def assert_ignores_strides(function, arrays, device):
    _, strided = _results(function, arrays, device, lambda t: torch.stack([t + 1, t], -1)[..., 1])
    _, dense = _results(function, arrays, device)
    torch.testing.assert_close([y.cpu() for y in strided], [y.cpu() for y in dense])


def work_of(function, arrays, counts):
    """What a call asks of the virtual device, once its shaders are compiled and probed."""
    tensors, _ = _results(function, arrays, "mps")
    counts.clear()
    function(*tensors)
    return counts
