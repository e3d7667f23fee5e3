"""Each path through the neural-network operators trains on the accelerator, in half precision too, and never stalls."""

from functools import partial

import pytest
import torch

from onnx_mps.ops.standard import attention, conv, linear_attention, loss, normalization, pad, pool, sampling, signal
from tests.support.layer_checks import assert_stays_on_device, assert_trains_like_cpu, random_tensors

ROW, IMAGE, VOLUME, FOUR_AXES = (2, 4, 7), (2, 4, 6, 5), (2, 4, 4, 5, 4), (2, 4, 3, 3, 3, 3)
CHANNELS, HEADS = (4,), (2, 4, 5, 8)


def first(function, **attributes):
    return lambda *tensors: function(*tensors, **attributes)[0]


def unpool(x):
    return pool.max_unpool(*pool.max_pool(x, kernel_shape=[3, 2], wanted=(True, True)), kernel_shape=[3, 2])


def cross_entropy(scores, weights):
    labels = torch.arange(7, device=scores.device).expand(scores.shape[0], 7) % 4
    return loss.softmax_cross_entropy_loss(scores, labels, weights.abs(), ignore_index=1)[0]


def batch_normalization(x, scale, bias, mean, var):
    return normalization.batch_normalization(x, scale, bias, mean, var.abs() + 1)[0]


def gated_delta(query, key, value, state, decay, beta):
    operands = query, key / 4, value, state, -decay.abs(), beta.sigmoid()
    return linear_attention.linear_attention(*operands, q_num_heads=4, kv_num_heads=2, chunk_size=4)[0]


CASES = {
    "conv": (partial(conv.conv, pads=[1, 1, 1, 1], group=2), IMAGE, (4, 2, 3, 3), CHANNELS),
    "conv same": (partial(conv.conv, auto_pad="SAME_LOWER", strides=[2, 2, 2]), VOLUME, (3, 4, 3, 2, 3)),
    "conv 4-D": (conv.conv, FOUR_AXES, (4, 4, 2, 2, 2, 2), CHANNELS),
    "conv transpose": (partial(conv.conv_transpose, strides=[2], output_shape=[17]), ROW, (4, 4, 3), CHANNELS),
    "conv transpose 3-D": (conv.conv_transpose, VOLUME, (4, 4, 2, 2, 2), CHANNELS),
    "conv transpose 4-D": (conv.conv_transpose, FOUR_AXES, (4, 1, 2, 2, 2, 2)),
    "causal conv": (first(conv.causal_conv_with_state, activation="silu"), ROW, (4, 1, 3), CHANNELS, (2, 4, 2)),
    "col2im": (lambda x: conv.col2im(x, [2, 8], [2, 2]), ROW),
    "col2im 3-D": (lambda x: conv.col2im(x, [2, 8, 1], [2, 2, 1]), ROW),
    "max pool": (first(pool.max_pool, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]), IMAGE),
    "max pool uneven": (first(pool.max_pool, kernel_shape=[2, 2, 2], auto_pad="SAME_UPPER"), VOLUME),
    "max pool 4-D": (first(pool.max_pool, kernel_shape=[2, 2, 2, 2]), FOUR_AXES),
    "max unpool": (unpool, IMAGE),
    "average pool": (partial(pool.average_pool, kernel_shape=[2, 2], strides=[2, 2]), IMAGE),
    "average pool 3-D": (partial(pool.average_pool, kernel_shape=[2, 2, 2], strides=[2, 2, 2], ceil_mode=1), VOLUME),
    "average pool dilated": (partial(pool.average_pool, kernel_shape=[3], dilations=[2], pads=[2, 1]), ROW),
    "lp pool": (lambda x: pool.lp_pool(x.relu(), kernel_shape=[2]), ROW),
    "global average pool": (pool.global_average_pool, FOUR_AXES),
    "global max pool": (pool.global_max_pool, VOLUME),
    "global lp pool": (partial(pool.global_lp_pool, p=3), IMAGE),
    "pad with a tensor": (lambda x, value: pad.pad(x, [1, 0, -1, 0, 2, 1], value), ROW, ()),
    **{
        f"pad {mode} axis {axis}": (partial(pad.pad, pads=[1, 2], axes=[axis], mode=mode), VOLUME)
        for mode in ("constant", "reflect", "edge", "wrap")
        for axis in (1, 3)
    },
    "batch norm": (batch_normalization, VOLUME, *[CHANNELS] * 4),
    "batch norm training": (
        lambda x, w: normalization.batch_normalization(x, w, w, w, w, training_mode=1)[0],
        ROW,
        CHANNELS,
    ),
    "layer norm": (first(normalization.layer_normalization), ROW, (7,), (7,)),
    "layer norm broadcast": (first(normalization.layer_normalization, axis=1), FOUR_AXES, (3,)),
    "layer norm bare": (first(normalization.layer_normalization), ROW),
    "rms norm": (normalization.rms_normalization, ROW, (7,)),
    "rms norm bare": (normalization.rms_normalization, ROW),
    "group norm": (partial(normalization.group_normalization_18, num_groups=2), IMAGE, (2,), (2,)),
    "group norm bare": (partial(normalization.group_normalization, num_groups=2), IMAGE),
    "instance norm": (normalization.instance_normalization, FOUR_AXES, CHANNELS, CHANNELS),
    "lp norm": (lambda x: normalization.lp_normalization(x.relu(), axis=0), ROW),
    "mean variance norm": (normalization.mean_variance_normalization, IMAGE),
    "lrn": (partial(normalization.lrn, size=3, alpha=1.0), VOLUME),
    "grid sample": (partial(sampling.grid_sample, mode="cubic", padding_mode="border"), IMAGE, (2, 3, 3, 2)),
    "grid sample 3-D": (sampling.grid_sample, VOLUME, (2, 2, 2, 2, 3)),
    "grid sample 3-D cubic": (partial(sampling.grid_sample, mode="cubic"), VOLUME, (2, 2, 2, 2, 3)),
    "affine grid": (lambda theta: sampling.affine_grid(theta, [2, 1, 200, 200]), (2, 2, 3)),
    "dft": (partial(signal.dft, dft_length=9, axis=0), (*VOLUME, 2)),
    "dft to real": (partial(signal.dft, inverse=1, onesided=1), (*ROW, 2)),
    "stft": (lambda x, window: signal.stft(x, 3, window), (2, 20, 1), (8,)),
    "cross entropy": (cross_entropy, ROW, CHANNELS),
    "attention causal": (first(attention.attention, is_causal=1), HEADS, HEADS, HEADS),
    "attention masked": (first(attention.attention, is_causal=1), HEADS, HEADS, HEADS, (5, 5)),
    "attention capped": (first(attention.attention, softcap=2.0, left_window_size=1), HEADS, HEADS, HEADS),
    "rotary": (partial(attention.rotary_embedding, interleaved=1, rotary_embedding_dim=4), HEADS, (2, 5, 2), (2, 5, 2)),
    "linear attention": (gated_delta, (2, 9, 12), (2, 9, 6), (2, 9, 4), (2, 2, 3, 2), (2, 9, 6), (2, 9, 2)),
}
every_case = pytest.mark.parametrize(
    ("function", "shapes"), [pytest.param(function, shapes, id=name) for name, (function, *shapes) in CASES.items()]
)


@every_case
def test_gradients_equal_the_cpus(accelerator, function, shapes):
    assert_trains_like_cpu(function, random_tensors(*shapes), accelerator)


@every_case
def test_permuted_inputs(accelerator, function, shapes):
    def permuted(*tensors):
        return function(*(t.movedim(1, -1).contiguous().movedim(-1, 1) if t.dim() > 2 else t for t in tensors))

    assert_trains_like_cpu(permuted, random_tensors(*shapes), accelerator, on_cpu=function)


@every_case
def test_no_waits_or_uploads(counts, function, shapes):
    assert_stays_on_device(function, random_tensors(*shapes), counts)


@every_case
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision(device, dtype, function, shapes):
    tensors = random_tensors(*shapes, dtype=dtype)
    result, expected = function(*(t.to(device) for t in tensors)), function(*(t.float() for t in tensors))
    assert result.dtype == dtype
    assert (result.cpu().float() - expected).norm() <= 2 * torch.finfo(dtype).eps * expected.norm()


@every_case
def test_an_empty_batch(device, function, shapes):
    batch = shapes[0][0]
    expected = function(*random_tensors(*shapes)).shape
    empty = [(0, *shape[1:]) if shape[:1] == (batch,) and len(shape) > 2 else shape for shape in shapes]
    result = function(*(t.to(device).requires_grad_() for t in random_tensors(*empty)))
    assert result.shape[1:] == expected[1:]
    result.sum().backward()


@every_case
def test_autocast_mixes_half_activations_with_float32_weights(device, function, shapes):
    x, *others = (t.to(device) for t in random_tensors(*shapes))
    with torch.autocast(device, dtype=torch.bfloat16):
        result = function(x.bfloat16(), *others)
    expected = function(x.bfloat16().float(), *others)
    assert (result.float() - expected).norm() <= 2 * torch.finfo(torch.bfloat16).eps * expected.norm()
