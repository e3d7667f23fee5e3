"""The private names of onnxruntime that this package uses.

A release may drop any of them. Sessions of our own then use onnxruntime's public classes, and `patch_onnxruntime`
leaves programs on onnxruntime, with a warning. tests/integrations/onnxruntime/test_internals.py tries each.
"""

from __future__ import annotations

import importlib
from collections.abc import Mapping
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


def missing_names(model: bytes) -> list[str]:
    """The names that patching needs and the installed onnxruntime lacks. `model` is opened to see."""
    if onnxruntime in (compiled, classes):
        return ["onnxruntime.capi"]
    if not hasattr(classes.InferenceSession, CREATE):
        return [CREATE]
    session = classes.InferenceSession(model, providers=["CPUExecutionProvider"])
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


def open_session(model: str | bytes, options: Any, provider: str, settings: Mapping[str, str]) -> tuple[Any, ...]:
    """An object whose `run` is onnxruntime's own whatever is patched, and its inputs, defaults and outputs."""
    if compiled is onnxruntime:
        session = onnxruntime.InferenceSession(model, options, [provider], [dict(settings)])
        return session, session.get_inputs(), session.get_overridable_initializers(), session.get_outputs()
    session = compiled.InferenceSession(options, model, isinstance(model, str), False)
    session.initialize_session([provider], [dict(settings)], set())
    return session, session.inputs_meta, session.overridable_initializers, session.outputs_meta


def options_of_new_session(options: Any, model: bytes) -> Any:
    """The copy of the options that a session makes for itself."""
    if compiled is onnxruntime:
        return onnxruntime.InferenceSession(model, options).get_session_options()
    return compiled.InferenceSession(options, model, False, False).session_options


class Value(onnxruntime.OrtValue):
    """An `OrtValue` without a compiled value of its own. onnxruntime's sessions read `host_copy` in its place."""

    host_copy: Any
    _session = None  # the session whose allocator owns the value
    _is_webgpu_buffer = False

    @property
    def _ortvalue(self) -> Any:
        return self.host_copy._ortvalue


class Binding(onnxruntime.IOBinding):
    """An `IOBinding` without a compiled binding. `run_with_iobinding` hands the binding itself to the engine."""

    def __init__(self, engine: Any) -> None:
        self._session = engine

    @property
    def _iobinding(self) -> Binding:
        return self
