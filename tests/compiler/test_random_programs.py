"""Compiled code gives the plain path's results and gradients for random programs, at sizes that keep changing."""

import io
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps
from tests.support.compiling import assert_close, plainly

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::UserWarning", "ignore::torch.jit.TracerWarning"
)

WIDTH = 8


def heads(x):
    return x.reshape(x.shape[0], x.shape[1], 2, WIDTH // 2).transpose(1, 2)


def attend(m, x, y):
    scores = heads(m.linear(x)) @ heads(m.other(y)).transpose(2, 3) * 0.5
    places = torch.arange(x.shape[1])
    weights = scores.masked_fill(places[None] > places[:, None], -1e4).softmax(-1)
    return (weights @ heads(y)).transpose(1, 2).reshape(x.shape)


# Each takes a module with a few layers and two tensors of [batch, tokens, WIDTH], and gives a third.
STEPS = [
    lambda m, x, y: x + y,
    lambda m, x, y: x * y.sigmoid(),
    lambda m, x, y: F.gelu(x) - y / 3,
    lambda m, x, y: x * m.vector + m.scalar,
    lambda m, x, y: torch.where(x > 0.1, y, x.tanh()),
    lambda m, x, y: m.linear(x),
    lambda m, x, y: F.silu(m.linear(x)) * m.other(x),
    lambda m, x, y: m.norm(x + y),
    lambda m, x, y: m.norm(m.linear(x)).relu(),
    lambda m, x, y: torch.cat([-x[..., WIDTH // 2 :], y[..., : WIDTH // 2]], -1),
    lambda m, x, y: torch.cat([x[:, :1], y * 2], 1)[:, :-1],
    lambda m, x, y: torch.cat([x, y], -1).split([3, WIDTH, WIDTH - 3], -1)[1],
    lambda m, x, y: x + y[:, :1],
    lambda m, x, y: x * y.mean(1, keepdim=True),
    lambda m, x, y: x - y.mean(-1, keepdim=True) + y.mean((0, 1)),
    lambda m, x, y: x[:, -1].unsqueeze(1).expand_as(y) * y,
    lambda m, x, y: heads(x).exp().transpose(1, 2).flatten(2).log() + y,
    lambda m, x, y: heads(x * y).permute(0, 2, 3, 1).reshape(x.shape),
    lambda m, x, y: m.linear((x + y).reshape(-1, WIDTH)).reshape(x.shape),
    lambda m, x, y: m.conv((x * y).transpose(1, 2)).transpose(1, 2),
    lambda m, x, y: F.silu(m.batch_norm(m.conv(x.transpose(1, 2)))).transpose(1, 2) + y,
    lambda m, x, y: (x.softmax(-1) + y).transpose(0, 1).sin().transpose(0, 1),
    lambda m, x, y: (x @ y.transpose(1, 2)).tanh() @ x / 4,
    lambda m, x, y: x.cumsum(1).cos() * y,  # it has no rule, so a segment ends there
    lambda m, x, y: x * y.argmax(-1, keepdim=True) / 4,
    lambda m, x, y: x + m.places(torch.arange(x.shape[1])),
    lambda m, x, y: F.normalize(x.relu(), dim=-1) + y.sum(1, keepdim=True) / 9 - y.sum(-1, keepdim=True) / 9,
    lambda m, x, y: F.silu(m.group_norm(x.transpose(1, 2))).transpose(1, 2) * y,
    lambda m, x, y: F.pad(x * y, (2, 0, 0, 3))[:, 3:, :WIDTH],
    lambda m, x, y: x * m.vector[None, None].repeat(x.shape[0], x.shape[1], 1) + torch.full_like(y, 0.5),
    lambda m, x, y: x + m.places(torch.arange(x.shape[1]).minimum(torch.full([x.shape[1]], 3, dtype=torch.long))),
    lambda m, x, y: (m.linear(x) @ y.transpose(1, 2) / 3).softmax(-1) @ x,
    attend,
]


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear, self.other = function, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.norm, self.conv, self.places = (
            nn.LayerNorm(WIDTH),
            nn.Conv1d(WIDTH, WIDTH, 3, padding=1),
            nn.Embedding(99, WIDTH),
        )
        self.batch_norm, self.vector, self.scalar = (
            nn.BatchNorm1d(WIDTH),
            nn.Parameter(torch.ones(WIDTH)),
            nn.Parameter(torch.ones(1)),
        )
        self.group_norm = nn.GroupNorm(2, WIDTH)
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)

    def forward(self, x, y):
        return self.function(self, x, y)


class Program(nn.Module):
    def __init__(self, rng, length):
        super().__init__()
        self.steps = nn.ModuleList(Step(rng.choice(STEPS)) for _ in range(length))
        self.operands = [rng.randrange(index + 2) for index in range(length)]

    def forward(self, *values):
        values = values[0], values[0] + values[1]
        for step, other in zip(self.steps, self.operands):
            values = (*values, step(values[-1], values[other]))
        return values[-1], values[len(values) // 2]


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= 2)) for seed in range(16)])
@pytest.mark.long
def test_a_random_program(seed, accelerator):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    axes = {name: {0: "batch", 1: "tokens"} for name in "ab"}
    options = {"input_names": list(axes), "dynamic_axes": axes, "do_constant_folding": False, "opset_version": 17}
    torch.onnx.export(
        Program(rng, 7).eval(), tuple(torch.randn(2, 2, 5, WIDTH)), file := io.BytesIO(), dynamo=False, **options
    )
    module = onnx_mps.load(file.getvalue()).to(accelerator).train(rng.random() < 0.5)
    for weight in module.parameters():
        weight.requires_grad_(rng.random() < 0.7)
    learns_input = rng.random() < 0.5

    def run(inputs, learns):
        inputs = [x.to(accelerator).requires_grad_(learns_input) for x in inputs]
        with torch.set_grad_enabled(learns):
            results = module(*inputs)
        loss = sum(y.sin().sum() for y in results)
        sources = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
        gradients = ()
        # A backward pass writes over what was saved for it, which a second one must not notice.
        for retains in (True, False) if loss.requires_grad else ():
            gradients += torch.autograd.grad(loss, sources, allow_unused=True, retain_graph=retains)
        # As one tensor, since a gradient that cancels out has no size to be measured against.
        joined = torch.cat([torch.zeros(1), *(x.flatten().cpu() for x in gradients if x is not None)])
        return results, [y.requires_grad for y in results], [x is None for x in gradients], joined

    # The first sizes are equal to each other and to the width, which must not be taken for a rule.
    for batch, tokens, learns in (WIDTH, WIDTH, True), (3, 70, True), (2, 3, False), (1, WIDTH, seed % 2 == 0):
        inputs = torch.randn(2, batch, tokens, WIDTH)
        found = run(inputs, learns)
        with plainly():
            assert_close(found, run(inputs, learns), 1e-3)
