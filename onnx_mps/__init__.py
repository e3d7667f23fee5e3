"""Load an ONNX file as a real PyTorch module: `onnx_mps.load(path).to("mps")`."""

import importlib
from typing import TYPE_CHECKING, Any

from onnx_mps.errors import ExecutionError, InputError, ModelFileError, OnnxMpsError, SaveError, UnsupportedError

if TYPE_CHECKING:
    from onnx_mps.compat import convert
    from onnx_mps.custom import register_op
    from onnx_mps.inspection import inspect
    from onnx_mps.loading import load
    from onnx_mps.metal import MetalKernel, ShaderFallbackWarning
    from onnx_mps.module import OnnxModule
    from onnx_mps.parity import check_parity
    from onnx_mps.session import InferenceSession, get_available_providers
    from onnx_mps.writeback import save_onnx

# Imported at first use, so that `onnx-mps --help` does not wait for torch.
_HOMES = {
    "InferenceSession": "session",
    "MetalKernel": "metal",
    "OnnxModule": "module",
    "ShaderFallbackWarning": "metal",
    "check_parity": "parity",
    "convert": "compat",
    "get_available_providers": "session",
    "inspect": "inspection",
    "load": "loading",
    "register_op": "custom",
    "save_onnx": "writeback",
}
_SUBMODULES = ("backend", "testing")

__all__ = [
    "ExecutionError",
    "InferenceSession",
    "InputError",
    "MetalKernel",
    "ModelFileError",
    "OnnxModule",
    "OnnxMpsError",
    "SaveError",
    "ShaderFallbackWarning",
    "UnsupportedError",
    "check_parity",
    "convert",
    "get_available_providers",
    "inspect",
    "load",
    "register_op",
    "save_onnx",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
