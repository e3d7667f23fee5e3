"""ONNX's standard backend interface. The module itself can be handed to `onnx.backend.test.BackendTest`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper
from onnx.backend import base

from onnx_mps import load
from onnx_mps.errors import InputError, OnnxMpsError, UnsupportedError
from onnx_mps.ir.arrays import onnx_type_of


class BackendRep(base.BackendRep):
    """A model that is ready to run; `module` is its `OnnxModule`."""

    def __init__(self, model: onnx.ModelProto, device: torch.device, **options: Any) -> None:
        self.module = load(model, **options).to(device)
        self._outputs = base.namedtupledict("Outputs", self.module.output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Take arrays by name, in the graph's order, or one alone. The outputs are indexed by position or name."""
        if not isinstance(inputs, Mapping):
            inputs = _by_name(self.module.input_names, inputs)
        return self._outputs(*self.module.run_numpy(dict(inputs)))


class Backend(base.Backend):
    """onnx-mps as an ONNX backend. Devices are "CPU", "MPS" and "CUDA", with an optional index as in "CUDA:1"."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind, _, index = device.upper().partition(":")
        counts = {"CPU": 1, "MPS": int(torch.backends.mps.is_available()), "CUDA": torch.cuda.device_count()}
        return (index or "0") in map(str, range(counts.get(kind, 0)))

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            load(model, **_load_options(kwargs))
        except UnsupportedError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load a model on a device. Keyword arguments go to `onnx_mps.load`."""
        if not cls.supports_device(device):
            raise OnnxMpsError(f"The device {device!r} is not available. The names are 'CPU', 'MPS' and 'CUDA'.")
        return BackendRep(model, torch.device(device.lower()), **_load_options(kwargs))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node. `opset_version` is the version of its domain, by default the newest."""
        feeds = inputs if isinstance(inputs, Mapping) else _by_name([name for name in node.input if name], inputs)
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_value_info(name, _type_of(value)) for name, value in feeds.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        versions = newest | {node.domain: kwargs.pop("opset_version", newest.get(node.domain, 1))}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()])
        return cls.run_model(model, feeds, device, **kwargs)


def _load_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    # ONNX's test runner passes its tolerances along with the options.
    return {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}


def _by_name(names: Sequence[str], inputs: Any) -> dict[str, Any]:
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        raise InputError(f"Expected {len(names)} inputs, {list(names)}, but got {len(values)}.")
    return dict(zip(names, values))


def _type_of(value: Any) -> onnx.TypeProto:
    if isinstance(value, list):
        element_type = onnx_type_of(np.asarray(value[0])) if value else onnx.TensorProto.FLOAT
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type, None))
    array = np.asarray(value)
    return helper.make_tensor_type_proto(onnx_type_of(array), array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
