"""Shader source on its way to a compiler, and the compiled functions as a launcher sees them."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.workarounds.shader_text import as_ascii

METAL_TYPES = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}

_INCLUDE = re.compile(r'^#include "([\w.]+)"$', re.MULTILINE)


def read_source(path: Path) -> str:
    """The file's text with its neighbours' headers pasted in, since Metal compiles a string."""
    return _INCLUDE.sub(lambda found: read_source(path.with_name(found[1])), path.read_text(encoding="utf-8"))


def specialise(source: str, dtype: torch.dtype) -> str:
    preamble = f"#include <metal_stdlib>\nusing namespace metal;\ntypedef {METAL_TYPES[dtype]} T;\n#line 1\n"
    return preamble + as_ascii(source)


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a view that starts where a shader cannot load vectors."""
    return tensor.clone() if tensor.storage_offset() * tensor.element_size() % 16 else tensor


class Library:
    """The functions of a compiled shader: `library.name(*arguments, threads=..., group_size=...)`.

    Arguments bind as in `torch.mps.compile_shader`. A launch of no threads is skipped, since Metal would abort.
    """

    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._pipelines: dict[str, Any] = {}

    def max_threads(self, name: str) -> int:
        """The largest threadgroup of a function. One that needs many registers gets fewer than 1,024 threads."""
        return self.pipeline(name).max_threads_per_threadgroup

    def pipeline(self, name: str) -> Any:
        """torch's own function of this name. It is kept, since each look-up on torch's library builds one."""
        if name not in self._pipelines:
            self._pipelines[name] = getattr(self._compiled, name)
        return self._pipelines[name]

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = self.pipeline(name)

        def launch(*arguments: Any, **options: Any) -> None:
            threads = options["threads"]
            if threads if isinstance(threads, int) else all(threads):
                function(*arguments, **options)

        setattr(self, name, launch)
        return launch


class DryLibrary(Library):
    """A library that launches nothing, so that a launcher given fake tensors only describes its results."""

    def __init__(self) -> None:
        super().__init__(None)

    def max_threads(self, name: str) -> int:
        return 1024

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *arguments, **options: None
