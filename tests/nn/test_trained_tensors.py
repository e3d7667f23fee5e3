"""Files as optimisers and converters leave them train the tensors that their originals train, and no others."""

import copy
import io

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import onnx_mps
from tests.support import quantized
from tests.support.graphs import assert_same, run_onnxruntime


class Net(nn.Module):
    def __init__(self, call, **members):
        super().__init__()
        self.call = call
        for name, member in members.items():
            (self.register_buffer if type(member) is torch.Tensor else self.__setattr__)(name, member)

    def forward(self, x):
        return self.call(self, x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exported(model, x):
    torch.onnx.export(model.eval(), (x,), file := io.BytesIO(), dynamo=False, opset_version=17, input_names=["x"])
    return onnx.load_from_string(file.getvalue())


def optimized(file, path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(file.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return onnx.load(path)


def after_training(model, x, optimizer=torch.optim.SGD, lr=0.1):
    target = torch.randn(model(x).shape, generator=torch.Generator().manual_seed(1))
    steps = optimizer(model.parameters(), lr=lr)
    for _ in range(3):
        steps.zero_grad()
        F.mse_loss(model(x), target).backward()
        steps.step()
    return model(x).detach()


def assert_trains_alike(file, model, x, **options):
    ours, expected = (after_training(each, x, **options) for each in (onnx_mps.load(file), copy.deepcopy(model)))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def small_network():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 4)).half().float()


def with_half_weights(file):
    for tensor in file.graph.initializer:
        name = tensor.name
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float16), f"{name}_fp16"))
        file.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [name], to=TensorProto.FLOAT))
    return file


@pytest.mark.parametrize("computes_in_half", [False, True])
def test_float16_weights_train_in_float32_and_are_saved_as_they_were(computes_in_half, path):
    model, x = small_network(), torch.randn(4, 3, 5, 5).half()
    file = exported(copy.deepcopy(model).half(), x) if computes_in_half else exported(model, x.float())
    file = file if computes_in_half else with_half_weights(file)
    assert_trains_alike(file, model, x.float(), optimizer=torch.optim.AdamW, lr=1e-3)
    module, feeds = onnx_mps.load(file), {"x": (x if computes_in_half else x.float()).numpy()}
    assert_same(module.run_numpy(feeds), run_onnxruntime(file, feeds), 1e-2, 1e-3)
    assert list(onnx.load(onnx_mps.save_onnx(module, path)).graph.initializer) == list(file.graph.initializer)
    assert {weight.dtype for weight in onnx_mps.load(file, trainable=False).parameters()} == {torch.float16}


@pytest.mark.parametrize(
    ("names", "standardise"),
    [
        (("mean", "istd"), lambda x, offset, scale: (x - offset) * scale),
        (("means", "vars"), lambda x, offset, scale: (x + offset) * scale),
        (("shift", "rescale"), lambda x, offset, scale: x * scale - offset),
        (("shift", "inv_std"), lambda x, offset, scale: x * scale + offset),
        (("mu", "precision"), lambda x, offset, scale: (x - offset[None, None]) * scale[None, None]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_statistics_of_the_input_stay_fixed(names, standardise):
    statistics = dict(zip(names, (torch.randn(16), 1 / (1 + 3 * torch.rand(16)))))
    model = Net(lambda m, x: m.fc(standardise(x, *map(m.get_buffer, names))), fc=nn.Linear(16, 4), **statistics)
    x = torch.randn(2, 5, 16)
    assert_trains_alike(exported(model, x), model, x)


def test_a_learned_scale_and_shift_of_the_input_train():
    weights = {"gamma": nn.Parameter(torch.rand(16) + 0.5), "beta": nn.Parameter(torch.randn(16))}
    model, x = Net(lambda m, x: m.fc(x * m.gamma + m.beta), fc=nn.Linear(16, 4), **weights), torch.randn(2, 16)
    assert_trains_alike(exported(model, x), model, x)


@pytest.mark.parametrize("sides", [(5,), (5, 8)])
def test_prior_boxes_stay_fixed(sides):
    def decode(m, x):
        offsets = m.offsets(x).permute(0, 2, 3, 1).reshape(1, -1, 4)
        centres, sizes = m.priors[None, :, :2], m.priors[None, :, 2:]
        return torch.cat([centres + 0.1 * offsets[..., :2] * sizes, sizes * (0.2 * offsets[..., 2:]).exp()], 2)

    priors = [
        [(x + 0.5) / 7, (y + 0.5) / 5, side / 28, side / 20] for y in range(5) for x in range(7) for side in sides
    ]
    model = Net(decode, offsets=nn.Conv2d(3, 4 * len(sides), 3, 4, 1), priors=torch.tensor(priors))
    x = torch.randn(1, 3, 20, 28)
    assert_trains_alike(exported(model, x), model, x)


def test_a_kernel_that_is_standardised_at_each_call_trains(path):
    def standardised(m, x):
        rows = F.batch_norm(m.kernel.reshape(1, 4, -1), None, None, training=True, momentum=0.0)
        return F.conv2d(x, rows.reshape_as(m.kernel))

    model, x = Net(standardised, kernel=nn.Parameter(torch.randn(4, 3, 3, 3))), torch.randn(2, 3, 5, 5)
    assert_trains_alike(file := exported(model, x), model, x)
    expected = after_training(module := onnx_mps.load(file), x)
    assert_same(run_onnxruntime(onnx_mps.save_onnx(module, path), {"x": x.numpy()}), [expected.numpy()], 1e-4, 1e-4)


def positioned():
    """A model, its input, and its file with the lookup of all positions folded, as onnx-simplifier does."""
    layers = {"positions": nn.Embedding(5, 8), "fc": nn.Linear(8, 4)}
    model, x = Net(lambda m, x: m.fc(x + m.positions(torch.arange(5)[None])), **layers), torch.randn(1, 5, 8)
    graph = (file := exported(model, x)).graph
    lookup = next(node for node in graph.node if node.op_type == "Gather")
    rows = numpy_helper.from_array(model.positions.weight.detach().numpy()[None], lookup.output[0])
    graph.initializer.remove(next(tensor for tensor in graph.initializer if tensor.name == lookup.input[0]))
    lookup.CopyFrom(helper.make_node("Constant", [], [rows.name], "Constant_0", value=rows))
    return model, x, file


def test_position_embeddings_that_a_simplifier_has_looked_up_train():
    model, x, file = positioned()
    assert_trains_alike(file, model, x)
    assert "positions.weight_folded" in onnx_mps.load(file).state_dict()


def test_a_state_from_before_the_positions_trained_loads_strictly():
    model, x, file = positioned()
    nn.init.normal_(model.fc.weight)
    (module := onnx_mps.load(file)).load_state_dict(model.fc.state_dict(prefix="fc."))
    torch.testing.assert_close(module(x), model(x))


def fresh_norms():
    return nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 16), nn.LayerNorm(16))


def test_fresh_weights_that_an_optimiser_has_merged_train_apart(path):
    model, x = fresh_norms(), torch.randn(4, 8)
    file = optimized(exported(model, x), path)
    assert onnx_mps.load(file).state_dict().keys() == model.state_dict().keys()
    assert_trains_alike(file, model, x)


def test_a_state_from_before_merged_weights_were_parted_loads_strictly(path):
    model, x = fresh_norms(), torch.randn(4, 8)
    module = onnx_mps.load(optimized(exported(model, x), path))
    model[4] = model[1]
    nn.init.normal_(model[1].weight)
    module.load_state_dict({key: value for key, value in model.state_dict().items() if not key.startswith("4.")})
    torch.testing.assert_close(module(x), model(x))


def test_a_fresh_layer_that_is_called_twice_stays_one(path):
    model = Net(lambda m, x: m.norm(m.fc(m.norm(x))), norm=nn.LayerNorm(8), fc=nn.Linear(8, 8))
    x = torch.randn(4, 8)
    assert_trains_alike(optimized(exported(model, x), path), model, x)


@pytest.mark.parametrize("named", [False, True])
def test_an_optimizer_trains_a_weight_that_a_state_unties(named):
    layers = {"words": nn.Embedding(9, 4), "head": nn.Linear(4, 9, bias=False), "out": nn.Linear(9, 2)}
    model, ids = Net(lambda m, ids: m.out(m.head(m.words(ids).tanh())), **layers), torch.tensor([[1, 2]])
    model.head.weight.data.copy_(model.words.weight)
    module = onnx_mps.load(exported(model, ids))
    assert module.head.weight is module.words.weight
    state = {name: torch.randn_like(weight) for name, weight in model.state_dict().items()}
    for each in (model, module):
        optimizer = torch.optim.SGD(each.named_parameters() if named else each.parameters(), lr=0.1)
        each.load_state_dict(state)
        each(ids).square().sum().backward()
        optimizer.step()
        assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, each.parameters()))
    torch.testing.assert_close(module.state_dict(), model.state_dict())


def test_the_padding_row_of_an_embedding_stays_zero():
    model, ids = nn.Sequential(nn.Embedding(9, 4, padding_idx=1), nn.Linear(4, 2)), torch.tensor([[1, 2, 0]])
    assert_trains_alike(exported(model, ids), model, ids)


def backward(module):
    module(torch.from_numpy(quantized.feeds("text")["x"])).sum().backward()


@pytest.mark.parametrize("way", ["dynamic", "4-bit"])
def test_training_a_plain_quantised_module_warns_once(way, device):
    module = onnx_mps.load(quantized.quantized("text", way)).to(device)
    with pytest.warns(UserWarning, match="quantised layers do not train") as caught:
        for _ in range(2):
            backward(module)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:.*do not train")
def test_adapters_and_float_models_do_not_warn():
    peft, file = pytest.importorskip("peft"), quantized.quantized("text", "4-bit")
    adapted = peft.get_peft_model(onnx_mps.load(file), peft.LoraConfig(target_modules=["query"], bias="all"))
    for module in (adapted, onnx_mps.load(file, dequantize=True)):
        backward(module)
        assert all(weight.grad is not None for weight in module.parameters() if weight.requires_grad)


def test_a_quantised_head_that_peft_saves_trains_as_a_float_copy(path):
    peft, feeds = pytest.importorskip("peft"), quantized.feeds("text")
    config = peft.LoraConfig(target_modules=["query"], modules_to_save=["head"])
    adapted = peft.get_peft_model(onnx_mps.load(quantized.quantized("text", "4-bit")), config)
    backward(adapted)
    assert adapted.head.modules_to_save["default"].weight.grad.any()
    torch.optim.SGD(adapted.parameters(), lr=0.01).step()
    onnx_mps.save_onnx(adapted.eval(), path, example_inputs=torch.from_numpy(feeds["x"]))
    assert_same(adapted.run_numpy(feeds), run_onnxruntime(path, feeds), 1e-3, 1e-3)


def test_standardised_kernels_train_as_the_originals_and_keep_their_order():
    layers = pytest.importorskip("timm.layers")
    members = {"shortcut": layers.StdConv2d(3, 4, 1), "main": layers.StdConv2d(3, 4, 3)}
    original, x = Net(lambda net, x: net.shortcut(x) * net.main(x), **members), torch.randn(2, 3, 6, 6)
    module = onnx_mps.load(exported(original, x))
    assert [name for name, _ in module.named_parameters()] == ["shortcut.weight", "main.weight"]
    before = original(x)
    for each in (module, original):
        each(x).square().mean().backward()
        torch.optim.SGD(each.parameters(), lr=0.01).step()
    assert not torch.allclose(original(x), before, atol=1e-2)
    torch.testing.assert_close(module(x), original(x), rtol=1e-4, atol=1e-4)
