"""Two small models with every kind of layer, as PyTorch modules and as exports.

They keep their fresh weights: exporters store equal tensors once, and the loader must part them again.
"""

import functools
import io
import warnings
from unittest import mock

import numpy as np
import onnx
import torch
from torch import nn

import onnx_mps
from tests.support.graphs import assert_same, run_onnxruntime

EXPORTERS = ("torchscript", "dynamo")
EXPORTS = [(name, exporter) for name in ("text", "vision") for exporter in EXPORTERS]
WIDTH, WORDS = 16, 40


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x, mask):
        y = self.norm(x)
        scores = self.query(y) @ self.key(y).transpose(1, 2) / WIDTH**0.5 + mask
        return x + self.gain * (scores.softmax(-1) @ self.value(y))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.register_buffer("inv_freq", 0.6 ** torch.arange(WIDTH / 2), persistent=False)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, 6, bias=False)

    def forward(self, ids, mask):
        angles = torch.arange(ids.shape[1], device=ids.device).float()[:, None] * self.inv_freq
        x = self.words(ids) + torch.cat([angles.sin(), angles.cos()], -1)
        hidden = (1.0 - mask[:, None].float()) * torch.finfo(torch.float32).min
        for block in self.blocks:
            x = block(x, hidden)
        return self.head(self.twice(self.twice(x).tanh()) ** 2)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.rand(1, 3, 1, 1), persistent=False)
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.BatchNorm2d(8))
        self.instance, self.plain = nn.InstanceNorm2d(8, affine=True), nn.InstanceNorm2d(8)
        self.prelu = nn.PReLU(8)
        self.up = nn.ConvTranspose2d(8, 6, 2, 2)
        self.group = nn.GroupNorm(2, 6)
        self.mix = nn.Conv2d(6, 12, 1, bias=False)
        self.fc = nn.Linear(12, 5)

    def forward(self, x):
        x = self.stem(x - self.shift)
        x = x + self.plain(self.prelu(self.instance(x)))
        return self.fc(self.mix(self.group(self.up(x))).tanh().mean((2, 3)))


def original(name):
    torch.manual_seed(0)
    return {"text": Text, "vision": Vision}[name]().eval()


def inputs(name, variant=0, device="cpu"):
    generator = torch.Generator().manual_seed(variant)
    if name == "vision":
        return (torch.randn([(2, 3, 8, 8), (3, 3, 12, 10)][variant], generator=generator).to(device),)
    ids = torch.randint(WORDS, [(2, 5), (3, 7)][variant], generator=generator)
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    return ids.to(device), mask.to(device)


def dynamic_axes(name):
    return ((0, 2, 3),) if name == "vision" else ((0, 1), (0, 1))


def export(model, arguments, exporter, axes=None, **options):
    names = [f"x{index}" for index in range(len(arguments))]
    axes = axes or [(0,)] * len(arguments)
    with warnings.catch_warnings(action="ignore"):
        if exporter == "dynamo":
            shapes = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in axes]
            program = torch.onnx.export(model, arguments, input_names=names, dynamic_shapes=shapes, verbose=False)
            return program.model_proto.SerializeToString()
        dynamic = {name: {axis: f"axis{axis}" for axis in each} for name, each in zip(names, axes)}
        torch.onnx.export(
            model, arguments, file := io.BytesIO(), input_names=names, dynamic_axes=dynamic, dynamo=False, **options
        )
        return file.getvalue()


@functools.cache
def exported(name, exporter="torchscript"):
    return export(original(name), inputs(name), exporter, dynamic_axes(name))


def loaded(name, exporter="torchscript", **options):
    return onnx_mps.load(exported(name, exporter), **options)


@torch.no_grad()
def perturbed(module):
    """As if trained."""
    generator = torch.Generator().manual_seed(1)
    for parameter in module.parameters():
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)
    return module


def assert_close(ours, theirs, tolerance=1e-4):
    torch.testing.assert_close(ours.detach().cpu().float(), theirs.detach().cpu(), rtol=tolerance, atol=tolerance)


def assert_file_matches(module, path, name):
    """At two shapes, and valid down to the shapes that it declares."""
    onnx.checker.check_model(path, full_check=True)
    for variant in (0, 1):
        arguments = inputs(name, variant)
        feeds = {f"x{index}": np.asarray(argument) for index, argument in enumerate(arguments)}
        assert_same([module(*arguments).numpy(force=True)], run_onnxruntime(path, feeds), atol=1e-4)


def repeating_heads():
    """For an export: where it sees mps, transformers leaves shared heads to a kernel that TorchScript cannot export."""
    return mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", return_value=False)
