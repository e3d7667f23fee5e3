"""The ways to get a PyTorch module from a file. The other converters are optional."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import onnx
from torch import nn

import onnx_mps

OURS, FROZEN, ORIGINAL, COMPILED, FLOOR = "default", "frozen", "original", "torch.compile", "floor"
PEERS = ("onnx2torch", "onnx2pytorch", "onnx2fx")


def _onnx2fx(path: Path) -> nn.Module:
    onnx2fx = import_module("onnx2fx")
    return onnx2fx.make_trainable(onnx2fx.convert(onnx.load(path)))


CONVERTERS: dict[str, Callable[[Path], nn.Module]] = {
    OURS: onnx_mps.load,
    FROZEN: lambda path: onnx_mps.load(path, trainable=False),
    "onnx2torch": lambda path: import_module("onnx2torch").convert(onnx.load(path)),
    # Without `experimental` it refuses batches.
    "onnx2pytorch": lambda path: import_module("onnx2pytorch").ConvertModel(onnx.load(path), experimental=True),
    "onnx2fx": _onnx2fx,
}
