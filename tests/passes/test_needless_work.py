"""What exporters add to attention, and the original never did."""

import numpy as np
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps.ops import runtime
from tests.support.formulas import assert_equivalent, assert_same_gradients, model_of, operators, random
from tests.support.pass_models import export

SCORES = "s = Mul(MatMul(q, Transpose<perm=[0,1,3,2]>(k)), 0.5)"
EVERY_POSITION = "Unsqueeze(GreaterOrEqual(Range(zero, Squeeze(Shape<start=2,end=3>(m)), one), zero), [0, 1, 3])"


def qkv(*shape):
    return {name: random(*shape, seed=seed) for seed, name in enumerate("qkv")}


@pytest.mark.parametrize("mask_shape", [(1, 1, 4, 4), (3, 1, 4, 4)])
@pytest.mark.parametrize(
    "mask",
    [
        f"Where(Expand({EVERY_POSITION}, Shape(m)), 0, -inf)",
        "Mul(Sub(1, Cast<to=1>(Expand(one, Shape(m)))), -1e30)",
        "ConstantOfShape(Shape(m))",
    ],
)
def test_a_mask_that_hides_nothing_only_lends_its_shape(mask, mask_shape, counts):
    feeds = qkv(1, 2, 4, 8) | {"m": random(*mask_shape)}
    stored = {"zero": np.array(0), "one": np.array(1)}
    model = model_of(f"{SCORES}; y = MatMul(Softmax(Add(s, {mask})), v)", feeds, stored)
    module = assert_equivalent(model, feeds, "mps")
    assert_same_gradients(model, feeds, "mps")
    counts.clear()
    module.run_numpy(feeds)
    assert mask_shape[0] > 1 or counts.launches == {"scaled_dot_product_attention": 1}


def test_a_mask_that_hides_everything_stays(device):
    feeds = qkv(1, 2, 4, 8) | {"m": random(1, 1, 4, 4)}
    mask = f"Where(Not({EVERY_POSITION}), 0, -1e30)"
    model = model_of(
        f"{SCORES}; y = MatMul(Softmax(Add(s, {mask})), v)", feeds, {"zero": np.array(0), "one": np.array(1)}
    )
    assert_equivalent(model, feeds, device)


MERGED = "s = Add(Mul(MatMul(q, Transpose<perm=[0,2,1]>(k)), 0.5), bias)"


@pytest.mark.parametrize(
    "weights",
    [
        "Reshape(Softmax(Add(Reshape(s, [-1, 3, 4, 4]), mask)), [-1, 4, 4])",
        "Softmax(Reshape(Add(Reshape(s, [2, 3, 4, 4]), mask), [6, 4, 4]))",
        "Reshape(Softmax(Where(Less(mask, 0), -3e38, Reshape(s, [2, 3, 4, 4]))), [6, 4, 4])",
        # These do not come back as they left: the softmax spans two rows, or the mask adds samples.
        "Reshape(Softmax(Add(Reshape(s, [2, 3, 2, 8]), Reshape(mask, [2, 1, 2, 8]))), [6, 4, 4])",
        "Reshape(Softmax(Add(Reshape(s, [1, 6, 4, 4]), mask)), [2, 6, 4, 4])",
    ],
)
def test_scores_that_are_reshaped_for_their_mask(weights, device):
    mask = np.where(random(2, 1, 4, 4) > 0, 0, np.finfo(np.float32).min).astype(np.float32)
    mask[0, 0, 0] = mask.min()
    feeds = qkv(6, 4, 8) | {"bias": random(6, 1, 4), "mask": mask}
    model = model_of(f"{MERGED}; y = MatMul({weights}, v)", feeds)
    assert "ReshapedAttention" in operators(model)
    assert_equivalent(model, feeds, device)
    assert_same_gradients(model, feeds | {"mask": np.where(np.eye(4, dtype=bool), 0, mask)}, device)


@pytest.mark.parametrize("queries", [1, 4])
@pytest.mark.parametrize("size", ["Gather(Shape({x}), [{axis}])", "Slice(Shape({x}), [{axis}], [{end}])"])
def test_scores_whose_sizes_are_read(size, queries, device):
    """With one query, the bias gives the scores their rows."""

    def sizes(x):
        return f"{size.format(x=x, axis=-2, end=-1)}, {size.format(x=x, axis=-1, end=99)}"

    text = f"""{MERGED}
        p = Softmax(Where(Less(mask, 0), -3e38, Reshape(s, Concat<axis=0>([-1, 3], {sizes("s")}))))
        y = MatMul(Reshape(p, Concat<axis=0>([-1], {sizes("p")})), v)"""
    feeds = qkv(6, 5, 8) | {"q": random(6, queries, 8), "bias": random(6, 4, 1), "mask": random(2, 1, 1, 5)}
    model = model_of(text, feeds)
    assert "Softmax" not in operators(model)
    assert_equivalent(model, feeds, device)


def test_onnxruntimes_attention_prepares_its_mask_once(counts):
    attention = "com.microsoft.Attention<num_heads=2, mask_filter_value=-3e38>"

    def mask_launches(layers):
        feeds = {"x0": random(2, 5, 8), "lengths": np.array([5, 3], np.int32)}
        text = ";".join(f"x{i + 1} = {attention}(x{i}, w, b, lengths)" for i in range(layers))
        model = model_of(text, feeds, {"w": random(8, 24) / 4, "b": random(24)}, outputs=[f"x{layers}"])
        module = assert_equivalent(model, feeds, "mps")
        counts.clear()
        module.run_numpy(feeds)
        return counts.launches["ge"], counts.launches["strided_rows"]

    assert mask_launches(3) == mask_launches(1) == (0, 1)


class CrossAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.MultiheadAttention(16, 4, batch_first=True) for _ in range(2))

    def forward(self, x, memory):
        x = self.first(x, x, x, need_weights=False)[0]
        return self.second(x, memory, memory, need_weights=False)[0]


def test_multihead_attention_makes_no_more_copies_than_the_original(counts):
    torch.manual_seed(0)
    original, inputs = CrossAttention().eval(), (torch.randn(3, 5, 16), torch.randn(3, 7, 16))
    for bias in original.first.in_proj_bias, original.second.in_proj_bias:
        nn.init.normal_(bias)
    results, totals = [], []
    for module in onnx_mps.load(export(original, inputs, (0,), False)), original:
        module, placed = module.to("mps"), [x.to("mps") for x in inputs]
        counts.clear()
        with torch.no_grad():
            results.append(module(*placed))
        if counts:
            totals.append(counts.launches.total())
    torch.testing.assert_close(results[0].cpu(), results[1].cpu())
    if counts:
        assert totals[0] <= totals[1]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.bool, torch.float32, torch.float16])
def test_a_small_table_is_written_at_once(dtype, counts):
    expected = (torch.arange(24).reshape(4, 6) - 3).to(dtype)
    table = runtime.place_small(expected, torch.device("mps"), dtype)
    if counts:
        assert counts.launches.total() <= 2 and not counts.uploads
    torch.testing.assert_close(table.cpu(), expected)
