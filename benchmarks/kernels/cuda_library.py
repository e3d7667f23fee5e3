"""Metal source compiled for an NVIDIA GPU, with the calling convention of `torch.mps.compile_shader`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from onnx_mps.testing import Parameter, Signature, parse_kernels, preprocess

ENTRY_PREFIX = "metal_"
CONSTANT_BYTES = 256
DEFAULT_GROUP = 256
HEADER = Path(__file__).with_name("metal_stdlib.cuh")


def checked(outcome: tuple[Any, ...]) -> Any:
    status, *values = outcome
    if status != 0:
        raise RuntimeError(status.name)
    return values[0] if values else None


def _formal_and_actual(parameter: Parameter) -> tuple[str | None, str]:
    name = f"argument{parameter.buffer}"
    if parameter.builtin:
        return None, f"entry::{parameter.builtin}()"
    if parameter.address_space == "device":
        return f"{parameter.type} {name}", name
    pointer = f"(const {parameter.type.rstrip('*& ')}*){name}.bytes"
    return f"const __grid_constant__ entry::Constants {name}", f"*{pointer}" if "&" in parameter.type else pointer


def _entry_point(signature: Signature) -> str:
    formals, actuals = zip(*map(_formal_and_actual, signature.parameters))
    return (
        f'extern "C" __global__ void {ENTRY_PREFIX}{signature.name}({", ".join(filter(None, formals))}, uint3 threads) '
        f"{{ if (!entry::is_surplus(threads)) {signature.function}({', '.join(actuals)}); }}\n"
    )


def compile_cubin(source: str, architecture: str) -> bytearray:
    """The shader's kernels become device functions, each called by a generated entry point."""
    # CUDA marks shared memory where it is declared, and not on pointers to it.
    body = re.sub(r"\bthreadgroup\s+(?=(const\s+)?\w+\s*[*&])", "", source)
    text = body + "\n" + "".join(map(_entry_point, parse_kernels(preprocess(source))))
    program = checked(nvrtc.nvrtcCreateProgram(text.encode(), b"shader", 1, [HEADER.read_bytes()], [b"metal_stdlib"]))
    options = [f"-arch={architecture}", "-default-device", "-lineinfo", "-w", f"-DCONSTANT_BYTES={CONSTANT_BYTES}"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if status != 0:
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise SyntaxError(log.decode())
    cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


def _bound(argument: Any) -> np.ndarray:
    if isinstance(argument, Tensor):
        return np.array([argument.data_ptr()], np.uint64)
    items = argument if isinstance(argument, Sequence) else [argument]
    constants = np.zeros(CONSTANT_BYTES, np.uint8).view(np.float32 if isinstance(items[0], float) else np.int64)
    constants[: len(items)] = items
    return constants


def _three(sizes: int | Sequence[int]) -> list[int]:
    return [*([sizes] if isinstance(sizes, int) else sizes), 1, 1][:3]


def _launch(
    function: Any, *arguments: Any, threads: int | Sequence[int], group_size: int | Sequence[int] = DEFAULT_GROUP
) -> None:
    total, group = _three(threads), _three(group_size)
    grid = [-(-count // size) for count, size in zip(total, group)]
    values = [*map(_bound, arguments), np.array(total, np.uint32)]
    addresses = np.array([value.ctypes.data for value in values], np.uint64)
    stream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
    checked(driver.cuLaunchKernel(function, *grid, *group, 0, stream, addresses.ctypes.data, 0))


class CudaShaders:
    def __init__(self, source: str) -> None:
        torch.zeros(1, device="cuda")  # makes torch's context current for the driver
        cubin = np.frombuffer(compile_cubin(source, "sm_{}{}".format(*torch.cuda.get_device_capability())), np.uint8)
        self._module = checked(driver.cuModuleLoadData(cubin.ctypes.data))

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(_launch, checked(driver.cuModuleGetFunction(self._module, f"{ENTRY_PREFIX}{name}".encode())))
