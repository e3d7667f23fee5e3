"""What a module keeps of its file, so that it can be saved after the file is gone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from torch import nn

from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import tensor_bytes
from onnx_mps.ir import Binding
from onnx_mps.nn.layers.stock import Scope

_PAYLOAD_FIELDS = (
    "raw_data",
    "float_data",
    "int32_data",
    "int64_data",
    "uint64_data",
    "double_data",
    "external_data",
    "data_location",
)
# The attributes of stock layers that decide their results and that the file's nodes fix.
_SETTINGS = (
    "kernel_size", "stride", "padding", "padding_mode", "output_padding", "dilation", "groups",
    "eps", "num_groups", "max_norm", "p",
)  # fmt: skip


class Layer(NamedTuple):
    """A layer as it was loaded. `kind` names its class in `torch.nn`."""

    kind: str
    settings: dict[str, Any]
    training: bool


@dataclass(frozen=True)
class Source:
    """Never changed, so copies of a module share its bytes.

    skeleton: the serialised model, without the bytes of the tensors in `bindings` and `kept`.
    bindings: each weight's path in the module, and its place in the file. A shared weight has several paths.
    kept: by site, the raw bytes of the big tensors that are not weights of the module.
    shapes, layers: by path, what the module was loaded with, to tell what has changed since.
    """

    skeleton: bytes
    bindings: tuple[tuple[str, Binding], ...]
    kept: dict[int, np.ndarray]
    shapes: dict[str, tuple[int, ...]]
    layers: dict[str, Layer]

    def to_plain(self) -> dict[str, Any]:
        """In built-in types, for pickles."""
        return {name: value for name, value in vars(self).items() if name != "bindings"} | {
            "ledger": [(path, tuple(binding)) for path, binding in self.bindings],
            "layers": {path: tuple(layer) for path, layer in self.layers.items()},
        }

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> Source:
        bindings = tuple((path, Binding(*binding)) for path, binding in plain["ledger"])
        layers = {path: Layer(*layer) for path, layer in plain["layers"].items()}
        return cls(plain["skeleton"], bindings, plain["kept"], plain["shapes"], layers)


def settings_of(layer: nn.Module) -> dict[str, Any]:
    return {name: vars(layer)[name] for name in _SETTINGS if name in vars(layer)}


def keep_source(
    file: ModelFile, bindings: Sequence[tuple[str, Binding]], module: nn.Module, overwrites: Mapping[int, np.ndarray]
) -> Source:
    """Empties the tensors of `file.proto`. `overwrites` take the place of stored tensors, by site."""
    kept = {site: array.reshape(-1).view(np.uint8) for site, array in overwrites.items()}
    weights = {binding.site for _, binding in bindings} | set(kept)
    for site, tensor in enumerate(stored_tensors(file.proto)):
        if site not in weights and tensor.data_location != TensorProto.EXTERNAL:
            continue
        if site not in weights:
            kept[site] = tensor_bytes(tensor, file).numpy()
        for field in _PAYLOAD_FIELDS:
            tensor.ClearField(field)
    state = module.state_dict(keep_vars=True)
    layers = {
        path: Layer(type(layer).__name__, settings_of(layer), layer.training)
        for path, layer in module.named_modules()
        if path and not isinstance(layer, Scope)
    }
    shapes = {path: tuple(state[path].shape) for path, _ in bindings}
    return Source(file.proto.SerializeToString(), tuple(bindings), kept, shapes, layers)
