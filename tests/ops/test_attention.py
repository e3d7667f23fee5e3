import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnx_mps.mps.workarounds.attention import attention
from onnx_mps.ops.standard.linear_attention import linear_attention
from tests.support.graphs import assert_same
from tests.support.layer_checks import (
    assert_trains_like_cpu,
    check,
    ints,
    normal,
    onnxruntime,
    ours,
    pick,
    random_tensors,
    reference,
    result_and_gradients,
)


def random_attention(rng):
    (queries, keys), kv_heads, past = ints(rng, 1, 5, 2), pick(rng, 1, 2), pick(rng, None, None, 0, 3)
    q_heads, v_size = kv_heads * pick(rng, 1, 2), pick(rng, 4, 6)
    operands = [normal(rng, 2, *s) for s in ((q_heads, queries, 4), (kv_heads, keys, 4), (kv_heads, keys, v_size))]
    attributes = {"is_causal": pick(rng, 0, 1), "scale": pick(rng, None, 0.3), "outputs": pick(rng, 1, 3, 4)}
    if pick(rng, False, True):
        operands = [x.transpose(0, 2, 1, 3).reshape(2, x.shape[2], -1) for x in operands]
        attributes |= {"q_num_heads": q_heads, "kv_num_heads": kv_heads}
    width = max(keys + (past or 0) - pick(rng, 0, 0, 1), 1)
    mask = normal(rng, *pick(rng, (), (q_heads,), (2, 1)), queries, width)
    operands.append(pick(rng, None, mask, mask > 0, np.where(mask > 0, mask, -np.inf)))
    if past is None:
        operands += [None, None, pick(rng, None, rng.integers(0, keys + 1, 2))]
    else:
        operands += [normal(rng, 2, kv_heads, past, size) for size in (4, v_size)]
    attributes |= pick(rng, {}, {"left_window_size": pick(rng, -1, 0, 2), "right_window_size": pick(rng, -1, 0, 1)})
    attributes |= pick(rng, {}, {}, {"qk_matmul_output_mode": pick(rng, 1, 2, 3), "softcap": pick(rng, 0.0, 1.5)})
    return operands, attributes


@pytest.mark.parametrize("seed", range(6))
def test_attention_matches_the_reference(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(12):
        operands, attributes = random_attention(rng)
        check(device, "Attention", operands, reference, opset=25, **attributes)


def test_the_raw_scores_come_before_the_soft_cap(device):
    """So says the specification; onnx's reference caps them."""
    q, k, v = (t.numpy() for t in random_tensors(*[(1, 2, 3, 4)] * 3))
    result = ours(device, "Attention", [q, k, v], opset=23, outputs=4, softcap=0.5)
    assert_same(result[3:], [q @ k.swapaxes(2, 3) / 2])


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("keys", [4, 33_000])
def test_a_row_that_sees_no_key_is_zero(device, additive, keys):
    mask = torch.ones(3, keys, dtype=torch.bool)
    mask[1] = False
    mask = (torch.where(mask, 0, -torch.inf) if additive else mask).to(device)
    tensors = random_tensors((1, 2, 3, 8), (1, 1, keys, 8), (1, 1, keys, 8))
    result, *gradients = result_and_gradients(lambda *qkv: attention(*qkv, mask), tensors, device)
    assert result[:, :, 0].all() and not result[:, :, 1].any() and not gradients[0][:, :, 1].any()
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 33_000), (33_000, 3)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_equals_torch(accelerator, queries, keys, is_causal):
    tensors = random_tensors((1, queries, 4, 4), (1, keys, 2, 4), (1, keys, 2, 4))
    assert_trains_like_cpu(
        lambda *qkv: attention(*(t.transpose(1, 2) for t in qkv), is_causal=is_causal),
        tensors,
        accelerator,
        lambda *qkv: F.scaled_dot_product_attention(
            *(t.transpose(1, 2) for t in qkv), is_causal=is_causal, enable_gqa=True
        ),
    )


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 2, 2), (1, 0, 2), (1, 2, 0)])
@pytest.mark.parametrize("softcap", [0.0, 1.0])
def test_attention_over_nothing(device, batch, queries, keys, softcap):
    operands = [np.ones((batch, 2, n, size), np.float32) for n, size in ((queries, 4), (keys, 4), (keys, 3))]
    result = ours(device, "Attention", operands, opset=23, is_causal=1, softcap=softcap)
    assert_same(result, [np.zeros((batch, 2, queries, 3), np.float32)])


def test_rotary_embedding_matches_onnxruntime(device):
    rng = np.random.default_rng(0)
    for _ in range(16):
        width, positions = pick(rng, 0, 4, 8), pick(rng, None, rng.integers(0, 9, (2, 5)))
        x, heads = pick(rng, (normal(rng, 2, 3, 5, 8), None), (normal(rng, 2, 5, 24), 3))
        caches = [normal(rng, *((2, 5) if positions is None else (9,)), (width or 8) // 2) for _ in range(2)]
        attributes = {"interleaved": pick(rng, 0, 1), "rotary_embedding_dim": width}
        expected = onnxruntime("RotaryEmbedding", [x, *caches, positions], opset=23, num_heads=3, **attributes)
        result = ours(device, "RotaryEmbedding", [x, *caches, positions], opset=23, num_heads=heads, **attributes)
        assert_same(result, expected)


@pytest.mark.parametrize("update_rule", ["linear", "gated", "delta", "gated_delta"])
def test_linear_attention_matches_the_reference(device, update_rule):
    rng = np.random.default_rng(0)
    for tokens in (0, 1, 5, 9, 9, 70):
        q_heads, v_heads = pick(rng, (2, 0), (4, 0), (2, 4))
        heads = v_heads or 2
        operands = [normal(rng, 2, tokens, width) / 2 for width in (q_heads * 3, 2 * 3, heads * 5)]
        decay = -abs(normal(rng, 2, tokens, heads * pick(rng, 1, 3)))
        decay[:, 3:4] = -np.inf
        beta = rng.uniform(0, 1, (2, tokens, pick(rng, 1, heads))).astype(np.float32)
        operands.append(pick(rng, None, normal(rng, 2, heads, 3, 5)))
        operands += [decay if "gated" in update_rule else None, beta if "delta" in update_rule else None]
        attributes = {"q_num_heads": q_heads, "kv_num_heads": 2, "v_num_heads": v_heads, "update_rule": update_rule}
        attributes |= {"chunk_size": pick(rng, 4, 64), "outputs": pick(rng, 2, 2, 3) if tokens < 70 else 2}
        check(device, "LinearAttention", operands, reference, opset=29, **attributes)


def test_linear_attention_wants_the_inputs_of_its_rule():
    with pytest.raises(ValueError, match="needs decay"):
        linear_attention(*random_tensors(*[(1, 2, 4)] * 3), q_num_heads=1, kv_num_heads=1)


@pytest.mark.parametrize(("opset", "expected"), [(23, 2.0), (24, 1.0)])
def test_a_mask_one_key_wide_broadcasts_until_opset_24(device, opset, expected):
    q, k, v = np.zeros((1, 1, 1, 1), np.float32), np.zeros((1, 1, 2, 1), np.float32), np.float32([[[[1], [3]]]])
    assert_same(ours(device, "Attention", [q, k, v, np.array([[True]])], opset=opset), [np.float32([[[[expected]]]])])
