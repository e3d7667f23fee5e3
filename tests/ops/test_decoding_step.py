"""A step with one new token: its launches, and who owns the cache that it returns."""

import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from onnx.helper import make_node
from torch.fx.experimental.proxy_tensor import make_fx

import onnx_mps
from onnx_mps.ops.contrib.decoding_step import owning_caches
from tests.support.contrib_checks import DOMAIN, floats, tensors_of
from tests.support.graphs import assert_matches_onnxruntime, make_model, node_model

HEADS, KV_HEADS, SIZE, BATCH = 4, 2, 8, 2
WIDTH = (HEADS + 2 * KV_HEADS) * SIZE


class Decoder:
    """One layer on the accelerator, with every step checked against the general operator on the CPU."""

    def __init__(self, device):
        torch.manual_seed(0)
        angles = torch.randn(300, SIZE // 2).numpy()
        cache = np.zeros((BATCH, KV_HEADS, 1, SIZE), np.float32)
        feeds = {"qkv": np.zeros((BATCH, 1, WIDTH), np.float32), "key": cache, "value": cache}
        feeds |= {"last": np.zeros(BATCH, np.int32), "total": np.array(1, np.int32)}
        inputs = ["qkv", "", "", "key", "value", "last", "total", "cos", "sin"]
        outputs = ["y", "next_key", "next_value"]
        node = make_node(
            "GroupQueryAttention", inputs, outputs, domain=DOMAIN, do_rotary=1, num_heads=HEADS, kv_num_heads=KV_HEADS
        )
        model = make_model([node], feeds, outputs, {"cos": np.cos(angles), "sin": np.sin(angles)})
        self.device, self.ours, self.reference = device, onnx_mps.load(model).to(device), onnx_mps.load(model)

    def prompt(self, rows):
        return [torch.randn(BATCH, KV_HEADS, rows, SIZE).to(self.device) for _ in range(2)]

    def step(self, cache, lengths=None, total=None):
        total = total or cache[0].shape[2] + 1
        qkv, last = torch.randn(BATCH, 1, WIDTH), torch.tensor(lengths or [total - 1, total - 3], dtype=torch.int32)
        before = [tensor.to("cpu", copy=True) for tensor in cache]
        total = torch.tensor(total, dtype=torch.int32)
        results = self.ours(qkv.to(self.device), *cache, last.to(self.device), total)
        torch.testing.assert_close([r.cpu() for r in results], list(self.reference(qkv, *before, last, total)))
        return list(results[1:])

    def run(self, cache, steps):
        for _ in range(steps):
            cache = self.step(cache)
        return cache


@pytest.fixture
def decoder(accelerator):
    return Decoder(accelerator)


@pytest.fixture(params=[nullcontext, owning_caches])
def any_owner(request):
    with request.param():
        yield


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_an_owned_cache_grows_in_place(decoder, counts, mode):
    with mode(), owning_caches():
        first = decoder.step(decoder.prompt(4))
        last = decoder.run(first, 5)
    assert all(a.untyped_storage() is b.untyped_storage() for a, b in zip(first, last))
    assert counts.launches["decode_attention"] >= 6


def test_a_step_is_one_launch(decoder, counts, any_owner):
    cache = decoder.run(decoder.prompt(4), 2)
    qkv, last = torch.randn(BATCH, 1, WIDTH).to("mps"), torch.tensor([6, 4], dtype=torch.int32).to("mps")
    counts.clear()
    decoder.ours(qkv, *cache, last, torch.tensor(7, dtype=torch.int32))
    assert (counts.launches, counts.waits, counts.uploads) == ({"decode_attention": 1}, {}, {})


def test_a_full_buffer_grows(decoder, monkeypatch):
    monkeypatch.setattr("onnx_mps.ops.contrib.decoding_step._SPARE_ROWS", 2)
    with owning_caches():
        assert decoder.run(decoder.prompt(4), 7)[0].shape[2] == 11


def test_the_users_cache_is_never_written(decoder, any_owner):
    with owning_caches():
        handed_back = decoder.run(decoder.prompt(4), 3)
    expected = [tensor.to("cpu", copy=True) for tensor in handed_back]
    decoder.run(handed_back, 3)[0].zero_()
    torch.testing.assert_close([tensor.cpu() for tensor in handed_back], expected, rtol=0, atol=0)


def test_two_continuations_of_one_prompt(decoder, any_owner):
    shared = decoder.run(decoder.prompt(4), 3)
    one, other = decoder.step(shared), decoder.step(shared)
    for _ in range(3):
        one, other = decoder.step(one), decoder.step(other)


@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x[:, :, 0].mul_(3),
        lambda x: x.data[:, :, 1].zero_(),
        lambda x: setattr(x, "data", x.data.flip(0)),
        lambda x: setattr(x, "data", x.data[:, :, 1:]),
        lambda x: setattr(x, "data", x.data[:, :, :-1]),
    ],
)
def test_an_edit_holds(decoder, any_owner, edit):
    cache = decoder.run(decoder.prompt(4), 3)
    for tensor in cache:
        edit(tensor)
    decoder.run(cache, 3)


def test_going_back_by_shorter_lengths(decoder):
    cache = decoder.run(decoder.prompt(4), 4)
    for lengths, total in ([2, 6], 9), ([3, 1], 4), ([4, 2], 5), ([5, 3], 6), ([9, 4], 10):
        cache = decoder.step(cache, lengths, total)


def test_a_dropped_cache_is_freed_at_once(decoder, counts, any_owner):
    cache = decoder.run(decoder.prompt(4), 3)
    storage = weakref.ref(cache[0].untyped_storage())
    del cache
    assert storage() is None


def test_a_tracer_records_the_step(decoder):
    qkv, cache = torch.randn(BATCH, 1, WIDTH).to(decoder.device), decoder.prompt(4)
    last, total = torch.tensor([4, 2], dtype=torch.int32).to(decoder.device), torch.tensor(5, dtype=torch.int32)
    traced = make_fx(lambda *tensors: decoder.ours(*tensors, total), _error_on_data_dependent_ops=False)(
        qkv, *cache, last
    )
    ours, expected = (
        [y.cpu() for y in ys] for ys in (traced(-qkv, *cache, last), decoder.ours(-qkv, *cache, last, total))
    )
    torch.testing.assert_close(ours, expected)


def test_gradients_reach_the_cache(decoder):
    found = []
    qkv, key, value = torch.randn(BATCH, 1, WIDTH), *(t.cpu() for t in decoder.prompt(4))
    for module in (decoder.ours, decoder.reference):
        leaves = [tensor.to(module.device, copy=True).requires_grad_() for tensor in (qkv, key, value)]
        y, *_ = module(*leaves, torch.tensor([4, 2], dtype=torch.int32), torch.tensor(5, dtype=torch.int32))
        found.append([gradient.cpu() for gradient in torch.autograd.grad(y.square().sum(), leaves)])
    torch.testing.assert_close(*found)


def test_a_rotation_ahead_of_attention_is_one_launch(counts):
    rng = np.random.default_rng(0)
    inputs = [floats(rng, 2, 1, 32), np.array([[3], [1]]), floats(rng, 5, 4), floats(rng, 5, 4)]
    model, feeds = node_model("RotaryEmbedding", inputs, stored=(2, 3), domain=DOMAIN)
    assert_matches_onnxruntime(model, feeds, "mps")
    module, tensors = onnx_mps.load(model).to("mps"), tensors_of(feeds, "mps")
    counts.clear()
    module(*tensors)
    assert counts.launches == {"rotary": 1}
