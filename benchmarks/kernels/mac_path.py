"""Makes the package take a Mac's path on an NVIDIA GPU: its shaders, its workarounds and its lock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.kernels.cuda_library import CudaShaders
from onnx_mps.mps.workarounds.faults import System, assume_system

MAC = System(torch=(2, 16), macos=(15, 7))
#: The sources that have been compiled in this process.
compiled: set[str] = set()


def take_mac_path() -> None:
    """The package tells the devices apart by `Tensor.is_mps` alone, so that is made true of CUDA tensors."""
    torch.Tensor.is_mps = torch._C.TensorBase.is_cuda
    torch.mps.compile_shader = _compile_shader
    assume_system(MAC)


@contextmanager
def as_cuda() -> Iterator[None]:
    """For torch's compiler, which must see the device as it is."""
    pretence = vars(torch.Tensor).get("is_mps", torch._C.TensorBase.is_mps)
    torch.Tensor.is_mps = torch._C.TensorBase.is_mps
    try:
        yield
    finally:
        torch.Tensor.is_mps = pretence


def _compile_shader(source: str) -> Any:
    compiled.add(source)
    return CudaShaders(source)
