"""Builds a translated shader and runs its kernels, in this process or under AddressSanitizer."""

import ctypes
import math
import os
import platform
import subprocess
import tempfile
from functools import cache, cached_property
from pathlib import Path

from torch import Tensor

from onnx_mps.testing.shaders.arguments import BufferLayout
from onnx_mps.testing.shaders.source import INCLUDE
from onnx_mps.testing.toolchain import STANDARD, build, cached, run_compiler

HEADERS = sorted(path for path in INCLUDE.rglob("*") if path.is_file())
COMMON_FLAGS = [f"-I{INCLUDE}", "-fPIC", "-fno-exceptions", "-fcf-protection=none"]
METAL_FLAGS = [
    *["-fsingle-precision-constant", "-fsigned-char", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"],
    *["-Werror=vla", "-Werror=return-type", "-Werror=narrowing", "-fmax-errors=5", "-Wno-volatile"],
    *["-fsanitize=alignment,integer-divide-by-zero", "-fno-sanitize-recover"],  # answered in runtime.cpp
    *["-nostdinc", "-fno-math-errno", "-fno-semantic-interposition", "-fno-gnu-unique"],
    *(["-mf16c", "-mfma"] if platform.machine() == "x86_64" else []),
]
# With -fno-gnu-unique, -Bsymbolic lets two shaders use one name for different things.
LINK_FLAGS = ["-shared", "-nostdlib", "-lm", "-lgcc", "-Wl,-Bsymbolic", "-fno-use-linker-plugin"]
STANDARD_START = "#include <stand_in/entry.h>\n#include <metal_stdlib>\n"
# Most shaders of a test take longer to optimise than to run. Only a launch of so many threads gets a faster build.
MANY_THREADS = 2**16
Sizes = ctypes.c_uint * 3


class HostBinary:
    """A shader's machine code."""

    def __init__(self, cpp: str) -> None:
        self._cpp = cpp
        self._library = ctypes.CDLL(str(self._build("-Og")))

    @cached_property
    def _optimised(self) -> ctypes.CDLL:
        return ctypes.CDLL(str(self._build("-O2", "-fpeel-loops")))

    def layouts(self, kernel: int, count: int) -> list[BufferLayout]:
        return list((BufferLayout * count).in_dll(self._library, f"layouts_{kernel}"))

    def run(self, kernel: int, buffers: list[Tensor], threads: list[int], group_size: list[int]) -> str | None:
        """Run a kernel in this process. Returns what went wrong, if anything did."""
        addresses = (ctypes.c_void_p * len(buffers))(*[buffer.data_ptr() for buffer in buffers])
        library = self._library if math.prod(threads) < MANY_THREADS else self._optimised
        fault = _runtime().dispatch(library[f"run_{kernel}"], addresses, Sizes(*threads), Sizes(*group_size))
        return fault and fault.decode()

    def run_sanitized(
        self, kernel: int, buffers: list[Tensor], threads: list[int], group_size: list[int]
    ) -> str | None:
        """Run a kernel under AddressSanitizer, on copies in a child process, so that Python needs no preload."""
        command = [_sanitized_host(), self._build("-O1", "-g1", "-fsanitize=address"), f"run_{kernel}"]
        options = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:print_legend=0:redzone=256"}
        with tempfile.TemporaryDirectory() as folder:
            regions = [(buffer.data_ptr(), _extent(buffer)) for buffer in buffers]
            paths = {region: Path(folder, f"{region[0]}-{region[1]}") for region in regions}
            before = {region: ctypes.string_at(*region) for region in paths}
            for region, path in paths.items():
                path.write_bytes(before[region])
            arguments = [*command, *threads, *group_size, *(paths[region] for region in regions)]
            child = subprocess.run(list(map(str, arguments)), capture_output=True, text=True, env=os.environ | options)
            if child.returncode:
                return child.stderr or f"it ended with status {child.returncode}"
            for (address, size), path in paths.items():
                if (after := path.read_bytes()) != before[address, size]:
                    ctypes.memmove(address, after, size)
        return None

    def _build(self, *flags: str) -> Path:
        flags = (*COMMON_FLAGS, *METAL_FLAGS, *flags)
        header = ["-include", str(_precompiled_start(*flags))] if self._cpp.startswith(STANDARD_START) else []
        return build("shader.so", self._cpp, [*flags, *header, *LINK_FLAGS, str(_runtime_path())], HEADERS)


@cache
def _precompiled_start(*flags: str) -> Path:
    """A header with the includes that most shaders start with. g++ finds it precompiled, and saves parsing them.

    Each set of flags has its own, since g++ 12 crashes on one that was made at another level of optimisation.
    """

    def write(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "start.h").write_text(STANDARD_START)
        run_compiler([STANDARD, *flags, "-x", "c++-header", folder / "start.h", "-o", folder / "start.h.gch"])

    return cached("headers", [*flags, *HEADERS], write) / "start.h"


def _extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def _build_support(name: str, *flags: str) -> Path:
    source = Path(__file__).with_name(name).with_suffix(".cpp").read_text()
    return build(name, source, [*COMMON_FLAGS, *flags], HEADERS)


@cache
def _runtime_path() -> Path:
    return _build_support("runtime.so", "-O2", "-shared", "-fno-semantic-interposition")


@cache
def _runtime() -> ctypes.PyDLL:
    """The library that dispatches kernels.

    As a PyDLL it holds the GIL during a call, which keeps dispatches from several threads apart.
    """
    runtime = ctypes.PyDLL(str(_runtime_path()))
    runtime.dispatch.restype = ctypes.c_char_p
    return runtime


@cache
def _sanitized_host() -> Path:
    return _build_support("sanitized_host", "-fsanitize=address", str(_runtime_path()), "-ldl")
