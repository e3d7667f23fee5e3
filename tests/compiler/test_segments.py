"""Operators that would otherwise end a segment: each program compiles as one, and has its original's gradients."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from onnx_mps.compiler import region
from onnx_mps.compiler.rules import attention
from tests.support.compiling import assert_close, plainly
from tests.support.nn_models import export
from tests.support.random_programs import Call


def relative_scores(table, x):
    """As DeBERTa scores a token against its distance to each other one."""
    places = torch.arange(x.shape[1])
    distances = places[:, None] - places
    buckets = (distances.sign() * (distances.abs() + 1.0).log().ceil()).long() + 2
    scores = x @ table.repeat(x.shape[0], 1, 1).transpose(1, 2)
    picked = scores.gather(2, buckets.clamp(0, 4).expand(x.shape[0], -1, -1))
    return picked / (torch.as_tensor(x.shape[2], dtype=torch.float) * 3).sqrt()


def picked_by_place(table, x):
    """As transformers reads a padding mask: by each token's place in the flattened batch."""
    places = torch.arange(x.shape[0])[:, None] * x.shape[1] + torch.arange(x.shape[1])
    return x.flatten(0, 1)[places] * table[0, 0] * (x[..., 0] > 0).flatten()[places][..., None]


def computed_kernel(table, x):
    return F.conv1d(F.pad(x.transpose(1, 2), (1, 2)), table.tanh().permute(2, 0, 1), groups=8).transpose(1, 2)


PROGRAMS = {
    "picked by place": picked_by_place,
    "shifted places": lambda table, x: table.flatten()[torch.arange(x.shape[1]) + 2][:, None] * x,
    "places with gaps": lambda table, x: table.flatten()[torch.arange(x.shape[1]) * 3 + 1][:, None] * x,
    "places from the end": lambda table, x: table.flatten()[torch.arange(x.shape[1]) + -3][:, None] * x,
    "counted places": lambda table, x: table.flatten()[(x[..., 0] > 0).long().cumsum(1)][..., None] * x,
    "a computed kernel": computed_kernel,
    "every second": lambda table, x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(2) * table[0, 0],
    "an empty slice": lambda table, x: torch.cat([x * table[0, 0], x[..., x.shape[2] :]], -1),
    "rows of a weight": lambda table, x: table[0][torch.arange(x.shape[1]) % 5] * x,
    "a ratio of lengths": lambda table, x: (x * table[0, 0]).sin() * (x.shape[1] / torch.as_tensor(x.shape[0])) ** 0.5,
    "relative scores": relative_scores,
}


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.linear, self.call = nn.Linear(3, 8), Call(program, nn.Parameter(torch.randn(1, 5, 8)))

    def forward(self, x):
        return F.gelu(self.call(self.linear(x)))


@pytest.fixture
def compiled(monkeypatch):
    """An entry for each segment that is compiled."""
    entries, compile_segment = [], region.Compiled
    monkeypatch.setattr(region, "Compiled", lambda *given: entries.append(given) or compile_segment(*given))
    return entries


def step(model, x):
    y = model(x.requires_grad_())
    return y, torch.autograd.grad(y.sin().sum(), [x, *(weight for _, weight in sorted(model.named_parameters()))])


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_one_segment(name, mps_device, compiled):
    torch.manual_seed(0)
    original = Model(PROGRAMS[name])
    file = export(original, (torch.randn(2, 4, 3),), "torchscript", [(0, 1)], do_constant_folding=False)
    module = onnx_mps.load(file).to("mps")
    for x in torch.randn(3, 7, 3), torch.randn(2, 9, 3):
        assert_close(step(module, x.to("mps")), step(original, x))
    assert len(compiled) == 1


def test_places_beyond_a_table_are_still_an_error(mps_device):
    module = onnx_mps.load(export(Model(PROGRAMS["shifted places"]), (torch.randn(2, 4, 3),), "torchscript", [(0, 1)]))
    assert module.to("mps")(torch.randn(2, 38, 3)).isfinite().all()
    with pytest.raises((onnx_mps.ExecutionError, torch.AcceleratorError), match="out of bounds"):
        module(torch.randn(2, 39, 3)).cpu()


# Whether each mask of keys and queries is causal.
MASKS = {
    "causal": (lambda key, query: key <= query, True),
    "causal with a window": (lambda key, query: (key <= query) & (key > query - 3), True),
    "one ahead": (lambda key, query: key <= query + 1, False),
    "reversed": (lambda key, query: query <= key, False),
    "with a prefix": (lambda key, query: (key <= query) | (key < 3), False),
    "twice as fast": (lambda key, query: key <= query * 2, False),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_causal_mask_lets_the_backward_pass_skip_keys(name, mps_device, monkeypatch):
    allows, is_causal = MASKS[name]

    def attend(table, x):
        places, heads = torch.arange(x.shape[1]), (x * table[0, 0])[:, None]
        mask = allows(places[None], places[:, None])
        return F.scaled_dot_product_attention(heads, heads.sin(), heads, mask)[:, 0]

    calls, gradients = [], attention.attention_gradients
    monkeypatch.setattr(attention, "attention_gradients", lambda *a, **k: calls.append(a[6]) or gradients(*a, **k))
    torch.manual_seed(0)
    original, x = Model(attend), torch.randn(2, 7, 3)
    module = onnx_mps.load(export(original, (x,), "torchscript", [(0, 1)], do_constant_folding=False)).to("mps")
    assert_close(step(module, x.to("mps")), step(original, x))
    assert calls == [is_causal]


@pytest.mark.parametrize("rank", [1, 2])
def test_convolutions_of_single_pixels(rank, mps_device, compiled):
    def excited(squeeze, expand, x):
        return x * expand(F.silu(squeeze(x.mean(tuple(range(2, x.dim())), keepdim=True)))).sigmoid()

    torch.manual_seed(0)
    layer, x = getattr(nn, f"Conv{rank}d"), torch.randn(3, 40, *[40, 1][:rank])
    original = Call(excited, layer(40, 5, 1), layer(5, 40, 1))
    module = onnx_mps.load(export(original, (x,), "torchscript", [(0,)])).to("mps")
    with torch.no_grad():
        assert_close(module(x.to("mps")), original(x))
    assert_close(step(module, x.to("mps")), step(original, x))
    assert len(compiled) == 2


@pytest.mark.parametrize("settings", [{}, {"lora_dropout": 0.3, "lora_bias": True}])
@pytest.mark.parametrize("adapters", [["a"], ["a", "b"]])
def test_lora_on_convolutions_with_biases_and_several_at_once(settings, adapters, mps_device, compiled):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(2, 4, 3), nn.SiLU(), nn.Conv2d(4, 3, 1), nn.Flatten(), nn.Linear(27, 5))
    x = torch.randn(2, 2, 5, 5)
    module = onnx_mps.load(export(original, (x,), "torchscript"))
    config = peft.LoraConfig(r=2, target_modules=["0", "2", "4"], init_lora_weights=False, **settings)
    model = peft.get_peft_model(module, config, "a")
    model.add_adapter("b", config)
    model.base_model.set_adapter(adapters)
    model.to("mps").train()

    def gradients():
        torch.manual_seed(0)
        y = model(x.to("mps"))
        return y, torch.autograd.grad(y.sin().sum(), [each for each in model.parameters() if each.requires_grad])

    found = gradients()
    assert len(compiled) == 1
    with plainly():
        assert_close(found, gradients())


def test_max_pooling_ends_no_segment(mps_device, compiled):
    torch.manual_seed(0)
    original = nn.Sequential(nn.Conv2d(2, 3, 3), nn.SiLU(), nn.MaxPool2d(3, 2, 1), nn.SiLU(), nn.Conv2d(3, 2, 1))
    module = onnx_mps.load(export(original, (torch.randn(2, 2, 9, 9),), "torchscript", [(0, 2, 3)])).to("mps")
    for x in torch.randn(3, 2, 8, 11), torch.randn(2, 2, 13, 6):
        assert_close(step(module, x.to("mps")), step(original, x))
    assert len(compiled) == 1


def test_a_second_derivative_repeats_the_dropout_of_a_transposed_tensor(mps_device):
    model = Call(lambda linear, dropout, x: dropout(linear(x).transpose(1, 2)).sin() * 2, nn.Linear(3, 8), nn.Dropout())
    file = export(model, (torch.randn(2, 4, 3),), "torchscript", training=torch.onnx.TrainingMode.TRAINING)
    module, x = onnx_mps.load(file).to("mps"), torch.randn(2, 4, 3, device="mps", requires_grad=True)
    module.held1 = nn.Dropout()
    loss = module.train()(x).sum()
    assert_close(torch.autograd.grad(loss, x, create_graph=True), torch.autograd.grad(loss, x))
