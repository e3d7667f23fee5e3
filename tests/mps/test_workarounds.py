"""Each workaround applies on one side of the version that fixes its fault, and costs nothing on the other."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from onnx_mps.mps.kernels import all_kernels
from onnx_mps.mps.kernels.library import specialise
from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.attention import attention
from onnx_mps.mps.workarounds.conv import convolve
from onnx_mps.mps.workarounds.empty import unless_empty
from onnx_mps.mps.workarounds.matmul import has_grouped_product
from onnx_mps.mps.workarounds.normalization import batch_norm
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.mps.workarounds.pool import average_pool
from onnx_mps.mps.workarounds.reductions import row_products
from onnx_mps.mps.workarounds.threads import device_lock, using_device
from onnx_mps.testing import presenting
from tests.support.devices import presenting_if_virtual


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def permuted(*shape):
    return normal(shape[0], *shape[2:], shape[1]).movedim(-1, 1)


def conv(stride, padding, groups):
    return lambda x, weight: convolve(x, weight, None, stride, padding, [1] * len(stride), groups)


# fault: a call that meets it, and its arguments
CALLS = {
    "HALF_CAUSAL_ATTENTION": (lambda q: attention(q, q, q, is_causal=True), [normal(1, 2, 5, 8, dtype=torch.half)]),
    "LONG_ATTENTION": (lambda q, k: attention(q, k, k), [normal(1, 1, 2, 4), normal(1, 1, 33_000, 4)]),
    "LONG_CONVOLUTION": (conv([1], [1], 1), [normal(1, 1, 70_000), normal(2, 1, 3)]),
    "LARGE_DEPTHWISE_KERNEL": (conv([1, 1], [15, 15], 2), [normal(2, 2, 9, 9), normal(2, 1, 31, 31)]),
    "EMPTY_TENSOR": (lambda x: unless_empty(torch.floor, x), [normal(0, 3)]),
    "BATCH_NORM": (lambda x: batch_norm(x, None, None, None, None, True, 0.1, 1e-5), [permuted(2, 3, 4, 4)]),
    "HIGH_RANK_PAD": (lambda x: pad_constant(x, [1, 0, 0], [0, 0, 1]), [normal(1, 1, 2, 256, 256)]),
    "POOLING": (lambda x: average_pool(x, [2, 2], [2, 2], [0, 0]), [permuted(2, 3, 5, 5)]),
    "LEADING_AXIS_REDUCTION": (row_products, [normal(3, 5)]),
}  # fmt: skip
FIXED = [name for name, fault in faults.FAULTS.items() if fault.fixed_in_torch or fault.fixed_in_macos]
FIXED.remove("NO_GROUPED_PRODUCT")  # a missing operator, which has a test of its own below


@pytest.mark.parametrize("name", FIXED)
def test_a_workaround_ends_at_the_version_that_fixes_its_fault(virtual_device, counts, name):
    fault, (function, arguments) = faults.FAULTS[name], CALLS[name]
    part, (major, minor) = ("torch", fault.fixed_in_torch) if fault.fixed_in_torch else ("macos", fault.fixed_in_macos)
    launches = []
    for version in (f"{major}.{minor - 1}", f"{major}.{minor}"):
        with presenting(**{part: version}):
            on_device = [argument.to("mps") for argument in arguments]
            counts.clear()
            result = function(*on_device)
            launches.append(counts.launches.total())
        limit = 2e-3 if result.dtype == torch.half else 1e-4
        assert_close(result.cpu(), function(*arguments), rtol=limit, atol=limit)
    assert launches[0] != 1 and launches[1] == 1


def test_the_grouped_product_is_used_from_the_version_that_has_it(virtual_device):
    x = normal(2, 8).to("mps")
    for version, expected in (("2.14", False), ("2.15", True)):
        with presenting(torch=version):
            assert has_grouped_product(x, 8, 8) == expected


def test_the_table_names_real_files():
    folder = Path(faults.__file__).parent
    assert [fault.workaround for fault in faults.FAULTS.values() if not (folder / fault.workaround).exists()] == []


@pytest.mark.parametrize(
    ("size", "kernel", "stride"), [((30, 33), (22, 25), (1, 1)), ((30, 33), (15, 16), (2, 2)), ((300,), (256,), (2,))]
)
def test_large_depthwise_kernels_train_as_on_the_cpu(mps_device, size, kernel, stride):
    def run(device):
        leaves = [t.to(device).requires_grad_() for t in (normal(2, 2, *size), normal(4, 1, *kernel), normal(4))]
        y = convolve(*leaves, stride, [3] * len(size), [1] * len(size), 2)
        return y, *torch.autograd.grad(y.sum(), leaves)

    with presenting_if_virtual(torch="2.14"):
        assert_close(run("mps"), run("cpu"), check_device=False, rtol=1e-4, atol=1e-4)


def test_attention_takes_permuted_operands_as_they_are(counts):
    q, k, v = normal(2, 5, 3, 4, 8).to("mps").permute(2, 0, 3, 1, 4)
    counts.clear()
    attention(q, k, v)
    assert counts.launches == {"scaled_dot_product_attention": 1}


def test_passes_on_mps_take_turns():
    running, most = set(), []

    def work(_):
        with using_device(True):
            running.add(threading.get_ident())
            time.sleep(0.002)
            most.append(len(running))
            running.remove(threading.get_ident())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(12)))
    assert max(most) == 1


def test_checkpointing_under_the_lock_does_not_deadlock(accelerator):
    def block(x):
        with using_device(True):
            return x.sin()

    x = torch.zeros(2, device=accelerator, requires_grad=True)
    with device_lock:
        torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False).sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_shader_source_is_ascii(virtual_device):
    assert all(kernel.source_for(torch.float32).isascii() for kernel in all_kernels())
    source = "// x² in µs\nkernel void square(device T* x, uint i [[thread_position_in_grid]]) { x[i] *= x[i]; }"
    with pytest.raises(SyntaxError, match="ASCII"):
        torch.mps.compile_shader(source)
    assert specialise(source, torch.float32).endswith(source.replace("²", "?").replace("µ", "?"))
    with pytest.raises(SyntaxError, match="line 2 of the shader"):
        specialise("\nconstant float µ = 1;", torch.float32)
