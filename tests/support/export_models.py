"""A small residual network and a small transformer, whose blocks and layers the tests replace."""

import functools

import numpy as np
import onnx
import torch
from torch import nn

import onnx_mps
from tests.support.graphs import assert_same, run_onnxruntime
from tests.support.nn_models import export

WIDTH, WORDS = 8, 20


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(WIDTH, WIDTH, 3, padding=1), nn.Conv2d(WIDTH, WIDTH, 1)
        self.relu = nn.ReLU()

    def forward(self, x):
        return self.relu(x + self.conv2(self.relu(self.conv1(x))))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, WIDTH, 3), nn.BatchNorm2d(WIDTH), nn.ReLU(), nn.MaxPool2d(2))
        self.stage = nn.Sequential(Residual(), Residual())
        self.pool, self.flatten, self.fc = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 5)

    def forward(self, x):
        return self.fc(self.flatten(self.pool(self.stage(self.stem(x)))))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x, mask):
        batch, length, _ = x.shape
        q, k, v = (f(x).view(batch, length, 2, -1).transpose(1, 2) for f in (self.query, self.key, self.value))
        return ((q @ k.transpose(2, 3) / 2 + mask).softmax(-1) @ v).transpose(1, 2).reshape(batch, length, WIDTH)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm = Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 12), nn.GELU(), nn.Linear(12, WIDTH))

    def forward(self, x, mask):
        x = self.norm(x + self.attention(x, mask))
        return x + self.mlp(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.layers = nn.Embedding(WORDS, WIDTH), nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, ids, mask):
        x, hidden = self.words(ids), (1.0 - mask[:, None, None].float()) * -1e4
        for layer in self.layers:
            x = layer(x, hidden)
        return self.head(x)


def inputs(name, variant=0, batch=None):
    """The first variant has a batch of one, as most users' examples do."""
    generator = torch.Generator().manual_seed(variant)
    batch = batch or (1, 3)[variant]
    if name == "network":
        return (torch.randn(batch, 3, *[(10, 10), (14, 9)][variant], generator=generator),)
    ids = torch.randint(WORDS, (batch, (5, 7)[variant]), generator=generator)
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    return ids, mask


@functools.cache
def exported(name, exporter, is_open=True, **options):
    torch.manual_seed(0)
    model = {"network": Network, "encoder": Encoder}[name]().eval()
    arguments = inputs(name, 0, batch=2 if is_open else 1)
    axes = [((0, 2, 3) if name == "network" else (0, 1)) if is_open else ()] * len(arguments)
    return export(model, arguments, exporter, axes, **options)


def loaded(name, exporter="torchscript", **options):
    module = onnx_mps.load(exported(name, exporter, **options))
    torch.manual_seed(1)  # for the layers that a test makes next
    return module


def assert_file_agrees(module, path, *calls, tolerance=1e-4):
    """The file is valid, and onnxruntime gives what the module does on each tuple of arguments."""
    onnx.checker.check_model(path, full_check=True)
    names = [port.name for port in onnx.load(path).graph.input]
    device = next(module.parameters()).device
    for arguments in calls:
        with torch.no_grad():
            ours = torch.utils._pytree.tree_leaves(module.eval()(*(x.to(device) for x in arguments)))
        theirs = run_onnxruntime(path, dict(zip(names, map(np.asarray, arguments))))
        assert_same([y.numpy(force=True) for y in ours], theirs, tolerance, tolerance)


def save_and_compare(module, name, path, **options):
    onnx_mps.save_onnx(module, path, example_inputs=inputs(name), **options)
    assert_file_agrees(module, path, inputs(name, 0), inputs(name, 1))
    return onnx.load(path)


def declared(port):
    return [size.dim_param or size.dim_value or None for size in port.type.tensor_type.shape.dim]
