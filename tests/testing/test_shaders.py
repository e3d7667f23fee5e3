"""The stand-in compiler runs Metal's language and execution model."""

import pytest
import torch
from torch.testing import assert_close

from onnx_mps.testing import compile_shader, parse_kernels, preprocess
from tests.support.sample_shaders import SOURCE


@pytest.fixture
def library():
    return torch.mps.compile_shader(SOURCE)


@pytest.mark.parametrize(
    ("name", "dtype"), [("float", torch.float32), ("half", torch.half), ("bfloat", torch.bfloat16)]
)
def test_instantiations_round_as_torch_does(library, counts, name, dtype):
    x = torch.linspace(-300, 300, 2500).to("mps", dtype)
    out = torch.empty_like(x)
    counts.clear()
    getattr(library, f"scale_{name}")(out, x, 0.3)
    assert counts.launches == {f"scale_{name}": 1} and not counts.uploads and not counts.waits
    assert torch.equal(out, (x.float() * 0.3).to(dtype))


def test_last_threadgroups_are_partial(library):
    out = torch.empty(3, 5, 7, dtype=torch.int32, device="mps")
    library.positions(out, threads=(5, 3), group_size=(4, 2))

    def expected(x, y):
        width, height = (4 if x < 4 else 1), (2 if y < 2 else 1)
        return [x % 4, y % 2, width, height, x // 4, y // 2, y % 2 * width + x % 4]

    assert out.tolist() == [[expected(x, y) for x in range(5)] for y in range(3)]


def test_barrier_orders_threadgroup_memory(library):
    data = torch.arange(150.0, device="mps")
    expected = torch.cat([part.flip(0) for part in data.split(64)])
    library.reverse(data, torch.tensor(True), group_size=64)
    assert torch.equal(data, expected)


def test_missing_barrier_shows(library):
    data = torch.arange(128.0, device="mps")
    library.reverse(data, torch.tensor(False), group_size=64)
    assert data.view(2, 64).isnan().any(1).all()


def test_simd_groups_are_32_wide_and_may_diverge(library):
    x = torch.randn(72, generator=torch.Generator().manual_seed(0))
    out = torch.empty(72, 5, device="mps")
    library.lanes(x.to("mps"), out)
    for lanes, result in zip(x.split(32), out.cpu().split(32)):
        last = lanes[-1:] if len(lanes) == 32 else torch.tensor([torch.nan])
        branch = lanes[:4].sum() * (torch.arange(len(lanes)) < 4)
        columns = [lanes.sum(), lanes.max(), lanes.cumsum(0), torch.cat([lanes[1:], last]), branch]
        assert_close(result, torch.stack(torch.broadcast_tensors(*columns), 1), equal_nan=True)


def test_atomics(library):
    bins, total = torch.zeros(3, dtype=torch.int32, device="mps"), torch.zeros(1, device="mps")
    library.histogram(bins, total, [0, 2, 2, 1, 2], threads=5)
    assert bins.tolist() == [1, 1, 3] and total.item() == 7


def test_vectors(library):
    out = torch.empty(4, 4, device="mps")
    library.vectors(out, torch.tensor([1, 2, 3, 4]).to("mps", torch.half), threads=1)
    assert out.tolist() == [[2, 3, 5, 6], [2, 1.5, 2.75, 20], [-2, 1.5, 1.5, -2], [1, 2, 3, 4]]


def test_signatures():
    kernels = {kernel.name: kernel for kernel in parse_kernels(preprocess(SOURCE))}
    assert kernels["scale_half"].function == "scale<half>"
    assert [(p.name, p.type, p.address_space, p.buffer, p.builtin) for p in kernels["scale_bfloat"].parameters] == [
        ("out", "bfloat*", "device", 0, None),
        ("in", "bfloat*", "constant", 1, None),
        ("by", "float&", "constant", 2, None),
        ("i", "uint", None, None, "thread_position_in_grid"),
    ]
    assert [parameter.buffer for parameter in kernels["lanes"].parameters] == [1, 0, None, None]


def test_overloads_by_address_space():
    overloads = "".join(f"float first({space} float* p) {{ return *p; }}\n" for space in ("device const", "constant"))
    kernel = "kernel void f(device float* x, constant float* y) { *x = first(x) + first(y); }"
    out = torch.ones(1, device="mps")
    compile_shader(overloads + kernel).f(out, 2.0)
    assert out.item() == 3


def test_shaders_with_the_same_names_stay_apart():
    out = torch.empty(1, device="mps")
    for value in (1, 2):
        table = f"template <int N> constant float table[N] = {{{value}}};"
        compile_shader(table + "kernel void f(device float* x) { *x = table<9>[*x == 7]; }").f(out)
        assert out.item() == value


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("x[0] = erf(x[0]);", "erf"),
        ("x[0] = log1p(x[0]);", "log1p"),
        ("double y = 1;", "double"),
        ("long long y = 1;", "long long"),
        ("x[0] = std::abs(x[0]);", "std"),
        ("x[0] = max(x[0], 0);", "ambiguous"),
        ("bfloat y = x[0];", "bfloat"),
        ("x[0] = simd_sum(long(1));", "64-bit"),
        ("atomic<half> y;", "atomics"),
        ("float y[int(x[0])];", "variable length"),
        ("float half = 1; half y;", "error"),
        ("c[0] = 1;", "read-only"),
        ("\n\nundefined();", "program_source:5"),
    ],
)
def test_what_metal_lacks_is_a_syntax_error(body, complaint):
    head = "#include <metal_stdlib>\nusing namespace metal;\nkernel void f(device float* x, constant float* c)"
    with pytest.raises(SyntaxError, match=complaint):
        compile_shader(f"{head} {{ {body} }}")


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ("float* x", "device or constant"),
        ("threadgroup float* x", "inside the kernel"),
        ("device float* x [[buffer(0)]], device float* y [[buffer(0)]]", "buffer of its own"),
        ("uint2 a [[thread_position_in_grid]], uint b [[threads_per_grid]]", "one width"),
        ("int i [[thread_position_in_grid]]", "uint or ushort"),
    ],
)
def test_bad_signature_is_a_syntax_error(parameters, complaint):
    with pytest.raises(SyntaxError, match=complaint):
        compile_shader(f"kernel void f({parameters}) {{}}")
