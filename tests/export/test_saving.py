"""The saved file is the original graph, and computes what the module does."""

import copy
import pickle
import warnings

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from torch import nn
from torch.nn.utils import parametrizations, prune

import onnx_mps
from onnx_mps import SaveError, save_onnx
from tests.support import export_models as networks
from tests.support.graphs import assert_same, make_model, node_model, run_onnxruntime
from tests.support.nn_models import EXPORTERS, EXPORTS, assert_file_matches, exported, inputs, loaded, perturbed

node = helper.make_node


def values(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def assert_saved_alike(module, path, feeds):
    save_onnx(module, path)
    assert_same(module.run_numpy(feeds), run_onnxruntime(path, feeds))


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("name", "exporter"), EXPORTS)
@pytest.mark.long
def test_tuned_weights_are_saved_after_the_source_is_gone(name, exporter, device, path, tmp_path):
    before = onnx.load_from_string(exported(name, exporter))
    helper.set_model_props(before, {"labels": "cat, dog"})
    onnx.save(before, source := tmp_path / "source.onnx")
    module = pickle.loads(pickle.dumps(onnx_mps.load(source)))
    source.unlink()
    perturbed(module).to(device).train()(*inputs(name))
    save_onnx(module, path)
    assert_file_matches(module.eval(), path, name)
    after = onnx.load(path)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert (after.opset_import, after.metadata_props) == (before.opset_import, before.metadata_props)
    torch.testing.assert_close(dict(onnx_mps.load(path).named_parameters()), dict(module.cpu().named_parameters()))


@pytest.mark.parametrize(
    ("kind", "weights", "attributes"),
    [
        ("DequantizeLinear", [(values(33, 65) * 2).astype(ml_dtypes.int4), values(65)], {}),
        ("DequantizeLinear", [values(70, 65).astype(ml_dtypes.float8_e4m3fn), values(65)], {}),
        ("DequantizeLinear", [(values(70, 65) * 9).astype(np.int8), values(65)], {}),
        ("MatMul", [values(2, 70), values(70, 65)], {}),
        ("MatMul", [values(2, 7).astype(ml_dtypes.bfloat16), values(7, 5).astype(ml_dtypes.bfloat16)], {}),
        ("Gemm", [values(2, 70).astype(float), values(70, 65).astype(float), values(1, 65).astype(float)], {}),
        ("Concat", [np.arange(2000), np.arange(3)], {"axis": 0}),
    ],
)
def test_an_untouched_model_is_saved_bit_for_bit(kind, weights, attributes, device, path):
    model, _ = node_model(kind, weights, stored=range(len(weights)), **attributes)
    assert onnx.load(save_onnx(onnx_mps.load(model).to(device), path)) == model


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_go_back_in_the_files_dtype(dtype, path):
    module = perturbed(loaded("vision")).to(dtype)
    save_onnx(module, path)
    reference = loaded("vision")
    reference.load_state_dict(module.state_dict())
    assert_file_matches(reference, path, "vision")


def test_weights_in_constants_of_subgraphs_are_saved(path):
    def branch(name):
        weight = node("Constant", [], [f"{name}.weight"], value=numpy_helper.from_array(values(4, len(name))[:, :3]))
        nodes = [weight, node("MatMul", ["x", f"{name}.weight"], [name])]
        return helper.make_graph(nodes, name, [], [helper.make_tensor_value_info(name, 1, [None, 3])])

    choice = node("If", ["flag"], ["y"], then_branch=branch("left"), else_branch=branch("right"))
    feeds = {"x": values(2, 4), "flag": np.array(True)}
    module = onnx_mps.load(make_model([choice], feeds, ["y"]))
    module.left, module.right = nn.Linear(4, 6), nn.Linear(4, 6, bias=False)
    assert_saved_alike(module, path, feeds)
    feeds["flag"] = np.array(False)
    assert_same(module.run_numpy(feeds), run_onnxruntime(path, feeds))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    ("name", "layers"),
    [
        ("vision", {"fc": nn.Linear(12, 10)}),
        ("vision", {"fc": nn.Linear(12, 1, bias=False)}),
        ("vision", {"mix": nn.Conv2d(6, 9, 1), "fc": nn.Linear(9, 2), "group": nn.GroupNorm(2, 6)}),
        ("text", {"head": nn.Linear(16, 3), "words": nn.Embedding(50, 16)}),
    ],
    ids=["wider", "without bias", "two layers", "with a new bias"],
)
def test_a_new_head_is_saved(name, layers, exporter, path):
    module = loaded(name, exporter)
    for attribute, layer in layers.items():
        setattr(module, attribute, layer)
    assert_file_matches(module, save_onnx(module, path), name)
    declared = onnx.load(path).graph.output[0].type.tensor_type.shape.dim
    assert declared[0].dim_param
    assert declared[-1].dim_value == module(*inputs(name)).shape[-1]
    assert set(onnx_mps.load(path).state_dict()) >= set(module.state_dict())


@pytest.mark.parametrize("channels", [1, 4])
def test_a_head_whose_bias_is_reshaped_in_the_graph_can_change_size(channels, path):
    nodes = [
        node("Conv", ["x", "head.w_0"], ["h"]),
        node("Reshape", ["head.b_0", "shape"], ["b"]),
        node("Add", ["h", "b"], ["y"]),
    ]
    weights = {"head.w_0": values(channels, 3, 1, 1), "head.b_0": values(channels), "shape": [1, channels, 1, 1]}
    module = onnx_mps.load(make_model(nodes, feeds := {"x": values(2, 3, 5, 5)}, ["y"], weights))
    module.head = nn.Conv2d(3, 5, 1)
    assert_saved_alike(module, path, feeds)


@pytest.mark.parametrize(
    "reparametrize",
    [
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
    ],
)
def test_computed_weights_are_saved_as_they_are_now(reparametrize, path):
    module = loaded("text")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        reparametrize(module.twice)
    before = copy.deepcopy(perturbed(module).train().state_dict())
    save_onnx(module, path)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert_file_matches(module.eval(), path, "text")


def test_a_compiled_module_is_saved(path):
    module = perturbed(loaded("text"))
    assert_file_matches(module, save_onnx(torch.compile(module, backend="eager"), path), "text")


def double_the_result(module):
    (output,) = module.graph.find_nodes(op="output")
    with module.graph.inserting_before(output):
        output.args = (module.graph.call_function(torch.mul, (output.args[0], 2)),)
    module.recompile()


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda m: setattr(m, "fc", nn.Sequential(nn.Linear(12, 3))), "'fc' is a .*Sequential"),
        (lambda m: setattr(m, "fc", Scaled(12, 5)), "'fc' is a .*Scaled"),
        (lambda m: setattr(m, "fc", nn.LazyLinear(5)), r"'fc\.weight' has no values"),
        (lambda m: setattr(m, "fc", nn.Identity()), "(?s)'fc'.*outputs="),
        (lambda m: setattr(m, "fc", nn.Linear(13, 5)), r"'fc\.weight' does not fit"),
        (lambda m: setattr(m, "fc", nn.Linear(12, 5, device="meta")), r"'fc\.weight' has no values"),
        (lambda m: setattr(m, "mix", nn.Conv2d(6, 12, 3, bias=False)), "'mix' has kernel_size"),
        (lambda m: setattr(m.mix, "stride", (2, 2)), "'mix' has stride"),
        (lambda m: setattr(m.stem[0], "padding_mode", "reflect"), r"'stem\.0' has padding_mode"),
        (lambda m: setattr(m.group, "eps", 0.1), "'group' has eps"),
        (lambda m: setattr(m.stem[2], "running_mean", None), r"'stem\.2\.running_mean' was removed"),
        (lambda m: setattr(m, "classifier", nn.Linear(12, 3)), "'classifier' was added"),
        (lambda m: setattr(m.fc, "gain", nn.Parameter(torch.ones(1))), r"'fc\.gain' was added"),
        (lambda m: delattr(m, "up"), "'up' was removed"),
        (lambda m: setattr(m.fc, "forward", torch.relu), "forward method of 'fc'"),
        (lambda m: m.fc.register_forward_hook(Scaled.forward), "'fc' has a forward hook"),
        (lambda m: m.register_forward_pre_hook(Scaled.forward), "the module has a forward hook"),
        (double_the_result, "fx graph was edited"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_graph_cannot_express_is_refused(change, named, path):
    change(module := loaded("vision"))
    for each in (module, copy.deepcopy(module)):
        with pytest.raises(SaveError, match=named):
            save_onnx(each, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("number", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("name", ["fc.weight", "stem.2.running_var"])
def test_weights_that_diverged_are_refused(name, number, device, path):
    module = loaded("vision")
    module.state_dict()[name].view(-1)[0] = number
    with pytest.raises(SaveError, match=f"'{name}' holds NaN or infinity"):
        save_onnx(module.to(device), path)


@pytest.mark.parametrize("classes", [12, 5])
@pytest.mark.parametrize("reader", ["Reshape", "Expand"])
def test_a_new_head_before_a_view_that_the_module_skips(reader, classes, path):
    nodes = [
        node("Gemm", ["x", "fc.weight", "fc.bias"], ["h"], transB=1),
        node(reader, ["h", "shape"], ["r"]),
        node("Softmax", ["r"], ["y"]),
    ]
    weights = {"fc.weight": values(6, 4), "fc.bias": values(6), "shape": [-1 if reader == "Reshape" else 1, 6]}
    module = onnx_mps.load(make_model(nodes, feeds := {"x": values(2, 4)}, ["y"], weights))
    module.fc = nn.Linear(4, classes)
    assert_saved_alike(module, path, feeds)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_a_stem_for_other_channels_changes_the_declared_input(exporter, path):
    module = networks.loaded("network", exporter)
    module.stem[0] = nn.Conv2d(1, networks.WIDTH, 3)
    networks.assert_file_agrees(module, save_onnx(module, path), (torch.randn(2, 1, 9, 8),))
    assert networks.declared(onnx.load(path).graph.input[0])[1] == 1


def test_a_stem_that_the_nodes_before_it_do_not_feed_is_refused(path):
    module = loaded("vision")
    module.stem[0] = nn.Conv2d(1, 8, 3, 2, 1)
    with pytest.raises(SaveError, match=r"'stem\.0\.weight' does not fit the graph: .* 1 channels"):
        save_onnx(module, path)


def test_shared_weights_are_parted_once_they_differ(path):
    nodes = [
        node("Gather", ["words.weight", "x"], ["h"]),
        node("Gemm", ["h", "words.weight"], ["y"], "/head/Gemm", transB=1),
    ]
    module = onnx_mps.load(make_model(nodes, feeds := {"x": np.array([1, 2])}, ["y"], {"words.weight": values(5, 3)}))
    module.head.weight = nn.Parameter(perturbed(module).words.weight.detach().clone())
    assert_saved_alike(module, path, feeds)
    assert len(onnx.load(path).graph.initializer) == 1
    assert_saved_alike(perturbed(module), path.with_name("parted.onnx"), feeds)
    module.head = nn.Linear(3, 2)
    assert_saved_alike(module, path.with_name("resized.onnx"), feeds)


def test_an_overflow_of_the_files_dtype_is_refused(path):
    model, _ = node_model("MatMul", [values(2, 3).astype(np.float16), values(3, 4).astype(np.float16)], stored=[1])
    module = onnx_mps.load(model).float()
    next(module.parameters()).data[0, 0] = 1e5
    with pytest.raises(SaveError, match="overflow the file's float16"):
        save_onnx(module, path)
