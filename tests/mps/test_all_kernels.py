"""What must hold of every kernel in the package."""

from functools import partial

import pytest
import torch

from onnx_mps.mps.kernels import all_kernels
from onnx_mps.mps.kernels.decode_attention import decode_attention
from onnx_mps.mps.kernels.kernel import moved
from onnx_mps.mps.kernels.library import Library

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="shaders run on mps")

each_kernel = pytest.mark.parametrize("kernel", all_kernels(), ids=lambda kernel: kernel.name)


@pytest.mark.sweep(every=3)
@each_kernel
def test_the_shader_agrees_with_its_twin(kernel):
    for dtype in kernel.dtypes:
        kernel.check(kernel, [case for seed in (1, 2, 3) for case in kernel.cases(dtype, seed)])


@each_kernel
def test_the_probe_would_catch_fast_math(kernel):
    tensors = [x for case in kernel.cases(torch.float32) for x in case if isinstance(x, torch.Tensor)]
    assert not all(x.isfinite().all() for x in tensors)


@pytest.mark.parametrize("limit", [64, 384])
def test_decoding_keeps_to_its_pipelines_limit_on_threads(virtual_device, monkeypatch, limit):
    compiled = torch.mps.compile_shader(decode_attention.source_for(torch.float32))
    monkeypatch.setattr(compiled.decode_attention, "max_threads_per_threadgroup", limit)
    decode_attention.check(partial(decode_attention.launch, Library(compiled)), decode_attention.cases(torch.float32))


@each_kernel
def test_the_twin_runs_on_the_device(kernel):
    for dtype in kernel.dtypes:
        kernel.check(kernel.twin, kernel.cases(dtype))


@pytest.mark.sweep(every=3)
@each_kernel
def test_no_access_is_out_of_bounds(kernel, virtual_device, monkeypatch):
    kernel(*moved(kernel.cases(torch.float32)[0], "mps"))
    monkeypatch.setenv("ONNX_MPS_SANITIZE", "1")
    kernel.check(kernel, kernel.cases(torch.float32, seed=1))


@each_kernel
def test_the_operator_is_registered_correctly(kernel):
    arguments = moved(kernel.cases(torch.float32)[0], "mps")
    torch.library.opcheck(getattr(torch.ops.onnx_mps, kernel.name), arguments)
