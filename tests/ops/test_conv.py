import numpy as np
import pytest
import torch
import torch.nn.functional as F

from onnx_mps.mps.workarounds.conv import convolve, convolve_transposed
from onnx_mps.ops.standard.conv import causal_conv_with_state, col2im, conv, conv_transpose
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
)


def random_convolution(rng, transposed):
    rank, group = pick(rng, 1, 2, 2, 3, 4), pick(rng, 1, 1, 2, 3)
    kernel, dilations, strides = ints(rng, 1, 3, rank), ints(rng, 1, pick(rng, 1, 2), rank), ints(rng, 1, 3, rank)
    extents = np.array([(k - 1) * d + 1 for k, d in zip(kernel, dilations)])
    sizes = np.array(ints(rng, 4, 5, rank)) if transposed else extents + ints(rng, 0, 4, rank)
    inputs, outputs = ints(rng, 1, 3, 2)
    x = normal(rng, pick(rng, 0, 1, 1, 2, 2, 3), group * inputs, *sizes)
    w = normal(rng, *((group * inputs, outputs) if transposed else (group * outputs, inputs)), *kernel) / 4
    attributes = {"group": group, "strides": strides, "dilations": dilations}
    attributes |= pick(rng, {}, {"kernel_shape": kernel}) | {"opset": pick(rng, 7, 11, 22)}
    operands = [x, w, *pick(rng, [], [normal(rng, group * outputs)])]
    return operands, attributes | {"stored": pick(rng, (), (1, 2))}, extents


def split_padding(totals, auto_pad):
    less, more = (totals // 2).tolist(), (totals - totals // 2).tolist()
    return less + more if auto_pad == "SAME_UPPER" else more + less


@pytest.mark.parametrize("seed", range(6))
def test_conv_matches_onnxruntime(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        operands, attributes, extents = random_convolution(rng, transposed=False)
        rank = len(extents)
        padding = pick(rng, {}, {"auto_pad": "VALID"}, {"pads": ints(rng, 0, 3, rank) * 2})
        check(device, "Conv", operands, **attributes, **pick(rng, padding, {"pads": ints(rng, 0, 3, 2 * rank)}))


def test_conv_same_padding(device):
    """onnxruntime refuses SAME with dilations, so it gets the pads that the specification prescribes."""
    rng = np.random.default_rng(0)
    for _ in range(25):
        operands, attributes, extents = random_convolution(rng, transposed=False)
        sizes, strides = np.array(operands[0].shape[2:]), np.array(attributes["strides"])
        auto_pad = pick(rng, "SAME_UPPER", "SAME_LOWER")
        pads = split_padding(np.maximum((-(-sizes // strides) - 1) * strides + extents - sizes, 0), auto_pad)
        expected = onnxruntime("Conv", operands, pads=pads, **attributes)
        assert_same(ours(device, "Conv", operands, auto_pad=auto_pad, **attributes), expected)


@pytest.mark.parametrize("seed", range(8))
def test_conv_transpose_matches_onnxruntime(device, seed):
    rng = np.random.default_rng(seed)
    for _ in range(10):
        operands, attributes, extents = random_convolution(rng, transposed=True)
        rank, strides = len(extents), np.array(attributes["strides"])
        extras = rng.integers(strides) * pick(rng, 0, 1)
        full = (np.array(operands[0].shape[2:]) - 1) * strides + extents + extras
        same = {"auto_pad": pick(rng, "SAME_UPPER", "SAME_LOWER")}
        options = [{}, {"pads": ints(rng, 0, 1, rank) * 2}, {"pads": ints(rng, 0, 1, rank) + ints(rng, 0, 2, rank)}]
        options.append({"output_shape": (full - ints(rng, 0, 3, rank)).tolist()} | pick(rng, {}, same))
        if (extents >= strides).all():
            options += [same, same]
        check(device, "ConvTranspose", operands, output_padding=extras.tolist(), **attributes, **pick(rng, *options))


@pytest.mark.parametrize("stored", [(), (1, 2)])
def test_conv_transpose_same_extends_past_a_small_kernel(device, stored):
    """The specification asks for size * stride elements; onnxruntime stops at the last one that the kernel reaches."""
    operands = [np.float32([[[1, 2]]]), np.float32([[[3]]]), np.float32([10])]
    result = ours(device, "ConvTranspose", operands, stored=stored, strides=[3], auto_pad="SAME_UPPER")
    assert_same(result, [np.float32([[[13, 10, 10, 16, 10, 10]]])])


@pytest.mark.parametrize("stored", [(), (1, 2)])
def test_conv_of_nothing_but_padding_gives_the_bias(device, stored):
    operands = [np.zeros((1, 1, 0), np.float32), np.ones((2, 1, 2), np.float32), np.float32([1, 2])]
    assert_same(ours(device, "Conv", operands, stored=stored, pads=[1, 1]), [np.float32([[[1], [2]]])])


@pytest.mark.parametrize("op_type", ["Conv", "ConvTranspose"])
def test_float64_is_exact(device, op_type):
    rng = np.random.default_rng(0)
    operands = [normal(rng, 1, 2, 5, 4, dtype=np.float64), normal(rng, 2, 2, 3, 2, dtype=np.float64)]
    expected = reference(op_type, operands, pads=[1, 0, 0, 1])
    assert_same(ours(device, op_type, operands, pads=[1, 0, 0, 1]), expected, 1e-12, 1e-12)


@pytest.mark.parametrize(
    ("shapes", "stride", "padding", "dilation", "groups"),
    [
        ([(1, 2, 140_000), (2, 2, 3), (2,)], [1], [2], [2], 1),
        ([(1, 2, 140_001), (2, 1, 4), (2,)], [3], [1], [1], 2),
        ([(1, 1, 65_535), (1, 1, 2), (1,)], [1], [3], [1], 1),
        ([(1, 1, 70_000, 2), (1, 1, 3, 2), (1,)], [1, 2], [1, 1], [1, 1], 1),
        ([(70_000, 1, 3), (1, 1, 2), (1,)], [1], [0], [1], 1),
        ([(1, 65_539, 3), (65_539, 1, 2), (65_539,)], [1], [0], [1], 65_539),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_long_axes(accelerator, transposed, shapes, stride, padding, dilation, groups):
    if transposed:
        settings = stride, padding, [s - 1 for s in stride], groups, dilation
        safe, plain = convolve_transposed, (F.conv_transpose1d, F.conv_transpose2d)[len(stride) - 1]
    else:
        settings = stride, padding, dilation, groups
        safe, plain = convolve, (F.conv1d, F.conv2d)[len(stride) - 1]
    tensors = random_tensors(*shapes)
    assert_trains_like_cpu(lambda *t: safe(*t, *settings), tensors, accelerator, lambda *t: plain(*t, *settings))


@pytest.mark.parametrize(("function", "weight"), [(conv, (70_000, 2, 1)), (conv_transpose, (2, 70_000, 1))])
def test_many_output_channels(accelerator, function, weight):
    assert_trains_like_cpu(function, random_tensors((1, 2, 2), weight, (70_000,)), accelerator)


def test_kernel_shape_must_agree_with_the_weight():
    with pytest.raises(ValueError, match="kernel_shape"):
        conv(*random_tensors((1, 1, 5), (1, 1, 3)), kernel_shape=[2])


def test_causal_conv_continues_from_its_state(device):
    x, weight, bias = (t.to(device) for t in random_tensors((2, 3, 9), (3, 1, 3), (3,)))
    state, outputs = None, []
    for chunk in x.split([1, 0, 5, 3], 2):
        output, state = causal_conv_with_state(chunk, weight, bias, state, activation="silu", dilation=2)
        outputs.append(output)
    expected = F.silu(F.conv1d(F.pad(x.cpu(), (4, 0)), weight.cpu(), bias.cpu(), dilation=2, groups=3))
    torch.testing.assert_close(torch.cat(outputs, 2).cpu(), expected)
    torch.testing.assert_close(state.cpu(), x.cpu()[:, :, -4:])


def test_col2im(device):
    """Beyond two axes onnxruntime departs from the specification for some paddings, so onnx's reference judges."""
    rng = np.random.default_rng(0)
    for _ in range(20):
        rank = pick(rng, 2, 2, 3, 4)
        image, block = np.array(ints(rng, 3, 4, rank)), np.array(ints(rng, 1, 2, rank))
        strides, dilations, pads = ints(rng, 1, 2, rank), ints(rng, 1, 2, rank), ints(rng, 0, 2, 2 * rank)
        counts = (image + pads[:rank] + pads[rank:] - (block - 1) * dilations - 1) // strides + 1
        operands = [normal(rng, 2, 2 * block.prod(), counts.prod()), image, block]
        oracle = onnxruntime if rank == 2 else reference
        check(device, "Col2Im", operands, oracle, stored=(1, 2), strides=strides, dilations=dilations, pads=pads)


def test_col2im_sums_integers_exactly(device):
    blocks = torch.full((1, 2, 2), 2**60 + 1).to(device)
    assert col2im(blocks, [1, 3], [1, 2]).flatten().tolist() == [2**60 + 1, 2**61 + 2, 2**60 + 1]
