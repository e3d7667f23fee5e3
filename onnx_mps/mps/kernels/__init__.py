"""Metal shaders for what torch lacks: `name.metal` beside `name.py`, which holds its launcher, twin and probe."""

from __future__ import annotations

import importlib
import pkgutil

from onnx_mps.mps.kernels.kernel import MetalKernel, ShaderFallbackWarning
from onnx_mps.mps.kernels.library import Library

__all__ = ["Library", "MetalKernel", "ShaderFallbackWarning", "all_kernels"]


def all_kernels() -> list[MetalKernel]:
    """The kernels of this package, by name."""
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    kernels = {value for module in modules for value in vars(module).values() if isinstance(value, MetalKernel)}
    return sorted(kernels, key=lambda kernel: kernel.name)
