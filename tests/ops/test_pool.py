import itertools

import numpy as np
import pytest

from tests.support.graphs import assert_same
from tests.support.layer_checks import check, ints, normal, onnxruntime, ours, pick


def random_pool(rng, opset, ceil_since, dilations_since, ranks=(1, 2, 2, 3)):
    rank = pick(rng, *ranks)
    kernel, strides, dilations = np.array(ints(rng, 1, 3, rank)), ints(rng, 1, 3, rank), [1] * rank
    attributes = {"opset": opset, "kernel_shape": kernel.tolist(), "strides": strides}
    padding = pick(rng, "none", "even", "even", "uneven", "uneven", "VALID", "SAME_UPPER", "SAME_LOWER")
    if padding.startswith("SAME"):
        # With strides beyond the kernel onnxruntime pads by negative amounts: see the test against the definition.
        attributes["strides"] = np.minimum(strides, kernel).tolist()
    elif opset >= dilations_since:
        attributes["dilations"] = dilations = ints(rng, 1, pick(rng, 1, 2), rank)
    if padding.isupper():
        attributes["auto_pad"] = padding
    elif opset >= ceil_since:
        attributes["ceil_mode"] = pick(rng, 0, 1)
    if padding.endswith("even"):
        begins = rng.integers(kernel).tolist()
        attributes["pads"] = begins + (begins if padding == "even" else rng.integers(kernel).tolist())
    sizes = (kernel - 1) * dilations + ints(rng, 1, 5, rank)
    return normal(rng, pick(rng, 0, 1, 1, 2, 2, 3), 2, *sizes), attributes


@pytest.mark.parametrize("opset", [7, 8, 10, 12, 22])
def test_max_pool_matches_onnxruntime(device, opset):
    rng = np.random.default_rng(opset)
    for _ in range(20):
        x, attributes = random_pool(rng, opset, 10, 10)
        if opset >= 12:
            x = pick(rng, x, x.round(), (x * 3).astype(np.int8), (x * 3 + 20).astype(np.uint8))
        if opset >= 8:
            attributes |= pick(rng, {}, {"outputs": 2, "storage_order": pick(rng, 0, 1)})
        check(device, "MaxPool", [x], **attributes)


@pytest.mark.parametrize("opset", [7, 11, 19, 22])
def test_average_pool_matches_onnxruntime(device, opset):
    """What overhangs the padding in ceil mode is never counted, as in torch; onnx's reference counts it as padding."""
    rng = np.random.default_rng(opset)
    for _ in range(20):
        x, attributes = random_pool(rng, opset, 10, 19)
        check(device, "AveragePool", [x], count_include_pad=pick(rng, 0, 1), **attributes)


@pytest.mark.parametrize("opset", [7, 18])
def test_lp_pool_matches_onnxruntime(device, opset):
    rng = np.random.default_rng(opset)
    for _ in range(20):
        x, attributes = random_pool(rng, opset, 18, 18)
        check(device, "LpPool", [x], p=pick(rng, 1, 2, 3), **attributes)


def windows_by_definition(size, kernel, stride, dilation, auto_pad):
    """The elements of each window along one axis."""
    extent = (kernel - 1) * dilation + 1
    count = -(-(size - extent + 1 if auto_pad == "VALID" else size) // stride)
    total = max((count - 1) * stride + extent - size, 0)
    begin = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    starts = range(-begin, count * stride - begin, stride)
    return [[i for i in range(start, start + extent, dilation) if 0 <= i < size] for start in starts]


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER", "VALID"])
@pytest.mark.parametrize("rank", [1, 2, 4])
def test_pools_follow_the_definition(device, rank, auto_pad):
    """onnxruntime lacks four axes, and departs from the specification when auto_pad meets dilations, strides beyond
    the kernel or ceil mode."""
    rng = np.random.default_rng(rank)
    sizes, kernel, strides, dilations = (ints(rng, low, high, rank) for low, high in ((5, 8), (1, 3), (2, 4), (1, 2)))
    x = normal(rng, 1, 1, *sizes).round(1)
    per_axis = [windows_by_definition(*axis, auto_pad) for axis in zip(sizes, kernel, strides, dilations)]
    places = np.arange(x.size).reshape(sizes)
    windows = [places[np.ix_(*window)].ravel() for window in itertools.product(*per_axis)]
    shape = (1, 1, *map(len, per_axis))
    best = np.reshape([window[x.flat[window].argmax()] for window in windows], shape)
    means = np.reshape([x.flat[window].mean() for window in windows], shape)
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "auto_pad": auto_pad}
    assert_same(ours(device, "MaxPool", [x], outputs=2, ceil_mode=1, **attributes), [x.ravel()[best], best])
    assert_same(ours(device, "AveragePool", [x], ceil_mode=1, **attributes), [means])


@pytest.mark.parametrize("op_type", ["MaxPool", "AveragePool", "LpPool"])
def test_input_shorter_than_the_window(device, op_type):
    x = normal(np.random.default_rng(0), 1, 2, 2, 4, 4)
    attributes = {"kernel_shape": [3, 2, 2], "strides": [2, 2, 2]}
    assert ours(device, op_type, [x], **attributes)[0].shape == (1, 2, 0, 2, 2)
    check(device, op_type, [x], ceil_mode=1, **attributes)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (1, 2, 3, 4, 5), (0, 2, 3, 3)])
def test_global_pools_match_onnxruntime(device, op_type, shape):
    check(device, op_type, [normal(np.random.default_rng(0), *shape)])


@pytest.mark.parametrize("with_shape", [False, True])
def test_max_unpool_keeps_the_last_value_of_an_index(device, with_shape):
    rng = np.random.default_rng(0)
    attributes = {"kernel_shape": [3, 3], "strides": [2, 1], "pads": [1, 0, 0, 1]}
    image = normal(rng, 2, 2, 6, 5)
    _, indices = onnxruntime("MaxPool", [image], outputs=2, **attributes)
    operands = [normal(rng, *indices.shape), indices, *([np.array(image.shape)] if with_shape else [])]
    check(device, "MaxUnpool", operands, stored=(2,), **attributes)
