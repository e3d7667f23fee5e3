"""Quantised files give the float model's layers, and onnxruntime's results."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto
from onnx.helper import make_node, tensor_dtype_to_np_dtype
from torch import nn

import onnx_mps
from onnx_mps.nn.layers.quantized import QuantizedLayer
from tests.support.contrib_checks import codes, floats
from tests.support.graphs import assert_matches_onnxruntime, make_model, run_onnxruntime
from tests.support.quantized import CASES, error, exported, feeds, quantized

LAYERS = (nn.Linear, nn.Embedding, nn.Conv1d, nn.Conv2d)
MICROSOFT = "com.microsoft"


def layers_of(module):
    """By path, the stock class and the shape of the weights."""
    found = ((path, layer, kind) for path, layer in module.named_modules() for kind in LAYERS)
    return {path: (kind, layer.weight.shape) for path, layer, kind in found if isinstance(layer, kind)}


def quantized_layers(module):
    return [layer for layer in module.modules() if isinstance(layer, QuantizedLayer)]


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize("options", [{}, {"trainable": False}, {"optimize": False}], ids=str)
@pytest.mark.parametrize(("name", "way"), CASES)
def test_agrees_with_onnxruntime(name, way, options, device):
    """The limits are the zoo's. Where activations are rounded, one step can flip and spread."""
    file, inputs = quantized(name, way), feeds(name)
    (ours,) = onnx_mps.load(file, **options).to(device).run_numpy(inputs)
    (theirs,) = run_onnxruntime(onnx.load_from_string(file), inputs)
    assert error(ours, theirs) < (1e-3 if "4" in way else 5e-2)


@pytest.mark.parametrize("way", ["dynamic", "qlinear"])
def test_integer_layers_round_as_integer_arithmetic_does(way, device):
    """Dequantised operands would be off in the last bits of nearly every element."""
    model, inputs = onnx.load_from_string(quantized("vision", way)), feeds("vision")
    stem = next(node for node in model.graph.node if node.op_type in ("QLinearConv", "Add"))
    pooled = next(node for node in model.graph.node if node.input[:1] == stem.output[:1])
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name=pooled.output[0]))
    assert isinstance(onnx_mps.load(model).stem, QuantizedLayer)
    assert_matches_onnxruntime(model, inputs, device, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "way"), CASES)
def test_layers_are_the_float_models(name, way):
    module, original = onnx_mps.load(quantized(name, way)), onnx_mps.load(exported(name))
    assert layers_of(module) == layers_of(original)
    # Only the quantisers of 4 bits leave Gemm and Gather nodes alone.
    assert len(quantized_layers(module)) >= len(layers_of(module)) - 2 * ("4" in way)
    for path, layer in module.named_modules():
        if isinstance(layer, QuantizedLayer):
            assert layer.weight_quantized.element_size() == 1
            assert error(layer.weight.numpy(), original.get_submodule(path).weight.detach().numpy()) < 0.15


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("way", ["dynamic", "4-bit"])
def test_blocks_are_the_float_models(way, dynamo):
    modules = onnx_mps.load(quantized("text", way, dynamo)), onnx_mps.load(exported("text", dynamo))
    ours, theirs = ({path: type(part).__name__ for path, part in module.named_modules()} for module in modules)
    assert {path: kind.removeprefix("Quantized") for path, kind in ours.items()} == theirs


@pytest.mark.parametrize("way", ["dynamic", "dynamic per channel", "4-bit"])
def test_a_frozen_module_packs_projections_and_saves_them_apart(way, path):
    file = quantized("text", way)
    module = onnx_mps.load(file, trainable=False)
    assert module.get_submodule("layers.1.qkv").weight.shape == (96, 32)
    assert module.get_submodule("layers.1.gate_up_proj").weight.shape == (96, 32)
    onnx_mps.save_onnx(module, path)
    saved, original = (
        {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        for model in (onnx.load(path), onnx.load_from_string(file))
    )
    np.testing.assert_equal(saved, original)


@pytest.mark.parametrize("name", ["text", "vision"])
def test_a_dynamic_file_for_three_samples_takes_six(name):
    module, x = onnx_mps.load(quantized(name, "dynamic")), feeds(name)["x"]
    (three,), (six,) = module.run_numpy({"x": x}), module.run_numpy({"x": np.concatenate([x, x])})
    assert error(six, np.concatenate([three, three])) < 5e-2


def test_samples_of_a_quantised_lstm_are_joined_along_its_batch_axis():
    model, x = onnx.load_from_string(quantized("speech", "dynamic", batch=1)), feeds("speech")["x"]
    expected = np.concatenate([run_onnxruntime(model, {"x": sample[None]})[0] for sample in x], axis=1)
    assert error(onnx_mps.load(model).run_numpy({"x": x})[0], expected) < 5e-2


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("op", "shape", "attributes"),
    [
        ("Conv", (6, 2, 3, 3), {"group": 2, "strides": [2, 3], "dilations": [2, 1], "pads": [1, 2, 1, 2]}),
        ("Conv", (6, 4, 2, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("Conv", (6, 4, 3, 3), {"pads": [0, 1, 1, 0]}),
        ("ConvTranspose", (4, 3, 3, 3), {"group": 2, "strides": [2, 2], "output_padding": [1, 0], "pads": [1] * 4}),
    ],
)
def test_convolutions_and_their_gradients(op, shape, attributes, device):
    axis = int(op == "ConvTranspose")
    weights = {"q": codes(RNG, np.int8, *shape), "s": RNG.uniform(0.005, 0.01, shape[axis]).astype(np.float32)}
    weights["conv.bias"] = floats(RNG, 6)
    nodes = [make_node("DequantizeLinear", ["q", "s"], ["w"], axis=axis)]
    nodes.append(make_node(op, ["x", "w", "conv.bias"], ["y"], **attributes))
    x = floats(RNG, 2, 4, 9, 8)
    model = make_model(nodes, {"x": x}, ["y"], weights)
    assert_matches_onnxruntime(model, {"x": x}, device)

    def gradients(module):
        given = torch.from_numpy(x).to(device).requires_grad_()
        return torch.autograd.grad(module.to(device)(given).square().sum(), [given, module.conv.bias])

    module = onnx_mps.load(model)
    assert quantized_layers(module) == [module.conv]
    for ours, expected in zip(gradients(module), gradients(onnx_mps.load(model, dequantize=True))):
        assert error(ours.cpu(), expected.cpu().numpy()) < 1e-5


@pytest.mark.parametrize("to", [TensorProto.INT8, TensorProto.UINT4, TensorProto.INT16, TensorProto.FLOAT8E4M3FN])
@pytest.mark.parametrize(
    ("scales", "layout"), [((), {}), ((6,), {"axis": 0}), ((32,), {}), ((6, 2), {"block_size": 16})]
)
def test_a_table_and_the_head_that_is_tied_to_it(to, scales, layout, device):
    dtype, is_float = tensor_dtype_to_np_dtype(to), to == TensorProto.FLOAT8E4M3FN
    weights = {"table.weight_quantized": RNG.integers(0, 15, (6, 32)).astype(dtype)}
    weights |= {"s": RNG.uniform(0.1, 0.2, scales).astype(np.float32)}
    weights |= {"z": RNG.integers(0, 1 if is_float else 9, scales).astype(dtype)}
    nodes = [
        make_node("DequantizeLinear", list(weights), ["w"], **layout),
        make_node("Gather", ["w", "x"], ["rows"], name="/table/Gather"),
        make_node("Transpose", ["w"], ["t"], name="/head/Transpose"),
        make_node("MatMul", ["rows", "t"], ["y"], name="/head/MatMul"),
    ]
    inputs = {"x": np.array([[0, 5, -2]])}
    model = make_model(nodes, inputs, ["y"], weights)
    assert_matches_onnxruntime(model, inputs, device, atol=1e-4)
    assert_matches_onnxruntime(model, inputs, device, atol=1e-4, dequantize=True)
    module = onnx_mps.load(model).to(device)
    assert module.head.weight_quantized is module.table.weight_quantized
    assert module.head.weight_quantized.numel() == (96 if to == TensorProto.UINT4 else 192)


@pytest.mark.parametrize("to", [TensorProto.INT8, TensorProto.INT4])
def test_a_row_outside_the_table_is_an_error(to, device):
    weights = {"q": np.ones((6, 32), tensor_dtype_to_np_dtype(to)), "s": np.ones((6, 2), np.float32)}
    nodes = [make_node("DequantizeLinear", ["q", "s"], ["w"], block_size=16), make_node("Gather", ["w", "x"], ["y"])]
    inputs = {"x": np.array([6])}
    with pytest.raises((onnx_mps.ExecutionError, torch.AcceleratorError), match="out of"):
        onnx_mps.load(make_model(nodes, inputs, ["y"], weights)).to(device).run_numpy(inputs)


def test_the_tables_of_a_fused_embedding(device):
    shapes = {"words": (9, 80), "positions": (5, 80), "segments": (2, 80), "gamma": (80,), "beta": (80,)}
    weights = {f"{name}.weight_quantized": codes(RNG, np.uint8, *shape) for name, shape in shapes.items()}
    inputs = {"x": np.array([[1, 8, 3]], np.int32), "kinds": np.array([[0, 1, 1]], np.int32)}
    names = [*inputs, *weights, "", *["s"] * 5, *["z"] * 5]
    node = make_node("QEmbedLayerNormalization", names, ["y", "counts"], domain=MICROSOFT, epsilon=1e-5)
    model = make_model([node], inputs, ["y"], weights | {"s": np.float32(0.01), "z": np.uint8(128)})
    for dequantize in (False, True):
        assert_matches_onnxruntime(model, inputs, device, dequantize=dequantize)
        assert layers_of(onnx_mps.load(model, dequantize=dequantize)).keys() == {"words", "positions", "segments"}


def test_a_bias_that_is_floored_at_run_time(device):
    """As onnxruntime's quantiser wrote a dynamic convolution before version 1.17."""
    weights = {"w": codes(RNG, np.uint8, 3, 2, 3), "ws": np.float32(0.05), "wz": np.uint8(128)}
    weights |= {"conv.bias": floats(RNG, 3), "shape": np.array([1, -1, 1])}
    nodes = [
        make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        make_node("Mul", ["s", "ws"], ["step"]),
        make_node("Div", ["conv.bias", "step"], ["steps"]),
        make_node("Floor", ["steps"], ["floored"]),
        make_node("Cast", ["floored"], ["whole"], to=TensorProto.INT32),
        make_node("Reshape", ["whole", "shape"], ["bias"]),
        make_node("ConvInteger", ["q", "w", "z", "wz"], ["sum"]),
        make_node("Add", ["sum", "bias"], ["total"]),
        make_node("Cast", ["total"], ["real"], to=TensorProto.FLOAT),
        make_node("Mul", ["real", "step"], ["y"]),
    ]
    inputs = {"x": floats(RNG, 2, 2, 7)}
    model = make_model(nodes, inputs, ["y"], weights)
    assert_matches_onnxruntime(model, inputs, device, rtol=1e-5)
    assert len(quantized_layers(onnx_mps.load(model))) == 1
    assert type(onnx_mps.load(model, dequantize=True).conv) is nn.Conv1d


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QAttention"])
def test_the_operators_of_onnxruntimes_optimiser(op, device):
    weights = {"w": codes(RNG, np.int8, 8, 24), "ws": RNG.uniform(0.005, 0.01, 24).astype(np.float32)}
    weights |= {"wz": np.zeros(24, np.int8), "fc.bias": floats(RNG, 24)}
    inputs = {
        "DynamicQuantizeMatMul": ["x", "w", "ws", "wz", "fc.bias"],
        "MatMulIntegerToFloat": ["q", "w", "s", "ws", "z", "wz", "fc.bias"],
        "QAttention": ["q", "w", "fc.bias", "s", "ws", "", "z", "wz"],
    }[op]
    nodes = [make_node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"])]
    nodes.append(make_node(op, inputs, ["y"], domain=MICROSOFT, **({"num_heads": 2} if op == "QAttention" else {})))
    x = {"x": floats(RNG, 2, 5, 8)}
    model = make_model(nodes, x, ["y"], weights)
    assert_matches_onnxruntime(model, x, device)
    assert isinstance(onnx_mps.load(model).fc, QuantizedLayer)
    plain = onnx_mps.load(model, dequantize=True)
    assert type(plain.fc) is nn.Linear
    assert error(plain.run_numpy(x)[0], run_onnxruntime(model, x)[0]) < 2e-2


def test_a_pair_is_one_launch_and_a_repeated_pair_none(counts):
    def pair(x, y):
        return make_node("QuantizeLinear", [x, "s"], [f"{y}q"]), make_node("DequantizeLinear", [f"{y}q", "s"], [y])

    nodes = [*pair("x", "a"), make_node("Transpose", ["a"], ["b"]), *pair("b", "y")]
    x = floats(RNG, 4, 5)
    model = make_model(nodes, {"x": x}, ["y"], {"s": np.float32(0.01)})
    assert_matches_onnxruntime(model, {"x": x}, "mps", rtol=0, atol=0)
    module, given = onnx_mps.load(model).to("mps"), torch.from_numpy(x).to("mps")
    counts.clear()
    module(given)
    assert counts.launches.total() == 1
