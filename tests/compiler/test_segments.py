"""Operators that would otherwise end a segment: each program compiles as one, and has its original's gradients."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from onnx_mps.compiler import region
from tests.support.compiling import assert_close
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


PROGRAMS = {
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
