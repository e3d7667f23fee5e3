"""A user's own module around loaded models is saved with their nodes inside it."""

from collections import Counter

import onnx
import peft
import pytest
import torch
from torch import nn

import onnx_mps
from onnx_mps import SaveError, save_onnx
from tests.support.export_models import WIDTH, assert_file_agrees, declared, exported, inputs, loaded, save_and_compare
from tests.support.nn_models import EXPORTERS, perturbed


def operators(model):
    """Loading gives each of the weights that an Identity node names a tensor of its own."""
    return Counter(node.op_type for node in model.graph.node if node.op_type != "Identity")


class Classifier(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.classifier = encoder, nn.Linear(4, 3)

    def forward(self, input_ids, attention_mask):
        device = next(self.encoder.parameters()).device
        weights = attention_mask.to(device)[..., None].float()
        pooled = (self.encoder(x1=attention_mask, x0=input_ids) * weights).sum(1) / weights.sum(1)
        return {"logits": self.classifier(pooled), "embedding": nn.functional.normalize(pooled)}


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize(("exporter", "options"), [("torchscript", {"opset_version": 12}), ("dynamo", {})])
@pytest.mark.long
def test_pooling_and_a_classifier_around_an_encoder(exporter, options, device, path):
    model = Classifier(loaded("encoder", exporter, **options)).to(device)
    before, after = (
        onnx.load_from_string(exported("encoder", exporter, **options)),
        save_and_compare(model, "encoder", path),
    )
    assert after.opset_import[0].version == before.opset_import[0].version
    assert operators(before) <= operators(after)
    assert [port.name for port in after.graph.input] == ["input_ids", "attention_mask"]
    assert [port.name for port in after.graph.output] == ["logits", "embedding"]
    assert declared(after.graph.input[0]) == declared(before.graph.input[0])
    again = onnx_mps.load(path)
    torch.testing.assert_close(again.state_dict(), model.cpu().state_dict())
    assert [name for name, _ in again.named_children()] == ["encoder", "classifier"]
    assert again.encoder.layers[1].mlp(torch.ones(1, 2, WIDTH)).shape == (1, 2, WIDTH)


@pytest.mark.long
def test_example_inputs_by_name_and_adapters_over_the_whole(path):
    config = peft.LoraConfig(r=2, target_modules=["query", "classifier"])
    model = perturbed(peft.get_peft_model(Classifier(loaded("encoder")), config))
    save_onnx(model, path, example_inputs=dict(zip(["input_ids", "attention_mask"], inputs("encoder"))))
    assert_file_agrees(model, path, inputs("encoder", 1))
    assert not [tensor.name for tensor in onnx.load(path).graph.initializer if "lora" in tensor.name]


class Ensemble(nn.Module):
    def __init__(self, *members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x):
        return sum(member(view) for member in self.members for view in (x, x.flip(3))).softmax(1)


@pytest.mark.long
def test_models_of_two_opsets_each_called_twice(path):
    old, new = loaded("network", opset_version=9), perturbed(loaded("network", "dynamo"))
    new.fc = nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh())
    model = Ensemble(old, new)
    stored = save_and_compare(model, "network", path).graph.initializer
    assert sum(len(tensor.raw_data) for tensor in stored) < 1.1 * sum(4 * x.numel() for x in model.parameters())


class Features(nn.Module):
    def __init__(self, backbone, device):
        super().__init__()
        self.backbone, self.device = backbone, device

    def forward(self, x):
        x = self.backbone.stem(x.to(self.device))
        return [x := block(x) for block in self.backbone.stage], self.backbone.fc.weight.sum()


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("exporter", EXPORTERS)
@pytest.mark.long
def test_code_that_reaches_into_a_loaded_model(exporter, device, path):
    save_and_compare(Features(loaded("network", exporter), device).to(device), "network", path)


@pytest.mark.long
def test_a_chain_of_a_models_children(path):
    trunk = nn.Sequential(*list(loaded("network").children())[:-2])
    with pytest.raises(SaveError, match="example_inputs"):
        save_onnx(trunk, path)
    saved = save_and_compare(trunk, "network", path).graph
    assert (declared(saved.input[0])[1], declared(saved.output[0])[1:]) == (3, [WIDTH, 1, 1])


def test_the_sizes_that_a_loaded_model_fixes_stay_fixed(path):
    model = nn.Sequential(nn.Tanh(), loaded("network", is_open=False), nn.Softmax(1))
    save_onnx(model, path, example_inputs=inputs("network"))
    assert declared(onnx.load(path).graph.input[0]) == [1, 3, 10, 10]
    assert_file_agrees(model, path, inputs("network"))


class Found(nn.Module):
    def __init__(self, finish):
        super().__init__()
        text = (
            '<ir_version: 10, opset_import: ["" : 18]> g (float[N] x) => (int64[1, K] y) { r = Relu(x) y = NonZero(r) }'
        )
        self.finder, self.finish, self.gain = (
            onnx_mps.load(onnx.parser.parse_model(text)),
            finish,
            nn.Parameter(torch.ones(1)),
        )

    def forward(self, x):
        return self.gain * self.finish(self.finder(x)[0])


@pytest.mark.long
def test_a_size_that_follows_from_the_data_stays_open_or_is_refused(path):
    x = torch.tensor([1.0, -1, 2, 3])
    model = Found(lambda found: found.cumsum(0))
    assert_file_agrees(model, save_onnx(model, path, example_inputs=x), (-x,), (x.abs(),))
    with pytest.raises(SaveError, match="empty tensor"):
        save_onnx(model, path, example_inputs=-x.abs(), overwrite=True)
    with pytest.raises(SaveError, match="size of a loaded model's result for a constant"):
        save_onnx(Found(lambda found: found / len(found)), path, example_inputs=x, overwrite=True)


def test_a_hook_inside_is_refused(path):
    model = Classifier(loaded("encoder"))
    model.encoder.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(SaveError, match=r"'encoder\.layers\.0' has a forward hook"):
        save_onnx(model, path, example_inputs=inputs("encoder"))
