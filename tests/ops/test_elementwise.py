import ml_dtypes
import numpy as np
import pytest

from tests.support.graphs import assert_same
from tests.support.layer_checks import check, normal, onnxruntime, ours, pick, reference
from tests.support.samples import FLOATS, INTEGERS, SIGNED, broadcastable_shapes, int64, random_array, random_shape


def truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype in INTEGERS else a / b


ARITHMETIC = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": truncated_quotient,
    "Mod": np.mod,
    "Max": np.maximum,
    "Min": np.minimum,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
BITWISE = {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish IsInf
IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Tan Tanh
ThresholdedRelu"""


def assert_close_for_its_type(result, expected):
    expected = np.asarray(expected)
    precision = float(ml_dtypes.finfo(expected.dtype).eps) if expected.dtype in FLOATS else 0
    assert_same(result, [expected], rtol=2 * precision, atol=0)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_binary_operators_in_every_dtype(dtype, device):
    """NumPy is the judge, as onnxruntime lacks most of these kernels. Stored scalars arrive as Python numbers."""
    rng = np.random.default_rng(0)
    for name, function in (ARITHMETIC | (BITWISE if dtype in INTEGERS else {})).items():
        for shapes, stored in ([([40], [40]), ()], [([40], []), [1]], [([], [40]), [0]]):
            a, b = (random_array(rng, shape, dtype) for shape in shapes)
            b = np.where(b == 0, np.ones_like(b), b)
            with np.errstate(all="ignore"):
                expected = function(a, b)
            assert_close_for_its_type(ours(device, name, [a, b], stored=stored, opset=28), expected)


@pytest.mark.parametrize("seed", range(60))
def test_broadcasting(seed, device):
    rng = np.random.default_rng(seed)
    name = pick(rng, *ARITHMETIC, "Pow", "Sum", "Mean", "Where", "And", "Or", "Xor")
    dtype = np.bool_ if name in ("And", "Or", "Xor") else np.float32
    count = 3 if name in ("Sum", "Mean", "Max", "Min", "Where") else 2
    inputs = [random_array(rng, shape, dtype) for shape in broadcastable_shapes(rng, count)]
    if name == "Where":
        inputs[0] = np.asarray(inputs[0] > 0)
    attributes = {"fmod": 1} if name == "Mod" else {}
    check(device, name, inputs, stored=pick(rng, [], [0], [1], [1, 2]), opset=pick(rng, 13, 16, 21), **attributes)


@pytest.mark.parametrize("name", UNARY.split())
def test_unary_operators(name, device):
    rng = np.random.default_rng(0)
    for shape in ([], [2, 0], [3, 20]):
        check(device, name, [normal(rng, *shape) * 3 if shape else np.float32(0.5)])


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_functions_are_exact(dtype, device):
    rng = np.random.default_rng(1)
    x = random_array(rng, [50], dtype)
    low, high = np.sort(x)[[10, 40]]
    assert_same(ours(device, "Abs", [x]), [np.abs(x)])
    assert_same(ours(device, "Sign", [x]), [np.sign(x)])
    assert_same(ours(device, "BitwiseNot", [x]), [~x])
    assert_same(ours(device, "Where", [x > low, x, high], stored=[2]), [np.where(x > low, x, high)])
    for stored in ([], [1, 2]):
        assert_same(ours(device, "Clip", [x, low, high], stored=stored), [np.clip(x, low, high)])
    if dtype in SIGNED:
        assert_same(ours(device, "Relu", [x]), [np.maximum(x, 0)])


@pytest.mark.parametrize("dtype", INTEGERS)
@pytest.mark.parametrize("direction", ["LEFT", "RIGHT"])
def test_bit_shift_by_any_distance(dtype, direction, device):
    distances = np.arange(-2, 70).astype(dtype)
    x = random_array(np.random.default_rng(2), [6, 1], dtype)
    check(device, "BitShift", [x, distances], reference, opset=28, direction=direction)


@pytest.mark.parametrize("exponent_type", [np.int64, np.uint8, np.float32])
def test_integer_powers_are_exact(exponent_type, device):
    bases, exponents = int64([3, -3, 7, -1, -1, 0, 2]), int64([39, 21, 0, 201, 200, 100, 62])
    assert_same(ours(device, "Pow", [bases, exponents.astype(exponent_type)]), [bases**exponents])


def test_negative_integer_powers_truncate(device):
    assert_same(ours(device, "Pow", [int64([2, 1, -1]), int64(-3)], stored=[1]), [int64([0, 1, -1])])


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.int64])
@pytest.mark.parametrize("bias", [0.0, 1.5, 4.5, -2.25])
def test_shrink_of_integers_truncates(dtype, bias, device):
    x = np.arange(5 if dtype is np.uint8 else -9, 9).astype(dtype)
    check(device, "Shrink", [x], bias=bias, lambd=1.5)


def test_division_of_a_number_is_correctly_rounded(device):
    divisors = np.arange(1, 200, dtype=np.float32)
    assert_same(ours(device, "Div", [np.float32(41), divisors], stored=[0]), [41 / divisors], rtol=0, atol=0)
    assert_same(ours(device, "Div", [divisors, np.float32(41)], stored=[1]), [divisors / 41], rtol=0, atol=0)


@pytest.mark.parametrize("slope", [[], [1], [4], [3, 1, 1], [1, 3, 1, 1], [3, 1], [2, 3, 3, 4], [2, 1, 1, 1]])
def test_prelu_slope_is_aligned_with_the_last_axes(slope, device):
    rng = np.random.default_rng(3)
    check(device, "PRelu", [normal(rng, 2, 3, 3, 4), random_array(rng, slope)], stored=[1])


def test_clip_with_crossed_bounds_gives_the_upper_one(device):
    x = np.float32([-5, 0, 5])
    for stored in ([], [1], [1, 2]):
        assert_same(ours(device, "Clip", [x, np.float32(2), np.float32(1)], stored=stored), [np.ones_like(x)])


def test_clip_attributes_beyond_float16(device):
    x = np.float16([-5, 0, 5])
    assert_same(ours(device, "Clip", [x], opset=7, min=0.0, max=3.4e38), [np.float16([0, 0, 5])])


@pytest.mark.parametrize("seed", range(24))
def test_softmax_family(seed, device):
    rng = np.random.default_rng(seed)
    x = normal(rng, *random_shape(rng, 1, 6)).round()
    name, opset, axis = (
        pick(rng, "Softmax", "LogSoftmax", "Hardmax"),
        pick(rng, 11, 13),
        int(rng.integers(-x.ndim, x.ndim)),
    )
    expected = [x] if x.size == 0 else onnxruntime(name, [x], opset=opset, axis=axis)
    assert_same(ours(device, name, [x], opset=opset, axis=axis), expected)


def test_softplus_is_exact_in_float64(device):
    x = np.linspace(-50, 50, 41)
    assert_same(ours(device, "Softplus", [x]), [np.logaddexp(x, 0)], rtol=1e-14, atol=0)


@pytest.mark.parametrize("stored", [[], [1]])
def test_an_omitted_bound_clips_infinity(stored, device):
    check(device, "Clip", [np.float32([-np.inf, np.inf, np.nan]), np.float32(0)], stored=stored)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_lowest_integer_divided_by_minus_one_wraps(dtype):
    inputs = [np.array([np.iinfo(dtype).min, 7], dtype), dtype(-1)]
    assert_same(ours("cpu", "Div", inputs), [-inputs[0]])
    assert_same(ours("cpu", "Mod", inputs, fmod=1), [np.zeros(2, dtype)])
