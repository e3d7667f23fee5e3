"""What a patched `onnxruntime.InferenceSession` holds in place of its compiled session."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from onnx_mps.errors import ExecutionError, OnnxMpsError, UnsupportedError
from onnx_mps.integrations.onnxruntime.options import files_asked_for
from onnx_mps.integrations.onnxruntime.real import CPU, RealSession
from onnx_mps.integrations.onnxruntime.session import InferenceSession, Names
from onnx_mps.integrations.onnxruntime.values import DeviceValue, plain_value, turn_on
from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.text import printable


class SessionFallbackWarning(RuntimeWarning):
    """A session is run by onnxruntime although it has been patched."""


def warn_of_fallback(model: str | bytes, error: Exception) -> None:
    why = "; ".join(error.problems) if isinstance(error, UnsupportedError) else str(error)
    name = repr(model) if isinstance(model, str) else "A model"
    warnings.warn(f"{name} stays on onnxruntime: {printable(why)}", SessionFallbackWarning, stacklevel=4)


class ServedSession(InferenceSession):
    """Our session, with onnxruntime behind it.

    A run that fails here is repeated there. If it fails there too, the caller gets onnxruntime's error, which is the
    one that it was written to expect. If not, the failure was ours, and the session stays on onnxruntime.
    """

    def __init__(self, model: str | bytes, options: Any, provider: str) -> None:
        if asked := files_asked_for(options):
            raise UnsupportedError([f"only onnxruntime can write the file that `{name}` asks for" for name in asked])
        super().__init__(model, options, [provider])
        self._model, self._has_fallen_back = model, False
        # The patched session hands out these very objects, so they are changed in place.
        self.providers, self.provider_options = self.get_providers(), self.get_provider_options()

    def run(self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        try:
            return super().run(output_names, input_feed, run_options)
        except ExecutionError as error:  # a GPU reports a failure only when its results are read
            return self._run_on_onnxruntime(output_names, input_feed, run_options, error)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[DeviceValue]:
        failure = None
        if not self._has_fallen_back:
            try:
                return super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
            except (OnnxMpsError, RuntimeError) as error:
                failure = error
        results = self._run_on_onnxruntime(output_names, input_dict_ort_values, run_options, failure)
        types = {port.name: port.onnx_type for port in self.module.onnx_outputs}
        return [DeviceValue(from_numpy(result), types[name]) for name, result in zip(output_names or types, results)]

    def _run_on_onnxruntime(
        self, names: Names, feeds: Mapping[str, Any], run_options: Any, failure: Exception | None
    ) -> list[Any]:
        with turn_on(self._device):
            arrays = {name: to_numpy(plain_value(value)) for name, value in feeds.items()}
        try:
            real = self._real
        except Exception as error:  # the file may be gone by now
            raise (failure or error) from None
        results = real.run(names, arrays, run_options)
        if failure and not self._has_fallen_back:
            self._has_fallen_back = True
            self.set_providers([CPU])
            self.providers[:] = [CPU]
            self.provider_options.clear()
            self.provider_options[CPU] = {}
            warn_of_fallback(self._model, failure)
        return results

    @cached_property
    def _real(self) -> RealSession:
        return RealSession(self._model, self.get_session_options())

    # The rest of what onnxruntime's Python class asks of its compiled session.

    get_profiling_start_time_ns = 0

    def end_profiling(self) -> str:
        return ""

    def is_webgpu_graph_capture_enabled(self) -> bool:
        return False

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """They tune other providers."""
