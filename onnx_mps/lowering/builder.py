"""An fx graph under construction, which gives each value in the form that its reader wants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import fx, nn

from onnx_mps.analysis.placement import Location, Placement
from onnx_mps.analysis.symbols import constant_contents
from onnx_mps.ir import Data, Origin, Value
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, HOST_ONLY, TORCH_TYPES
from onnx_mps.ir.facts import Symbol
from onnx_mps.lowering import program
from onnx_mps.lowering.tree import Tree
from onnx_mps.ops import runtime

DEVICE, HOST, AS_GIVEN = "device", "host", "as given"
SHAPE_WORK = {program.PLACE: HOST, program.REASON: "shape arithmetic"}


@dataclass
class Shared:
    """What all the graphs of a model have in common."""

    tree: Tree
    placement: Placement
    bodies: list[fx.Graph] = field(default_factory=list)
    contents: dict[Value, np.ndarray] = field(default_factory=dict)
    whole_shapes: dict[Value, fx.Node] = field(default_factory=dict)  # lists of ints, of unknown length
    # By attribute path. They are read only if the finished code still refers to them.
    constants: dict[str, Any] = field(default_factory=dict)
    constant_paths: dict[tuple[Any, str], str] = field(default_factory=dict)
    converted: nn.ModuleList = field(default_factory=nn.ModuleList)
    origins: tuple[Origin, ...] = ()


class GraphBuilder:
    def __init__(self, shared: Shared, outer: GraphBuilder | None = None) -> None:
        self.shared, self.outer = shared, outer
        self.graph = fx.Graph()
        self.captured: dict[fx.Node, fx.Node] = {}
        self._held: dict[Value, dict[str, Any]] = {}
        self._once: dict[Any, Any] = {}

    def emit(self, kind: str, target: Any, arguments: Any = (), keywords: Any = None, **meta: Any) -> fx.Node:
        if self.outer is not None:
            arguments, keywords = fx.node.map_arg((arguments, keywords), self._local)
        name = {"get_attr": "attribute", "call_module": "layer"}.get(kind)
        node = self.graph.create_node(kind, target, tuple(arguments), keywords, name)
        node.meta.update(meta)
        node.meta[program.ORIGINS] = self.shared.origins
        return node

    def call(self, function: Callable[..., Any], *arguments: Any, **meta: Any) -> fx.Node:
        return self.emit("call_function", function, arguments, **meta)

    def once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._once:
            self._once[key] = make()
        return self._once[key]

    def attribute(self, path: str) -> fx.Node:
        return self.once(path, lambda: self.emit("get_attr", path))

    def _local(self, node: fx.Node) -> fx.Node:
        if node.graph is not self.graph and node not in self.captured:
            self.captured[node] = self.graph.placeholder(f"outer_{len(self.captured)}")
        return self.captured.get(node, node)

    def hold(self, value: Value, side: str, node: fx.Node) -> None:
        self._held.setdefault(value, {})[side] = node
        if value.name:
            node.meta[program.VALUE] = value.name

    def contents(self, value: Value) -> np.ndarray | None:
        return constant_contents(value) if value.data else self.shared.contents.get(value)

    # The context of operators.

    def device(self) -> fx.Node:
        return self.once(
            "device", lambda: self.call(getattr, self.attribute(program.ANCHORS[TensorProto.FLOAT]), "device")
        )

    def dtype(self, code: int | None, side: str) -> Any:
        if side == HOST or code not in CONVERTIBLE_FLOATS:
            return TORCH_TYPES.get(code or 0)
        return self.once(("dtype", code), lambda: self.call(getattr, self.attribute(program.ANCHORS[code]), "dtype"))

    def context(self, name: str, side: str) -> Any:
        if name == "device":
            return torch.device("cpu") if side == HOST else self.device()
        if name == "training":
            return self.attribute(name)
        anchors = program.ANCHORS.values() if side == DEVICE else ()
        return self.once((name, side), lambda: self.call(runtime.current_types, *map(self.attribute, anchors)))

    def constant(self, contents: Any, side: str) -> fx.Node:
        """`contents` is `Data`, or for the host any hashable object."""
        prefix = program.CONSTANT_PREFIX if side == DEVICE else f"{program.HOST_CONSTANTS}.constant_"
        path = self.shared.constant_paths.setdefault((contents, side), f"{prefix}{len(self.shared.constant_paths)}")
        self.shared.constants[path] = contents
        return self.attribute(path)

    # Values.

    def item(self, item: Any) -> Any:
        """An int of shape arithmetic."""
        if not isinstance(item, Symbol):
            return item
        builder: GraphBuilder | None = self
        while builder is not None and item not in builder._once:
            builder = builder.outer
        if builder is not None:
            return builder._once[item]
        if item.operation is None:
            return item.operands[0]
        return self.once(item, lambda: self.call(item.operation, *map(self.item, item.operands), **SHAPE_WORK))

    def anywhere(self, value: Value) -> Any:
        """The value on whichever side it costs nothing."""
        if value.data is not None or value in self.shared.contents:
            return self.tensor(value, DEVICE if value.data and not value.is_constant else HOST)
        held = self._owner(value)._held[value]
        return held.get(AS_GIVEN) or held.get(DEVICE) or held[HOST]

    def tensor(self, value: Value, side: str) -> Any:
        side = HOST if value.dtype in HOST_ONLY else side
        if value.data is not None:
            return self.once((value, side), lambda: self._leaf(value, value.data, side))  # type: ignore[arg-type]
        if (contents := self.contents(value)) is not None:
            place = self.context("device", side), TORCH_TYPES[value.dtype or 0]
            return self.once((value, side), lambda: self.call(runtime.fill, self.items(value), contents.shape, *place))
        owner = self._owner(value)
        if side not in owner._held[value]:
            owner.hold(value, side, owner._cross(value, side))
        return owner._held[value][side]

    def items(self, value: Value) -> Any:
        """A flat list on the host."""
        contents = value.constant if value.is_constant else self.contents(value)
        if contents is not None:
            return [self.item(item) for item in contents.ravel().tolist()]
        if value in self.shared.whole_shapes:
            return self.shared.whole_shapes[value]
        return self.once((value, "items"), lambda: self.call(runtime.to_list, self.tensor(value, HOST)))

    def number(self, value: Value) -> Any:
        contents = value.constant if value.is_constant else self.contents(value)
        if contents is not None and contents.size == 1:
            return self.items(value)[0]
        return self.once((value, "number"), lambda: self.call(runtime.to_number, self.tensor(value, HOST)))

    def packed(self, value: Value, wrap: Callable[..., Any] = runtime.packed) -> fx.Node:
        return self.call(wrap, self.attribute(self.shared.tree.paths[value]), value.shape, value.dtype)

    def part(self, results: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, results, index)

    def _owner(self, value: Value) -> GraphBuilder:
        return self if value in self._held or self.outer is None else self.outer._owner(value)

    def _leaf(self, value: Value, data: Data, side: str) -> fx.Node:
        if value.is_constant:
            return self.constant(data, side)
        weight = (
            self.packed(value, runtime.unpacked) if data.read_packed else self.attribute(self.shared.tree.paths[value])
        )
        return weight if side == DEVICE or value.dtype in HOST_ONLY else self._to_host(weight, value)

    def _cross(self, value: Value, side: str) -> fx.Node:
        held = self._held[value]
        if side == HOST:
            return self._to_host(held.get(AS_GIVEN) or held[DEVICE], value, given=AS_GIVEN in held)
        place = self.device(), self.dtype(value.dtype, DEVICE)
        if AS_GIVEN in held:
            return self.call(runtime.move, held[AS_GIVEN], *place)
        if self.shared.placement.location(value) is Location.HOST:
            return self.call(runtime.place_small, held[HOST], *place)
        meta = {program.PLACE: "write", program.REASON: f"{value.name!r} is computed on the host"}
        return self.call(runtime.move, held[HOST], *place, **meta)

    def _to_host(self, source: fx.Node, value: Value, given: bool = False) -> fx.Node:
        reason = f"the host needs the value of {value.name!r}" + (
            ", which is free if it is passed from the CPU" if given else ""
        )
        meta = {} if given and value.dtype in HOST_ONLY else {program.PLACE: "read", program.REASON: reason}
        return self.call(runtime.move, source, "cpu", self.dtype(value.dtype, HOST), **meta)

    def finish(self, results: Any) -> None:
        """Return `results`, and drop whatever they do not need. Nodes are emitted in case they are read."""
        self.emit("output", "output", (results,))
        captures = set(self.captured.values())
        for node in reversed(self.graph.nodes):
            if not node.users and node.op != "output" and (node.op != "placeholder" or node in captures):
                self.graph.erase_node(node)
        self.captured = {outer: inner for outer, inner in self.captured.items() if inner.users}
