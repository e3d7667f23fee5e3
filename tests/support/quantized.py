"""Tiny PyTorch models, exported and then quantised by onnxruntime in each of its ways."""

import contextlib
import functools
import logging
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn


class Layer(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(width, width) for _ in range(3))
        self.norm = nn.LayerNorm(width)
        self.gate, self.up = (nn.Linear(width, 48, bias=False) for _ in range(2))
        self.down = nn.Linear(48, width, bias=False)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (2, -1)).transpose(1, 2) for layer in (self.query, self.key, self.value))
        x = self.norm(x + ((q @ k.transpose(2, 3) / 4).softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.silu(self.gate(x)) * self.up(x))


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 32)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.head = nn.Linear(32, 6)

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.head(x.mean(1))


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.relu, self.pool = nn.Conv2d(3, 8, 3, stride=2, padding=1), nn.ReLU(), nn.MaxPool2d(2)
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=2), nn.ReLU6(), nn.Conv2d(8, 8, 1, bias=False))
        self.average, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(8, 5)
        self.block[0].weight.data *= 8  # so that the ReLU6 saturates

    def forward(self, x):
        x = self.pool(self.relu(self.stem(x)))
        return self.fc(self.average(torch.relu(x + self.block(x))).flatten(1))


class Speech(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm, self.out = nn.Conv1d(4, 8, 3), nn.LSTM(8, 6, bidirectional=True), nn.Linear(12, 3)

    def forward(self, x):
        return self.out(self.lstm(self.conv(x).permute(2, 0, 1))[0])


MODELS = {"text": Text, "vision": Vision, "speech": Speech}


def feeds(name, seed=0):
    rng = np.random.default_rng(seed)
    if name == "text":
        return {"x": rng.integers(0, 50, (3, 7))}
    return {"x": rng.standard_normal((3, 3, 16, 16) if name == "vision" else (3, 4, 9), np.float32)}


@contextlib.contextmanager
def _quiet_folder():
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            yield folder
    finally:
        logging.disable(logging.NOTSET)


def exported(name, dynamo=False, batch=3):
    return _exported(name, dynamo, batch)  # the cache would tell an omitted argument from its default


@functools.cache
def _exported(name, dynamo, batch):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    with _quiet_folder() as folder:
        path, x = Path(folder, "model.onnx"), torch.from_numpy(feeds(name)["x"][:batch])
        torch.onnx.export(model, (x,), path, input_names=["x"], output_names=["y"], dynamo=dynamo, verbose=False)
        return onnx.load(path)


def _static(name, **options):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([feeds(name, seed) for seed in range(4)])

        def get_next(self):
            return next(self.batches, None)

    return functools.partial(quantization.quantize_static, calibration_data_reader=Reader(), **options)


def _in_blocks(make):
    def quantize(source, target):
        quantizer = make(onnx.load(source))
        quantizer.process()
        onnx.save(quantizer.model.model, target)

    return quantize


def _quantizer(name, way):
    dynamic = functools.partial(quantization.quantize_dynamic)
    nbits = functools.partial(MatMulNBitsQuantizer, block_size=16)
    return {
        "dynamic": functools.partial(dynamic, weight_type=QuantType.QUInt8),
        "dynamic per channel": functools.partial(dynamic, per_channel=True),
        "dynamic attention": functools.partial(dynamic, extra_options={"MatMulConstBOnly": False}),
        "qdq": _static(name),
        "qdq per channel": _static(name, per_channel=True),
        "qlinear": _static(name, quant_format=QuantFormat.QOperator, activation_type=QuantType.QUInt8),
        "4-bit": _in_blocks(nbits),
        "4-bit with tables": _in_blocks(functools.partial(nbits, op_types_to_quantize=("MatMul", "Gather"))),
        "4-bit qdq": _in_blocks(functools.partial(nbits, quant_format=QuantFormat.QDQ, is_symmetric=True)),
        "nf4": _in_blocks(lambda model: MatMulBnb4Quantizer(model, MatMulBnb4Quantizer.NF4, 16)),
    }[way]


CASES = [
    *(("text", way) for way in ("dynamic", "dynamic per channel", "dynamic attention", "qdq", "qlinear")),
    *(("text", way) for way in ("4-bit", "4-bit with tables", "4-bit qdq", "nf4")),
    *(("vision", way) for way in ("dynamic", "qdq", "qdq per channel", "qlinear")),
    ("speech", "dynamic"),
]


def quantized(name, way, dynamo=False, batch=3):
    """The file's bytes."""
    return _quantized(name, way, dynamo, batch)


@functools.cache
def _quantized(name, way, dynamo, batch):
    model = exported(name, dynamo, batch)
    with _quiet_folder() as folder:
        source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        _quantizer(name, way)(source, target)
        return target.read_bytes()


def error(ours, theirs):
    return np.linalg.norm(np.asarray(ours, float) - theirs) / np.linalg.norm(np.asarray(theirs, float))
