import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from onnx_mps.ops.standard.integer import conv_integer, matmul_integer
from tests.support.contrib_checks import check, check_codes, codes, floats, maybe, pick, run, scales
from tests.support.graphs import assert_same, node_model

BYTES = (np.uint8, np.int8)


@pytest.mark.parametrize(
    ("left", "right"),
    [((3, 5), (5, 4)), ((2, 3, 600), (600, 4)), ((2, 1, 3, 257), (4, 257, 2)), ((300,), (300, 2)), ((2, 7), (7,))],
)
def test_matmul_integer(left, right, device):
    rng = np.random.default_rng(0)
    for a_type in BYTES:
        for b_type in BYTES:
            a, b = codes(rng, a_type, *left), codes(rng, b_type, *right)
            a_zero = maybe(rng, codes(rng, a_type, *pick(rng, (), (1,), left[:-1] + (1,) * (len(left) > 2))))
            b_zero = maybe(rng, codes(rng, b_type, *pick(rng, (), (1,), right[1:] if len(right) == 2 else ())))
            rows = 0 if a_zero is None else a_zero.reshape(-1, 1) if a_zero.ndim == 1 and a.ndim > 1 else a_zero
            expected = (a.astype(np.int32) - rows) @ (b.astype(np.int32) - (0 if b_zero is None else b_zero))
            assert_same(run(device, "MatMulInteger", [a, b, a_zero, b_zero], domain=""), [expected])


@pytest.mark.parametrize(("left", "right"), [((0, 3), (3, 2)), ((2, 0), (0, 3))])
def test_empty_matmul_integer(left, right, device):
    a, b = np.zeros(left, np.uint8), np.zeros(right, np.int8)
    assert_same(run(device, "MatMulInteger", [a, b], domain=""), [a.astype(np.int32) @ b])


def test_sums_beyond_float32_are_exact_under_autocast(device):
    rng = np.random.default_rng(1)
    a, b = (torch.from_numpy(rng.integers(240, 256, shape, dtype=np.uint8)) for shape in [(3, 9000), (9000, 4)])
    expected = a.int() @ b.int()
    assert not torch.equal(expected.float().int(), expected)
    with torch.autocast(device):
        product = matmul_integer(a.to(device), b.to(device))
        convolved = conv_integer(a.view(3, 10, 30, 30).to(device), b.T.reshape(4, 10, 30, 30).to(device))
    assert torch.equal(product.cpu(), expected)
    assert torch.equal(convolved.cpu().flatten(1), expected)


def random_convolution(rng):
    rank, group = pick(rng, 1, 2, 2, 3), pick(rng, 1, 1, 2, 3)
    channels, kernel = pick(rng, 1, 3, 40), rng.integers(1, 4, rank).tolist()
    attributes = {"group": group, "strides": rng.integers(1, 3, rank).tolist()}
    if rng.random() < 0.3:
        attributes["auto_pad"] = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        attributes |= {"pads": rng.integers(0, 3, 2 * rank).tolist(), "dilations": rng.integers(1, 3, rank).tolist()}
    return (pick(rng, 1, 2), channels * group, *rng.integers(5, 9, rank)), (2 * group, channels, *kernel), attributes


@pytest.mark.parametrize("seed", range(12))
def test_conv_integer(seed, device):
    rng = np.random.default_rng(seed)
    x, w, attributes = random_convolution(rng)
    zero_points = [maybe(rng, codes(rng, np.uint8)) for _ in range(2)]
    inputs = [codes(rng, np.uint8, *x), codes(rng, np.uint8, *w), *zero_points]
    check(device, "ConvInteger", inputs, domain="", **attributes)


def test_conv_integer_with_a_zero_point_per_filter(device):
    rng = np.random.default_rng(0)
    inputs = [codes(rng, np.int8, 1, 2, 4, 4), codes(rng, np.int8, 3, 2, 2, 2), np.int8(3), codes(rng, np.int8, 3)]
    model, feeds = node_model("ConvInteger", inputs, pads=[1, 0, 0, 1])
    ours = run(device, "ConvInteger", inputs, domain="", pads=[1, 0, 0, 1])
    assert_same(ours, ReferenceEvaluator(model).run(None, feeds))


@pytest.mark.parametrize("seed", range(12))
def test_qlinear_conv(seed, device):
    rng = np.random.default_rng(seed)
    x, w, attributes = random_convolution(rng)
    dtype, filters = pick(rng, *BYTES), pick(rng, (), w[:1])
    if seed % 3 == 0:
        x, attributes = (x[0], *x[2:], x[1]), attributes | {"channels_last": 1}
    else:
        attributes["domain"] = ""
    inputs = [
        *(codes(rng, dtype, *x), scales(rng, 0.02), codes(rng, dtype)),
        *(codes(rng, np.int8, *w), scales(rng, 0.01, *filters), np.zeros(filters, np.int8)),
        *(scales(rng, 0.1), codes(rng, dtype), maybe(rng, rng.integers(-999, 999, w[0], np.int32))),
    ]
    check_codes(device, "QLinearConv", inputs, stored=range(1, 9), **attributes)


@pytest.mark.parametrize("seed", range(6))
def test_qlinear_matmul(seed, device):
    rng = np.random.default_rng(seed)
    dtype, inner, columns = pick(rng, *BYTES), pick(rng, 4, 300), pick(rng, (), (1,), (5,))
    inputs = [
        *(codes(rng, dtype, 2, 7, inner), scales(rng, 0.02), codes(rng, dtype)),
        *(codes(rng, np.int8, inner, 5), scales(rng, 0.01, *columns), codes(rng, np.int8, *columns) // 9),
        *(scales(rng, 0.2), codes(rng, dtype)),
    ]
    check_codes(device, "QLinearMatMul", inputs, domain="")


def test_qlinear_matmul_of_float8(device):
    float8 = helper.tensor_dtype_to_np_dtype(TensorProto.FLOAT8E4M3FN)
    a, b, zero = (np.array(x, float8) for x in ([[1.5, -2], [0.5, 3]], [[2, 0.25], [1, -4]], 0))
    inputs = [a, np.float32(2), zero, b, np.float32(0.5), zero, np.float32(4), zero]
    (y,) = run(device, "QLinearMatMul", inputs, domain="", stored=range(1, 8))
    np.testing.assert_array_equal(y.astype(float), (a.astype(float) @ b.astype(float) / 4).astype(float8).astype(float))


@pytest.mark.parametrize("shape", [(), (7,), (3, 50, 11), (0, 3)])
def test_dynamic_quantize_linear(shape, device):
    x = floats(np.random.default_rng(0), *shape)
    for values in (x, np.abs(x), -np.abs(x), x * 0):
        check(device, "DynamicQuantizeLinear", [values], domain="", outputs=3, atol=0)
