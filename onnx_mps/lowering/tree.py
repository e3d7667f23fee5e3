"""Builds the module tree: stock layers and loose weights under their original names."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from onnx import TensorProto
from torch import Tensor, nn

from onnx_mps.ir import Binding, Graph, Node, Role, Value
from onnx_mps.lowering.layer_specs import LayerSpec, layer_spec
from onnx_mps.lowering.names import DEEPEST_PATH, default_stem, layer_paths, loose_weight_path
from onnx_mps.nn.layers.stock import Scope, ScopeList, guarded
from onnx_mps.text import attribute_name


def _weights_read(nodes: list[Node]) -> list[tuple[Value, Node]]:
    return [(value, node) for node in nodes for value in node.present_inputs if value.data and not value.is_constant]


class Tree:
    """root: holds the children until the module exists.

    calls: for each node that is a layer, its path and the position of the input that it is called with.
    paths: for each weight, the first path under which it is registered.
    """

    def __init__(self, graph: Graph, trainable: bool, reserved: Callable[[str], bool]) -> None:
        self.root = Scope()
        self.calls: dict[Node, tuple[str, int]] = {}
        self.paths: dict[Value, str] = {}
        self.bindings: list[tuple[str, Binding]] = []
        self.in_training: list[str] = []
        self._trainable, self._reserved = trainable, reserved
        self._tensors: dict[Value, Tensor] = {}
        self._counts: Counter[str] = Counter()
        nodes = list(graph.walk())
        self._add_layers(nodes)
        for value, node in _weights_read(nodes):
            if value not in self.paths:
                self._add_loose_weight(value, loose_weight_path(value, node))
        for value in graph.leaves():
            if not value.is_constant and value not in self.paths:
                self._add_loose_weight(value, value.name)
        for scope in self.root.modules():
            if type(scope) is Scope and scope._modules and all(name.isdigit() for name in scope._modules):
                scope.__class__ = ScopeList

    @property
    def host_weights(self) -> list[str]:
        return [path for value, path in self.paths.items() if value.dtype == TensorProto.DOUBLE]

    def _add_layers(self, nodes: list[Node]) -> None:
        specs = {node: spec for node in nodes if (spec := layer_spec(node))}
        held = {value for spec in specs.values() for _, value in spec.weights}
        loose = [loose_weight_path(value, node) for value, node in _weights_read(nodes) if value not in held]
        built: dict[LayerSpec, str] = {}
        for node, wanted in layer_paths(specs, loose).items():
            spec = specs[node]
            if spec not in built or not spec.weights:
                built[spec] = self._add_layer(spec, wanted)
            self.calls[node] = built[spec], spec.operand

    def _add_layer(self, spec: LayerSpec, wanted: str) -> str:
        if not wanted:
            stem = default_stem(spec.kind.__name__)
            wanted = f"{stem}_{self._counts[stem]}"
            self._counts[stem] += 1
        arguments = dict(spec.arguments) | ({"device": "meta"} if spec.weights else {})
        if spec.kind is nn.Embedding:
            # Initialising it, even on the meta device, would import torch's compiler.
            arguments["_weight"] = self._tensor(spec.weights[0][1])
        layer = guarded(spec.kind(**arguments))
        parent, name, path = self._claim(wanted)
        parent.add_module(name, layer)
        for attribute, value in spec.weights:
            setattr(layer, attribute, self._tensor(value))
            self._record(value, f"{path}.{attribute}")
        if hasattr(layer, "num_batches_tracked") and layer.num_batches_tracked is not None:
            layer.num_batches_tracked = torch.zeros((), dtype=torch.int64)
        if spec.training:
            self.in_training.append(path)
        return path

    def _add_loose_weight(self, value: Value, wanted: str) -> None:
        parent, name, path = self._claim(wanted)
        tensor = self._tensor(value)
        if isinstance(tensor, nn.Parameter):
            parent.register_parameter(name, tensor)
        else:
            parent.register_buffer(name, tensor)
        self._record(value, path)

    def _record(self, value: Value, path: str) -> None:
        self.paths.setdefault(value, path)
        self.bindings += [(path, binding) for binding in (value.data.bindings if value.data else ())]

    def _tensor(self, value: Value) -> Tensor:
        if value not in self._tensors and value.data:
            tensor = (value.data.read_packed or value.data.read)()
            self._tensors[value] = nn.Parameter(tensor, self._trainable) if value.data.role is Role.LEARNED else tensor
        return self._tensors[value]

    def _claim(self, wanted: str) -> tuple[nn.Module, str, str]:
        """A free place as near as possible to the path: its parent, its name there, and its whole path."""
        *steps, last = [attribute_name(step) for step in wanted.split(".", DEEPEST_PATH) if step] or ["weight"]
        parent: nn.Module = self.root
        path = []
        for step in steps:
            # Tools that swap a layer would drop its children, so nothing goes inside one.
            while self._is_taken(parent, step) and not isinstance(parent._modules.get(step), Scope):
                step += "_"
            if step not in parent._modules:
                parent.add_module(step, Scope())
            parent = parent.get_submodule(step)
            path.append(step)
        name, key = last, ".".join([*path, last, ""])
        while self._is_taken(parent, name):
            self._counts[key] += 1
            name = f"{last}_{self._counts[key]}"
        return parent, name, ".".join([*path, name])

    def _is_taken(self, parent: nn.Module, name: str) -> bool:
        return hasattr(parent, name) or (parent is self.root and self._reserved(name))
