"""Parameters have the names, shapes and gradients of the original's, tensor by tensor."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import onnx_mps
from tests.nn.stored import models
from tests.support.graphs import assert_same, run_onnxruntime

each_exporter = pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gradients(model, x):
    y = model(x)
    (y * torch.linspace(-1, 1, y.numel(), device=y.device).view(y.shape)).sum().backward()
    return {name: p.grad.cpu() for name, p in model.named_parameters(remove_duplicate=False) if p.grad is not None}


def assert_trains_alike(model, x, dynamo=False, renamed=(), device="cpu"):
    module = onnx_mps.load(models.exported(model, x, dynamo)[0]).to(device)
    expected = {dict(renamed).get(name, name): gradient for name, gradient in gradients(model, x).items()}
    torch.testing.assert_close(gradients(module, x), expected, rtol=1e-4, atol=1e-4)
    return module


@pytest.mark.sweep(every=3)
@each_exporter
@pytest.mark.long
def test_ties_tables_and_tokens_are_restored_and_a_changed_weight_is_renamed(dynamo, device):
    renamed = {} if dynamo else {"block.norm.weight": "block.norm.weight_folded"}  # only dynamo records the step
    module = assert_trains_alike(models.Text(), torch.randint(11, (2, 3)), dynamo, renamed, device)
    assert module.head.weight is module.embed.weight


class Scaled(nn.Module):
    """Has ConvNeXt's vector of scales, and CLIP's table of positions."""

    def __init__(self):
        super().__init__()
        self.conv, self.positions, self.gamma = nn.Conv2d(3, 4, 1), nn.Embedding(9, 4), nn.Parameter(torch.randn(4))
        self.register_buffer("position_ids", torch.arange(9)[None], persistent=False)

    def forward(self, x):
        x = self.conv(x) * self.gamma.reshape(1, -1, 1, 1)
        return x.flatten(2).transpose(1, 2) + self.positions(self.position_ids)


class TwoCalls(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(40, 40)  # small enough for the exporter to transpose, and too big to be stored once

    def forward(self, x):
        return self.fc(self.fc(x).tanh())


@each_exporter
def test_a_broadcast_vector_and_a_whole_table_have_their_own_shapes(dynamo, path):
    original, x = nn.Sequential(Scaled()), torch.randn(2, 3, 3, 3)
    module = assert_trains_alike(original, x, dynamo)
    module.load_state_dict({name: 2 * tensor for name, tensor in original.state_dict().items()})
    torch.testing.assert_close(onnx_mps.load(onnx_mps.save_onnx(module, path))(x), module(x))


def test_the_copies_of_a_matrix_for_each_call_train_as_one():
    original, x = TwoCalls(), torch.randn(2, 3, 40)
    module = onnx_mps.load(models.exported(original, x, True)[0])
    assert len(list(module.parameters())) == 2
    torch.testing.assert_close(gradients(module, x)["fc.weight"], gradients(original, x)["fc.weight"])


def test_gemmas_weights_cross_both_ways(path):
    folders = pytest.importorskip("tests.support.folders")
    sizes = {"num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 16, "use_cache": False}
    original, ids = (
        folders.original("Gemma2Model", **folders.SIZES, **folders.TOKENS, **sizes),
        torch.tensor([[3, 9, 4]]),
    )
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    folders.export(original, lambda **inputs: (original(**inputs)[0],), inputs, ["y"], path)
    module = onnx_mps.load(path)
    for weight in original.parameters():
        weight.data.add_(0.1 * torch.randn_like(weight))
    module.load_state_dict(original.state_dict())
    original.load_state_dict(module.state_dict())
    torch.testing.assert_close(module(**inputs), original(ids)[0], rtol=1e-4, atol=1e-4)
    saved = onnx_mps.load(onnx_mps.save_onnx(module, path, overwrite=True))
    torch.testing.assert_close(dict(saved.state_dict()), dict(original.state_dict()))


def test_a_restored_table_is_saved(path):
    model, feeds = models.text()
    module = onnx_mps.load(model)
    module.block.relative_position_bias_table.data.normal_()
    onnx_mps.save_onnx(module, path)
    assert_same(module.run_numpy(feeds), run_onnxruntime(path, feeds))
    assert onnx_mps.load(path).state_dict().keys() == module.state_dict().keys()


def test_torchvisions_swin_takes_the_originals_state():
    from torchvision.models import SwinTransformer

    model = SwinTransformer([4, 4], 8, [2], [2], [2, 3], num_classes=3)
    assert_trains_alike(model, torch.randn(2, 3, 16, 24)).load_state_dict(model.state_dict())


def test_distances_are_not_taken_for_a_table_of_biases():
    class Alibi(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("bias", -0.3 * (torch.arange(9.0)[:, None] - torch.arange(9)).abs())

        def forward(self, x):
            return x + self.bias[None, None]

    state = onnx_mps.load(models.exported(Alibi(), torch.randn(1, 1, 9, 9))[0]).state_dict()
    assert not any("relative_position" in key for key in state)


class Net(nn.Module):
    """Its layers without a bias lose their weights' names in a TorchScript export."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4, bias=False)
        self.model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4))
        self.decoder = nn.Sequential(OrderedDict(k_proj=nn.Linear(4, 4, bias=False), v_proj=nn.Linear(4, 4)))

    def features(self, x):
        return self.last(self.norm(self.first(x)))

    def forward(self, x):
        for layer in self.model:
            x = layer(x)
        return x


class Wrapper(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.model, self.call = Net(), call

    def forward(self, x):
        return self.call(self.model, x)


@pytest.mark.parametrize(
    "call",
    [nn.Module.__call__, Net.features, lambda net, x: net.decoder(x), lambda net, x: net.model(x)],
    ids=["a list named like its owner", "a method", "a child", "a chain named like its owner"],
)
def test_modules_that_were_never_called_stay_in_the_path(call):
    assert_trains_alike(Wrapper(call), torch.randn(2, 3, 4))


def test_a_module_is_not_moved_into_its_child_of_the_same_name():
    class Outer(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.head = Net(), nn.Linear(4, 4, bias=False)

        def forward(self, x):
            return self.head(self.model.decoder(x))

    assert_trains_alike(nn.Sequential(OrderedDict(model=Outer())), torch.randn(2, 3, 4))


def test_a_bias_that_the_parent_holds_too_has_both_names(path):
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias, self.decoder = nn.Parameter(torch.randn(5)), nn.Linear(4, 5)
            self.decoder.bias = self.bias

        def forward(self, x):
            return self.decoder(x)

    module = assert_trains_alike(nn.Sequential(OrderedDict(predictions=Head())), torch.randn(2, 3, 4))
    onnx_mps.save_onnx(module, path)
    assert onnx_mps.load(path).state_dict().keys() == module.state_dict().keys()


def test_both_branches_of_a_merged_decoder_have_the_same_separate_biases():
    def branch(tag):
        return f"""{tag}() => (float[2,4] {tag}y) {{ [Identity_1] "b.bias" = Identity("a.bias_merged_0")
            ["/a/MatMul"] p = MatMul(x, "onnx::MatMul_1")  ["/a/Add"] q = Add(p, "a.bias_merged_0")
            ["/b/MatMul"] r = MatMul(q, "onnx::MatMul_2")  ["/b/Add"] {tag}y = Add(r, "b.bias") }}"""

    text = f"g(float[2,4] x, bool c) => (y) {{ y = If(c)<then_branch={branch('u')}, else_branch={branch('v')}> }}"
    weights = {f"onnx::MatMul_{n}": models.values(4, 4) for n in (1, 2)} | {"a__bias_merged_0": np.zeros(4, "f")}
    module = onnx_mps.load(models.written(text, **weights))
    assert list(dict(module.named_parameters())) == ["a.weight", "a.bias", "b.weight", "b.bias"]


def test_gemmas_norms_from_onnxruntimes_builder_are_renamed():
    text = """g(int64[N] ids) => (y) { e = Gather("model.embed_tokens.weight", ids)
              k = Constant<value_float=2.83>()  ["/model/embed_tokens/Mul"] h = Mul(e, k)
              y = SimplifiedLayerNormalization(h, "model.norm.weight") }"""
    model = models.written(text, model__embed_tokens__weight=models.values(5, 8), model__norm__weight=models.values(8))
    assert "model.norm.weight" in onnx_mps.load(model).state_dict()
    model.producer_name = "onnxruntime-genai"
    assert set(onnx_mps.load(model).state_dict()) == {"model.embed_tokens.weight", "model.norm.weight_folded"}
