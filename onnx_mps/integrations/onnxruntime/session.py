"""onnxruntime's `InferenceSession`, for programs that are written against it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np
import torch
from onnx import ModelProto

from onnx_mps.api import load
from onnx_mps.errors import InputError
from onnx_mps.importer.files import ModelSource, open_model
from onnx_mps.importer.tensors import embed_data
from onnx_mps.integrations.onnxruntime.binding import DeviceBinding
from onnx_mps.integrations.onnxruntime.metadata import ModelMetadata, NodeArg
from onnx_mps.integrations.onnxruntime.options import check_run_options, files_asked_for, read_session_options
from onnx_mps.integrations.onnxruntime.values import DeviceValue, plain_value, turn_on
from onnx_mps.mps.devices import present_devices
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.on_mps import reading_results
from onnx_mps.onnxruntime_internals import CPU, SessionOptions

Provider = str | tuple[str, Mapping[str, Any]]
Names = Sequence[str] | None

# From this version of the file format on, an initializer that is also listed as an input is a default value.
_FIRST_WITH_DEFAULTS = 4


def provider_of(device: str) -> str:
    return f"{device.upper()}ExecutionProvider"


def get_available_providers() -> list[str]:
    """A provider's name for each device present, the best first."""
    return [provider_of(device) for device in present_devices()]


class InferenceSession:
    """A frozen module behind onnxruntime's interface. It is safe to call from several threads.

    sess_options: those that replace weights are refused with `UnsupportedError`; those that tune onnxruntime's
        internals have no effect.
    providers: tried in order; by default the best device present. Those of other runtimes, such as CoreML, count
        as absent.
    """

    def __init__(
        self,
        path_or_bytes: ModelSource,
        sess_options: Any = None,
        providers: Sequence[Provider] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        _first_present(providers)  # before the slow part
        model = open_model(path_or_bytes).proto
        fixed_shapes = read_session_options(sess_options, model)
        for name in files_asked_for(sess_options):
            warnings.warn(f"Only onnxruntime can write the file that `{name}` asks for.", stacklevel=2)
        self._options, self._metadata = sess_options or SessionOptions(), ModelMetadata.of(model)
        self.module = load(path_or_bytes, trainable=False)

        stored = {tensor.name for tensor in model.graph.initializer}
        ports = {port.name: port for port in self.module.onnx_inputs}
        self._inputs = [NodeArg.of(info, ports[info.name]) for info in model.graph.input if info.name not in stored]
        for port in self._inputs:
            port.shape[:] = fixed_shapes.get(port.name, port.shape)
        self._outputs = [NodeArg.of(*pair) for pair in zip(model.graph.output, self.module.onnx_outputs)]
        has_defaults = model.ir_version >= _FIRST_WITH_DEFAULTS
        self._defaults = {i.name: NodeArg.of(i) for i in model.graph.input if has_defaults and i.name in stored}
        # Freezing folds default values into the module, so each set of them that is fed gets a module of its own.
        self._source = path_or_bytes if self._defaults else b""
        self._modules = {frozenset[str](): self.module}
        self.set_providers(providers)

    def set_providers(self, providers: Sequence[Provider] | None = None, provider_options: Any = None) -> None:
        self._provider = _first_present(providers)
        self._device = self._provider.removesuffix("ExecutionProvider").lower()
        with turn_on(self._device), turn_on(self.module.device.type):
            for module in self._modules.values():
                module.to(self._device)

    def run(self, output_names: Names, input_feed: Mapping[str, Any], run_options: Any = None) -> list[Any]:
        """NumPy arrays for the named outputs, or for all."""
        with turn_on(self._device):  # throughout, so that a late error reaches the thread that caused it
            values = self.run_with_ort_values(output_names, input_feed, run_options)
            with reading_results(self.module.device):
                return [value.numpy() for value in values]

    def run_with_ort_values(
        self, output_names: Names, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> list[DeviceValue]:
        """Run the model, and give `OrtValue`s that stay on the device until `numpy()`, and can feed a later run."""
        check_run_options(run_options)
        ports = {port.name: port for port in self.module.onnx_outputs}
        for name in set(output_names or ()).difference(ports):
            raise InputError(f"Unknown output {name!r}: the model gives {', '.join(map(repr, ports))}.")
        feeds = {name: plain_value(value) for name, value in input_dict_ort_values.items()}
        with turn_on(self._device), torch.no_grad():
            results = self._module_for(feeds)(**feeds)
        names = self.module.output_names
        by_name = dict(zip(names, [results] if len(names) == 1 else results))
        return [DeviceValue(by_name[name], ports[name].onnx_type) for name in output_names or names]

    def run_async(
        self,
        output_names: Names,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[np.ndarray], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, which then calls `callback(results, user_data, error)`. No error is ""."""
        feeds = dict(input_feed)

        def work() -> None:
            try:
                results, message = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, message = [], str(error)
            callback(results, user_data, message)

        self._worker.submit(work)

    def io_binding(self) -> DeviceBinding:
        return DeviceBinding(self)

    def run_with_iobinding(self, iobinding: DeviceBinding, run_options: Any = None) -> None:
        if not iobinding.targets:
            raise InputError("Bind at least one output before the run.")
        iobinding.deliver(self.run_with_ort_values(list(iobinding.targets), iobinding.inputs, run_options))

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> DeviceValue:
        return DeviceValue.zeros(shape, element_type, device_type)

    def get_inputs(self) -> list[NodeArg]:
        return list(self._inputs)

    def get_outputs(self) -> list[NodeArg]:
        return list(self._outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        """The inputs that have a default value."""
        return list(self._defaults.values())

    def get_providers(self) -> list[str]:
        """The provider in use, then the CPU, which runs what the device cannot hold."""
        return list(dict.fromkeys([self._provider, CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_session_options(self) -> Any:
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        return self._metadata

    @cached_property
    def _worker(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "onnx_mps")

    def _module_for(self, fed: Collection[str]) -> OnnxModule:
        overridden = frozenset(name for name in fed if name in self._defaults)
        if overridden not in self._modules:
            model = _without_initializers(self._source, overridden)
            self._modules[overridden] = load(model, trainable=False).to(self._device)
        return self._modules[overridden]


def _without_initializers(source: ModelSource, names: Collection[str]) -> ModelProto:
    model = embed_data(open_model(source))
    for index, tensor in reversed(list(enumerate(model.graph.initializer))):
        if tensor.name in names:
            del model.graph.initializer[index]
    return model


def _first_present(providers: Sequence[Provider] | None) -> str:
    present = get_available_providers()
    listed = [providers] if isinstance(providers, str) else providers or present
    names = [provider if isinstance(provider, str) else provider[0] for provider in listed]
    chosen = next((name for name in names if name in present), None)
    if chosen is None:
        raise InputError(f"None of the providers {names} is available. This machine has {present}.")
    return chosen
