import numpy as np
import pytest
import torch

import onnx_mps
from tests.support.formulas import assert_equivalent, assert_same_gradients, gradients, model_of, operators, random

LOWEST = float(np.finfo(np.float32).min)
QKV = {"q": random(2, 4, 5, 8), "k": random(2, 4, 6, 8), "v": random(2, 4, 6, 8, seed=1)}
SEEN = np.arange(6) <= np.arange(5)[:, None] + np.array([0, 1]).reshape(2, 1, 1, 1)
BLIND = SEEN & (np.arange(5) != 1)[:, None]
PRODUCT = "kt = Transpose<perm=[0,1,3,2]>(k); s = MatMul(q, kt)"
WEIGH = "y = MatMul(Softmax(z), v)"
GUARDED = "p = Softmax(z); y = MatMul(Where(IsNaN(p), 0, p), v)"
ROOT = "r = Sqrt(Div(1, Sqrt(Cast<to=1>(Slice(Shape(q), [-1], [4])))))"
SQUARE = "e = Concat<axis=0>(Slice(Shape(q), [2], [3]), Slice(Shape(k), [2], [3]))"


def is_fused(model):
    found = operators(model)
    return "FusedAttention" in found and "Softmax" not in found


@pytest.mark.parametrize(
    "logits",
    [
        "z = Div(s, 2.5)",
        "z = Add(Mul(0.3, s), bias)",
        "z = Sub(Add(bias, Add(Mul(s, 0.3), 0)), Abs(bias))",
        "z = MatMul(Mul(q, 0.5), Mul(kt, 0.5))",
        "z = MatMul(q, Transpose<perm=[0,1,3,2]>(Div(k, 3)))",
        f"{ROOT}; z = MatMul(Mul(q, r), Mul(kt, r))",
        "z = Where(seen, s, -inf)",
        "z = Where(Not(seen), -1e9, Mul(s, 0.3))",
        f"z = Add(Where(seen, s, {LOWEST}), bias)",
        f"z = Max(Add(s, Where(seen, 0, -inf)), {LOWEST})",
    ],
)
def test_spellings(logits, device):
    feeds = QKV | {"bias": random(4, 5, 6), "seen": SEEN}
    model = model_of(f"{PRODUCT}; {logits}; {WEIGH}", feeds)
    left = set(operators(model))
    assert "FusedAttention" in left and left.isdisjoint(["Softmax", "MatMul", "Sqrt"])
    assert "FusedAttention" not in operators(model, optimize=False)
    assert_equivalent(model, feeds, device)
    assert_same_gradients(model, feeds, device)


@pytest.mark.parametrize(
    "text",
    [
        "y = MatMul(Softmax<axis=2>(s), v)",
        f"z = Mul(s, -0.5); {WEIGH}",
        f"z = Mul(Add(s, bias), 0.5); {WEIGH}",
        f"z = Mul(s, bias); {WEIGH}",
        f"z = Div(2, Add(Abs(s), 1)); {WEIGH}",
        f"z = Sub(bias, s); {WEIGH}",
        f"z = Where(seen, s, -5); {WEIGH}",
        f"z = Add(Where(seen, s, -1e9), Mul(bias, 1e9)); {WEIGH}",
        "p = Softmax(s); y = MatMul(Where(IsNaN(p), 1, p), v)",
        "y = MatMul(Cast<to=1>(Cast<to=10>(Softmax(s))), v)",
        f"z = Add(s, bias); {WEIGH.replace('y =', 'o =')}; y = Add(o, ReduceMax(s))",
        "p = Softmax(s); y = Add(MatMul(p, v), ReduceMax(p))",
    ],
)
def test_near_misses_stay(text):
    feeds = QKV | {"bias": random(4, 5, 6), "seen": SEEN}
    model = model_of(f"{PRODUCT}; {text}", feeds)
    assert "FusedAttention" not in operators(model)
    assert_equivalent(model, feeds, "cpu", atol=2e-3)


@pytest.mark.parametrize(
    "text",
    [
        "y = MatMul(Cast<to=10>(Softmax(Cast<to=1>(Add(s, bias)))), v)",
        "y = MatMul(Softmax(Add(Cast<to=1>(Mul(s, 0.5)), Cast<to=1>(bias))), Cast<to=1>(v))",
    ],
)
def test_float32_steps_in_a_half_precision_file(text, device):
    feeds = {name: x.astype(np.float16) for name, x in (QKV | {"bias": random(4, 5, 6)}).items()}
    model = model_of(f"{PRODUCT}; {text}", feeds)
    assert is_fused(model)
    assert_equivalent(model, feeds, device, rtol=0, atol=1e-2)


def test_a_mask_of_unknown_rank(device):
    feeds = QKV | {"bias": random(1, 5, 6)}
    model = model_of(
        f"{PRODUCT}; z = Add(s, Squeeze(bias)); {GUARDED.replace(', 0,', ', zero,')}", feeds, {"zero": np.float32([0])}
    )
    assert is_fused(model)
    assert_equivalent(model, feeds, device)


def test_returned_probabilities_stay():
    model = model_of(f"{PRODUCT}; p = Softmax(s); y = MatMul(p, v)", QKV, outputs=("y", "p"))
    assert not is_fused(model)
    assert_equivalent(model, QKV, "cpu")


def test_old_softmax_over_several_axes_stays():
    model = model_of(f"{PRODUCT}; y = MatMul(Softmax(s), v)", QKV, opset=11)
    assert not is_fused(model)
    assert_equivalent(model, QKV, "cpu")


def test_a_learned_scale_gets_its_gradient(device):
    text = f"{PRODUCT}; z = MatMul(Mul(q, scale_weight), kt); {WEIGH}"
    model = model_of(text, QKV, {"scale_weight": np.float32([0.3])})
    assert is_fused(model) and "scale_weight" in gradients(model, QKV, device)
    assert_same_gradients(model, QKV, device)


@pytest.mark.parametrize("ending", [WEIGH, GUARDED])
@pytest.mark.parametrize("penalty", [-np.inf, LOWEST, -1e30, -1e9])
@pytest.mark.parametrize("masking", ["Add(s, Where(seen, 0, {}))", "Where(seen, s, {})", "Add(s, mask)"])
def test_a_fully_masked_row(masking, penalty, ending, device):
    """It is NaN under -inf, zero behind the guard, and the mean of the values under a finite penalty."""
    feeds = QKV | {"seen": BLIND, "mask": np.where(BLIND, 0, penalty).astype(np.float32)}
    model = model_of(f"{PRODUCT}; z = {masking.format(penalty)}; {ending}", feeds)
    assert is_fused(model)
    assert_equivalent(model, feeds, device)


@pytest.mark.parametrize("penalty", [-1e9, -1e30])
def test_a_fully_masked_row_in_float64(penalty, device):
    feeds = {name: x.astype(np.float64) for name, x in (QKV | {"mask": np.where(BLIND, 0, penalty)}).items()}
    assert_equivalent(model_of(f"{PRODUCT}; z = Add(s, mask); {WEIGH}", feeds), feeds, device)


def test_the_attention_operator_under_a_fully_masked_row(device):
    feeds = QKV | {"mask": np.where(BLIND, 0, LOWEST).astype(np.float32)}
    (y,) = onnx_mps.load(model_of("y = Attention(q, k, v, mask)", feeds, opset=23)).to(device).run_numpy(feeds)
    np.testing.assert_allclose(y[:, :, 1], QKV["v"].mean(2), atol=1e-5)


def test_gradients_through_a_fully_masked_row(device):
    feeds = QKV | {"seen": BLIND}
    assert_same_gradients(model_of(f"{PRODUCT}; z = Where(seen, s, {LOWEST}); {WEIGH}", feeds), feeds, device)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_keeps_a_fully_masked_row(dtype, autocast, device):
    feeds = QKV | {"seen": BLIND}
    module = onnx_mps.load(model_of(f"{PRODUCT}; z = Add(s, Where(seen, 0, {LOWEST})); {WEIGH}", feeds)).to(device)
    expected = module(**feeds)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=autocast):
        result = (module if autocast else module.to(dtype))(**feeds)
    torch.testing.assert_close(result.float().cpu(), expected.cpu(), rtol=0, atol=10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("q", "k", "v", "mask"),
    [
        ((1, 4, 5, 8), (1, 4, 6, 8), (1, 4, 6, 8), (3, 1, 5, 6)),
        ((2, 1, 1, 8), (2, 1, 6, 8), (2, 1, 6, 3), (4, 5, 6)),
        ((2, 4, 5, 8), (2, 4, 1, 8), (2, 4, 6, 8), (6,)),
        ((2, 4, 5, 8), (2, 4, 6, 8), (2, 4, 6, 8), (3, 1, 1, 5, 1)),
        ((2, 4, 5, 8), (2, 1, 6, 8), (6, 8), ()),
        ((3, 5, 8), (3, 6, 8), (3, 6, 8), (3, 1, 6)),
        ((5, 8), (6, 8), (2, 6, 8), (5, 6)),
        ((2, 3, 2, 5, 8), (2, 3, 1, 6, 8), (2, 3, 1, 6, 8), (3, 1, 1, 6)),
        ((2, 4, 0, 8), (2, 4, 6, 8), (2, 4, 6, 8), (0, 6)),
    ],
)
def test_operands_broadcast(q, k, v, mask, device):
    feeds = {"q": random(*q), "k": random(*k), "v": random(*v, seed=1), "mask": random(*mask)}
    swap = [*range(len(k) - 2), len(k) - 1, len(k) - 2]
    model = model_of(f"z = Add(MatMul(q, Transpose<perm={swap}>(k)), mask); {WEIGH}", feeds)
    assert is_fused(model)
    assert_equivalent(model, feeds, device)


@pytest.mark.parametrize(
    ("mask", "causal"),
    [
        ("Where(Equal(Trilu<upper=0>(Expand(1, e)), 0), -inf, 0)", True),
        ("Trilu(Expand(-inf, e), Squeeze([1]))", True),
        ("Trilu(Expand(-inf, e), Squeeze([2]))", False),
        ("Where(Equal(Trilu<upper=0>(Expand(1, e)), 0), -3, 0)", False),
        ("Where(Equal(Trilu(Expand(1, e)), 0), -inf, 0)", False),
    ],
)
def test_causal_masks(mask, causal, device):
    model = model_of(f"{PRODUCT}; {SQUARE}; z = Add(s, {mask}); {WEIGH}", QKV)
    assert is_fused(model) and ("Trilu" not in operators(model)) == causal
    assert_equivalent(model, QKV, device)


@pytest.mark.parametrize(("axis", "repeats", "grouped"), [(2, "[1, 1, 2, 1, 1]", True), (1, "[1, 2, 1, 1, 1]", False)])
def test_grouped_heads(axis, repeats, grouped, device):
    feeds = {"q": QKV["q"], "keys": random(2, 6, 16), "values": random(2, 6, 16, seed=1)}
    lines = [
        f"{name}2 = Transpose<perm=[0,2,1,3]>(Reshape({source}, [0, 0, 2, 8]))\n"
        f"{name}4 = Concat<axis=0>(Shape<end=1>({source}), [4], Shape<start=1,end=2>({source}), [8])\n"
        f"{name} = Reshape(Expand(Unsqueeze({name}2, [{axis}]), {repeats}), {name}4)"
        for name, source in (("k", "keys"), ("v", "values"))
    ]
    model = model_of("\n".join([*lines, PRODUCT, "y = MatMul(Softmax(s), v)"]), feeds)
    assert is_fused(model) and ("Expand" not in operators(model)) == grouped
    assert_equivalent(model, feeds, device)
    assert_same_gradients(model, feeds, device)


def test_keras_einsums(device):
    feeds = {name: x.transpose(0, 2, 1, 3).copy() for name, x in QKV.items()}
    text = 's = Einsum<equation="aecd,abcd:acbe">(k, Mul(q, 0.3)); y = Einsum<equation="acbe,aecd:abcd">(Softmax(s), v)'
    model = model_of(text, feeds)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        attribute.s = attribute.s.replace(b":", b"->")
    assert is_fused(model)
    assert_equivalent(model, feeds, device)
