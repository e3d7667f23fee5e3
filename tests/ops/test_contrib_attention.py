import numpy as np
import pytest

from tests.support.contrib_checks import check, contrib_model, floats, maybe, pick, run
from tests.support.graphs import assert_same, run_onnxruntime

BATCH, HEADS, SIZE = 2, 2, 8
WIDTH = HEADS * SIZE


def reference(op_type, inputs, **details):
    return run_onnxruntime(*contrib_model(op_type, inputs, **details))


def random_mask(rng, queries, keys, starts=True):
    ends = rng.integers(1, keys + 1, BATCH)
    forms = [ends, rng.integers(0, 2, (BATCH, keys)), rng.integers(0, 2, (BATCH, queries, keys))]
    return pick(rng, *forms, *[np.concatenate([ends, ends // 2])] * starts).astype(np.int32)


def random_bias(rng, queries, keys):
    return maybe(rng, floats(rng, pick(rng, 1, BATCH), pick(rng, 1, HEADS), queries, keys))


def random_attributes(rng):
    return {
        "num_heads": HEADS,
        "unidirectional": pick(rng, 0, 1),
        "scale": pick(rng, None, 0.2),
        "mask_filter_value": pick(rng, -3.0, float(np.finfo(np.float32).min)),
    }


@pytest.mark.parametrize("seed", range(24))
def test_attention(seed, device):
    rng = np.random.default_rng(seed)
    length, before, attributes = pick(rng, 1, 5), pick(rng, 0, 0, 3), random_attributes(rng)
    columns = 3 * WIDTH
    if not before and seed % 2:
        attributes["qkv_hidden_sizes"], columns = [WIDTH, WIDTH, 6], 2 * WIDTH + 6
    past = floats(rng, 2, BATCH, HEADS, before, SIZE) if before else None
    mask = maybe(rng, random_mask(rng, length, before + length))
    inputs = [floats(rng, BATCH, length, 7), floats(rng, 7, columns) / 3, floats(rng, columns), mask, past]
    inputs.append(None if before else random_bias(rng, length, length))
    check(device, "Attention", inputs, stored=(1, 2), outputs=2 if before else 1, **attributes)


def test_attention_with_a_shared_buffer_and_a_rank_4_mask(device):
    rng = np.random.default_rng(0)
    layer = [floats(rng, BATCH, 2, 7), floats(rng, 7, 3 * WIDTH) / 3, floats(rng, 3 * WIDTH)]
    buffer, mask = floats(rng, 2, BATCH, HEADS, 9, SIZE), np.tril(np.ones((BATCH, 1, 9, 9), np.int32))
    y, present = reference("Attention", [*layer, mask[:, 0, 3:5, :5], buffer[..., :3, :]], outputs=2, num_heads=HEADS)
    inputs = [*layer, mask, buffer, None, np.array([3], np.int32)]
    ours = run(device, "Attention", inputs, outputs=2, num_heads=HEADS, past_present_share_buffer=1)
    assert_same(ours, [y, np.concatenate([present, buffer[..., 5:, :]], 3)])


def test_attention_rotates_like_gpt_neox(device):
    rng = np.random.default_rng(0)
    x, w, b = floats(rng, BATCH, 5, 7), floats(rng, 7, 3 * WIDTH) / 3, floats(rng, 3 * WIDTH)
    q, k, v = np.split(x @ w + b, 3, 2)
    angles = (np.arange(5)[:, None] * 10000 ** -(np.arange(0, 4, 2) / 4)).astype(np.float32)
    tables = [np.array([0]), np.cos(angles), np.sin(angles)]
    q, k = (reference("RotaryEmbedding", [t, *tables], num_heads=HEADS, rotary_embedding_dim=4)[0] for t in (q, k))
    ours = run(device, "Attention", [x, w, b], num_heads=HEADS, do_rotary=1, rotary_embedding_dim=4)
    assert_same(ours, reference("MultiHeadAttention", [q, k, v], num_heads=HEADS))


@pytest.mark.parametrize("seed", range(24))
def test_multi_head_attention(seed, device):
    rng = np.random.default_rng(seed)
    queries, before, attributes = pick(rng, 1, 4), pick(rng, 0, 0, 3), random_attributes(rng)
    keys, value_size = (queries, SIZE) if before else (pick(rng, queries, 6), pick(rng, SIZE, 3))
    qkv = [floats(rng, BATCH, n, HEADS * size) for n, size in ((queries, SIZE), (keys, SIZE), (keys, value_size))]
    inputs = [*qkv, maybe(rng, floats(rng, 2 * WIDTH + HEADS * value_size))]
    inputs += [maybe(rng, random_mask(rng, queries, before + keys, False)), random_bias(rng, queries, before + keys)]
    inputs += [floats(rng, BATCH, HEADS, before, SIZE) for _ in range(2 if before else 0)]
    outputs = pick(rng, 3, 4) if value_size == SIZE else 1
    check(device, "MultiHeadAttention", inputs, outputs=outputs, float_outputs=range(outputs), **attributes)


def test_multi_head_attention_layouts(device):
    rng = np.random.default_rng(0)
    packed, bias = floats(rng, BATCH, 4, HEADS, 3, SIZE), floats(rng, 3 * WIDTH)
    q, k, v = (packed[:, :, :, i].reshape(BATCH, 4, WIDTH) for i in range(3))
    expected = reference("MultiHeadAttention", [q, k, v, bias], num_heads=HEADS)
    for inputs in ([packed, None, None, bias], [q, packed[:, :, :, 1:].copy(), None, bias]):
        assert_same(run(device, "MultiHeadAttention", inputs, num_heads=HEADS), expected)
    cached = [floats(rng, BATCH, HEADS, 6, SIZE) for _ in range(2)]
    check(device, "MultiHeadAttention", [q, *cached, bias], num_heads=HEADS)


def test_multi_head_attention_follows_beams(device):
    rng = np.random.default_rng(0)
    qkv = [floats(rng, 4, 1, WIDTH) for _ in range(3)]
    buffers = [floats(rng, 4, HEADS, 6, SIZE) for _ in range(2)]
    beams = rng.integers(0, 2, (2, 2, 6), np.int32)
    rows = (beams + np.array([0, 2])[:, None, None]).reshape(4, 1, 6, 1)
    followed = [np.take_along_axis(buffer, rows, 0)[:, :, :3] for buffer in buffers]
    expected = reference("MultiHeadAttention", [*qkv, None, None, None, *followed], outputs=3, num_heads=HEADS)
    inputs = [*qkv, None, None, None, *buffers, np.array([3], np.int32), beams]
    y, *presents = run(device, "MultiHeadAttention", inputs, outputs=3, num_heads=HEADS)
    for buffer, present in zip(buffers, expected[1:]):
        buffer[:, :, 3] = present[:, :, 3]
    assert_same([y, *presents], [expected[0], *buffers])


@pytest.mark.parametrize("seed", range(12))
def test_rotary_embedding(seed, device):
    rng = np.random.default_rng(seed)
    width, attributes = pick(rng, SIZE, 4), {"interleaved": pick(rng, 0, 1)}
    if width < SIZE:
        attributes |= {"num_heads": HEADS, "rotary_embedding_dim": width}
    x = floats(rng, *pick(rng, (BATCH, 3, WIDTH), (BATCH, HEADS, 3, SIZE)))
    positions = pick(rng, np.array([4]), rng.integers(0, 9, (BATCH, 3)))
    caches = [floats(rng, 9, width // 2) for _ in range(2)]
    check(device, "RotaryEmbedding", [x, positions, *caches], **attributes)


@pytest.mark.parametrize("seed", range(6))
def test_multimodal_rotary_embedding(seed, device):
    rng = np.random.default_rng(seed)
    attributes = {"interleaved": pick(rng, 0, 1), "mrope_layout": seed % 2, "scale": pick(rng, 1.0, 0.5)}
    attributes |= {"num_heads": HEADS, "rotary_embedding_dim": pick(rng, 0, 16), "mrope_section": [4, 3, 1]}
    size = 20 if attributes["rotary_embedding_dim"] else 16
    x = floats(rng, *pick(rng, (BATCH, 3, HEADS * size), (BATCH, HEADS, 3, size)))
    inputs = [x, rng.integers(0, 9, (3, BATCH, 3)), floats(rng, 9, 8), floats(rng, 9, 8)]
    check(device, "MRotaryEmbedding", inputs, **attributes)


@pytest.mark.parametrize("rule", ["linear", "gated_delta"])
@pytest.mark.parametrize(("query_heads", "key_heads", "heads"), [(2, 2, 2), (4, 2, 2), (2, 4, 4), (2, 2, 4)])
def test_linear_attention(query_heads, key_heads, heads, rule, device):
    rng = np.random.default_rng(0)
    inputs = [floats(rng, BATCH, 5, width) / 2 for width in (query_heads * 4, key_heads * 4, heads * 3)]
    inputs.append(floats(rng, BATCH, heads, 4, 3))
    if rule == "gated_delta":
        inputs += [sign * rng.random((BATCH, 5, heads), np.float32) for sign in (-1, 1)]
    check(device, "LinearAttention", inputs, outputs=2, q_num_heads=query_heads, kv_num_heads=heads, update_rule=rule)
