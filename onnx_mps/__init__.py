"""Load an ONNX file as a real PyTorch module: `onnx_mps.load(path).to("mps")`."""

import importlib
from typing import TYPE_CHECKING, Any

from onnx_mps import compat as compat  # lets pickles find the classes that have moved
from onnx_mps.errors import ExecutionError, InputError, ModelFileError, OnnxMpsError, SaveError, UnsupportedError

if TYPE_CHECKING:
    from onnx_mps.api import load
    from onnx_mps.export import save_onnx
    from onnx_mps.integrations.onnx2torch import convert
    from onnx_mps.integrations.onnxruntime.patching import patch_onnxruntime
    from onnx_mps.integrations.onnxruntime.serving import SessionFallbackWarning
    from onnx_mps.integrations.onnxruntime.session import InferenceSession, get_available_providers
    from onnx_mps.integrations.transformers.pretrained import from_pretrained
    from onnx_mps.mps.kernels import MetalKernel, ShaderFallbackWarning
    from onnx_mps.mps.workarounds.threads import device_lock
    from onnx_mps.nn.module import OnnxModule
    from onnx_mps.ops.registry import register_op
    from onnx_mps.tools.inspection import inspect
    from onnx_mps.tools.parity import check_parity

# Imported at first use, so that `onnx-mps --help` does not wait for torch.
_MODULES = {
    "InferenceSession": "integrations.onnxruntime.session",
    "MetalKernel": "mps.kernels",
    "OnnxModule": "nn.module",
    "SessionFallbackWarning": "integrations.onnxruntime.serving",
    "ShaderFallbackWarning": "mps.kernels",
    "check_parity": "tools.parity",
    "convert": "integrations.onnx2torch",
    "device_lock": "mps.workarounds.threads",
    "from_pretrained": "integrations.transformers.pretrained",
    "get_available_providers": "integrations.onnxruntime.session",
    "inspect": "tools.inspection",
    "load": "api",
    "patch_onnxruntime": "integrations.onnxruntime.patching",
    "register_op": "ops.registry",
    "save_onnx": "export",
}
_SUBMODULES = ("backend", "selftest", "testing")

__all__ = [
    "ExecutionError",
    "InferenceSession",
    "InputError",
    "MetalKernel",
    "ModelFileError",
    "OnnxModule",
    "OnnxMpsError",
    "SaveError",
    "SessionFallbackWarning",
    "ShaderFallbackWarning",
    "UnsupportedError",
    "check_parity",
    "convert",
    "device_lock",
    "from_pretrained",
    "get_available_providers",
    "inspect",
    "load",
    "patch_onnxruntime",
    "register_op",
    "save_onnx",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES]
