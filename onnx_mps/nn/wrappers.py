"""Finding our module inside the wrappers that other libraries put around it."""

from __future__ import annotations

from torch import nn

from onnx_mps.errors import InputError
from onnx_mps.nn.module import OnnxModule


def unwrap(model: nn.Module) -> OnnxModule:
    """The module inside a model from `from_pretrained`, or peft's, DDP's or torch.compile's wrapper."""
    inside = (getattr(inner, "onnx_module", inner) for inner in model.modules())
    found = next((inner for inner in inside if isinstance(inner, OnnxModule)), None)
    if found is None:
        raise InputError(f"Expected an ONNX model or a module from onnx_mps.load, not a {type(model).__name__}.")
    return found
