import numpy as np
import pytest

from tests.support.formulas import assert_equivalent, assert_same_gradients, model_of, operators, random

X = {"x": random(2, 4, 5, 6) * 3}
ERF = "Add(Erf(Div(x, 1.4142135)), 1)"
TANH = "Add(Tanh(Mul(Add(x, Mul(Pow(x, 3), 0.044715)), 0.7978845608)), 1)"
RELU6 = "Clip(Add(x, 3), 0, 6)"
KERNEL = {"kernel": random(3, 4, 3, 3)}
ROTARY = "h = Reshape(x, [0, 0, 0, 6]); r = Concat<axis=-1>(Neg(Slice(h, [{0}], [6], [3])), Slice(h, [0], [{0}], [3]))"
SIZE = "Shape<start={0},end={1}>(x)"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        (f"y = Mul(Mul(x, {ERF}), 0.5)", ["Gelu"]),
        (f"y = Mul(Mul(0.5, x), {ERF})", ["Gelu"]),
        ("y = Mul(x, Mul(0.5, Add(1, Erf(Mul(x, 0.70710678)))))", ["Gelu"]),
        (f"y = Mul(Mul(x, 0.5), {TANH})", ["Gelu"]),
        (f"y = Mul(x, Mul({TANH.replace('Pow(x, 3)', 'Mul(x, Mul(x, x))')}, 0.5))", ["Gelu"]),
        ("y = Mul(Mul(x, 0.5), Add(Tanh(Mul(Mul(x, 0.7978845608), Add(Mul(Mul(x, 0.044715), x), 1))), 1))", ["Gelu"]),
        ("y = Mul(Sigmoid(x), x)", ["Swish"]),
        ("y = Mul(x, Tanh(Softplus(x)))", ["Mish"]),
        (f"y = Div(Mul(x, {RELU6}), 6)", ["HardSwish"]),
        (f"y = Mul(x, Div({RELU6}, 6))", ["HardSwish"]),
        ("y = Mul(x, HardSigmoid<alpha=0.16666667>(x))", ["HardSwish"]),
        ("y = Conv<pads=[1,0,1,0]>(Pad(x, [0, 0, 1, 2, 0, 0, 1, 2]), kernel)", ["Conv"]),
        ("y = Relu(Transpose<perm=[0,3,1,2]>(Transpose<perm=[0,2,3,1]>(x)))", ["Relu"]),
        ("y = Transpose<perm=[0,3,1,2]>(Transpose(x))", ["Transpose"]),
        ("y = Relu(Expand(Reshape(Div(Mul(x, 1), 1), Shape(x)), [1, 1]))", ["Relu"]),
        ("y = Reshape(Flatten(x), [6, -1])", ["Reshape"]),
        ("y = Add(Sin(x), Sin(x))", ["Sin", "Add"]),
        ("s = Sub(x, ReduceMax(x, [1])); y = Sub(s, Log(ReduceSum(Exp(s), [1])))", ["LogSoftmax"]),
    ],
)
def test_rewrites(text, left, device):
    model = model_of(text, X, KERNEL)
    assert operators(model) == left
    assert_equivalent(model, X, device)
    assert_same_gradients(model, X, device)


@pytest.mark.parametrize(
    "text",
    [
        f"y = Mul(Mul(x, {ERF.replace('1.4142135', '1.414')}), 0.5)",
        f"y = Mul(Mul(Neg(x), {ERF}), 0.5)",
        f"y = Mul(Mul(x, {ERF}), 0.5001)",
        f"y = Mul(Mul(x, {ERF}), half_weight)",
        f"y = Mul(Mul(x, {ERF}), rank_five)",
        f"y = Mul(Mul(x, 0.5), {TANH.replace('0.044715', '0.0447')})",
        "y = Mul(x, Sigmoid(Mul(x, 1.702)))",
        f"y = Div(Mul(x, {RELU6.replace('6', '5')}), 6)",
        "y = Mul(x, HardSigmoid(x))",
        "y = Conv(Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], 2), kernel)",
        'y = Conv(Pad<mode="edge">(x, [0, 0, 1, 1, 0, 0, 1, 1]), kernel)',
        "y = Conv(Pad(x, [1, 0, 1, 1, 0, 0, 1, 1]), kernel)",
        "y = Conv(Pad(x, [0, 0, -1, 1, 0, 0, 1, 1]), kernel)",
        'y = Conv<auto_pad="SAME_UPPER">(Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), kernel)',
        "y = Div(1, x)",
        "y = Cast<to=1>(Cast<to=6>(x))",
        "y = Reshape(Flatten<axis=2>(x), [0, -1])",
        "s = Sub(x, ReduceMax(x, [1])); y = Sub(s, Log(ReduceSum(Exp(s), [2])))",
    ],
)
def test_near_misses_stay(text):
    stored = KERNEL | {"half_weight": np.float32([0.5]), "rank_five": np.full([1] * 5, 0.5, np.float32)}
    model = model_of(text, X, stored)
    assert operators(model) == operators(model, optimize=False)
    assert_equivalent(model, X, "cpu")


def test_the_gate_of_an_activation_can_be_returned(device):
    assert_equivalent(model_of("g = Sigmoid(x); y = Mul(x, g)", X, outputs=("y", "g")), X, device)


@pytest.mark.parametrize(("split", "sines", "fused"), [(3, 6, True), (2, 6, False), (3, 1, False)])
def test_rotary_embedding(split, sines, fused, device):
    feeds = X | {"angles": random(5, sines)}
    text = f"{ROTARY.format(split)}; a = Reshape(angles, [0, {sines}]); y = Add(Mul(h, Cos(a)), Mul(r, Sin(a)))"
    model = model_of(text, feeds)
    assert ("Neg" not in operators(model)) == fused
    assert_equivalent(model, feeds, device)
    assert_same_gradients(model, feeds, device)


@pytest.mark.parametrize(("order", "copies"), [((0, 1, 1, 2), False), ((1, 2, 0, 1), True)])
def test_transpose_at_rank_three(order, copies, device):
    rows, columns = SIZE.format(2, 3), SIZE.format(3, 4)
    restored = f"{SIZE.format(*order[:2])}, {SIZE.format(*order[2:])}, {columns}, {rows}"
    flat = f"Reshape(x, Concat<axis=0>([-1], {rows}, {columns}))"
    model = model_of(f"y = Reshape(Transpose<perm=[0,2,1]>({flat}), Concat<axis=0>({restored}))", X)
    assert ("Reshape" in operators(model)) == copies
    assert_equivalent(model, X, device)


def test_a_mask_made_from_each_layers_sizes_is_made_once():
    ones = "Trilu(Expand(2, Shape<start=2>({})))"
    model = model_of(f"h = Sin(Add(x, {ones.format('x')})); y = Add(h, {ones.format('h')})", X)
    assert operators(model).count("Trilu") == 1
    assert_equivalent(model, X, "cpu")


def test_bias_joins_a_block_quantized_product(device):
    feeds = {"x": random(3, 32)}
    codes = np.random.default_rng(0).integers(0, 256, (4, 1, 16), np.uint8)
    stored = {"codes": codes, "scales": random(4), "bias": random(4, seed=1)}
    text = "y = Add(bias, com.microsoft.MatMulNBits<K=32,N=4,bits=4,block_size=32>(x, codes, scales))"
    model = model_of(text, feeds, stored)
    assert operators(model) == ["QuantizedLinear"]
    assert_equivalent(model, feeds, device, atol=1e-4)
