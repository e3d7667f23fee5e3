"""Makes an NVIDIA GPU take a Mac's path: our shaders, workarounds and lock, and attention as mps computes it."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.faults import System, assume_system
from onnx_mps.testing.device.composites import attention_backward

MAC = System(torch=(2, 16), macos=(15, 7))
#: The seconds that NVIDIA's compiler took for each shader of this process.
compile_seconds: list[float] = []

_libraries: list[torch.library.Library] = []  # a library's kernels go when it is collected
_promised_strides: dict[Any, list[tuple[int, ...]]] = {}


def take_mac_path() -> None:
    """The package tells the devices apart by `Tensor.is_mps` alone, so that is made true of CUDA tensors."""
    from benchmarks.kernels.cuda_library import CudaShaders, native_launcher

    def compile_shader(source: str) -> CudaShaders:
        start = time.perf_counter()
        shaders = CudaShaders(source)
        compile_seconds.append(time.perf_counter() - start)
        return shaders

    native_launcher()
    torch.Tensor.is_mps = torch._C.TensorBase.is_cuda
    torch.mps.compile_shader = compile_shader
    assume_system(MAC)
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    attend_as_on_mps("CUDA")


def attend_as_on_mps(dispatch_key: str) -> None:
    """Keep attention's fused forward pass, and let its backward pass rebuild the scores with matrix products."""
    from transformers.integrations import sdpa_attention

    torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a plan for each new length
    # CUDA fuses grouped heads only in this case, and otherwise builds the scores. Repeated keys stay fused.
    sdpa_attention.use_gqa_in_sdpa = lambda mask, key, *_, **__: mask is None and key.element_size() == 2
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for name, kernel in (("efficient", attention_backward), ("flash", _flash_backward)):
            operator = getattr(torch.ops.aten, f"_scaled_dot_product_{name}_attention_backward").default
            library.impl(operator, _with_promised_strides(operator, kernel), dispatch_key)
    _libraries.append(library)


@contextmanager
def as_cuda() -> Iterator[None]:
    """For torch's compiler, which must see the device as it is."""
    pretence = vars(torch.Tensor).get("is_mps", torch._C.TensorBase.is_mps)
    torch.Tensor.is_mps = torch._C.TensorBase.is_mps
    try:
        yield
    finally:
        torch.Tensor.is_mps = pretence


def _flash_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Tensor, *rest: Any, **scale: Any) -> Any:
    log_sum_exp, *_, dropout, is_causal, seed, offset = rest
    arguments = (gradient, q, k, v, None, result, log_sum_exp, seed, offset, dropout, [True] * 3, is_causal)
    return attention_backward(*arguments, **scale)


def _with_promised_strides(operator: Any, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Inside `as_cuda`, lay the gradients out as CUDA's own kernel does, which compiled code relies on."""

    def backward(*arguments: Any, **options: Any) -> Any:
        gradients = kernel(*arguments, **options)
        if torch.Tensor.is_mps is not torch._C.TensorBase.is_mps:
            return gradients
        key = (operator, *((x.shape, x.stride()) for x in arguments[:4]))
        if key not in _promised_strides:
            described = [_on_meta(x) if isinstance(x, Tensor) else x for x in arguments]
            _promised_strides[key] = [x.stride() for x in operator(*described, **options)[:3]]
        laid_out = [
            None if x is None else x.new_empty_strided(x.shape, strides).copy_(x)
            for x, strides in zip(gradients, _promised_strides[key])
        ]
        return *laid_out, *gradients[3:]

    return backward


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")
