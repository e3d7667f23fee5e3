"""Gives the leaves of the file's graph the module's weights."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from onnx import TensorProto
from torch import Tensor, nn

from onnx_mps.analysis.builder import Builder
from onnx_mps.export.editing.call_sites import Boundaries
from onnx_mps.export.editing.snapshot import Snapshot, takes_bias
from onnx_mps.export.grafting import cone
from onnx_mps.export.refusal import refusal, refuse_any
from onnx_mps.ir import Binding, Data, Graph, Node, Role, Value
from onnx_mps.ir.dtypes import SUB_BYTE_BITS, TORCH_TYPES, type_name
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.facts import Facts
from onnx_mps.ir.graph import Model
from onnx_mps.ir.names import FOLDED
from onnx_mps.ir.sources import LeafSource
from onnx_mps.nn.layers.batch_norms.layer import is_restored
from onnx_mps.passes.weights import is_view


class Weights:
    """The module's weights, matched with the leaves of its graph.

    bound: for each weight that the module still has, its leaf and its place in it. Some may share a leaf.
    """

    def __init__(self, model: Model, snapshot: Snapshot) -> None:
        self.model, self.snapshot = model, snapshot
        self.tensors = _removed_biases(snapshot) | snapshot.weights
        self.bound: list[tuple[str, Value, Binding]] = []
        self._paths: dict[Value, str] = {}
        for path, binding in snapshot.kept.bindings:
            leaf = model.stored[binding.site]
            assert leaf.data
            leaf.data.role = Role.LEARNED
            self._paths.setdefault(leaf, path)
            if path in self.tensors:
                self.bound.append((path, leaf, binding))
        refuse_any(
            f"the weight {path!r} is sparse or quantised, unlike the file's"
            for path, weight in self.tensors.items()
            if weight.layout != torch.strided or weight.is_quantized
        )

    def untie(self, boundaries: Boundaries) -> None:
        """Give a layer a tensor of its own, if its weight was another's and now differs from it."""
        holders: dict[Value, list[str]] = defaultdict(list)
        for index, (path, leaf, binding) in enumerate(self.bound):
            if binding.blocks:
                continue
            holders[leaf].append(path)
            if _is_equal(self.tensors[first := holders[leaf][0]], self.tensors[path]):
                continue
            calls = [boundaries.find(site) for site in self.snapshot.sites_of(path.rpartition(".")[0])]
            if not calls or not all(call and all(call.arguments) for call in calls):
                raise refusal(f"{first!r} and {path!r} are one tensor in the file, but now differ")
            own = Value(path, data=leaf.data)
            self.bound[index] = path, own, binding
            for call in filter(None, calls):
                for node in cone(call.results, call.arguments):
                    if not is_view(node):
                        set_inputs(node, [_viewed_instead(call.graph, value, leaf, own) for value in node.inputs])

    def assign(self, path: str, leaf: Value, binding: Binding) -> None:
        assert leaf.data
        weight = self._assembled(leaf) if binding.blocks else self.tensors[path]
        weight = weight.detach().float() + binding.offset if binding.offset else weight
        data = weight_data(path, weight, binding, leaf.data.onnx_type)
        leaf.data, leaf.facts = replace(data, name=leaf.data.name), Facts(data.onnx_type, data.shape)
        self._paths.pop(leaf, None)
        owner, _, name = path.rpartition(".")
        if name == "running_var" and is_restored(layer := self.snapshot.modules[owner]):
            # The file never had this BatchNorm's setting, so the layer's own counts.
            for node in (user for user in leaf.users if isinstance(user, Node)):
                node.attributes["epsilon"] = float(layer.eps)  # type: ignore[arg-type]

    def _assembled(self, leaf: Value) -> Tensor:
        """The elements of a stored tensor that the module holds in blocks, as several weights."""
        parts = [(self.tensors[path], binding) for path, each, binding in self.bound if each is leaf]
        whole = torch.zeros(math.prod(parts[0][1].shape), dtype=parts[0][0].dtype)
        for weight, binding in parts:
            blocks = weight.detach().cpu().reshape(len(binding.blocks or ()), -1)
            whole.view(-1, blocks.shape[1])[list(binding.blocks or ())] = blocks
        return whole

    def missing(self, graph: Graph) -> Iterator[str]:
        """The weights that the graph still reads, and the module no longer has."""
        read = set(graph.leaves())
        for leaf, path in self._paths.items():
            if leaf in read or (self.model.functions and leaf.users):
                yield f"the weight {path!r} was removed, but the file's other nodes read it"

    def name_by_paths(self) -> None:
        """Name the weights by their paths in the module.

        This is for a graph that becomes part of another, where an exporter's names would no longer lead to the paths.
        """
        weights = {leaf for _, leaf, _ in self.bound}
        from_pytorch = self.model.header.producer_name == "pytorch"
        for leaf in self.model.stored:
            assert leaf.data
            leaf.name, leaf.declared = leaf.data.name or leaf.name, None
            if leaf in weights and leaf.source and leaf.source.tensor:  # without the exporter's note of its old name
                leaf.source = LeafSource(leaf.source.data, TensorProto(doc_string=leaf.source.tensor.doc_string))
            elif leaf not in weights and from_pytorch and not leaf.data.provenance.is_module_state:
                leaf.name = ""  # a name would make it a weight, without the exporter's list of those
        for path, leaf, binding in reversed(self.bound):
            is_float = isinstance(self.tensors[path], nn.Parameter) or ".running_" in path
            if is_float and not binding.rows and not binding.blocks:
                leaf.name = path + FOLDED * bool(binding.offset)


def _viewed_instead(graph: Graph, value: Value | None, old: Value, new: Value) -> Value | None:
    """The leaf `new` or a view of it, to stand for a `value` that is the leaf `old` or the same view of that."""
    view = value.producer if value else None
    if view is None or not is_view(view):
        return new if value is old else value
    source = _viewed_instead(graph, view.inputs[0], old, new)
    if source is view.inputs[0]:
        return value
    return Builder(graph.nodes).add_copy(view, [source, *view.inputs[1:]])[0]


def _removed_biases(snapshot: Snapshot) -> dict[str, Tensor]:
    """Zeros for each bias that the file has and the layer no longer does."""
    zeros = {}
    for path, loaded in snapshot.kept.layers.items():
        layer, weight = snapshot.modules.get(path), snapshot.weights.get(f"{path}.weight")
        if weight is not None and f"{path}.bias" in snapshot.kept.shapes and f"{path}.bias" not in snapshot.weights:
            if loaded.kind.startswith("ConvTranspose"):
                zeros[f"{path}.bias"] = torch.zeros(weight.shape[1] * getattr(layer, "groups", 1))
            else:
                zeros[f"{path}.bias"] = torch.zeros(weight.shape[:1] if takes_bias(loaded) else weight.shape)
    return zeros


def _is_equal(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape:
        return False
    if a is b:
        return True
    dtype = torch.promote_types(a.dtype, b.dtype)
    return torch.equal(a.cpu().to(dtype), b.cpu().to(dtype))


def new_weight(name: str, weight: Tensor, onnx_type: int) -> Value:
    """A leaf for a weight that the file did not have."""
    return Value(name, data=weight_data(name, weight, Binding(0, tuple(weight.shape)), onnx_type))


def weight_data(path: str, weight: Tensor, binding: Binding, onnx_type: int) -> Data:
    """The weight as the file stores it."""
    is_packed = SUB_BYTE_BITS.get(onnx_type) in (2, 4)
    read = partial(_stored_form, path, weight, binding, onnx_type, is_packed)
    return Data(onnx_type, binding.shape, read, role=Role.LEARNED, read_packed=read if is_packed else None)


def _stored_form(path: str, weight: Tensor, binding: Binding, onnx_type: int, is_packed: bool) -> Tensor:
    part = weight.detach() if binding.rows is None else weight.detach()[binding.rows[0] : binding.rows[1]]
    part = _converted(path, part.cpu(), torch.uint8 if is_packed else TORCH_TYPES[onnx_type], onnx_type)
    if is_packed:
        return part
    return part.reshape(binding.shape[::-1]).T if binding.transposed else part.reshape(binding.shape)


def _converted(path: str, weight: Tensor, dtype: torch.dtype, onnx_type: int) -> Tensor:
    if weight.dtype == dtype:
        return weight
    if not (weight.is_floating_point() and dtype.is_floating_point):
        raise refusal(f"the weight {path!r} is {weight.dtype}, but the file has {type_name(onnx_type)}")
    result = weight.to(dtype)
    if torch.finfo(dtype).max < torch.finfo(weight.dtype).max and (result.isinf() & weight.isfinite()).any():
        raise refusal(f"the weight {path!r} has values that overflow the file's {type_name(onnx_type)}")
    return result
