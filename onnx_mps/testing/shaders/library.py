"""`compile_shader`, and the library and kernel objects that it gives."""

import os
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from onnx_mps.testing.counts import COUNTS
from onnx_mps.testing.device import stream
from onnx_mps.testing.device.costs import bytes_in
from onnx_mps.testing.shaders.arguments import bind, grid
from onnx_mps.testing.shaders.binary import HostBinary
from onnx_mps.testing.shaders.signatures import Signature, parse_kernels
from onnx_mps.testing.shaders.source import preprocess
from onnx_mps.testing.shaders.translate import translate

SANITIZE_VARIABLE = "ONNX_MPS_SANITIZE"
# Kernels whose names start so may be given any view: Inductor writes the strides into its own, and ours are told them.
KNOW_STRIDES = ("generated_kernel", "strided_")
# ErrorMessages in torch's c10/metal/error.h: a count, then 30 reports of file, function, message and line.
FIRST_REPORT = struct.Struct("I128s128s250sI")
ERROR_BUFFER_BYTES = 4 + 30 * (FIRST_REPORT.size - 4)


class ShaderKernel:
    """One kernel, called as torch's are: `kernel(*buffers, threads=..., group_size=...)`."""

    thread_execution_width = 32

    def __init__(self, binary: HostBinary, number: int, signature: Signature) -> None:
        self._binary, self._number, self._name = binary, number, signature.name
        self.max_threads_per_threadgroup = signature.max_group_size
        parameters = [parameter for parameter in signature.parameters if parameter.buffer is not None]
        layouts = binary.layouts(number, len(parameters))
        self._slots = {
            parameter.buffer or 0: (parameter.name, layout) for parameter, layout in zip(parameters, layouts)
        }

    def __call__(
        self,
        *args: Any,
        threads: int | Sequence[int] | None = None,
        group_size: int | Sequence[int] | None = None,
        arg_casts: str | dict[int, str] | None = None,
        error_buf_idx: int | None = None,
    ) -> None:
        if threads is None:
            threads = next((argument.numel() for argument in args if isinstance(argument, Tensor)), ())
        total, group = grid(threads, group_size, self.max_threads_per_threadgroup)
        buffers = self._bind(args, arg_casts, error_buf_idx)
        COUNTS.launches[self._name] += 1
        COUNTS.bytes_moved[self._name] += bytes_in(args)
        COUNTS.note_memory()
        run = self._binary.run_sanitized if os.environ.get(SANITIZE_VARIABLE) == "1" else self._binary.run
        fault = run(self._number, buffers, total, group)
        if fault is None and error_buf_idx is not None:
            count, _, _, message, _ = FIRST_REPORT.unpack_from(buffers[error_buf_idx].numpy().data)
            if count:
                stream.report(message.partition(b"\0")[0].decode())
        if fault is not None:
            raise RuntimeError(f"virtual mps: kernel {self._name} failed: {fault}")

    def _bind(self, args: tuple[Any, ...], casts: str | dict[int, str] | None, error_index: int | None) -> list[Tensor]:
        given = [*range(len(args)), *([] if error_index is None else [error_index])]
        if given != sorted(self._slots):
            raise RuntimeError(f"virtual mps: kernel {self._name} takes buffers {sorted(self._slots)}, not {given}")
        buffers = []
        for index, argument in enumerate(args):
            name, layout = self._slots[index]
            cast = casts.get(index) if isinstance(casts, dict) else casts
            try:
                buffers.append(bind(argument, cast, layout, any_strides=self._name.startswith(KNOW_STRIDES)))
            except RuntimeError as error:
                raise RuntimeError(f"virtual mps: kernel {self._name}, argument {index} ({name}): {error}") from None
        if error_index is not None:
            buffers.append(torch.zeros(ERROR_BUFFER_BYTES, dtype=torch.uint8, device="cpu"))
        return buffers


class StandInLibrary:
    """A compiled shader, whose attributes are its kernels."""

    def __init__(self, kernels: dict[str, ShaderKernel]) -> None:
        vars(self).update(kernels)

    def __getattr__(self, name: str) -> ShaderKernel:
        if name.startswith("__"):
            raise AttributeError(name)
        raise RuntimeError(f"virtual mps: no kernel is called {name}; there are {', '.join(vars(self))}")


@cache
def compile_shader(source: str) -> StandInLibrary:
    """Compile Metal source for the virtual device, as `torch.mps.compile_shader` does for a Mac.

    Raises SyntaxError if it does not compile. With ONNX_MPS_SANITIZE=1, kernels run under AddressSanitizer.
    """
    if not source.isascii():
        raise SyntaxError("virtual mps: on a Mac, shader source must be ASCII, comments included")
    text = preprocess(source)
    signatures = parse_kernels(text)
    binary = HostBinary(translate(text, signatures))
    return StandInLibrary(
        {signature.name: ShaderKernel(binary, number, signature) for number, signature in enumerate(signatures)}
    )
