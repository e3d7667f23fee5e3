"""MoE and QMoE against onnxruntime, and against a formula where onnxruntime's CPU has no kernel or no gradient."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import onnx_mps
from tests.support.contrib_checks import DOMAIN, OLD_RUNTIME, codes, floats, maybe, pick, scales, tensors_of
from tests.support.devices import presenting_if_virtual
from tests.support.graphs import assert_matches_onnxruntime, assert_same, node_model, run_onnxruntime

pytestmark = pytest.mark.skipif(OLD_RUNTIME, reason="this onnxruntime lacks some forms of the operators")

EXPERTS, WIDTH, INNER = 5, 32, 48
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}


def float_inputs(rng, tokens, gated=True, experts=EXPERTS, width=WIDTH):
    first = 2 * INNER if gated else INNER
    inputs = [floats(rng, 1, tokens, width), floats(rng, tokens, experts)]
    inputs += [floats(rng, experts, first, width) / 6, floats(rng, experts, first)]
    return [*inputs, floats(rng, experts, width, INNER) / 6, floats(rng, experts, width)]


def quantized_inputs(rng, tokens, bits=4, block=16, with_zeros=False, gated=True):
    inputs, zeros = [floats(rng, 1, tokens, WIDTH), floats(rng, tokens, EXPERTS)], []
    for features, columns in (2 * INNER if gated else INNER, WIDTH), (WIDTH, INNER):
        shape = (features, -(-columns // block)) if block else (features,)
        inputs += [codes(rng, np.uint8, EXPERTS, features, columns * bits // 8)]
        inputs += [scales(rng, 2.0**-bits / 2, EXPERTS, *shape), floats(rng, EXPERTS, features)]
        zeros += [codes(rng, np.uint8, EXPERTS, *shape[:-1], -(-shape[-1] * bits // 8)) if with_zeros else None]
    return [*inputs, None, None, None, *zeros]


def model_of(op, inputs, **attributes):
    return node_model(op, inputs, stored=range(2, 14), domain=DOMAIN, **attributes)


def example(op, tokens):
    rng = np.random.default_rng(0)
    if op == "MoE":
        return model_of(op, float_inputs(rng, tokens), **GPT_OSS)
    return model_of(op, quantized_inputs(rng, tokens), **GPT_OSS, block_size=16)


def any_activation(rng):
    plain = ({"activation_type": name, "k": int(rng.integers(1, 4))} for name in ("relu", "gelu", "silu", "identity"))
    return pick(rng, SWIGLU, GPT_OSS, *plain) | {"normalize_routing_weights": int(rng.integers(2))}


@pytest.mark.parametrize("seed", range(12))
def test_moe_agrees_with_onnxruntime(device, seed):
    rng = np.random.default_rng(seed)
    attributes = any_activation(rng)
    inputs = float_inputs(rng, pick(rng, 1, 2, 30), "swiglu_fusion" in attributes, width=pick(rng, WIDTH, 7))
    inputs[1], inputs[3] = pick(rng, inputs[1], inputs[1].round()), maybe(rng, inputs[3])  # rounded scores tie
    if rng.random() < 0.3:  # as older files declare the same memory
        inputs[2], inputs[4] = (weights.reshape(weights.swapaxes(1, 2).shape) for weights in inputs[2:5:2])
    assert_matches_onnxruntime(*model_of("MoE", inputs, **attributes), device, atol=1e-4)


@pytest.mark.parametrize("tokens", [2, 50])
@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(("bits", "block"), [(4, 16), (4, 0), (8, 0), (2, 16)])
def test_qmoe_agrees_with_onnxruntime(device, bits, block, with_zeros, tokens):
    rng = np.random.default_rng([bits, block, with_zeros, tokens])
    attributes = any_activation(rng) | {"expert_weight_bits": bits} | ({"block_size": block} if block else {})
    inputs = quantized_inputs(rng, tokens, bits, block, with_zeros, "swiglu_fusion" in attributes)
    inputs += [None, maybe(rng, scales(rng, 1, tokens, EXPERTS))]
    assert_matches_onnxruntime(*model_of("QMoE", inputs, **attributes), device, atol=1e-4)


def as_gpt_oss(hidden):
    gate, up = hidden[..., ::2].clamp(max=0.7), hidden[..., 1::2].clamp(-0.7, 0.7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def formula(x, scores, fc1, fc1_bias, fc2, fc2_bias, activation=as_gpt_oss):
    """Every expert on every token, of which the best two count."""
    results = torch.einsum("tek,enk->ten", activation(torch.einsum("btk,enk->ten", x, fc1) + fc1_bias), fc2) + fc2_bias
    shares = scores.masked_fill(scores < scores.topk(2).values[:, -1:], -torch.inf).softmax(1)
    return (results * shares[..., None]).sum(1)[None]


def dequantized(packed, steps, bits=4):
    levels = np.stack([packed & 15, packed >> 4], -1) if bits == 4 else packed
    blocks = levels.reshape(*steps.shape, -1).astype(np.float32) - 2 ** (bits - 1)
    return (blocks * steps[..., None]).reshape(*packed.shape[:2], -1)


@pytest.mark.parametrize("tokens", [1, 12])
@pytest.mark.parametrize("bits", [None, 4, 8])
def test_gradients_agree_with_the_formula(device, bits, tokens):
    """onnxruntime rounds the activations of 8-bit blocks, so this is also their only exact reference."""
    rng, attributes = np.random.default_rng(1), GPT_OSS | {"normalize_routing_weights": 1}
    if bits:
        given = quantized_inputs(rng, tokens, bits)
        model, feeds = model_of("QMoE", given, **attributes, block_size=16, expert_weight_bits=bits)
        given = [*given[:2], dequantized(*given[2:4], bits), given[4], dequantized(*given[5:7], bits), given[7]]
    else:
        model, feeds = model_of("MoE", given := float_inputs(rng, tokens), **attributes)
    leaves = [torch.from_numpy(array).requires_grad_() for array in given]
    expected = torch.autograd.grad(formula(*leaves).square().sum(), leaves)
    module, inputs = onnx_mps.load(model).to(device), [x.requires_grad_() for x in tensors_of(feeds, device)]
    found = torch.autograd.grad(module(*inputs).square().sum(), [*inputs, *module.parameters()])
    trained = [expected[i] for i in ((0, 1, 3, 5) if bits else range(6))]
    torch.testing.assert_close([gradient.cpu() for gradient in found], trained, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize(("kind", "fusion"), [("swiglu", 2), ("swiglu", 0), ("silu", 0)])
def test_every_way_to_store_a_gate_gives_the_same(device, kind, fusion):
    inputs = float_inputs(np.random.default_rng(2), 9)
    expected = run_onnxruntime(*model_of("MoE", inputs, **SWIGLU))
    (gate, up), (gate_bias, up_bias) = ((both[:, ::2], both[:, 1::2]) for both in inputs[2:4])
    if fusion:
        inputs[2:4] = np.concatenate([gate, up], 1), np.concatenate([gate_bias, up_bias], 1)
    else:
        inputs = [*inputs[:2], gate, gate_bias, *inputs[4:], up, up_bias]
    model, feeds = model_of("MoE", inputs, activation_type=kind, swiglu_fusion=fusion, k=2)
    assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), expected, atol=1e-4)


def limited_afterwards(hidden):
    gate, up = hidden[..., ::2], hidden[..., 1::2]
    return (gate * (1.702 * gate).sigmoid()).clamp(max=0.7) * (up.clamp(-0.7, 0.7) + 1)


GEGLU, tanh_gelu = GPT_OSS | {"activation_type": "geglu"}, partial(F.gelu, approximate="tanh")


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
@pytest.mark.parametrize(
    ("attributes", "activation"),
    [
        ({"activation_type": "relu2", "k": 2}, lambda x: x.relu() ** 2),
        (GEGLU, lambda x: tanh_gelu(x[..., ::2]) * x[..., 1::2]),  # which has no alpha, beta or limit
        (GEGLU | {"swiglu_fusion": 2}, lambda x: tanh_gelu(x[..., :INNER]) * x[..., INNER:]),
        (GPT_OSS | {"swiglu_limit_after_activation": 1}, limited_afterwards),
    ],
)
def test_activations_without_a_cpu_kernel_follow_the_schemas_formula(device, op, attributes, activation):
    rng, gated = np.random.default_rng(3), "swiglu_fusion" in attributes
    given = float_inputs(rng, 3, gated) if op == "MoE" else quantized_inputs(rng, 3, gated=gated)
    blocks = {"block_size": 16} if op == "QMoE" else {}
    model, feeds = model_of(op, given, **attributes, **blocks, normalize_routing_weights=1)
    if op == "QMoE":
        given = [*given[:2], dequantized(*given[2:4]), given[4], dequantized(*given[5:7]), given[7]]
    leaves, inputs = [torch.from_numpy(x).requires_grad_() for x in given], tensors_of(feeds, device)
    expected, found = (
        formula(*leaves, activation),
        onnx_mps.load(model).to(device)(inputs[0].requires_grad_(), inputs[1]),
    )
    gradients = (torch.autograd.grad(y.sum(), x)[0].cpu() for y, x in ((found, inputs[0]), (expected, leaves[0])))
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
@pytest.mark.parametrize(
    ("version", "tokens", "waits"), [("2.16", 1, 0), ("2.16", 50, 0), ("2.14", 1, 0), ("2.14", 50, 1)]
)
def test_a_layer_waits_once_at_most(counts, op, version, tokens, waits):
    if torch.__version__ < version:
        pytest.skip("this torch is older")
    model, feeds = example(op, tokens)
    with presenting_if_virtual(torch=version):
        module, inputs = onnx_mps.load(model).to("mps"), tensors_of(feeds, "mps")
        for _ in range(2):  # the first probes the shaders
            counts.clear()
            with torch.set_grad_enabled(tokens > 1):
                y = module(inputs[0].requires_grad_(), inputs[1])
            if tokens > 1:
                y.sum().backward()
        if counts:
            assert (sum(counts.waits.values()), counts.uploads) == (waits, {})
    assert_same([y.detach().cpu().numpy()], run_onnxruntime(model, feeds), atol=1e-4)


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
@pytest.mark.parametrize("tokens", [1, 50])
def test_half_precision_and_autocast(device, op, tokens):
    """The router's scores are exact in float16, so that the same experts are chosen."""
    model, feeds = example(op, tokens)
    x, scores = tensors_of(feeds, device)
    module, scores = onnx_mps.load(model).to(device), scores.half().float()
    with torch.no_grad():
        expected = module(x, scores)
        with torch.autocast(x.device.type, torch.float16):
            mixed = module(x, scores)
        results = mixed, module.half()(x.half(), scores.half())
    assert all(F.mse_loss(y.float(), expected).sqrt() < 1e-2 * expected.std() for y in results)


@pytest.mark.parametrize("op", ["MoE", "QMoE"])
def test_a_tuned_layer_is_saved(tmp_path, op):
    model, feeds = example(op, 6)
    module = onnx_mps.load(model)
    module(*tensors_of(feeds, "cpu")).sum().backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    saved = run_onnxruntime(onnx_mps.save_onnx(module, tmp_path / "tuned.onnx"), feeds)
    assert_same(module.run_numpy(feeds), saved, atol=1e-4)
    assert not np.allclose(saved[0], run_onnxruntime(model, feeds)[0], atol=1e-3)


def test_dequantised_experts_train_and_are_saved(tmp_path):
    model, feeds = model_of("QMoE", quantized_inputs(np.random.default_rng(0), 6, 4, 0, True), **GPT_OSS)
    module, expected = onnx_mps.load(model, dequantize=True), run_onnxruntime(model, feeds)
    assert [weight.ndim for weight in module.parameters()].count(3) == 2
    assert_same(module.run_numpy(feeds), expected, atol=1e-4)
    assert_same(run_onnxruntime(onnx_mps.save_onnx(module, tmp_path / "float.onnx"), feeds), expected, atol=1e-4)


def test_a_layer_too_large_to_dequantise_at_once(accelerator, monkeypatch):
    monkeypatch.setattr("onnx_mps.ops.helpers.experts.MOST_DEQUANTIZED", 0)
    assert_matches_onnxruntime(*example("QMoE", 50), accelerator, atol=1e-4)


@pytest.mark.parametrize("attribute", [{"use_sparse_mixer": 1}, {"weights_prepacked": 1}, {"quant_type": "fp4"}])
def test_forms_for_cuda_alone_are_refused(attribute):
    model, _ = model_of("QMoE", quantized_inputs(np.random.default_rng(0), 2), **SWIGLU, **attribute)
    with pytest.raises(onnx_mps.UnsupportedError, match=next(iter(attribute))):
        onnx_mps.load(model)


def test_weights_rearranged_for_cuda_are_refused():
    inputs = quantized_inputs(np.random.default_rng(0), 2)
    inputs[2], inputs[5] = inputs[2].reshape(EXPERTS, WIDTH, -1), inputs[5].reshape(EXPERTS, INNER, -1)
    model, feeds = model_of("QMoE", inputs, **SWIGLU, block_size=16)
    with pytest.raises(onnx_mps.OnnxMpsError, match="rearranged for CUDA"):
        onnx_mps.load(model).run_numpy(feeds)
