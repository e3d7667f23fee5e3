"""Shaders that torch itself writes for Macs, with its own Metal headers, give the right results on the stand-in."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close


def pointwise(x, y, half, bfloat, index):
    return (
        F.gelu(x.T) + torch.log1p(y.abs()).expm1().T,
        torch.where(x > y, x.sin(), y.sigmoid()).clamp(-0.5, 0.7),
        (half * half + 1).tanh(),
        torch.maximum(bfloat * 3, bfloat.abs()),
        index // 3 % 4,
        x[index],
    )


def reductions(x, y, half, bfloat, index):
    return (
        x.softmax(1),
        F.layer_norm(y, y.shape[1:]),
        x.sum(0),
        y.argmax(1),
        half.amax(1),
        bfloat.sum(1),
        index.sum(),
        (x * y).sum(),
    )


def operands():
    torch.manual_seed(0)
    x, y = torch.randn(2, 37, 1100)
    return x, y, x.half(), y.bfloat16()[:, :50].clone(), torch.randint(-37, 37, (70,))


@pytest.fixture(autouse=True)
def no_worker_processes():
    with torch._inductor.config.patch(compile_threads=1):
        yield


@pytest.mark.parametrize("function", [pointwise, reductions])
@pytest.mark.long
def test_generated_shaders_agree_with_the_cpu(function, counts):
    inputs = [tensor.to("mps") for tensor in operands()]
    compiled = torch.compile(function, fullgraph=True)
    compiled(*inputs)
    counts.clear()
    results = compiled(*inputs)
    assert counts.launches and all(name.startswith("generated_kernel") for name in counts.launches)
    for result, expected in zip(results, function(*operands())):
        tolerance = {"atol": 1e-4, "rtol": 1e-5} if expected.dtype == torch.float32 else {}
        assert_close(result.cpu(), expected, **tolerance)


@pytest.mark.long
def test_shader_reports_through_the_error_buffer():
    *floats, index = (tensor.to("mps") for tensor in operands())
    with pytest.raises(torch.AcceleratorError, match="Index 99 out of range"):
        torch.compile(pointwise, fullgraph=True)(*floats, torch.full_like(index, 99))
        torch.mps.synchronize()
