import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

import onnx_mps
from onnx_mps.ir.dtypes import CODED_FLOATS, type_name
from onnx_mps.ops.helpers.narrow_floats import decode, encode
from tests.support.graphs import assert_same, make_model
from tests.support.layer_checks import ours
from tests.support.samples import FLOATS, INTEGERS, int64, random_array

E8M0 = TensorProto.FLOAT8E8M0


def every_value(onnx_type):
    dtype = helper.tensor_dtype_to_np_dtype(onnx_type)
    codes = np.arange(2 ** ml_dtypes.finfo(dtype).bits).astype(np.uint8)
    return codes, codes.view(dtype).astype(np.float32)


def values_and_midpoints(onnx_type):
    values = np.unique(every_value(onnx_type)[1].astype(np.float64))
    values = values[np.isfinite(values)]
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(np.float32)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)])


@pytest.mark.parametrize("onnx_type", sorted(CODED_FLOATS), ids=type_name)
def test_every_code_decodes(onnx_type, device):
    codes, values = every_value(onnx_type)
    np.testing.assert_array_equal(decode(torch.from_numpy(codes).to(device), onnx_type).cpu(), values)


@pytest.mark.parametrize("onnx_type", sorted(CODED_FLOATS - {E8M0}), ids=type_name)
@pytest.mark.parametrize("saturate", [True, False])
def test_encoding_rounds_to_nearest_even(onnx_type, saturate, device):
    dtype = helper.tensor_dtype_to_np_dtype(onnx_type)
    x = values_and_midpoints(onnx_type)
    x = np.concatenate([x, x * 1.07, np.float32([np.inf, -np.inf, 3e38, 1e-30, -0.0])])
    expected = numpy_helper.saturate_cast(x, dtype) if saturate else x.astype(dtype)
    codes = encode(torch.from_numpy(x).to(device), onnx_type, saturate).cpu().numpy()
    np.testing.assert_array_equal(codes.view(dtype).astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_scales_round_as_asked(round_mode, dtype, device):
    x = np.maximum(values_and_midpoints(E8M0), 2.0**-127).astype(dtype)
    fraction, exponent = np.frexp(x)
    rounds_up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    (scales,) = ours(device, "Cast", [x], opset=24, to=E8M0, round_mode=round_mode)
    np.testing.assert_array_equal(scales.view(np.uint8), np.minimum(exponent + 126 + rounds_up, 254))


def test_scales_out_of_range(device):
    """The specification's table; onnx.reference differs from it."""
    x = torch.tensor([0, 1e-40, torch.inf, torch.nan], device=device)
    assert encode(x, E8M0, saturate=True).tolist() == [0, 0, 254, 255]
    assert encode(x, E8M0, saturate=False, round_mode="nearest").tolist() == [255] * 4


@pytest.mark.parametrize(("opset", "expected"), [(23, np.nan), (24, 240)])
def test_infinity_saturates_in_fnuz_types_since_opset_24(opset, expected, device):
    (y,) = ours(device, "Cast", [np.float32([np.inf])], opset=opset, to=TensorProto.FLOAT8E4M3FNUZ)
    np.testing.assert_array_equal(y.astype(np.float32), [expected])


@pytest.mark.parametrize("source", [*INTEGERS, np.bool_])
def test_integers_wrap_or_round(source, device):
    x = random_array(np.random.default_rng(0), [30], source)
    for target in [*INTEGERS, *FLOATS[2:], np.bool_]:
        to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
        assert_same(ours(device, "Cast", [x], to=to), [x.astype(target)], rtol=0, atol=0)


def test_four_bit_integers_round_floats_and_wrap_integers(device):
    (y,) = ours(device, "Cast", [np.float32([0.5, 1.5, -2.6, 7.9, -8])], to=TensorProto.INT4)
    assert y.astype(np.int8).tolist() == [0, 2, -3, 7, -8]
    (y,) = ours(device, "Cast", [int64([3, 8, -9])], to=TensorProto.INT4)
    assert y.astype(np.int8).tolist() == [3, -8, 7]


def test_bit_cast_between_four_bit_types(device):
    x = np.arange(16).astype(ml_dtypes.uint4)
    (y,) = ours(device, "BitCast", [x], opset=26, to=TensorProto.INT4)
    assert y.astype(np.int8).tolist() == [*range(8), *range(-8, 0)]


def test_casts_and_fills_follow_half_and_stay_finite(device):
    lowest = numpy_helper.from_array(np.float32([np.finfo(np.float32).min]))
    nodes = [
        helper.make_node("Cast", ["ids"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("Shape", ["ids"], ["shape"]),
        helper.make_node("ConstantOfShape", ["shape"], ["mask"], value=lowest),
    ]
    feeds = {"ids": int64([1, 2])}
    module = onnx_mps.load(make_model(nodes, feeds, ["floats", "mask"])).half().to(device)
    assert_same(module.run_numpy(feeds), [np.float16([1, 2]), np.float16([-65504, -65504])], rtol=0)
