"""What pickles of format 1 find at `onnx_mps.compat`: the class of the `onnx_mapping` that `convert` attaches."""

import importlib
from typing import Any


def __getattr__(name: str) -> Any:
    """Looked up when a pickle asks, since this folder may not import the integrations."""
    if name != "OnnxMapping":
        raise AttributeError(name)
    return importlib.import_module("onnx_mps.integrations.onnx2torch").OnnxMapping
