"""onnxruntime itself, whatever has been patched or assigned over its Python classes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from onnx_mps.onnxruntime_internals import compiled, open_session, options_of_new_session

CPU = "CPUExecutionProvider"
SessionOptions = compiled.SessionOptions


def real_providers() -> list[str]:
    return compiled.get_available_providers()


def quiet_options(optimized: bool = False) -> Any:
    """Session options under which onnxruntime prints nothing, and by default runs the graph as it is written."""
    options = SessionOptions()
    options.log_severity_level = 4
    if not optimized:
        options.graph_optimization_level = compiled.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class RealSession:
    """A session that onnxruntime runs. It raises onnxruntime's errors, which share no base class."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        options: Any = None,
        provider: str = CPU,
        provider_options: Mapping[str, str] | None = None,
    ) -> None:
        opened = open_session(os.fspath(model), options or SessionOptions(), provider, provider_options or {})
        self._session, inputs, defaults, outputs = opened
        self.input_shapes = {port.name: port.shape for port in inputs}
        self.default_names = [port.name for port in defaults]
        self.output_names = [port.name for port in outputs]

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        return self._session.run(list(output_names or self.output_names), dict(feeds), run_options)


def copy_of_options(options: Any, model: bytes) -> Any:
    """Session options have no copy method, but a session hands out a copy of its own. `model` is never run."""
    profiling = options.enable_profiling
    options.enable_profiling = False  # or the session would start a profile file
    try:
        copy = options_of_new_session(options, model)
    finally:
        options.enable_profiling = profiling
    copy.optimized_model_filepath = ""
    copy.log_severity_level = 4
    return copy
