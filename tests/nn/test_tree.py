"""The module has the original's layers, names and parameters."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from torch import nn

import onnx_mps
from tests.support.graphs import make_model
from tests.support.nn_models import EXPORTERS, EXPORTS, assert_close, export, inputs, loaded, original, perturbed

node = helper.make_node


def values(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def assert_same_parameters_and_gradients(module, model, arguments):
    for each in (module, model):
        result = each(*arguments)
        (result * torch.linspace(-1, 1, result.numel()).view(result.shape).to(result.device)).sum().backward()
    ours = dict(module.named_parameters(remove_duplicate=False))
    theirs = dict(model.named_parameters(remove_duplicate=False))
    assert ours.keys() == theirs.keys()
    assert len(list(module.parameters())) == len(list(model.parameters()))
    for name, parameter in theirs.items():
        assert_close(ours[name], parameter, 0)
        assert_close(ours[name].grad, parameter.grad)


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_parameters_and_gradients_are_the_originals(name, exporter, device):
    assert_same_parameters_and_gradients(loaded(name, exporter).to(device), original(name), inputs(name, 1))


@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
def test_layers_are_stock_and_take_the_originals_state(name, exporter):
    module, model = loaded(name, exporter), perturbed(original(name))
    for path, layer in model.named_modules():
        if getattr(layer, "weight", None) is not None:
            assert type(module.get_submodule(path)) is type(layer)
    module.load_state_dict(model.state_dict(), strict=True)
    assert_close(module(*inputs(name)), model(*inputs(name)))


class Unusual(nn.Module):
    """Weights that no layer of the original owns, beside children that are layers."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
        self.encoder.self_attn.out_proj.bias.data += 1  # an exporter may drop a bias of zeros
        self.rms = nn.RMSNorm(8, eps=1e-6)
        self.projection, self.temperature = nn.Parameter(torch.randn(8, 8)), nn.Parameter(torch.tensor(2.0))
        self.kernel, self.offset = nn.Parameter(torch.randn(3, 8)), nn.Parameter(torch.randn(3))

    def forward(self, x):
        x = self.rms(self.encoder(x)) @ self.projection / self.temperature
        return F.linear(x.mean(1), self.kernel, self.offset)


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.long
def test_bare_parameters_keep_their_names_and_layouts(exporter):
    torch.manual_seed(0)
    model, arguments = Unusual().eval(), (torch.randn(2, 4, 8),)
    if exporter == "torchscript":  # which cannot export it
        model.rms = nn.Identity()
    module = onnx_mps.load(export(model, arguments, exporter))
    assert type(module.encoder.self_attn.out_proj) is nn.Linear
    assert exporter == "torchscript" or type(module.rms) is nn.RMSNorm
    assert_same_parameters_and_gradients(module, model, arguments)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_tied_weights_stay_tied(exporter, device):
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Tanh(), nn.Linear(4, 9, bias=False)), torch.tensor([[1, 8]] * 2)
    model[2].weight = model[0].weight
    module = onnx_mps.load(export(model.eval(), (ids,), exporter, do_constant_folding=False)).to(device).half().float()
    assert module.get_submodule("0").weight is module.get_submodule("2").weight
    module.load_state_dict(model.state_dict())
    assert_same_parameters_and_gradients(module, model, (ids,))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["conv2d_7.w_0", "conv2d_7.b_0", "linear_2.w_0"], ["conv2d_7", "linear_2"]),
        (["stem_weights", "stem_offset", "fc_0_w"], ["stem", "fc_0"]),
        (
            [
                "StatefulPartitionedCall/net/conv/Conv2D/ReadVariableOp:0",
                "StatefulPartitionedCall/net/conv/BiasAdd/ReadVariableOp:0",
                "StatefulPartitionedCall/net/dense/MatMul/ReadVariableOp:0",
            ],
            ["net.conv", "net.dense"],
        ),
        (["const_fold_opt__12", "const_fold_opt__13", "207"], ["conv_0", "linear_0"]),
    ],
    ids=["paddle", "old paddle", "tf2onnx", "nameless"],
)
@pytest.mark.parametrize("as_nodes", [False, True], ids=["initializers", "constants"])
def test_other_exporters_get_readable_names(names, expected, as_nodes):
    weights = dict(zip(names, [values(4, 3, 1, 1), values(4), values(5, 2)]))
    nodes = [node("Conv", ["x", *names[:2]], ["h"]), node("MatMul", ["h", names[2]], ["y"])]
    constants = [node("Constant", [], [name], value=numpy_helper.from_array(array)) for name, array in weights.items()]
    feeds = {"x": values(1, 3, 5, 5)}
    module = onnx_mps.load(
        make_model(constants + nodes, feeds, ["y"]) if as_nodes else make_model(nodes, feeds, ["y"], weights)
    )
    conv, linear = expected
    assert list(dict(module.named_parameters())) == [f"{conv}.weight", f"{conv}.bias", f"{linear}.weight"]


def test_settings_masks_and_tables_are_not_parameters():
    positions = np.arange(6, dtype=np.float32)[:, None] * np.float32([1, 0.1])
    constants = {
        "a": np.float32(2),
        "b": np.float32(1e-5),
        "c": np.triu(np.full((6, 4), -1e9, np.float32), 1),
        "d": np.concatenate([np.sin(positions), np.cos(positions)], 1),
        "e": np.tril(np.ones((6, 4), np.float32)),
    }
    steps = [("Pow", "a"), ("Add", "b"), ("Add", "c"), ("Mul", "d"), ("Mul", "e"), ("Mul", "f")]
    nodes = [node(kind, [f"h{index}", name], [f"h{index + 1}"]) for index, (kind, name) in enumerate(steps)]
    module = onnx_mps.load(make_model(nodes, {"h0": values(6, 4)}, ["h6"], constants | {"f": values(4)}))
    assert list(module.state_dict()) == list(dict(module.named_parameters())) == ["f"]


def test_a_nameless_table_that_is_looked_up_is_an_embedding():
    model = make_model([node("Gather", ["12", "ids"], ["y"])], {"ids": np.array([1])}, ["y"], {"12": values(9, 4)})
    assert type(onnx_mps.load(model).embedding_0) is nn.Embedding


def test_a_detectors_bins_are_kept_but_not_learned():
    nodes = [node("Softmax", ["x"], ["p"], axis=1), node("Conv", ["p", "dfl.weight"], ["y"])]
    bins = {"dfl.weight": np.arange(16, dtype=np.float32).reshape(1, 16, 1, 1)}
    module = onnx_mps.load(make_model(nodes, {"x": values(1, 16, 4, 3)}, ["y"], bins))
    assert (list(module.parameters()), list(module.state_dict())) == ([], ["dfl.weight"])


def test_quantisation_scales_are_not_learned():
    stem = "onnx::MatMul_7"
    nodes = [
        node("DynamicQuantizeLinear", ["x"], ["q", "s", "z"]),
        node("Mul", ["s", f"{stem}_scale"], ["scales"], "/fc/Mul"),
        node("MatMulInteger", ["q", f"{stem}_quantized", "z"], ["sums"], "/fc/MatMul"),
        node("Cast", ["sums"], ["floats"], "/fc/Cast", to=1),
        node("Mul", ["floats", "scales"], ["y"], "/fc/Mul_1"),
    ]
    weights = {f"{stem}_quantized": (values(8, 6) * 20).astype(np.int8), f"{stem}_scale": values(6) ** 2}
    module = onnx_mps.load(make_model(nodes, {"x": values(2, 8)}, ["y"], weights))
    assert not any(parameter.requires_grad or parameter.numel() for parameter in module.parameters())
    assert set(module.state_dict()) == {"fc.weight_quantized", "fc.weight_scale"}
