"""What a patched `onnxruntime.InferenceSession` holds in place of its compiled session."""

from __future__ import annotations

import contextlib
import math
import os
import statistics
import time
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from onnx_mps.errors import ExecutionError, OnnxMpsError, UnsupportedError
from onnx_mps.integrations.onnxruntime.binding import DeviceBinding
from onnx_mps.integrations.onnxruntime.options import files_asked_for
from onnx_mps.integrations.onnxruntime.session import InferenceSession, Names
from onnx_mps.integrations.onnxruntime.values import DeviceValue, plain_value, turn_on
from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.mps.devices import clock_of
from onnx_mps.onnxruntime_internals import CPU, RealSession
from onnx_mps.text import printable

# A race needs the weights twice. A model with more bytes of them has enough work for the GPU.
_LARGEST_RACED = 256 * 2**20
# The first runs on a device compile its shaders, so they are not timed.
_WARM_UP_RUNS, _TIMED_RUNS = 2, 5
# One run decides if onnxruntime took this many seconds, and twice the device's time.
_LONG_RUN = 0.05


class SessionFallbackWarning(RuntimeWarning):
    """Warns that onnxruntime runs a session although it has been patched."""


def warn_of_fallback(model: str | bytes, error: Exception) -> None:
    why = "; ".join(error.problems) if isinstance(error, UnsupportedError) else str(error)
    name = repr(model) if isinstance(model, str) else "A model"
    warnings.warn(f"{name} stays on onnxruntime: {printable(why)}", SessionFallbackWarning, stacklevel=4)


class Race:
    """Finds the sizes of input, in bytes, for which onnxruntime is faster than the device.

    A device costs more for each run and less for each byte. So a win for onnxruntime also holds for smaller inputs, and
    a win for the device for larger ones. Sizes within a factor of two count as alike.
    """

    def __init__(self) -> None:
        self._onnxruntime_up_to, self._device_from = -math.inf, math.inf
        self._runs = 0
        self._ratios: dict[int, list[float]] = {}

    def prefers_onnxruntime(self, size: int) -> bool:
        return size <= self._onnxruntime_up_to

    def needs_times(self, size: int) -> bool:
        """Whether the run that is about to start on the device should be timed on both sides."""
        self._runs += 1
        return self._runs > _WARM_UP_RUNS and size < self._device_from

    def record(self, size: int, on_device: float, on_onnxruntime: float) -> None:
        """Take the seconds of one run on both sides."""
        ratios = self._ratios.setdefault(size.bit_length(), [])
        ratios.append(on_device / on_onnxruntime)
        if on_onnxruntime > max(_LONG_RUN, 2 * on_device):
            self._device_from = size / 2
        elif len(ratios) >= _TIMED_RUNS:
            if statistics.median(ratios) < 1:
                self._device_from = size / 2
            else:
                self._onnxruntime_up_to = min(2 * size, self._device_from)


class ServedSession(InferenceSession):
    """Our session, with onnxruntime behind it.

    With `races`, runs from the host's memory to the host's memory go to whichever of the two has proved faster.
    A run that fails here is repeated there. If it fails there too, the caller gets onnxruntime's error, which is the
    one that it was written to expect. If not, the failure was ours, and the session stays on onnxruntime.
    """

    def __init__(self, model: str | bytes, options: Any, provider: str, races: bool) -> None:
        if asked := files_asked_for(options):
            raise UnsupportedError([f"only onnxruntime can write the file that `{name}` asks for" for name in asked])
        self._model, self._written = model, _time_of_writing(model)
        super().__init__(model, options, [provider])
        self._has_fallen_back = False
        self._race: Race | None = None
        # The patched session hands out these very objects, so they are changed in place.
        self._providers, self._provider_options = list[str](), dict[str, dict[str, str]]()
        self._report(provider)
        if races and sum(x.nbytes for x in self.module.state_dict().values()) <= _LARGEST_RACED:
            with contextlib.suppress(Exception):  # a model that onnxruntime cannot open has no rival
                self._race = Race() if self._real else None

    def get_providers(self) -> list[str]:
        return self._providers

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return self._provider_options

    def run(self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        race, size = self._race, sum(getattr(value, "nbytes", 0) for value in input_feed.values())
        if race is None or not all(map(_is_on_host, input_feed.values())):
            return self._run_on_device(output_names, input_feed, run_options)
        if race.prefers_onnxruntime(size):
            self._report(CPU)
            return self._real.run(output_names, _arrays(input_feed), run_options)
        self._report(self._provider)
        if not race.needs_times(size):
            return self._run_on_device(output_names, input_feed, run_options)
        clock = clock_of(self._device)
        with turn_on(self._device):
            start = clock()
            results = self._run_on_device(output_names, input_feed, run_options)
            on_device = clock() - start
        try:
            start = time.perf_counter()
            self._real.run(output_names, _arrays(input_feed), run_options)
            race.record(size, on_device, time.perf_counter() - start)
        except Exception:  # only the device can do this run
            self._race = None
        return results

    def run_with_iobinding(self, iobinding: DeviceBinding, run_options: Any = None) -> None:
        names, bound = list(iobinding.targets), (*iobinding.inputs.values(), *iobinding.targets.values())
        if self._race and names and all(map(_is_on_host, bound)):
            iobinding.deliver(self._as_values(names, self.run(names, _arrays(iobinding.inputs), run_options)))
        else:
            super().run_with_iobinding(iobinding, run_options)

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[DeviceValue]:
        failure = None
        if not self._has_fallen_back:
            try:
                return super().run_with_ort_values(output_names, input_dict_ort_values, run_options)
            except (OnnxMpsError, RuntimeError) as error:
                failure = error
        return self._as_values(output_names, self._fall_back(output_names, input_dict_ort_values, run_options, failure))

    def _run_on_device(self, names: Names, feeds: Mapping[str, Any], run_options: Any) -> list[Any]:
        try:
            return super().run(names, feeds, run_options)
        except ExecutionError as error:  # a GPU reports a failure only when its results are read
            return self._fall_back(names, feeds, run_options, error)

    def _fall_back(self, names: Names, feeds: Mapping[str, Any], options: Any, failure: Exception | None) -> list[Any]:
        with turn_on(self._device):
            arrays = _arrays(feeds)
        try:
            real = self._real
        except Exception as error:  # the file may be gone by now
            raise (failure or error) from None
        results = real.run(names, arrays, options)
        if failure and not self._has_fallen_back:
            self._has_fallen_back, self._race = True, None
            self.set_providers([CPU])
            self._report(CPU)
            warn_of_fallback(self._model, failure)
        return results

    def _as_values(self, names: Names, results: Sequence[Any]) -> list[DeviceValue]:
        types = {port.name: port.onnx_type for port in self.module.onnx_outputs}
        return [DeviceValue(from_numpy(result), types[name]) for name, result in zip(names or types, results)]

    def _report(self, provider: str) -> None:
        """Make the getters say that this provider runs the model."""
        if self._providers[:1] != [provider]:
            self._providers[:] = dict.fromkeys([provider, CPU])
            self._provider_options.clear()
            self._provider_options.update({name: {} for name in self._providers})

    @cached_property
    def _real(self) -> RealSession:
        if _time_of_writing(self._model) != self._written:
            raise OSError(f"{self._model!r} has changed since the session opened it")
        return RealSession(self._model, self.get_session_options())

    # The rest of what onnxruntime's Python class asks of its compiled session.

    get_profiling_start_time_ns = 0

    def end_profiling(self) -> str:
        return ""

    def is_webgpu_graph_capture_enabled(self) -> bool:
        return False

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """Ignore these options, which tune other providers."""


def _time_of_writing(model: str | bytes) -> int | None:
    return os.stat(model).st_mtime_ns if isinstance(model, str) else None


def _is_on_host(value: Any) -> bool:
    """Whether a value, or the name of the device to leave an output on, means the host's memory."""
    if isinstance(value, str):
        return value == "cpu"
    return value.device_name() == "cpu" if hasattr(value, "device_name") else getattr(value, "is_cpu", True)


def _arrays(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x if isinstance(x, np.ndarray) else to_numpy(plain_value(x)) for name, x in feeds.items()}
