"""A quantised file stays quantised when it is saved with adapters or new layers."""

import numpy as np
import onnx
import peft
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps import save_onnx
from onnx_mps.nn.layers.quantized import QuantizedLayer
from tests.support.graphs import run_onnxruntime
from tests.support.quantized import error, feeds, quantized


def example(name):
    return torch.from_numpy(feeds(name)["x"])


def assert_saved_alike(model, name, way, path, **options):
    """The limits are those of the zoo: where activations are rounded, one step flips and spreads."""
    saved, x = onnx.load(save_onnx(model, path, **options)), feeds(name, 5)["x"]
    onnx.checker.check_model(saved)
    (theirs,) = run_onnxruntime(saved, {saved.graph.input[0].name: x})
    ours = model.eval()(torch.from_numpy(x)).numpy(force=True)
    assert error(ours, theirs) < (1e-3 if "4" in way else 5e-2)
    return saved, theirs


def codes(model):
    integers = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8, onnx.TensorProto.INT4, onnx.TensorProto.UINT4)
    stored = [tensor for tensor in model.graph.initializer if tensor.data_type in integers and tensor.dims]
    return sorted(onnx.numpy_helper.to_array(tensor).tobytes() for tensor in stored)


def with_lora(name, way, targets, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, **options)
    model = peft.get_peft_model(onnx_mps.load(quantized(name, way)), config)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(
    ("name", "way", "targets", "options"),
    [
        ("text", "4-bit", "all-linear", {}),
        ("text", "4-bit", ["query", "key"], {"lora_bias": True, "lora_dropout": 0.5, "use_rslora": True}),
        ("text", "4-bit with tables", ["embed", "value"], {}),
        ("text", "4-bit qdq", ["query", "down"], {}),
        ("text", "dynamic", "all-linear", {}),
        ("text", "qlinear", ["value", "down", "head"], {}),
        ("vision", "dynamic", ["stem", "fc"], {}),
        ("vision", "qdq per channel", ["stem", "block.2"], {}),
        ("vision", "qlinear", ["stem", "block.2", "fc"], {}),
    ],
)
def test_adapters_become_branches_beside_the_untouched_weights(name, way, targets, options, device, path):
    model, original = with_lora(name, way, targets, **options).to(device), quantized(name, way)
    saved, adapted = assert_saved_alike(model, name, way, path)
    assert codes(saved) == codes(onnx.load_from_string(original))
    assert error(adapted, run_onnxruntime(onnx.load_from_string(original), feeds(name, 5))[0]) > 0.1

    def layers(module):
        return [path for path, layer in module.named_modules() if isinstance(layer, QuantizedLayer)]

    assert layers(onnx_mps.load(path)) == layers(onnx_mps.load(original))


def test_a_disabled_adapter_leaves_the_file_as_it_was(path):
    model = with_lora("text", "4-bit", ["query"])
    with model.disable_adapter():
        saved = onnx.load(save_onnx(model, path))
    assert saved.graph.node == onnx.load_from_string(quantized("text", "4-bit")).graph.node


@pytest.mark.long
def test_an_adapter_of_another_kind_is_exported_around_the_layer(path):
    model = with_lora("text", "4-bit", ["layers.0.query"], use_dora=True)
    with pytest.raises(onnx_mps.SaveError, match="example_inputs"):
        save_onnx(model, path)
    saved, _ = assert_saved_alike(model, "text", "4-bit", path, example_inputs=example("text"))
    assert codes(saved) == codes(onnx.load_from_string(quantized("text", "4-bit")))


@pytest.mark.parametrize("way", ["dynamic", "qdq", "qlinear"])
@pytest.mark.long
def test_new_layers_around_a_quantised_one(way, path):
    module = onnx_mps.load(quantized("vision", way))
    module.fc = nn.Sequential(module.fc, nn.Tanh())
    saved, _ = assert_saved_alike(module, "vision", way, path, example_inputs=example("vision"))
    assert codes(saved) == codes(onnx.load_from_string(quantized("vision", way)))


def test_a_changed_scale_that_is_a_constant_of_the_file_is_refused(path):
    module = onnx_mps.load(quantized("text", "dynamic"))
    module.head.weight_scale = 2 * module.head.weight_scale
    with pytest.raises(onnx_mps.SaveError, match="'head' has weight_scale="):
        save_onnx(module, path)


def test_a_float_head_in_place_of_a_quantised_one(path):
    module = onnx_mps.load(quantized("text", "dynamic"))
    module.head = nn.Linear(32, 2)
    with pytest.raises(onnx_mps.SaveError, match="quantised Linear"):
        save_onnx(module, path)
    assert_saved_alike(module, "text", "dynamic", path, example_inputs=example("text"))


def test_quantised_layers_that_changed_places_keep_their_own_scales(path):
    module = onnx_mps.load(quantized("text", "dynamic"))
    layer = module.layers[1]
    layer.query, layer.value = layer.value, layer.query
    _, swapped = assert_saved_alike(module, "text", "dynamic", path)
    assert not np.allclose(swapped, onnx_mps.load(quantized("text", "dynamic")).run_numpy(feeds("text", 5))[0], 0.01)


def test_an_adapter_on_a_table_whose_codes_go_straight_into_a_product_is_refused(path):
    with pytest.raises(onnx_mps.SaveError, match="no float input and result of 'embed'"):
        save_onnx(with_lora("text", "dynamic", ["embed"]), path)
