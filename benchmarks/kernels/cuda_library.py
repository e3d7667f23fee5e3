"""Metal source compiled for an NVIDIA GPU, with the calling convention of `torch.mps.compile_shader`."""

from __future__ import annotations

import importlib.util
import re
import sysconfig
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc

from onnx_mps.testing import Parameter, Signature, parse_kernels, preprocess
from onnx_mps.testing.toolchain import build, cached

ENTRY_PREFIX = "metal_"
# The longest list that a launch can carry, as in Metal, and enough for any list of a hand-written shader.
CONSTANT_BYTES = 4096
USUAL_BYTES = 576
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
    if re.fullmatch(r"(long|float)\s*&", parameter.type):
        return f"const {parameter.type.rstrip('& ')} {name}", name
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
    # CUDA copies a parameter of fixed size with each launch. A generated shader shows how much of its layout it reads.
    size = max([USUAL_BYTES, *(8 * (int(index) + 32) for index in re.findall(r"layout(?:\[| \+ )(\d+)", source))])
    options = [f"-arch={architecture}", "-default-device", "-lineinfo", "-w", f"-DCONSTANT_BYTES={size}"]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    if status != 0:
        log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise SyntaxError(log.decode())
    cubin = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


@cache
def native_launcher() -> ModuleType:
    """launcher.cpp, built as an extension module."""
    flags = [
        "-O2",
        "-shared",
        "-fPIC",
        f"-DCONSTANT_BYTES={CONSTANT_BYTES}",
        f"-I{sysconfig.get_path('include')}",
        "-ldl",
    ]
    path = build("launcher.so", Path(__file__).with_name("launcher.cpp").read_text(), flags)
    spec = importlib.util.spec_from_file_location("launcher", path)
    assert spec
    return importlib.util.module_from_spec(spec)


class CudaShaders:
    def __init__(self, source: str) -> None:
        torch.zeros(1, device="cuda")  # makes torch's context current for the driver
        target = "sm_{}{}".format(*torch.cuda.get_device_capability())
        inputs = [source, target, HEADER, Path(__file__)]
        path = cached("shader.cubin", inputs, lambda path: path.write_bytes(compile_cubin(source, target)))
        cubin = np.fromfile(path, np.uint8)
        self._module = checked(driver.cuModuleLoadData(cubin.ctypes.data))
        self._context = checked(driver.cuCtxGetCurrent())

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = checked(driver.cuModuleGetFunction(self._module, f"{ENTRY_PREFIX}{name}".encode()))
        native = native_launcher().function(int(function), int(self._context), torch._C._cuda_getCurrentRawStream)
        launch = partial(native)  # which, unlike a built-in function, takes attributes
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        launch.max_threads_per_threadgroup = checked(driver.cuFuncGetAttribute(limit, function))
        return launch
