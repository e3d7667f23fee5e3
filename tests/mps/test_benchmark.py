"""The kernel benchmark needs an NVIDIA GPU to run, but not to compile."""

import pytest
import torch

from onnx_mps.mps.kernels import all_kernels

pytest.importorskip("cuda.bindings.nvrtc")


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("kernel", all_kernels(), ids=lambda kernel: kernel.name)
def test_the_shader_compiles_for_cuda(kernel):
    from benchmarks.kernels.cuda_library import ENTRY_PREFIX, compile_cubin

    assert f"{ENTRY_PREFIX}{kernel.name}".encode() in compile_cubin(kernel.source_for(kernel.dtypes[-1]), "sm_90")


@pytest.mark.long
def test_every_kernel_has_a_workload():
    from benchmarks.kernels.workloads import workloads

    assert {workload.kernel for workload in workloads(torch.float32)} == {kernel.name for kernel in all_kernels()}
