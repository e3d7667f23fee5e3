"""Where a module holds the tensors of its file, and how to carry them from one such inventory to another."""

from __future__ import annotations

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import BinaryIO

import numpy as np
import torch
from onnx import ModelProto, TensorProto
from torch import Tensor

from onnx_mps.importer.files import ByteRange, ModelFile
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import byte_count
from onnx_mps.ir import Binding
from onnx_mps.ir.dtypes import SUB_BYTE_BITS, TORCH_TYPES
from onnx_mps.lowering.program import CALLEE, PATH, origins_of
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.module import OnnxModule


@dataclass
class Inventory:
    """A module's layers and weights, and the parts of the file that they stand for.

    bindings: by a weight's path, the stored tensors that it holds. There are several if it is packed.
    layers, origins: by a layer's path, the name of its class, and the outputs of the file's nodes that it runs.
    """

    bindings: dict[str, list[Binding]] = field(default_factory=dict)
    layers: dict[str, str] = field(default_factory=dict)
    origins: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))

    @classmethod
    def of(cls, kept: KeptGraph) -> Inventory:
        return cls(grouped(kept.bindings), {path: each.kind for path, each in kept.layers.items()}, layer_origins(kept))

    def contents(self) -> dict[str, frozenset[object]]:
        """The class and the weights that make each layer what it is, by its path."""
        contents: dict[str, set[object]] = {path: {kind} for path, kind in self.layers.items()}
        for path, bindings in self.bindings.items():
            owner, _, name = path.rpartition(".")
            contents.get(owner, set()).add((name, *bindings))
        return {path: frozenset(content) for path, content in contents.items()}

    def holders(self) -> dict[int, tuple[str, Binding]]:
        """The first weight that holds each stored tensor, by site."""
        pairs = [(path, binding) for path, bindings in self.bindings.items() for binding in bindings]
        return {binding.site: (path, binding) for path, binding in reversed(pairs)}


def layer_origins(kept: KeptGraph) -> dict[str, set[str]]:
    """By a layer's path, the outputs of the file's nodes that it runs."""
    origins: dict[str, set[str]] = defaultdict(set)
    for node in kept.lowered.programs[""].nodes():
        if node.op == "call_module" and CALLEE not in node.meta and PATH in node.meta:
            origins[node.meta[PATH]].update(origin.output for origin in origins_of(node))
    return origins


def grouped(bindings: Iterable[tuple[str, Binding]]) -> dict[str, list[Binding]]:
    by_path: dict[str, list[Binding]] = {}
    for path, binding in bindings:
        by_path.setdefault(path, []).append(binding)
    return by_path


def same_layers(old: Inventory, new: Inventory) -> dict[str, str]:
    """For each new layer that the old inventory has too, its old path. Shared weights make several layers alike."""
    alike = defaultdict(list)
    for path, content in old.contents().items():
        alike[content].append(path)
    matches = {}
    for path, content in new.contents().items():
        running_it = [other for other in alike[content] if old.origins[other] & new.origins[path]]
        # A layer without weights is known only by its node.
        if candidates := running_it or (alike[content] if len(content) > 1 else []):
            matches[path] = path if path in candidates else candidates[0]
    return matches


def fits(weight: Tensor, binding: Binding) -> bool:
    """Whether the weight has as many values as the stored tensor, or as many bytes if that packs several into one."""
    count = (weight if binding.rows is None else weight[slice(*binding.rows)]).numel()
    return count == math.prod(binding.shape) or weight.dtype == torch.uint8


def as_stored(weight: Tensor, binding: Binding) -> Tensor:
    """The part of a weight that is one stored tensor, with the file's order of elements."""
    part = weight.detach() if binding.rows is None else weight.detach()[slice(*binding.rows)]
    part = part + binding.offset if binding.offset else part
    return part.reshape(binding.shape[::-1]).T if binding.transposed else part


def rearranged(current: Tensor, parts: Iterable[tuple[Binding, Tensor]]) -> Tensor:
    """A weight like `current`, with the given stored tensors in their places."""
    result = None
    for binding, stored in parts:
        result = current.detach().to(stored, copy=True).contiguous() if result is None else result
        target = result if binding.rows is None else result[slice(*binding.rows)]
        stored = stored - binding.offset if binding.offset else stored
        if binding.blocks:
            stored = stored.reshape(-1, target.numel() // len(binding.blocks))[list(binding.blocks)]
            target.copy_(stored.reshape(target.shape))
            continue
        target.copy_((stored.reshape(binding.shape).T if binding.transposed else stored).reshape(target.shape))
    return current if result is None else result


def file_of(
    skeleton: bytes, kept: Mapping[int, np.ndarray], inventory: Inventory, weight_at: Callable[[str], Tensor | None]
) -> ModelFile:
    """A file whose weights are read from a module, and whose other big tensors from `kept`."""
    file = ModelFile(proto=ModelProto.FromString(skeleton))
    tensors = stored_tensors(file.proto)
    readers = {site: partial(_contents, tensors[site], weight_at, *at) for site, at in inventory.holders().items()}
    for site, read in (readers | {site: array.tobytes for site, array in kept.items()}).items():
        tensors[site].MergeFrom(file.stand_in(ByteRange(partial(_open, read), 0, byte_count(tensors[site]))))
    return file


def file_of_module(module: OnnxModule) -> ModelFile:
    """The file that a module was loaded from, with the module's current weights."""
    kept = module.onnx_source
    return file_of(kept.skeleton, kept.consulted | kept.kept, Inventory.of(kept), partial(weight_at, module))


def weight_at(module: torch.nn.Module, path: str) -> Tensor | None:
    try:
        weight = attrgetter(path)(module)
    except AttributeError:  # its layer has been replaced
        return None
    return weight if isinstance(weight, Tensor) else None


def _open(read: Callable[[], bytes]) -> BinaryIO:
    return io.BytesIO(read())


def _contents(tensor: TensorProto, weight_at: Callable[[str], Tensor | None], path: str, binding: Binding) -> bytes:
    """The bytes of a stored tensor, or zeros where the module has lost the weight, as with a new head."""
    weight, size = weight_at(path), byte_count(tensor)
    dtype = torch.uint8 if tensor.data_type in SUB_BYTE_BITS else TORCH_TYPES[tensor.data_type]
    if weight is None or weight.is_meta or torch.nn.parameter.is_lazy(weight) or weight.layout != torch.strided:
        return bytes(size)
    if (weight if binding.rows is None else weight[slice(*binding.rows)]).numel() * dtype.itemsize != size:
        return bytes(size)
    return as_stored(weight, binding).cpu().to(dtype).contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
