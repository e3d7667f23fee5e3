"""Opens the batch axis of a graph that was exported for one batch size."""

from __future__ import annotations

from onnx_mps.export.refusal import refusal
from onnx_mps.ir.model import Model
from onnx_mps.nn.kept import KeptGraph


def open_batch(model: Model, kept: KeptGraph) -> None:
    raise refusal("the batch axis of this graph cannot be opened")
