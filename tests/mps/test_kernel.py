"""The loader, through a kernel as a user would write it."""

import concurrent.futures.thread
import itertools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from onnx_mps import MetalKernel, ShaderFallbackWarning

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="shaders run on mps")

SOURCE = """
kernel void leaky_relu(device T* y [[buffer(0)]], device const T* x [[buffer(1)]],
                       constant float& alpha [[buffer(2)]], uint i [[thread_position_in_grid]]) {
  const float value = float(x[i]);
  y[i] = T(value < 0.0f ? alpha * value : value);
}
"""
BROKEN = {
    "does not compile": SOURCE.replace("float value", "flaot value"),
    "lacks the function": SOURCE.replace("leaky_relu", "other"),
    "is wrong": SOURCE.replace("<", ">"),
}
NAMES = (f"test_kernel_{i}" for i in itertools.count())


def launch(library, x, alpha):
    y = torch.empty_like(x)
    library.leaky_relu(y, x, alpha, threads=x.numel())
    return y


def twin(x: Tensor, alpha: float) -> Tensor:
    return F.leaky_relu(x, alpha)


def probe(dtype, generator):
    yield torch.randn(37, generator=generator).to(dtype), 0.1


def make_kernel(source=SOURCE, **options):
    return MetalKernel(next(NAMES), source=source, launcher=launch, twin=twin, probe=probe, **options)


@pytest.fixture
def x():
    return torch.linspace(-2, 2, 12).reshape(3, 4).to("mps")


@pytest.fixture
def compiled(monkeypatch):
    """The sources that reach the compiler."""
    sources, compile_shader = [], torch.mps.compile_shader
    monkeypatch.setattr(torch.mps, "compile_shader", lambda source: sources.append(source) or compile_shader(source))
    return sources


def assert_leaky(y, x):
    torch.testing.assert_close(y.cpu(), F.leaky_relu(x.cpu(), 0.25))


def test_each_dtype_is_compiled_once_at_first_use(x, compiled):
    kernel = make_kernel()
    assert_leaky(kernel(x.cpu(), 0.25), x)
    assert not compiled
    for dtype in [torch.float32, torch.float16, torch.bfloat16] * 2:
        assert_leaky(kernel(x.to(dtype), 0.25), x.to(dtype))
    assert len(compiled) == 3


def test_threads_share_one_compilation(x, compiled):
    kernel = make_kernel()
    with ThreadPoolExecutor(4) as pool:
        for y in pool.map(kernel, [x] * 4, [0.25] * 4):
            assert_leaky(y, x)
    assert len(compiled) == 1


def test_a_shader_is_compiled_after_the_main_thread_has_ended(x, compiled, monkeypatch):
    monkeypatch.setattr(concurrent.futures.thread, "_shutdown", True)  # as Python sets it then
    assert_leaky(make_kernel()(x, 0.25), x)
    assert len(compiled) == 1


def test_a_shader_is_compiled_where_no_thread_can_start(x, compiled, monkeypatch):
    monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError("can't create new thread")))
    assert_leaky(make_kernel()(x, 0.25), x)
    assert len(compiled) == 1


def test_a_dtype_that_the_shader_lacks_runs_the_twin(x, compiled):
    assert_leaky(make_kernel(dtypes=[torch.float32])(x.half(), 0.25), x.half())
    assert not compiled
    with pytest.raises(ValueError, match="float64"):
        make_kernel(dtypes=[torch.float64])


def test_strided_and_empty_inputs(x):
    kernel = make_kernel()
    for view in x.t(), x[1:, ::2], x[:0]:
        assert_leaky(kernel(view, 0.25), view)


def test_the_probe_leaves_no_trace(x):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("mps"), torch.device("mps"):
        y = make_kernel()(x, 0.25)
    assert_leaky(y, x)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("fault", BROKEN)
def test_the_twin_replaces_a_broken_shader_with_one_warning(fault, x):
    kernel = make_kernel(BROKEN[fault])
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            assert_leaky(kernel(x, 0.25), x)
    (warning,) = caught
    assert warning.category is ShaderFallbackWarning
    assert all(word in str(warning.message) for word in (kernel.name, "float32", "selftest", torch.__version__))


def test_a_fault_in_one_dtype_leaves_the_others_their_shader(x):
    kernel = make_kernel(SOURCE.replace("alpha * value", "alpha * value * float(sizeof(T)) / 4.0f"))
    with pytest.warns(ShaderFallbackWarning, match="float16"):
        assert_leaky(kernel(x.half(), 0.25), x.half())
    assert_leaky(kernel(x, 0.25), x)


def test_gradients_come_from_the_twin(x):
    x.requires_grad_()
    y = make_kernel()(x, 0.25)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), x)
    slope = torch.where(x.cpu() < 0, 0.25, 1.0)
    torch.testing.assert_close(first.cpu(), 2 * slope**2 * x.cpu())
    torch.testing.assert_close(second.cpu(), 2 * slope**2)


def test_function_transforms_run_the_twin(x):
    kernel = make_kernel()
    slopes = torch.vmap(torch.func.grad(lambda row: kernel(row, 0.25).sum()))(x)
    torch.testing.assert_close(slopes.cpu(), torch.where(x.cpu() < 0, 0.25, 1.0))


def test_a_trace_records_the_call(x):
    kernel = make_kernel()
    assert_leaky(make_fx(lambda x: kernel(x, 0.25))(x)(-x), -x)


def test_compile_keeps_the_shader_and_its_gradient(x):
    kernel = make_kernel()
    function = torch.compile(lambda x: kernel(x, 0.25) * 2, backend="aot_eager", fullgraph=True, dynamic=True)
    y = function(x.requires_grad_())
    y.sum().backward()
    assert_leaky(y / 2, x)
    torch.testing.assert_close(x.grad.cpu(), torch.where(x.cpu() < 0, 0.5, 2.0))


def test_an_exported_program_holds_the_operator_and_runs_anywhere(x):
    kernel = make_kernel()

    class Activation(torch.nn.Module):
        def forward(self, x):
            return kernel(x, 0.25)

    program = torch.export.export(Activation(), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    assert f"onnx_mps.{kernel.name}" in str(program.graph)
    for longer in x.repeat(5, 1), x.repeat(5, 1).cpu():
        assert_leaky(program.module()(longer), longer)
