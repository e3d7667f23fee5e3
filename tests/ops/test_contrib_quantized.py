import numpy as np
import pytest

import onnx_mps
from tests.support.contrib_checks import (
    both,
    check,
    check_codes,
    codes,
    contrib_model,
    floats,
    maybe,
    pick,
    run,
    scales,
)
from tests.support.graphs import assert_same

seeded = pytest.mark.parametrize("seed", range(4))


def operand(rng, dtype, *shape, size=0.02):
    return [codes(rng, dtype, *shape), scales(rng, size), codes(rng, dtype)]


def result(rng, dtype, size=0.03):
    return operand(rng, dtype, size=size)[1:]


def weight(rng, rows, columns):
    dtype, each = pick(rng, np.int8, np.uint8), pick(rng, (), (columns,))
    return codes(rng, dtype, rows, columns), scales(rng, 0.005, *each), codes(rng, dtype, *each) // 4


def draw(seed):
    return np.random.default_rng(seed), (np.uint8, np.int8)[seed % 2]


@seeded
def test_matmul_integer_to_float(seed, device):
    rng = np.random.default_rng(seed)
    a, a_scale, a_zero = operand(rng, np.uint8, 2, 3, 300)
    b, b_scale, b_zero = weight(rng, 300, 6)
    optional = [maybe(rng, x) for x in (a_zero, b_zero, floats(rng, 6))]
    check(device, "MatMulIntegerToFloat", [a, b, a_scale, b_scale, *optional])


@seeded
def test_dynamic_quantize_matmul(seed, device):
    rng = np.random.default_rng(seed)
    b, b_scale, b_zero = weight(rng, 300, 6)
    inputs = [floats(rng, 2, 3, 300), b, b_scale, maybe(rng, b_zero), maybe(rng, floats(rng, 6))]
    check(device, "DynamicQuantizeMatMul", inputs, stored=range(1, 5))


@pytest.mark.parametrize("seed", range(8))
def test_qgemm(seed, device):
    rng = np.random.default_rng(seed)
    flags = {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1), "alpha": pick(rng, 1.0, 0.5)}
    a = operand(rng, np.uint8, *((40, 9) if flags["transA"] else (9, 40)))
    b, *parameters = weight(rng, 40, 6)
    c = maybe(rng, rng.integers(-999, 999, pick(rng, (6,), (9, 6), (9, 1), ()), np.int32))
    inputs = [*a, b.T.copy() if flags["transB"] else b, *parameters, c]
    if seed % 2:
        check_codes(device, "QGemm", inputs + result(rng, np.uint8), **flags)
    else:
        check(device, "QGemm", inputs, **flags)


@pytest.mark.parametrize("quant_type", [0, 1])
def test_matmul_bnb4(quant_type, device):
    rng = np.random.default_rng(0)
    stored, details = [codes(rng, np.uint8, 53), scales(rng, 1, 7)], {"K": 21, "N": 5, "block_size": 16}
    details |= {"quant_type": quant_type, "stored": (1, 2)}
    ours, (transposed,) = both(device, "MatMulBnb4", [np.eye(21, dtype=np.float32), *stored], **details)
    assert_same(ours, [transposed])
    # With transB=0 onnxruntime's CPU kernel returns garbage, so its documentation decides.
    x = floats(rng, 2, 3, 5)
    assert_same(run(device, "MatMulBnb4", [x, *stored], transB=0, **details), [x @ transposed.T])


@seeded
def test_qattention(seed, device):
    rng = np.random.default_rng(seed)
    x, x_scale, x_zero = operand(rng, np.uint8, 2, 3, 8)
    w, w_scale, w_zero = weight(rng, 8, 24)
    past = floats(rng, 2, 2, 2, 4, 4) if seed % 2 else None
    inputs = [x, w, floats(rng, 24), x_scale, w_scale, maybe(rng, np.array([3, 2], np.int32)), x_zero, w_zero, past]
    check(device, "QAttention", inputs, outputs=1 + seed % 2, num_heads=2, unidirectional=seed % 2, atol=1e-4)


@pytest.mark.parametrize("with_segments", [False, True])
def test_quantized_embed_layer_normalization(with_segments, device):
    rng = np.random.default_rng(0)
    ids, segment_ids, mask = (rng.integers(0, n, (2, 4), np.int32) for n in (9, 2, 2))
    tables = [operand(rng, np.uint8, *shape) for shape in [(9, 8), (6, 8), (2, 8), (8,), (8,)]]
    if not with_segments:
        segment_ids, tables[2] = None, [None] * 3
    data, sizes, zeros = zip(*tables)
    inputs = [ids, segment_ids, *data, np.sort(mask)[:, ::-1].copy(), *sizes, *zeros]
    check(device, "QEmbedLayerNormalization", inputs, outputs=2, stored=range(2, 7))


def test_a_step_of_a_quantised_lstm_is_one_launch(counts):
    rng = np.random.default_rng(0)
    w, r = (codes(rng, np.int8, 2, rows, 16) for rows in (5, 4))
    steps = [scales(rng, 0.01, 2), np.zeros(2, np.int8)] * 2
    inputs = [floats(rng, 30, 2, 5), w, r, *[None] * 5, *steps]
    model, feeds = contrib_model("DynamicQuantizeLSTM", inputs, direction="bidirectional", hidden_size=4)
    onnx_mps.load(model).to("mps").run_numpy(feeds)
    assert counts.launches["rounded_lstm_step"] == 30
    assert counts.launches.total() < 60


@pytest.mark.parametrize("seed", range(6))
def test_dynamic_quantize_lstm(seed, device):
    rng = np.random.default_rng(seed)
    direction = ("forward", "reverse", "bidirectional")[seed % 3]
    count, dtype = 1 + (direction == "bidirectional"), pick(rng, np.int8, np.uint8)
    each = (count, 16) if seed % 2 else (count,)
    zero = np.full(each, 0 if dtype == np.int8 else 64, dtype)
    w, r = (codes(rng, dtype, count, rows, 16) for rows in (5, 4))
    b, h, c, p = (maybe(rng, floats(rng, count, *shape)) for shape in [(32,), (2, 4), (2, 4), (12,)])
    inputs = [floats(rng, 6, 2, 5), w, r, b, None, h, c, p]
    inputs += [scales(rng, 0.01, *each), zero, scales(rng, 0.01, *each), zero]
    check(device, "DynamicQuantizeLSTM", inputs, outputs=3, direction=direction, hidden_size=4)

    # onnxruntime also counts the padding into the range of the input, so here the two only agree to a step.
    inputs[4] = np.array([6, 3], np.int32)
    assert_same(*both(device, "DynamicQuantizeLSTM", inputs, outputs=3, direction=direction, hidden_size=4), atol=0.03)


@seeded
@pytest.mark.parametrize("name", ["QLinearAdd", "QLinearMul"])
def test_qlinear_arithmetic(name, seed, device):
    rng, dtype = draw(seed)
    inputs = operand(rng, dtype, 4, 1, 20) + operand(rng, dtype, *pick(rng, (), (5, 1), (20,))) + result(rng, dtype)
    check_codes(device, name, inputs)
    zeros, absent = ([x if i not in (2, 5, 7) else zero for i, x in enumerate(inputs)] for zero in (dtype(0), None))
    assert_same(run(device, name, absent), run(device, name, zeros))


@pytest.mark.parametrize("zero_point", [2, 3])
@pytest.mark.parametrize("name", ["QLinearAdd", "QLinearMul"])
def test_ties_with_a_constant_fall_like_onnxruntimes(name, zero_point, device):
    step = np.float32(2 / 255)
    a = [np.arange(256, dtype=np.uint8), step, np.uint8(128 if name == "QLinearAdd" else 0)]
    b = [np.array([255], np.uint8), step / 2] if name == "QLinearAdd" else [np.array([1], np.uint8), np.float32(0.5)]
    check(device, name, [*a, *b, np.uint8(0), step, np.uint8(zero_point)])


@seeded
@pytest.mark.parametrize(
    ("name", "size", "attributes"),
    [
        ("QLinearSigmoid", 0.005, {}),
        ("QLinearLeakyRelu", 0.02, {"alpha": 0.3}),
        ("QLinearSoftmax", 0.01, {"softmax_opset": 13, "axis": 1}),
        ("QLinearSoftmax", 0.01, {"softmax_opset": 11, "axis": 2}),
        ("QLinearGlobalAveragePool", 0.02, {}),
        ("QLinearGlobalAveragePool", 0.02, {"channels_last": 1}),
    ],
)
def test_qlinear_function(name, size, attributes, seed, device):
    rng, dtype = draw(seed)
    check_codes(device, name, operand(rng, dtype, 2, 6, 3, 5) + result(rng, dtype, size), **attributes)


@pytest.mark.parametrize("seed", range(12))
def test_qlinear_average_pool(seed, device):
    rng, dtype = draw(seed)
    rank = pick(rng, 1, 2, 3)
    attributes = {name: pick(rng, 0, 1) for name in ("ceil_mode", "channels_last", "count_include_pad")}
    attributes |= {"kernel_shape": rng.integers(2, 4, rank).tolist(), "strides": rng.integers(1, 3, rank).tolist()}
    inputs = operand(rng, dtype, 2, *[6] * (rank + 1)) + result(rng, dtype)
    check_codes(device, "QLinearAveragePool", inputs, pads=rng.integers(0, 2, 2 * rank).tolist(), **attributes)


@seeded
def test_qlinear_concat_and_where(seed, device):
    rng, dtype = draw(seed)
    x, y = operand(rng, dtype, 3, 20), operand(rng, dtype, 3, 20)
    check_codes(device, "QLinearConcat", result(rng, dtype) + x + y, axis=pick(rng, 0, -1))
    check_codes(device, "QLinearWhere", [rng.random((2, 1, 20)) < 0.5, *x, *y, *result(rng, dtype)])


@pytest.mark.parametrize("keepdims", [0, 1])
def test_qlinear_reduce_mean(keepdims, device):
    x, scale, zero = operand(np.random.default_rng(0), np.int8, 3, 4, 5)
    mean = ((x - zero.astype(float)) * scale).mean((0, 2), keepdims=bool(keepdims))
    expected = np.clip(np.rint(mean / 0.015625) + 3, -128, 127).astype(np.int8)
    inputs = [x, scale, zero, np.float32(0.015625), np.int8(3)]
    assert_same(run(device, "QLinearReduceMean", inputs, axes=[0, -1], keepdims=keepdims), [expected])
