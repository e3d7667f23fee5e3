import numpy as np
import pytest
import torch
from onnx.helper import make_node

import onnx_mps
from tests.support.contrib_checks import (
    DOMAIN,
    OLD_RUNTIME,
    both,
    check,
    codes,
    floats,
    maybe,
    pick,
    run,
    scales,
    tensors_of,
)
from tests.support.graphs import assert_matches_onnxruntime, assert_same, make_model

NAME = "GroupQueryAttention"
HEADS, KV_HEADS, SIZE = 4, 2, 32
SHAPE = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}


def step(rng, length, totals, capacity, total=None, packed=False, rotated=SIZE):
    """The first nine inputs. A `capacity` of None leaves out the past."""
    batch = len(totals)
    qkv = [floats(rng, batch, length, heads * SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    pasts = [None if capacity is None else floats(rng, batch, KV_HEADS, capacity, SIZE) for _ in range(2)]
    lengths = [np.array(totals, np.int32) - 1, np.int32(total or max(totals))]
    angles = floats(rng, 24, rotated // 2)
    return [
        *([np.concatenate(qkv, 2), None, None] if packed else qkv),
        *pasts,
        *lengths,
        np.cos(angles),
        np.sin(angles),
    ]


STEPS = {
    "prompt": (5, [5, 5], None, 5),
    "padded prompt": (6, [3, 6, 1], 0, 6),
    "prompt in a buffer": (5, [4, 5], 12, 5),
    "token": (1, [7], 6, 7),
    "ragged tokens": (1, [3, 7, 1], 6, 7),
    "tokens in a buffer": (1, [4, 7], 12, 7),
    "token under a long mask": (1, [4], 12, 12),
    "chunk": (3, [8], 5, 8),
    "chunk in a buffer": (3, [8], 12, 8),
}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", STEPS)
def test_against_onnxruntime(kind, seed, device):
    rng = np.random.default_rng([seed, list(STEPS).index(kind)])
    length, totals, _, total = STEPS[kind]
    inputs = step(rng, *STEPS[kind], packed=pick(rng, False, True), rotated=pick(rng, SIZE, 16))
    attributes = {"do_rotary": 1}
    if seed:
        attributes = {name: pick(rng, 0, 1) for name in ("do_rotary", "rotary_interleaved", "smooth_softmax")}
        attributes |= {"scale": pick(rng, None, 0.3), "softcap": pick(rng, 0.0, 2.0), "qk_output": pick(rng, 0, 1, 2)}
        attributes |= pick(rng, {}, {"local_window_size": 2}, {"local_window_size": 4}, {"causal": 0})
        bias = floats(rng, pick(rng, 1, len(totals)), pick(rng, 1, HEADS), length, total)
        inputs += [maybe(rng, x) for x in (rng.integers(0, 9, (len(totals), length)), bias, floats(rng, HEADS))]
        if OLD_RUNTIME:  # it leaves the masked scores unwritten
            attributes["qk_output"] = 0
    check(device, NAME, inputs, outputs=4 if attributes.get("qk_output") else 3, **SHAPE, **attributes)


@pytest.mark.parametrize("kind", ["padded prompt", "ragged tokens", "chunk in a buffer"])
@pytest.mark.parametrize(("mode", "shape"), [("PER_TENSOR", (1,)), ("PER_CHANNEL", (1, KV_HEADS, 1, SIZE))])
def test_int8_cache(mode, shape, kind, device):
    rng = np.random.default_rng(0)
    inputs = [*step(rng, *STEPS[kind]), None, None, None, scales(rng, 0.02, *shape), scales(rng, 0.02, *shape)]
    inputs[3:5] = [codes(rng, np.int8, *past.shape) for past in inputs[3:5]]
    attributes = {"k_quant_type": mode, "v_quant_type": mode, "kv_cache_bit_width": 8, "do_rotary": 1}
    check(device, NAME, inputs, outputs=3, **SHAPE, **attributes)


def test_4_bit_cache_is_refused():
    inputs = step(np.random.default_rng(0), *STEPS["token"])
    inputs[3:5] = [past.astype(np.uint8) for past in inputs[3:5]]
    with pytest.raises(onnx_mps.UnsupportedError, match="int8"):
        run("cpu", NAME, inputs, outputs=3, k_quant_type="PER_TENSOR", v_quant_type="PER_TENSOR", **SHAPE)


def test_unused_rows_of_a_buffer_are_not_read(device):
    inputs = step(np.random.default_rng(0), 1, [3, 7], 12)
    expected = run(device, NAME, inputs, outputs=3, **SHAPE)
    for past in inputs[3:5]:
        past[0, :, 2:] = past[1, :, 6:] = np.nan
    assert_same(run(device, NAME, inputs, outputs=3, **SHAPE), expected)


def test_right_padded_chunks(device):
    totals, valid = [6, 2, 5], np.array([3, 2, 0], np.int32)
    inputs = [*step(np.random.default_rng(0), 3, totals, 12, total=12), *[None] * 7, valid]
    ours, theirs = both(device, NAME, inputs, outputs=3, do_rotary=1, **SHAPE)
    for entry, (total, count) in enumerate(zip(totals, valid)):
        specified = [(entry, slice(count)), *[(entry, slice(None), slice(total))] * 2]
        assert_same(*([y[rows] for y, rows in zip(results, specified)] for results in (ours, theirs)))


@pytest.mark.parametrize("capacity", [3, 5])
@pytest.mark.parametrize(("length", "totals"), [(2, [2]), (9, [9, 9]), (1, [2, 5, 6, 7, 8, 9]), (4, [11]), (7, [9])])
def test_sliding_window_cache(length, totals, capacity, device):
    rng = np.random.default_rng(0)
    inputs = [*step(rng, length, totals, capacity), None, floats(rng, 1, HEADS, length, max(totals))]
    attributes = {"sliding_window_cache": 1, "local_window_size": 3, "do_rotary": 1}
    ours, theirs = both(device, NAME, inputs, outputs=3, **SHAPE, **attributes)
    stride = capacity - 2
    for entry, total in enumerate(totals):
        resident = total if total <= capacity else total - stride * -((capacity - total) // stride)
        specified = [(entry, slice(total)), *[(entry, slice(None), slice(resident))] * 2]
        assert_same(*([y[rows] for y, rows in zip(results, specified)] for results in (ours, theirs)))
    assert ours[1].shape == theirs[1].shape


@pytest.mark.parametrize(("length", "total"), [(1, 6), (6, 6), (2, 6)])
def test_layer_that_shares_another_layers_cache(length, total, device):
    inputs = step(np.random.default_rng(0), length, [total], total)
    inputs[1:3] = [x[:, :0] for x in inputs[1:3]]
    check(device, NAME, inputs, outputs=3, do_rotary=1, **SHAPE)


def test_heads_are_normalised_before_they_are_rotated(device):
    rng = np.random.default_rng(0)
    inputs, weights = step(rng, 3, [8], 5), [floats(rng, SIZE), floats(rng, SIZE)]
    ours = run(device, NAME, [*inputs, *[None] * 5, *weights], outputs=3, do_rotary=1, k_norm_epsilon=0.5, **SHAPE)
    for index, epsilon in enumerate((1e-6, 0.5)):
        heads = inputs[index].reshape(1, 3, -1, SIZE)
        normalised = heads / np.sqrt(np.square(heads).mean(-1, keepdims=True) + epsilon) * weights[index]
        inputs[index] = normalised.reshape(1, 3, -1)
    assert_same(ours, both(device, NAME, inputs, outputs=3, do_rotary=1, **SHAPE)[1])


def decoder(capacities, length=1):
    """One layer for each capacity, all with the same lengths."""
    rng, nodes, feeds, outputs = np.random.default_rng(0), [], {}, []
    for i, capacity in enumerate(capacities):
        qkv, _, _, key, value, last, total, cos, sin = step(
            rng, length, [7] * 2 if length == 1 else [7], capacity, packed=True
        )
        feeds |= {f"qkv{i}": qkv, f"key{i}": key, f"value{i}": value, "last": last}
        inputs = [f"qkv{i}", "", "", f"key{i}", f"value{i}", "last", "total", "cos", "sin"]
        outputs += [f"y{i}", f"next_key{i}", f"next_value{i}"]
        nodes.append(make_node(NAME, inputs, outputs[-3:], domain=DOMAIN, do_rotary=1, **SHAPE))
    return make_model(nodes, feeds, outputs, {"total": total, "cos": cos, "sin": sin}), feeds


@pytest.mark.parametrize("length", [1, 3])
def test_layers_whose_caches_differ_in_size(length, device):
    assert_matches_onnxruntime(*decoder([7 - length, 12, 7 - length], length), device)


def test_decoding_step_stays_on_the_device(counts):
    launches = []
    for layers in (1, 2):
        model, feeds = decoder([6] * layers)
        module, tensors = onnx_mps.load(model).to("mps"), tensors_of(feeds, "mps")
        with torch.no_grad():
            module(*tensors)
            counts.clear()
            module(*tensors)
        assert not counts.waits and not counts.uploads
        launches.append(counts.launches.total())
    assert launches[0] <= 22
    assert launches[1] - launches[0] <= 12
