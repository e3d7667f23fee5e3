"""Our shaders keep to the language that is safe on every Mac, and the checks for that catch planted faults."""

from pathlib import Path

import pytest

import onnx_mps.mps.kernels
from onnx_mps.mps.kernels.library import read_source
from onnx_mps.testing import check_address_spaces, find_clang, lint_shader
from tests.support.sample_shaders import SOURCE

needs_clang = pytest.mark.skipif(find_clang() is None, reason="needs clang++")
every_kernel = pytest.mark.parametrize("kernel", onnx_mps.mps.kernels.all_kernels(), ids=lambda kernel: kernel.name)


def shader(body, outside=""):
    return f"""#include <metal_stdlib>
    using namespace metal; {outside}
    kernel void f(device float* x, constant uint* n, uint i [[thread_position_in_grid]]) {{ {body} }}"""


def test_every_metal_file_belongs_to_a_kernel():
    sources = [kernel.source_for(kernel.dtypes[0]) for kernel in onnx_mps.mps.kernels.all_kernels()]
    files = list(Path(onnx_mps.mps.kernels.__file__).parent.glob("*.metal"))
    assert files and [file.name for file in files if not any(read_source(file) in text for text in sources)] == []


@every_kernel
def test_shader_passes_the_lint(kernel):
    assert lint_shader(kernel.source_for(kernel.dtypes[0])) == []


@pytest.mark.sweep(every=3)
@needs_clang
@every_kernel
def test_shader_keeps_address_spaces_apart(kernel):
    assert [error for dtype in kernel.dtypes for error in check_address_spaces(kernel.source_for(dtype))] == []


@needs_clang
def test_checks_accept_a_wide_range_of_valid_metal():
    assert check_address_spaces(SOURCE) + lint_shader(SOURCE) == []


@needs_clang
@pytest.mark.parametrize(
    ("body", "outside", "complaint"),
    [
        ("thread float* p = x;", "", "__global"),
        ("device const uint* p = n;", "", "__constant"),
        ("device float4* p = (device float4*)n;", "", "__constant"),
        ("threadgroup float tile[4]; g(tile);", "void g(thread float* p) {}", "no matching function"),
        ("g(x[0]);", "void g(thread float& value) {}", "no matching function"),
        ("", "constexpr int limit = 3;", "constant address space"),
        ("double y = x[0];", "", "double"),
        ("atomic_int local; atomic_store_explicit(&local, 1, memory_order_relaxed);", "", "no matching function"),
    ],
)
def test_clang_catches(body, outside, complaint):
    (error,) = check_address_spaces(shader(body, outside))
    assert complaint in error and error.startswith(f"program_source:{3 if body else 2}:")


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("x[(i / n[0]) % n[1]] = 0;", "(x / A) % B"),
        ("x[i / (n[0] * n[1]) % 3] = 0;", "(x / A) % B"),
        ("x[0] = uint((i + 1) / 3) % 4;", "(x / A) % B"),
        ("const uint row = i / n[0]; x[row % n[1]] = 0;", "(x / A) % B"),
        ("i /= n[0]; x[i % n[1]] = 0;", "(x / A) % B"),
        ("x[0] = isnan(x[1]);", "isnan"),
        ("auto g = [&](int j) { return x[j]; };", "lambda"),
        ("if constexpr (true) {}", "constexpr"),
        ("auto [a, b] = uint2(1);", "structured binding"),
        ("long long y = 0;", "long long"),
        ("x[0] = std::abs(x[0]);", "std::"),
        ("goto end; end:;", "goto"),
        ("uint half = i >> 1;", "reserved"),
        ("g(memory_order_seq_cst);", "relaxed"),
        ("float y; const float* p = &y;", "must name"),
        ("auto& y = x[0];", "must name"),
    ],
)
def test_lint_catches(body, complaint):
    (finding,) = lint_shader(shader(body))
    assert complaint in finding and finding.startswith("program_source:3:")


@pytest.mark.parametrize(
    "body",
    [
        "volatile uint row = i / n[0]; x[row % n[1]] = 0;",
        "x[i % n[0] / n[1]] = x[i / 2] + n[i / 2] % 3 + min(i / 2, 9u) % 3;",
        "float y = x[0] * float(i); thread const float& z = y; /* isnan, a double, (a / b) % c */",
    ],
)
def test_lint_accepts(body):
    assert lint_shader(shader(body)) == []


def test_lint_leaves_torchs_headers_alone():
    assert lint_shader("#include <c10/metal/reduction_utils.h>\n" + shader("")) == []
