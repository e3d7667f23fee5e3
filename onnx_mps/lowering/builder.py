"""An fx graph under construction, which gives each value in the form that its reader wants."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from torch import fx

from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.analysis.placement import Location, Placement
from onnx_mps.analysis.precision import Precision
from onnx_mps.ir import Data, Node, Origin, Value
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, HOST_ONLY, TORCH_TYPES
from onnx_mps.ir.facts import Symbol
from onnx_mps.ir.sizes import constant_contents
from onnx_mps.lowering import program
from onnx_mps.lowering.scopes import Scopes
from onnx_mps.lowering.tree import Tree
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.widening import widen

# The sides on which a value can be held. WIDE is the device too, but in float32 whatever `.half()` has done.
DEVICE, WIDE, HOST, AS_GIVEN = "device", "wide", "host", "as given"
SHAPE_WORK = {program.PLACE: HOST, program.REASON: "shape arithmetic"}

# Keys of an fx node's `meta` that only outlining reads.
SOURCE = "source"  # the node of the graph whose work it does
STACK = "stack"  # the paths of the blocks that run it
SIZE_KEYS = "size_keys"  # for each axis of its tensor, what the size is known to equal: numbers, symbols and names
INT_KEYS = "int_keys"  # the same for an int
IS_FLOAT = "is_float"
SCRATCH_KEYS = (SOURCE, STACK, SIZE_KEYS, INT_KEYS, IS_FLOAT)


@dataclass
class Shared:
    """What all the graphs of a model have in common."""

    tree: Tree
    placement: Placement
    precision: Precision
    scopes: Scopes
    size_names: dict[str, tuple[str, ...]]
    bodies: dict[int, fx.Graph] = field(default_factory=dict)
    contents: dict[Value, np.ndarray] = field(default_factory=dict)
    whole_shapes: dict[Value, fx.Node] = field(default_factory=dict)  # lists of ints, of unknown length
    # By contents and side, the attribute's path. They are read only if the finished code still refers to them.
    constants: dict[tuple[Any, str], str] = field(default_factory=dict)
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

    def weight(self, value: Value) -> fx.Node:
        node = self.attribute(path := self.shared.tree.paths[value])
        node.meta[program.PATH] = path
        node.meta[SIZE_KEYS] = () if value.data and value.data.read_packed else self._size_keys(value)
        return node

    def work_of(self, node: Node) -> dict[str, Any]:
        """The `meta` of an fx node that does the node's work."""
        return {SOURCE: node, STACK: self.shared.scopes.stack(node)}

    def _size_keys(self, value: Value) -> tuple[tuple[Any, ...], ...]:
        shape, names = value.shape or (), self.shared.size_names.get(value.name, ())
        names = names if len(names) == len(shape) else ("",) * len(shape)
        return tuple((size, name) if name else (size,) for size, name in zip(shape, names))

    def _local(self, node: fx.Node) -> fx.Node:
        if node.graph is not self.graph and node not in self.captured:
            self.captured[node] = self.graph.placeholder(f"outer_{len(self.captured)}")
        return self.captured.get(node, node)

    def hold(self, value: Value, side: str, node: fx.Node) -> None:
        self._held.setdefault(value, {})[side] = node
        node.meta[IS_FLOAT] = value.dtype in FLOATS
        if value.shape is not None and not value.facts.containers:
            node.meta[SIZE_KEYS] = self._size_keys(value)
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
        dtype = self.once(("dtype", code), lambda: self.call(getattr, self.attribute(program.ANCHORS[code]), "dtype"))
        return self.once("wide", lambda: self.call(runtime.wide_type, dtype)) if side == WIDE else dtype

    def context(self, name: str, side: str) -> Any:
        if name == "device":
            return torch.device("cpu") if side == HOST else self.device()
        if name == "training":
            return self.attribute(name)
        anchors = program.ANCHORS.values() if side != HOST else ()
        types = runtime.wide_types if side == WIDE else runtime.current_types
        return self.once((name, side), lambda: self.call(types, *map(self.attribute, anchors)))

    def constant(self, contents: Any, side: str) -> fx.Node:
        """Read a constant on the given side. `contents` is `Data`, or for the host any hashable object."""
        prefix = program.CONSTANT_PREFIX if side != HOST else f"{program.HOST_CONSTANTS}.constant_"
        paths = self.shared.constants
        return self.attribute(paths.setdefault((contents, side), f"{prefix}{len(paths)}"))

    # Values.

    def item(self, item: Any) -> Any:
        """The number, or the fx node, that stands for an int of shape arithmetic."""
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
        """The fx node of the value on whichever side already has it."""
        if value.data is not None or value in self.shared.contents:
            return self.tensor(value, DEVICE if value.data and not value.is_constant else HOST)
        held = self._owner(value)._held[value]
        return held.get(AS_GIVEN) or held.get(WIDE) or held.get(DEVICE) or held[HOST]

    def tensor(self, value: Value, side: str) -> Any:
        side = side_for(
            value, WIDE if side == DEVICE and value.is_constant and value in self.shared.tree.scales else side
        )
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
        """The value's elements as a flat list on the host."""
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
        return self.call(wrap, self.weight(value), value.shape, value.dtype)

    def part(self, results: fx.Node, index: int) -> fx.Node:
        return self.call(operator.getitem, results, index, **_work_done_by(results))

    def _owner(self, value: Value) -> GraphBuilder:
        return self if value in self._held or self.outer is None else self.outer._owner(value)

    def _leaf(self, value: Value, data: Data, side: str) -> fx.Node:
        if value.is_constant:
            return self.constant(data, side)
        weight = self.packed(value, runtime.unpacked) if data.read_packed else self.weight(value)
        if side == WIDE:
            return self.call(widen, weight)
        return weight if side == DEVICE or value.dtype in HOST_ONLY else self._to_host(weight, value)

    def _cross(self, value: Value, side: str) -> fx.Node:
        held = self._held[value]
        if side == HOST:
            return self._to_host(next(iter(held.values())), value, given=AS_GIVEN in held)
        is_read_wide = AS_GIVEN in held and not self.shared.precision.wide.isdisjoint(value.users)
        if side == DEVICE and side_for(value, WIDE) == WIDE and (WIDE in held or is_read_wide):
            narrow = runtime.narrow_mask if value in self.shared.precision.masks else runtime.narrow
            wide = self.tensor(value, WIDE)
            return self.call(narrow, wide, self.dtype(value.dtype, DEVICE), **_work_done_by(wide))
        if side == WIDE and next(iter(held)) == DEVICE:
            return self.call(widen, held[DEVICE])
        place = self.device(), self.dtype(value.dtype, side)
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


def side_for(value: Value, side: str) -> str:
    """The side nearest to `side` on which a value of its type can be held."""
    if value.dtype in HOST_ONLY:
        return HOST
    return DEVICE if side == WIDE and (value.dtype != TensorProto.FLOAT or value.facts.containers) else side


def _work_done_by(node: fx.Node) -> dict[str, Any]:
    """The `meta` that puts a further step into the same block as `node`, working for the same node of the graph."""
    return {key: node.meta[key] for key in (SOURCE, STACK) if key in node.meta}
