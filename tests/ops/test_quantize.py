import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import onnx_mps
from onnx_mps.errors import ExecutionError, UnsupportedError
from onnx_mps.ir.dtypes import Packed
from onnx_mps.ops.standard.quantize import dequantize_linear, quantize_linear
from tests.support.graphs import assert_matches_onnxruntime, assert_same, make_model, node_model

WHOLE_BYTES = [np.int8, np.uint8, np.int16, np.uint16]
SUB_BYTE = [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2]
NARROW_FLOATS = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e5m2fnuz,
    ml_dtypes.float4_e2m1fn,
]


def integers(random, shape, dtype):
    limits = ml_dtypes.iinfo(dtype)
    return np.asarray(random.integers(limits.min, limits.max + 1, shape)).astype(dtype)


def layouts(random, count=9):
    """Shapes of a tensor and its scales with the attributes for them: per tensor, per axis and blocked in turn."""
    for i in range(count):
        shape = [int(n) for n in random.choice([2, 3, 5, 8, 17], random.integers(2, 5))]
        axis, block = int(random.integers(-len(shape), len(shape))), int(random.choice([2, 3, 8, 16]))
        blocked = list(shape)
        blocked[axis] = -(-shape[axis] // block)
        choices = [((), {}), ((shape[axis],), {"axis": axis}), (blocked, {"axis": axis, "block_size": block})]
        yield shape, *choices[i % 3]


def scales(random, shape, dtype=np.float32):
    return np.asarray(random.uniform(0.01, 0.03, shape)).astype(dtype)


def round_trip_model(x, scale, zero, opset=25, quantizing=None, **attributes):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["q"], **attributes, **quantizing or {}),
        helper.make_node("DequantizeLinear", ["q", "scale", "zero"], ["y"], **attributes),
    ]
    return make_model(nodes, {"x": x}, ["y"], {"scale": scale, "zero": zero}, opset), {"x": x}


def assert_matches_reference(model, feeds, device):
    ours = onnx_mps.load(model).to(device).run_numpy(feeds)
    assert_same(ours, ReferenceEvaluator(model).run(None, feeds), rtol=0, atol=0)


@pytest.mark.parametrize("held", WHOLE_BYTES)
@pytest.mark.parametrize("real", [np.float32, np.float16])
def test_quantize_matches_onnxruntime(held, real, device):
    random = np.random.default_rng(0)
    for shape, scale_shape, attributes in layouts(random):
        x = (random.standard_normal(shape) * 2).astype(real)
        inputs = [x, scales(random, scale_shape, real), integers(random, scale_shape, held)]
        assert_matches_onnxruntime(*node_model("QuantizeLinear", inputs, stored=[1, 2], **attributes), device)


@pytest.mark.parametrize("held", [*WHOLE_BYTES, *SUB_BYTE, np.int32])
def test_dequantize_matches_onnxruntime(held, device):
    random = np.random.default_rng(1)
    for i, (shape, scale_shape, attributes) in enumerate(layouts(random)):
        zero = None if held is np.int32 or i > 5 else integers(random, scale_shape, held)
        inputs = [integers(random, shape, held), scales(random, scale_shape), zero]
        model, feeds = node_model("DequantizeLinear", inputs, stored=[0, 2], opset=25, **attributes)
        assert_matches_onnxruntime(model, feeds, device, rtol=1e-6, atol=0)


@pytest.mark.parametrize("held", SUB_BYTE)
def test_sub_byte_round_trip(held, device):
    random = np.random.default_rng(2)
    for shape, scale_shape, attributes in layouts(random, 6):
        x = (random.standard_normal(shape) * 0.1).astype(np.float32)
        model = round_trip_model(x, scales(random, scale_shape), integers(random, scale_shape, held), **attributes)
        assert_matches_reference(*model, device)


@pytest.mark.parametrize("held", NARROW_FLOATS)
@pytest.mark.parametrize("saturate", [0, 1])
def test_narrow_float_round_trip(held, saturate, device):
    random = np.random.default_rng(3)
    for shape, scale_shape, attributes in layouts(random, 3):
        x = (random.standard_normal(shape) * 10.0 ** random.integers(-3, 4, shape)).astype(np.float32)
        scale, zero = scales(random, scale_shape), np.zeros(scale_shape, held)
        model = round_trip_model(x, scale, zero, quantizing={"saturate": saturate}, **attributes)
        assert_matches_reference(*model, device)


@pytest.mark.parametrize("precision", [0, TensorProto.FLOAT, TensorProto.BFLOAT16])
def test_the_scale_or_the_attribute_sets_the_precision(precision, device):
    """From opset 23 the specification divides in float16 where onnxruntime divides in float32; it wins."""
    x = np.random.default_rng(4).uniform(-99, 99, 200).astype(np.float16)
    inputs = [x, np.float16(0.0123), np.int16(5)]
    assert_matches_reference(*node_model("QuantizeLinear", inputs, opset=23, precision=precision), device)


def test_output_dtypes(device):
    x = np.linspace(-200, 200, 13, dtype=np.float32)
    assert_matches_reference(*node_model("QuantizeLinear", [x, np.float32(1)], output_dtype=TensorProto.INT8), device)
    for scale, output_dtype in (np.float32(0.37), TensorProto.FLOAT16), (np.float16(0.37), TensorProto.FLOAT):
        model = node_model("DequantizeLinear", [x.astype(np.int16), scale], opset=23, output_dtype=output_dtype)
        assert_matches_reference(*model, device)


def test_a_scale_that_is_only_an_exponent(device):
    codes, scale = np.arange(-4, 4, dtype=np.int8).reshape(2, 4), np.array([0.25, 64], ml_dtypes.float8_e8m0fnu)
    model, feeds = node_model(
        "DequantizeLinear", [codes, scale], stored=[1], opset=24, axis=0, output_dtype=TensorProto.FLOAT
    )
    assert_same(onnx_mps.load(model).to(device).run_numpy(feeds), [codes * np.float32([[0.25], [64]])])


@pytest.mark.parametrize(("domain", "opset"), [("", 10), ("", 13), ("com.microsoft", 13)])
def test_early_versions_and_ties(domain, opset, device):
    x = np.float32([0.5, 1.5, 2.5, -0.5, 300, -300]) * 2
    for op_type, data in ("QuantizeLinear", x), ("DequantizeLinear", np.uint8([0, 7, 255])):
        model = node_model(op_type, [data, np.float32(2), np.uint8(3)], opset=opset, domain=domain)
        assert_matches_onnxruntime(*model, device)


def test_empty_strided_and_unaligned_inputs(device):
    whole = torch.randn(6, 33, generator=torch.Generator().manual_seed(0))
    for view in lambda x: x.t(), lambda x: x[1:], lambda x: x[:0], lambda x: x[2, 3], lambda x: x[:1].expand(4, 33):
        scale, zero = torch.tensor(0.05, device=device), torch.tensor(-3, dtype=torch.int8, device=device)
        codes = ((whole / scale.cpu()).round() - 3).clamp(-128, 127).to(torch.int8)
        assert torch.equal(quantize_linear(view(whole.to(device)), scale, zero).cpu(), view(codes))
        values = dequantize_linear(view(codes.to(device)), scale, zero).cpu()
        assert torch.equal(values, (view(codes).float() + 3) * scale.cpu())


def test_a_scale_can_be_learned(device):
    codes = torch.arange(12, dtype=torch.int8).reshape(3, 4)
    scale = torch.ones(3, device=device, requires_grad=True)
    dequantize_linear(codes.to(device), scale, axis=0).sum().backward()
    assert scale.grad.tolist() == codes.sum(1).tolist()


def test_a_round_trip_exports_with_a_dynamic_batch(device):
    x = np.random.default_rng(5).standard_normal((4, 3, 5)).astype(np.float32)
    module = onnx_mps.load(round_trip_model(x, np.float32([0.1, 0.2, 0.3]), np.int8([1, 2, 3]))[0]).to(device)
    x = torch.from_numpy(x).to(device)
    program = torch.export.export(module, (x,), dynamic_shapes=[{0: torch.export.Dim("batch", min=2)}])
    assert torch.equal(program.module()(x.repeat(3, 1, 1)).cpu(), module(x).cpu().repeat(3, 1, 1))


def test_one_launch_each(counts):
    x, scale = torch.randn(4, 32).to("mps"), torch.rand(4, 2).to("mps")
    weight = Packed(torch.arange(64, dtype=torch.uint8).to("mps"), (4, 32), TensorProto.INT4)
    zero = Packed(torch.arange(4, dtype=torch.uint8).to("mps"), (4, 2), TensorProto.INT4)
    for function, data in (quantize_linear, x), (dequantize_linear, weight):
        function(data, scale, zero, block_size=16)
        counts.clear()
        function(data, scale, zero, block_size=16)
        assert (counts.launches.total(), counts.waits.total(), counts.uploads.total()) == (1, 0, 0)


@pytest.mark.parametrize(
    ("scale_shape", "zero_shape", "attributes", "cause"),
    [
        ((3,), (3,), {"axis": 1}, r"needs \[8\]"),
        ((2, 3), (2, 3), {"block_size": 4}, r"needs \[2, 2\]"),
        ((8,), (2,), {}, "zero point has shape"),
        ((8,), (8,), {"axis": 2}, "axis 2"),
    ],
)
def test_scales_that_do_not_fit_are_named(scale_shape, zero_shape, attributes, cause, device):
    inputs = [np.zeros((2, 8), np.uint8), np.ones(scale_shape, np.float32), np.zeros(zero_shape, np.uint8)]
    model, feeds = node_model("DequantizeLinear", inputs, **attributes)
    with pytest.raises(ExecutionError, match=cause):
        onnx_mps.load(model).to(device).run_numpy(feeds)


def test_division_in_float64_is_refused():
    inputs = [np.ones(3, np.float32), np.float32(1)]
    with pytest.raises(UnsupportedError, match="float64"):
        onnx_mps.load(node_model("QuantizeLinear", inputs, opset=23, precision=TensorProto.DOUBLE)[0])
