"""The private names of onnxruntime that this package uses, and sessions that no patch reaches.

A release may drop any of them. Sessions of our own then use onnxruntime's public classes, and `patch_onnxruntime`
leaves programs on onnxruntime, with a warning. tests/integrations/onnxruntime/test_internals.py tries each.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import onnxruntime


def _private_module(name: str) -> Any:
    try:
        return importlib.import_module(f"onnxruntime.capi.{name}")
    except ImportError:
        return onnxruntime


#: The compiled module, and the module of the Python classes around it. Programs assign to neither.
compiled = _private_module("onnxruntime_pybind11_state")
classes = _private_module("onnxruntime_inference_collection")

CPU = "CPUExecutionProvider"
SessionOptions = compiled.SessionOptions

#: The method in which `InferenceSession` builds its compiled session.
CREATE = "_create_inference_session"

# What that method reads, and what it sets for the getters, with the getter of our session that gives each.
_READ = ("_model_path", "_model_bytes", "_sess", "_sess_options")
_CACHED = {
    "_sess_options": "get_session_options",
    "_inputs_meta": "get_inputs",
    "_outputs_meta": "get_outputs",
    "_overridable_initializers": "get_overridable_initializers",
    "_model_meta": "get_modelmeta",
    "_providers": "get_providers",
    "_provider_options": "get_provider_options",
}
_EMPTY = ("_input_meminfos", "_output_meminfos", "_input_epdevices")


# ---- onnxruntime itself, whatever has been patched or assigned over its Python classes ----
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
        source, options, settings = os.fspath(model), options or SessionOptions(), dict(provider_options or {})
        if compiled is onnxruntime:
            self._session = session = onnxruntime.InferenceSession(source, options, [provider], [settings])
            inputs, outputs = session.get_inputs(), session.get_outputs()
            defaults = session.get_overridable_initializers()
        else:
            self._session = session = compiled.InferenceSession(options, source, isinstance(source, str), False)
            session.initialize_session([provider], [settings], set())
            inputs, outputs, defaults = session.inputs_meta, session.outputs_meta, session.overridable_initializers
        self.input_shapes = {port.name: port.shape for port in inputs}
        self.default_names = [port.name for port in defaults]
        self.output_names = [port.name for port in outputs]

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        return self._session.run(list(output_names or self.output_names), dict(feeds), run_options)


def copy_of_options(options: Any, model: bytes) -> Any:
    """A copy of session options.

    They have no copy method, but a session hands out a copy of its own. `model` is opened for that, and never run.
    """
    profiling = options.enable_profiling
    options.enable_profiling = False  # or the session would start a profile file
    try:
        copy = (
            onnxruntime.InferenceSession(model, options).get_session_options()
            if compiled is onnxruntime
            else compiled.InferenceSession(options, model, False, False).session_options
        )
    finally:
        options.enable_profiling = profiling
    copy.optimized_model_filepath = ""
    copy.log_severity_level = 4
    return copy


# ---- what patching reads and writes ----
def missing_names(model: bytes) -> list[str]:
    """The names that patching needs and the installed onnxruntime lacks. `model` is opened to see."""
    if onnxruntime in (compiled, classes):
        return ["onnxruntime.capi"]
    if not hasattr(classes.InferenceSession, CREATE):
        return [CREATE]
    session = classes.InferenceSession(model, providers=[CPU])
    value = classes.OrtValue.ortvalue_from_shape_and_type([1], 1)
    wanted = [(session, name) for name in (*_READ, *_CACHED)]
    wanted += [(session.io_binding(), "_iobinding"), (value, "_ortvalue")]
    return [name for owner, name in wanted if not hasattr(owner, name)]


def arguments_of(session: Any) -> tuple[str | bytes, Any]:
    """The model and the options that an `InferenceSession` was given."""
    return session._model_path or session._model_bytes, session._sess_options


def engine_of(session: Any) -> Any:
    """What runs an `InferenceSession`'s model: its compiled session, or ours."""
    return session._sess


def set_engine(session: Any, engine: Any) -> None:
    """Let our session run an `InferenceSession`'s model, and answer its getters."""
    session._sess = engine
    vars(session).update({name: getattr(engine, getter)() for name, getter in _CACHED.items()})
    vars(session).update({name: [] for name in _EMPTY})


class HostCopyValue(onnxruntime.OrtValue):
    """An `OrtValue` without a compiled value of its own. onnxruntime's sessions read `host_copy` in its place."""

    host_copy: Any
    _session = None  # the session whose allocator owns the value
    _is_webgpu_buffer = False

    @property
    def _ortvalue(self) -> Any:
        return self.host_copy._ortvalue


class UncompiledBinding(onnxruntime.IOBinding):
    """An `IOBinding` without a compiled binding. `run_with_iobinding` hands the binding itself to the engine."""

    def __init__(self, engine: Any) -> None:
        self._session = engine

    @property
    def _iobinding(self) -> UncompiledBinding:
        return self
