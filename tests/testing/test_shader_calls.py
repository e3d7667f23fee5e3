"""The stand-in has torch's calling convention, and raises where a Mac would read or write the wrong memory."""

import pytest
import torch

SOURCE = """
#include <metal_stdlib>
using namespace metal;
struct Pair { long first, second; };

kernel void copy(device float* out, constant float* in, uint i [[thread_position_in_grid]]) { out[i] = in[i]; }
kernel void wide(device float* out, constant long& a, constant float& b, constant Pair& c) {
  out[0] = a, out[1] = b, out[2] = c.second;
}
kernel void narrow(device float* out, constant int& a, constant half* b) { out[0] = a, out[1] = b[0], out[2] = b[1]; }
[[max_total_threads_per_threadgroup(64)]]
kernel void group_width(device int* out, uint2 size [[dispatch_threads_per_threadgroup]]) { out[0] = size.x; }
kernel void divide(device int* x) { threadgroup_barrier(mem_flags::mem_none); x[0] /= x[1]; }
kernel void load4(device float* x) { x[0] = reinterpret_cast<device float4*>(x + 1)->w; }
kernel void hoard(device float* x) { threadgroup float tile[8193]; x[0] = tile[0]; }
kernel void spill(device float* x, uint i [[thread_position_in_threadgroup]]) {
  threadgroup float tile[4];
  tile[i] = x[i];
  threadgroup_barrier(mem_flags::mem_threadgroup);
  x[i] = simd_sum(tile[0]);
}
"""


@pytest.fixture
def library():
    return torch.mps.compile_shader(SOURCE)


@pytest.fixture
def sanitized(library, monkeypatch):
    monkeypatch.setenv("ONNX_MPS_SANITIZE", "1")
    return library


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device="mps")


def test_tensor_is_bound_at_its_offset_and_sets_the_thread_count(library):
    out = zeros(5)
    library.copy(out[1:3], torch.arange(9.0, device="mps")[4:])
    assert out.tolist() == [0, 4, 5, 0, 0]


def test_values(library):
    out = zeros(3)
    library.wide(out, 2**40, 0.5, [1, 7])
    assert out.tolist() == [2**40, 0.5, 7]
    library.wide(out, True, torch.tensor(1.5, dtype=torch.float64), (1, 8))
    assert out.tolist() == [1, 1.5, 8]


def test_casts(library):
    out = zeros(3)
    library.narrow(out, -3, [0.5, 2], arg_casts={1: "int32", 2: "fp16"})
    assert out.tolist() == [-3, 0.5, 2]
    with pytest.raises(RuntimeError, match="reads float16, but int32"):
        library.narrow(out, -3, [1, 2], arg_casts="int32")


def test_group_size_defaults_to_the_kernels_limit(library):
    out = zeros(1, dtype=torch.int32)
    library.group_width(out, threads=[100, 2])
    assert out.item() == library.group_width.max_threads_per_threadgroup == 64


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda lib: lib.copy(zeros(2)), r"takes buffers \[0, 1\]"),
        (lambda lib: lib.copy(zeros(2), zeros(2), 1), r"takes buffers \[0, 1\]"),
        (lambda lib: lib.copy(zeros(2), zeros(2, dtype=torch.half)), r"\(in\): the shader reads float32, but float16"),
        (lambda lib: lib.copy(zeros(2), zeros(4)[::2]), "not contiguous"),
        (lambda lib: lib.copy(zeros(2), torch.zeros(2)), "must be on mps"),
        (lambda lib: lib.copy(zeros(2), None), "not None"),
        (lambda lib: lib.copy(zeros(2), []), "empty"),
        (lambda lib: lib.copy(zeros(2), [0.0] * 1025), "4096"),
        (lambda lib: lib.copy(1.0, zeros(1)), "must be constant"),
        (lambda lib: lib.copy(zeros(0), zeros(0)), "positive"),
        (lambda lib: lib.copy(zeros(2), zeros(2), threads=[1, 1, 1, 1]), "one to three"),
        (lambda lib: lib.copy(zeros(2), zeros(2), group_size=[1, 1]), "rank"),
        (lambda lib: lib.copy(zeros(2), zeros(2), group_size=1025), "1024"),
        (lambda lib: lib.wide(zeros(3), 1, 2, [1, 2]), "reads float32, but int64"),
        (lambda lib: lib.wide(zeros(3), 1, 2.0, [1]), "reads 16 bytes"),
        (lambda lib: lib.wide(zeros(3), 1, 2.0, [1, 2], arg_casts="fp8"), "unknown cast"),
        (lambda lib: lib.narrow(zeros(3), 1, [1.0]), "reads int32, but int64"),
        (lambda lib: lib.divide(zeros(2, dtype=torch.int32)), "divided by zero"),
        (lambda lib: lib.load4(zeros(8)), "misaligned"),
        (lambda lib: lib.hoard(zeros(1)), "32 KB"),
        (lambda lib: hasattr(lib, "absent"), "no kernel is called absent"),
    ],
)
def test_bad_call_raises_and_the_next_one_works(library, call, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        call(library)
    x = zeros(4) + 1
    library.spill(x)
    assert x.tolist() == [4] * 4


def test_sanitizer_leaves_a_correct_kernel_alone(sanitized):
    x = zeros(4) + 1
    sanitized.spill(x)
    sanitized.copy(x, x)
    assert x.tolist() == [4] * 4


@pytest.mark.parametrize(
    ("call", "access"),
    [
        (lambda lib: lib.copy(zeros(9)[:4], zeros(5), threads=5), "WRITE"),
        (lambda lib: lib.copy(zeros(5), zeros(4)), "READ"),
        (lambda lib: lib.spill(zeros(5)), "WRITE"),
    ],
)
def test_sanitizer_catches_an_overrun_by_one(sanitized, call, access):
    with pytest.raises(RuntimeError, match=rf"(?s)heap-buffer-overflow.*{access} of size 4"):
        call(sanitized)
