"""Random programs that read their input's sizes: at another size, a loaded file equals its original or refuses."""

import contextlib
import io
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnx_mps

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

# Each takes a tensor of shape [1, 4, length], its length and the input's length, and keeps the first two axes.
FREE_STEPS = [
    lambda m, x, n, first: m.conv(x),
    lambda m, x, n, first: m.strided(x),
    lambda m, x, n, first: x.tanh(),
    lambda m, x, n, first: F.gelu(x),
    lambda m, x, n, first: x.softmax(-1),
    lambda m, x, n, first: x - x.mean(-1, keepdim=True),
    lambda m, x, n, first: x.cumsum(-1),
    lambda m, x, n, first: x.flip(-1),
    lambda m, x, n, first: F.max_pool1d(x, 2, ceil_mode=True),
    lambda m, x, n, first: F.interpolate(x, scale_factor=2),
    lambda m, x, n, first: torch.cat([x, x.sin()], -1),
    lambda m, x, n, first: x @ x.transpose(1, 2) @ x,
]
SIZED_STEPS = [
    lambda m, x, n, first: x / n,
    lambda m, x, n, first: x / first,
    lambda m, x, n, first: x * n**-0.5,
    lambda m, x, n, first: x / (4 * n),
    lambda m, x, n, first: x * math.log(first),
    lambda m, x, n, first: x + 1 / n,
    lambda m, x, n, first: (x * math.pi / first).cos(),
    lambda m, x, n, first: x.clamp(max=1 / n),
    lambda m, x, n, first: x - x.sum(-1, keepdim=True) / n,
    lambda m, x, n, first: x * x.var(-1, keepdim=True),
    lambda m, x, n, first: x + (x.argmax(-1, keepdim=True) < first // 2),
    lambda m, x, n, first: x * torch.linspace(0, 1, n),
    lambda m, x, n, first: x.mean(-1, keepdim=True) * torch.arange(n),
    lambda m, x, n, first: x.amax(-1, keepdim=True).repeat(1, 1, first),
    lambda m, x, n, first: x[..., :1].expand(-1, -1, first),
    lambda m, x, n, first: F.adaptive_avg_pool1d(x, 2),
    lambda m, x, n, first: F.adaptive_avg_pool1d(x, 4),
    lambda m, x, n, first: F.adaptive_max_pool1d(x, 2),
    lambda m, x, n, first: F.avg_pool1d(x, n),
    lambda m, x, n, first: F.pad(x, (0, 8 - n % 8)),
    lambda m, x, n, first: m.conv(F.pad(x, (0, 8 - n % 8))),
    lambda m, x, n, first: F.pad(x, (n // 2, n // 2)),
    lambda m, x, n, first: F.conv1d(F.pad(x, (n % 2, 1)), m.conv.weight, stride=2),
    lambda m, x, n, first: torch.cat([x, torch.zeros(1, 4, n)], -1),
    lambda m, x, n, first: x[..., : n // 2],
    lambda m, x, n, first: x[..., n // 4 :],
    lambda m, x, n, first: x[..., : -(n // 3)],
    lambda m, x, n, first: x[..., n // 2, None],
    lambda m, x, n, first: x.roll(n // 2, -1),
    lambda m, x, n, first: x.split(4, -1)[0],
    lambda m, x, n, first: x.topk(n // 2)[0],
    lambda m, x, n, first: x.triu(n // 2),
    lambda m, x, n, first: x.reshape(1, 4, -1, n // 2).sum(2),
    lambda m, x, n, first: x.transpose(1, 2).reshape(1, -1, n),
    lambda m, x, n, first: F.interpolate(x, size=first),
    lambda m, x, n, first: x * (first / 224),
    lambda m, x, n, first: x * first / (first + 1),
    lambda m, x, n, first: x / (first - 2),
    lambda m, x, n, first: x * math.log2(first),
    lambda m, x, n, first: x.repeat(1, 1, 200 // n + 2),
    lambda m, x, n, first: x.index_fill(2, torch.tensor([n - 1]), 0),
]


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.conv, self.strided = steps, nn.Conv1d(4, 4, 3, padding=1), nn.Conv1d(4, 4, 3, 2, 1)

    def forward(self, x):
        first = int(x.shape[-1])
        for step in self.steps:
            x = step(self, x, int(x.shape[-1]), first)
        return x


def exported(original, x, dynamo):
    if dynamo:
        return torch.onnx.export(original, (x,), input_names=["x"], verbose=False).model_proto
    torch.onnx.export(original, (x,), file := io.BytesIO(), input_names=["x"], dynamo=False)
    return file.getvalue()


def outcomes(seed, dynamo):
    """For each other length, "same", "refused" or "wrong". Nothing if the program cannot be exported."""
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    steps = rng.choices(FREE_STEPS, k=rng.randint(0, 2))
    steps.insert(rng.randint(0, len(steps)), SIZED_STEPS[seed % len(SIZED_STEPS)])
    original, length = Program(steps).eval(), rng.choice([16, 20, 24, 30, 32, 48])
    try:
        file = exported(original, torch.randn(1, 4, length), dynamo)
    except (torch.onnx.errors.OnnxExporterError, RuntimeError):
        return
    module = onnx_mps.load(file)
    for other in (2 * length, length + 1, length - 4):
        x = torch.randn(1, 4, other)
        try:
            found = module(x)
        except onnx_mps.InputError:
            yield "refused"
        else:
            expected = original(x)
            yield "same" if found.shape == expected.shape and found.allclose(expected, 1e-3, 1e-4) else "wrong"


@pytest.mark.parametrize(
    ("seeds", "dynamo"),
    [
        (range(82), False),
        pytest.param(range(82, 700), False, marks=pytest.mark.slow),
        pytest.param(range(70), True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.long
def test_another_size_is_right_or_refused(seeds, dynamo):
    found = {seed: list(outcomes(seed, dynamo)) for seed in seeds}
    assert [seed for seed, each in found.items() if "wrong" in each] == []
    assert sum(map(bool, found.values())) > 0.8 * len(seeds)


@pytest.mark.parametrize("step", range(len(FREE_STEPS)))
def test_a_program_that_reads_no_size_takes_any(step):
    original = Program([FREE_STEPS[step], FREE_STEPS[1], FREE_STEPS[step]]).eval()
    module, x = onnx_mps.load(exported(original, torch.randn(1, 4, 24), dynamo=False)), torch.randn(1, 4, 37)
    torch.testing.assert_close(module(x), original(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("length", [16, 20, 32, 100])
def test_customary_numbers_are_no_sizes(length):
    steps = [lambda m, x, *_: x * 2 - 1, lambda m, x, *_: x + 0.2 * m.conv(x), lambda m, x, *_: x + 0.1 * m.conv(x)]
    original, x = Program([*steps, lambda m, x, *_: (x.tanh() + 1) / 2]).eval(), torch.randn(1, 4, 37)
    module = onnx_mps.load(exported(original, torch.randn(1, 4, length), dynamo=False))
    torch.testing.assert_close(module(x), original(x))


@pytest.mark.parametrize(
    "step", [lambda m, x, n, _: x.argmax(-1) == n - 1, lambda m, x, n, _: x.index_select(2, torch.arange(0, n, 2))]
)
def test_what_follows_from_a_length_of_two_is_refused(step):
    module = onnx_mps.load(exported(Program([step]).eval(), torch.randn(1, 4, 2), dynamo=False))
    with pytest.raises(onnx_mps.InputError):
        module(torch.randn(1, 4, 5))


class Pooling(nn.Module):
    def __init__(self, pool, size):
        super().__init__()
        self.pool, self.size = pool, size

    def forward(self, x):
        return self.pool(x, self.size)


@pytest.mark.parametrize(
    ("pool", "shape", "size", "dynamo"),
    [
        (F.adaptive_avg_pool2d, (1, 4, 8), 4, False),
        (F.adaptive_max_pool2d, (1, 2, 6), 2, False),
        (F.adaptive_avg_pool2d, (1, 1, 8), 1, False),
        pytest.param(F.adaptive_avg_pool2d, (1, 4, 8), 4, True, marks=pytest.mark.slow),
        pytest.param(F.adaptive_avg_pool2d, (1, 4, 8), (1, 8), True, marks=pytest.mark.slow),
        pytest.param(F.adaptive_avg_pool2d, (1, 2, 4, 8), 4, True, marks=pytest.mark.slow),
        pytest.param(F.adaptive_max_pool2d, (1, 4, 8), 4, True, marks=pytest.mark.slow),
    ],
)
def test_adaptive_pooling_of_a_picture_is_right_or_refused(pool, shape, size, dynamo):
    original, x = Pooling(pool, size).eval(), torch.randn(shape)
    module = onnx_mps.load(exported(original, x, dynamo))
    torch.testing.assert_close(module(x), original(x))
    for axis, other in itertools.product(range(len(shape)), range(2, 11)):
        x = torch.randn(*shape[:axis], other, *shape[axis + 1 :])
        with contextlib.suppress(onnx_mps.InputError):
            torch.testing.assert_close(module(x), original(x))


@pytest.mark.parametrize(
    "step",
    [
        lambda x, height, width: x * (height / width),
        lambda x, height, width: x / (height + width),
        lambda x, height, width: x / max(height, width),
        lambda x, height, width: F.pad(x, (0, -width % 8, 0, -height % 8)),
        lambda x, height, width: F.max_pool2d(x, (height // 12, width // 4)),
        lambda x, height, width: x.flatten(2).topk(height * width // 10)[0],
        lambda x, height, width: torch.addmm(x[0, 0, :, :1], x[0, 0], x[0, 1].T, alpha=1 / width),
    ],
)
def test_what_follows_from_a_pictures_sides_is_right_or_refused(step):
    original = Pooling(lambda x, _: step(x, *map(int, x.shape[2:])), None).eval()
    module = onnx_mps.load(exported(original, torch.randn(1, 2, 24, 20), dynamo=False))
    for x in (torch.randn(1, 2, 24, 40), torch.randn(1, 2, 51, 20)):
        with contextlib.suppress(onnx_mps.InputError):
            torch.testing.assert_close(module(x), original(x))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pool", "is_last", "is_plain"),
    [
        (nn.AdaptiveAvgPool2d(16), True, False),
        (nn.AdaptiveAvgPool2d(8), False, False),
        (nn.AdaptiveMaxPool2d((8, 16)), True, False),
        (nn.AvgPool2d(2), False, True),
        (nn.MaxPool2d(2), True, True),
    ],
)
def test_a_pool_whose_record_was_stripped_is_open_only_in_a_plain_network(pool, is_last, is_plain):
    original = nn.Sequential(nn.Conv2d(2, 2, 1), pool, nn.Identity() if is_last else nn.Conv2d(2, 2, 1)).eval()
    file, x = exported(original, torch.randn(1, 2, 32, 32), dynamo=True), torch.randn(1, 2, 64, 48)
    for node in file.graph.node:
        node.ClearField("metadata_props")
    with contextlib.nullcontext() if is_plain else pytest.raises(onnx_mps.InputError):
        torch.testing.assert_close(onnx_mps.load(file)(x), original(x))


@pytest.mark.slow
def test_a_small_pool_of_the_dynamo_exporter_takes_any_size():
    original, x = nn.Sequential(nn.AvgPool2d(2), nn.MaxPool2d(2)).eval(), torch.randn(1, 2, 44, 52)
    module = onnx_mps.load(exported(original, torch.randn(1, 2, 32, 32), dynamo=True))
    torch.testing.assert_close(module(x), original(x))
