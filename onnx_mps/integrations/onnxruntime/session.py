"""onnxruntime's `InferenceSession`, for programs that are written against it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto, TensorProto

from onnx_mps.api import load
from onnx_mps.errors import InputError
from onnx_mps.importer.files import ModelSource
from onnx_mps.mps.devices import present_devices
from onnx_mps.nn.calling import Port

Provider = str | tuple[str, Mapping[str, Any]]

# All threads share torch's one Metal command queue, which is not safe to encode into from two at once.
_MPS_LOCK = threading.RLock()


@dataclass(frozen=True)
class NodeArg:
    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, port: Port) -> NodeArg:
        kind = "" if "map" in port.containers else f"tensor({TensorProto.DataType.Name(port.onnx_type or 0).lower()})"
        for container in reversed(port.containers):
            kind = f"{container.replace('sequence', 'seq')}({kind})"
        return cls(port.name, kind, [] if "sequence" in port.containers else list(port.shape or ()))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


def get_available_providers() -> list[str]:
    return [f"{device.upper()}ExecutionProvider" for device in present_devices()]


class InferenceSession:
    """NumPy in and out, and safe to call from several threads.

    providers: tried in order; by default the best device present. Those of other runtimes, such as CoreML, count
        as absent. Session, provider and run options steer onnxruntime's internals, and are accepted and ignored.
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
        self.module = load(path_or_bytes, trainable=False)
        self.set_providers(providers)

    def set_providers(self, providers: Sequence[Provider] | None = None, provider_options: Any = None) -> None:
        self._provider = _first_present(providers)
        device = self._provider.removesuffix("ExecutionProvider").lower()
        with _MPS_LOCK:
            self.module.to(device)
        self._lock: Any = _MPS_LOCK if device == "mps" else contextlib.nullcontext()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None
    ) -> list[Any]:
        names = self.module.output_names
        for name in set(output_names or ()).difference(names):
            raise InputError(f"Unknown output {name!r}: the model gives {', '.join(map(repr, names))}.")
        with self._lock:
            results = self.module.run_numpy(input_feed)
        return [results[names.index(name)] for name in output_names] if output_names else results

    def get_inputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self.module.onnx_inputs]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(port) for port in self.module.onnx_outputs]

    def get_providers(self) -> list[str]:
        """The one in use, then the CPU, which runs what the device cannot hold."""
        return list(dict.fromkeys([self._provider, "CPUExecutionProvider"]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {provider: {} for provider in self.get_providers()}

    def get_modelmeta(self) -> ModelMetadata:
        model = ModelProto.FromString(self.module.onnx_source.skeleton)
        return ModelMetadata(
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )


def _first_present(providers: Sequence[Provider] | None) -> str:
    present = get_available_providers()
    listed = [providers] if isinstance(providers, str) else providers or present
    names = [provider if isinstance(provider, str) else provider[0] for provider in listed]
    chosen = next((name for name in names if name in present), None)
    if chosen is None:
        raise InputError(f"None of the providers {names} is available. This machine has {present}.")
    return chosen
