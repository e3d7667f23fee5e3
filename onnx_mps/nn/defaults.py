"""Feeding an input that has a default value, which the module holds as a weight or a buffer."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from onnx import ModelProto
from torch import Tensor, nn

from onnx_mps.errors import InputError
from onnx_mps.importer.defaults import listed_initializers
from onnx_mps.importer.ties import HAS_COPIES
from onnx_mps.ir import Binding, Graph, Role
from onnx_mps.nn.calling import Port, bind_inputs

if TYPE_CHECKING:
    from onnx_mps.nn.module import OnnxModule

_TABLES = ("_parameters", "_buffers")


class Default(NamedTuple):
    """An input whose default value is the stored tensor number `site`. It has the shape of that tensor.

    may_be_folded: whether a frozen module may hold it merged with a BatchNorm.
    has_copies: whether `load` has made several weights of it.
    """

    port: Port
    site: int
    may_be_folded: bool
    has_copies: bool


def defaults_of(graph: Graph, model: ModelProto) -> dict[str, Default]:
    """The inputs that have a default value, by name. Call it before any pass has changed the tensors."""
    stored = [(leaf.name, leaf.data) for leaf in listed_initializers(graph, model) if leaf.data]
    has_norms = bool(stored) and any(node.kind == "BatchNormalization" for node in graph.walk())
    copied = {tensor.name for tensor in model.graph.initializer if tensor.doc_string.endswith(HAS_COPIES)}
    defaults = {}
    for name, data in stored:
        port, may_be_folded = Port(name, data.onnx_type, data.shape), has_norms and data.role is Role.LEARNED
        defaults[name] = Default(port, data.bindings[0].site, may_be_folded, name in copied)
    return defaults


def with_defaults(module: OnnxModule, fed: Mapping[str, Any]) -> OnnxModule:
    """A twin of the module that holds these values in the place of its own. Gradients flow to them.

    Only the modules on the way to a value are copied. The module itself stays as it is, for other threads to see.
    """
    twins: dict[str, Any] = {"": _twin(module)}
    for path, table, tensor in (place for name, value in fed.items() for place in _places(module, name, value)):
        *steps, key = path.split(".")
        owner = twins[""]
        for depth, step in enumerate(steps, 1):
            if (inner := ".".join(steps[:depth])) not in twins:
                twins[inner] = owner._modules[step] = _twin(owner._modules[step])
            owner = twins[inner]
        vars(owner)[table][key] = tensor
    return twins[""]


def _twin(module: nn.Module) -> nn.Module:
    """A module with the same attributes and tables of its own. It lasts for one call, so it is not compiled."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **{name: vars(module)[name].copy() for name in ("_modules", *_TABLES)})
    vars(twin).update({"_onnx_compiled": None} if "_onnx_compiled" in vars(module) else {})
    return twin


def _places(module: OnnxModule, name: str, value: Any) -> Iterator[tuple[str, str, Tensor]]:
    """Each path that holds the default, the name of its owner's table, and the value as it is held."""
    kept = module.onnx_source
    port, site, may_be_folded, has_copies = kept.lowered.defaults[name]
    (given,) = bind_inputs([port], [value], (), {})
    bound = [(path, binding) for path, binding in kept.bindings if binding.site == site]

    def refusal(reason: str) -> InputError:
        return InputError(
            f"The input {name!r} cannot be fed to this module, because {reason}. "
            "onnx_mps.InferenceSession takes it, and so does the file once that initializer is removed."
        )

    if not bound:
        raise refusal("its default was folded into the code")
    if has_copies:
        raise refusal("its default stands for several weights")
    if tuple(given.shape) != port.shape:
        raise refusal(f"its shape {list(given.shape)} is not its default's, {port.description}")
    paths = {path for path, _ in bound}
    shares_a_tensor = any(path in paths and binding.site != site for path, binding in kept.bindings)
    if shares_a_tensor or (may_be_folded and kept.options.flat):
        raise refusal("its default was merged with other weights")
    modules = dict(module.named_modules(remove_duplicate=False))
    for path, binding in bound:
        owner_path, _, key = path.rpartition(".")
        attributes = vars(modules[owner_path]) if owner_path in modules else {}
        table = next((name for name in _TABLES if attributes.get(name, {}).get(key) is not None), None)
        part = _part_held(given, binding, kept.shapes[path])
        if table is None or (held := attributes[table][key]).numel() != part.numel():
            raise refusal(f"{path!r} no longer holds its default as the file has it")
        laid_out = part.reshape(held.shape[::-1]).T if binding.transposed else part.reshape(held.shape)
        yield path, table, laid_out.to(held.device, held.dtype)


def _part_held(stored: Tensor, binding: Binding, shape: tuple[int, ...]) -> Tensor:
    """The elements that a weight of this shape has of a stored tensor."""
    if binding.blocks:
        stored = stored.reshape(-1, math.prod(shape) // len(binding.blocks))[list(binding.blocks)]
    return stored - binding.offset if binding.offset else stored
