"""A differential: the same thing is done to the original model and to ours, and both must give the same."""

import copy
import gc
import pickle
import re
import weakref

import pytest
import torch
import torchinfo
from torch import nn
from torch.utils.checkpoint import checkpoint

import onnx_mps
from onnx_mps.lowering.program import PATH
from tests.support import zoo
from tests.support.graphs import run_onnxruntime
from tests.support.nn_models import EXPORTERS, assert_close, export
from tests.support.originals import arguments, pair

FAMILIES = [
    *((name, exporter) for name in ("resnet", "vgg", "convnext", "unet", "bert", "llama") for exporter in EXPORTERS),
    ("gpt2", "torchscript"),
    ("albert", "torchscript"),
]


def main_tensor(value):
    while not isinstance(value, torch.Tensor):
        value = value[0]
    return value


def callable_modules(module, model):
    """The paths at which both have a module that runs, and ours has not taken in a BatchNorm."""
    theirs = dict(model.named_modules(remove_duplicate=False))
    for path, part in module.named_modules():
        assert path in theirs
        is_folded = isinstance(part, nn.Conv2d) and part.bias is not None and theirs[path].bias is None
        if path and type(part).__name__ not in ("Group", "GroupList", "LayerList") and not is_folded:
            yield path


def record(model, paths, given):
    calls = {path: [] for path in paths}
    for path in paths:
        keep = lambda _, inputs, output, path=path: calls[path].append((inputs, main_tensor(output).clone()))  # noqa: E731
        model.get_submodule(path).register_forward_hook(keep)
    with torch.no_grad():
        model(*given)
    return calls


@pytest.mark.sweep(every=5)
@pytest.mark.parametrize(("name", "exporter"), FAMILIES)
@pytest.mark.long
def test_every_module_gives_the_originals_tensors_in_the_model_and_alone(name, exporter, accelerator):
    module, model = pair(name, exporter, accelerator)
    paths = list(callable_modules(module, model))
    alone = {path: copy.deepcopy(module.get_submodule(path)) for path in paths}
    ours, theirs = record(module, paths, arguments(name)), record(model, paths, arguments(name))
    assert len(paths) > 15
    for path in paths:
        assert len(ours[path]) == len(theirs[path]) > 0, path
        for (_, output), (_, expected) in zip(ours[path], theirs[path]):
            assert_close(output, expected, 1e-3)
        if alone[path]._modules:
            with torch.no_grad():
                assert_close(main_tensor(alone[path](*ours[path][-1][0])), expected, 1e-3)


@pytest.mark.parametrize(("name", "exporter"), FAMILIES)
@pytest.mark.long
def test_every_block_of_the_original_is_there(name, exporter):
    module, model = pair(name, exporter)
    composite = [path for path, part in model.named_modules() if path and part._modules and "pooler" not in path]
    ran = {path for path, calls in record(model, composite, arguments(name)).items() if calls}
    # Nothing in the file tells whether ALBERT's group ran its one layer three times, or was run three times.
    assert ran - set(callable_modules(module, model)) <= {"model.encoder.albert_layer_groups.0"}


class Checkpointed(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return checkpoint(self.inner, x, use_reentrant=False)


def grad_cam(model, x):
    kept = []
    model.layer4.register_forward_hook(lambda _, __, output: kept.append(output))
    (gradient,) = torch.autograd.grad(model(x)[:, 1].sum(), kept)
    return (gradient.mean((2, 3), keepdim=True) * kept[0]).sum(1)


def backward_hook(model, x):
    kept = []
    model.layer2[1].register_full_backward_hook(lambda _, inputs, outputs: kept.extend([*inputs, *outputs]))
    model(x).square().sum().backward()
    return torch.stack(kept)


def changing_hooks(model, x):
    model.layer2.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))
    model.layer3[0].register_forward_hook(lambda _, __, output: output - 1)
    model.layer1[1].relu.register_forward_hook(lambda _, __, output: output + 0.5)
    return model(x)


def without_a_block(model, x):
    model.layer4[1] = nn.Identity()
    return model(x)


def wrapped(model, x):
    model.layer2 = Checkpointed(model.layer2)
    model(x).square().sum().backward()
    return model.fc.weight.grad


def other_activation(model, x):
    model.layer1[0].relu = nn.GELU()
    return model(x)


def edited_chain(model, x):
    del model.layer2[1]
    model.layer1.append(nn.Tanh())
    model.maxpool.stride = 1
    return model(x)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.parametrize(
    "action",
    [
        grad_cam,
        backward_hook,
        changing_hooks,
        without_a_block,
        wrapped,
        other_activation,
        edited_chain,
        lambda model, x: model.layer2(model.layer1(x[:, :1].repeat(1, 64, 1, 1))),
        lambda model, x: pickle.loads(pickle.dumps(model.layer1))(x[:, :1].repeat(1, 64, 1, 1)),
        lambda model, x: nn.Sequential(*list(model.children())[:-2])(x),
    ],
    ids=lambda action: action.__name__,
)
def test_what_people_do_to_a_resnet(action, exporter, accelerator):
    module, model = pair("resnet", exporter, accelerator)
    assert_close(action(module, *arguments("resnet", accelerator)), action(model, *arguments("resnet")), 1e-3)


def test_torchinfo_sees_the_same_shapes():
    def shapes(model):
        rows = torchinfo.summary(model, input_data=arguments("resnet"), verbose=0).summary_list
        return [(row.var_name, row.output_size, row.num_params) for row in rows[1:]]

    assert shapes(pair("resnet")[0]) == shapes(pair("resnet")[1])


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_slices_hold_the_originals_children(exporter):
    module, model = pair("vgg", exporter)
    for each in (module, model):
        each[0][:7].requires_grad_(False)
    frozen = [[name for name, p in each.named_parameters() if not p.requires_grad] for each in (module, model)]
    assert frozen[0] == frozen[1]
    assert isinstance(module[0], nn.Sequential)
    assert [type(child) for child in module[0]] == [type(child) for child in model[0]]
    assert_close(module[:3](*arguments("vgg")), model[:3](*arguments("vgg")))


def test_a_dropped_child_keeps_its_number_and_can_be_filled():
    module, model = pair("vgg")
    assert type(module[3]) is nn.Identity
    module[3] = model[3] = nn.Tanh()
    assert_close(module(*arguments("vgg")), model(*arguments("vgg")))


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.long
def test_layers_can_be_dropped_from_a_transformer(exporter):
    module, model = pair("bert", exporter)
    for each in (module, model):
        layers = each.model.encoder.layer
        each.model.encoder.layer = nn.ModuleList([layers[2], layers[0]])
    assert_close(module(*arguments("bert")), model(*arguments("bert")))


def test_a_layers_mask_is_its_own(accelerator):
    """The layers prepare their mask once between them, unless one is given another."""
    module, model = pair("bert", device=accelerator)
    for each in (module, model):
        each.model.encoder.layer[1].register_forward_pre_hook(lambda _, x: (x[0], x[1].flip(0), *x[2:]))
    assert_close(module(*arguments("bert")), model(*arguments("bert")))


@pytest.mark.parametrize("name", ["bert", "llama"])
@pytest.mark.long
def test_blocks_cost_no_launches_for_the_mask_that_they_share(name, counts):
    def launches(layers):
        module = pair(name, device="mps")[0]
        owner, attribute = (module.model, "layers") if name == "llama" else (module.model.encoder, "layer")
        setattr(owner, attribute, getattr(owner, attribute)[:layers])
        given = arguments(name, "mps")
        with torch.no_grad():
            module(*given)
            counts.clear()
            module(*given)
        assert not counts.waits
        return counts.launches.copy()

    none, one, two, three = (launches(layers).total() for layers in range(4))
    assert three - two == two - one <= one - none


@pytest.mark.long
def test_checkpointing_keeps_the_gradients_and_a_third_of_the_activations(accelerator):
    module = pair("deep bert", device=accelerator)[0].train()
    weights = {parameter.untyped_storage().data_ptr() for parameter in module.parameters()}

    def step():
        saved = {}

        def pack(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = module(*arguments("bert", accelerator, batch=20))
        gradients = torch.autograd.grad(result[..., 0].square().sum(), list(module.parameters()))
        return sum(size for pointer, size in saved.items() if pointer not in weights), gradients

    plain, expected = step()
    module.gradient_checkpointing_enable()
    checkpointed, gradients = step()
    module.gradient_checkpointing_disable()
    assert checkpointed < plain / 3
    assert step()[0] == plain
    for ours, theirs in zip(gradients, expected):
        assert_close(ours, theirs, 1e-5)


def test_checkpointing_counts_each_batch_once():
    module, model = (each.train() for each in pair("resnet"))
    module.gradient_checkpointing_enable()
    for each in (module, model):
        each(*arguments("resnet")).square().sum().backward()
    for name, expected in model.state_dict().items():
        assert_close(module.state_dict()[name], expected.float(), 1e-3)


@pytest.mark.parametrize("exporter", EXPORTERS)
def test_outputs_may_be_modules(exporter):
    module, model = pair("resnet", exporter, outputs=["layer2", "layer4.0"])
    expected = record(model, module.output_names, arguments("resnet"))
    for result, name in zip(module(*arguments("resnet")), ["layer2", "layer4.0"]):
        assert_close(result, expected[name][0][1], 1e-3)
    assert not hasattr(module, "fc")
    with pytest.raises(onnx_mps.InputError, match="called 2 times"):
        pair("resnet", exporter, outputs="layer1.0.relu")


def test_a_block_can_be_edited_with_fx_and_its_copies_are_not():
    module, (x,) = pair("resnet")[0], arguments("resnet")
    twin, expected, block = copy.deepcopy(module), module(x), module.layer4[1]
    output = block.graph.output_node()
    with block.graph.inserting_before(output):
        output.args = (block.graph.call_function(torch.mul, (output.args[0], 0)),)
    block.recompile()
    for each in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_close(each(x), module.fc.bias.expand(3, -1))
    assert_close(twin(x), expected, 0)


def test_a_dropped_model_frees_its_weights_at_once():
    gc.collect()
    gc.disable()
    try:
        module = pair("bert")[0]
        module(*arguments("bert"))
        weight = weakref.ref(module.model.encoder.layer[0].output.dense.weight)
        del module
        assert weight() is None
    finally:
        gc.enable()


def test_a_shallow_copy_of_a_layer_uses_its_own_weights():
    layer = copy.copy(pair("resnet")[0].fc)
    layer._parameters = {"weight": torch.zeros(5, 32), "bias": torch.zeros(5)}  # as DataParallel's replicas do
    assert not layer(torch.ones(2, 32)).any()


@pytest.mark.download
def test_the_scopes_of_the_zoos_pytorch_exports_are_callable():
    """A scope counts if the file has a node in it that computes on more than sizes, and is not a folded BatchNorm's."""
    names = ["minilm", "piper", "kokoro", "yolov8_nudenet", "resnet18_bn"]
    names += [name for name in zoo.ZOO if name.endswith(("_ts", "_dynamo"))]
    total, missing = 0, []
    for name in names:
        module = onnx_mps.load(zoo.build(name))
        nodes = [node for node in module.onnx_source.graph().walk() if node.output.facts.contents is None]
        scopes = {scope for node in nodes for scope in node.stack[: -1 if node.op == "Conv" else None]}
        scopes |= {path for path, layer in module.named_modules() if isinstance(layer, nn.modules.conv._ConvNd)}
        called = {node.meta[PATH] for node in module.onnx_program.nodes() if node.op == "call_module"}
        # A second call is named like `relu_1`, and a scope lacks the modules that were passed through without a call.
        suffixes = {path.split(".", depth)[-1] for path in called for depth in range(path.count(".") + 1)}
        total += len(scopes)
        missing += [(name, scope) for scope in scopes if not {scope, re.sub(r"_\d+$", "", scope)} & suffixes]
    print(f"{total - len(missing)} of {total} scopes are callable; not {sorted(missing)}")
    assert len(missing) <= 0.05 * total


def test_blocks_hold_one_copy_of_a_constant_and_get_it_back(accelerator):
    class Shifted(nn.Module):
        def forward(self, x):
            return torch.maximum(x, torch.arange(80.0)).cumsum(-1)

    x = torch.randn(2, 80)
    module = onnx_mps.load(export(nn.Sequential(Shifted(), Shifted()), (x,), "torchscript"))
    expected = module(x)
    module = copy.deepcopy(module.to("meta").to_empty(device=accelerator))
    assert len([buffer for buffer in module.buffers() if buffer.numel() == 80]) == 1
    assert_close(module(x), expected)


def test_layers_that_are_compiled_one_by_one_share_their_graph():
    torch.compiler.reset()
    module, graphs = pair("bert")[0], []
    expected = module(*arguments("bert"))

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    for layer in module.model.encoder.layer:
        layer.compile(backend=backend, fullgraph=True)
    assert_close(module(*arguments("bert")), expected)
    assert len(graphs) == 1


@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.long
def test_a_chain_with_named_children_is_sequential(exporter):
    module, model = pair("vit", exporter)
    for each in (module, model):
        each.encoder.layers = each.encoder.layers[1:]
    assert_close(module(*arguments("vit")), model(*arguments("vit")))


def test_a_norm_that_permutes_can_be_an_output_and_be_replaced_and_saved(path):
    (module, model), (x,) = pair("convnext"), arguments("convnext")
    assert isinstance(module.features[0][1], nn.LayerNorm)
    assert_close(pair("convnext", outputs="features.0.1")[0](x), model.features[0](x))
    module.features[0][1] = model.features[0][1] = nn.GroupNorm(2, 8)
    onnx_mps.save_onnx(module, path, example_inputs=x[:2])
    assert_close(torch.from_numpy(run_onnxruntime(path, {"x0": x.numpy()})[0]), model(x))


def test_averaging_buffers_into_a_copy_changes_neither_model(device):
    class Shifted(nn.Module):
        def forward(self, x):
            return torch.maximum(x, torch.arange(80.0))

    x = torch.randn(2, 80)
    module = onnx_mps.load(export(Shifted(), (x,), "torchscript")).to(device)
    for average in copy.deepcopy(module), copy.deepcopy(module).half().to(device, torch.float32):
        for mean, buffer in zip(average.buffers(), module.buffers()):
            mean.mul_(0.5).add_(buffer, alpha=0.5)
        assert_close(module(x), Shifted()(x))
        assert_close(average(x), Shifted()(x))


@pytest.mark.parametrize("name", ["bert", "llama"])
def test_a_hook_may_edit_the_mask_in_place_in_inference_mode(name, device):
    def hide_first_token(_, inputs):
        for x in inputs[1:]:
            if isinstance(x, torch.Tensor) and x.dim() == 4 and x.shape[-1] == 7:
                x[..., 0] = False if x.dtype == torch.bool else -1e4

    module, given = pair(name, device=device)[0], arguments(name)
    plain = module(*given)
    layers = module.model.layers if name == "llama" else module.model.encoder.layer
    layers[1].register_forward_pre_hook(hide_first_token)
    with torch.no_grad():
        expected = module(*given)
    assert not torch.allclose(expected, plain, atol=1e-3)
    with torch.inference_mode():
        assert_close(module(*given), expected)


def test_a_size_that_all_layers_take_from_the_first_ones_tensor(tmp_path):
    """The exporter computes Moonshine's rotary width once, from a tensor that stays inside its first layer."""

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.query = nn.Linear(8, 8)

        def forward(self, x, angles):
            width = angles[:, : angles.shape[1] // 2].repeat_interleave(2, dim=-1).shape[1]
            query = self.query(x)
            return torch.cat([query[:, :width].sin(), query[:, width:]], 1) * query[:, :width].sum()

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([Attention(), Attention()])

        def forward(self, x, angles):
            for layer in self.layers:
                x = layer(x, angles)
            return x

    model, given = Encoder(), (torch.randn(2, 8), torch.randn(2, 4))
    axes = {"input_names": ["x", "angles"], "dynamic_axes": {"angles": [0, 1]}}
    torch.onnx.export(model, given, path := tmp_path / "model.onnx", dynamo=False, **axes)
    torch.testing.assert_close(onnx_mps.load(path)(*given), model(*given))


def test_a_copy_of_a_wrapper_that_passes_attributes_on_is_such_a_wrapper():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["fc"], modules_to_save=["layer4.1"], init_lora_weights=False)
    model, (x,) = peft.get_peft_model(pair("resnet")[0], config).eval(), arguments("resnet")
    twin = copy.deepcopy(model)
    assert type(twin) is type(model) and list(twin.state_dict()) == list(model.state_dict())
    assert set(twin.parameters()).isdisjoint(model.parameters())
    torch.testing.assert_close(twin(x), model(x))


def test_a_deep_copy_keeps_the_class_by_which_torch_func_knows_an_ensemble():
    model = pair("resnet")[0]
    assert torch.func.stack_module_state([model, copy.deepcopy(model)])[0]["fc.bias"].ndim == 2
