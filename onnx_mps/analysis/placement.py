"""Decides what runs on the host. Reading a device value stalls the GPU's queue, so shape arithmetic stays off it."""

from __future__ import annotations

import enum
from collections.abc import Iterable

from onnx_mps.analysis.kinds import GROWING, SIZE_KEEPING
from onnx_mps.analysis.support import needs_reference
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.dtypes import HOST_ONLY
from onnx_mps.ir.operators import READ_ON_HOST
from onnx_mps.ir.sizes import SMALL, SYMBOLIC_TYPES

# They read only what the host knows of a value wherever it lives.
METADATA = frozenset({"Shape", "Size", "SequenceLength", "OptionalHasElement"})


class Location(enum.IntEnum):
    HOST = 0  # small, and made of shapes and constants alone
    EITHER = 1  # made of those too, but perhaps large: computed where it is wanted
    DEVICE = 2


class Placement:
    """Decides whether each node runs on the host, on the device or on both.

    `settings` are graph inputs, such as a sample rate, that a caller tends to pass from the host.
    """

    def __init__(self, graph: Graph, settings: Iterable[Value]) -> None:
        self._locations: dict[Value, Location] = dict.fromkeys(graph.inputs, Location.DEVICE) | dict.fromkeys(
            settings, Location.EITHER
        )
        self._wanted_on_host: set[Node] = set()
        nodes = list(graph.walk())
        # Locations only rise, so a loop's carried values settle.
        has_loops = any("body" in node.subgraphs for node in nodes)
        self._settle(graph)
        while has_loops and self._settle(graph):
            pass
        for node in reversed(nodes):
            self._pass_on_demand(node)

    def location(self, value: Value) -> Location:
        if value.data is None:
            return self._locations.get(value, Location.HOST)
        if not value.is_constant:
            return Location.DEVICE
        return Location.HOST if value.data.size <= SMALL else Location.EITHER

    def lives_on_host(self, value: Value) -> bool:
        """Which side a value is on as it enters or leaves a subgraph."""
        return self.location(value) is Location.HOST or value.dtype in HOST_ONLY

    def on_device(self, node: Node) -> bool:
        return host_only_reason(node) is None and self.location(node.output) is not Location.HOST

    def on_host(self, node: Node) -> bool:
        return node in self._wanted_on_host or not self.on_device(node)

    def _raise(self, values: Iterable[Value], location: Location) -> bool:
        risen = [value for value in values if self.location(value) < location]
        self._locations.update(dict.fromkeys(risen, location))
        return bool(risen)

    def _settle(self, graph: Graph) -> bool:
        changed = False
        for node in graph.nodes:
            changed |= (
                self._settle_control(node) if node.subgraphs else self._raise(node.outputs, self._location_of(node))
            )
        return changed

    def _location_of(self, node: Node) -> Location:
        operator = node.operator
        if node.kind in METADATA:
            return Location.HOST
        if operator is None or operator.random or node.output.facts.containers:
            return Location.DEVICE
        operands = _operands(node)
        if node.kind in SIZE_KEEPING:
            return max(map(self.location, operands), default=Location.HOST)
        if node.kind in GROWING or operands:
            return max([Location.EITHER, *map(self.location, operands)])
        return Location.DEVICE

    def _settle_control(self, node: Node) -> bool:
        """Put the values that stand for each other across a subgraph's boundary on the device, if any of them is."""
        changed = False
        groups: Iterable[Iterable[Value | None]]
        if node.kind == "If":
            groups = zip(node.outputs, *(branch.outputs for branch in node.subgraphs.values()))
        else:
            body = node.subgraphs["body"]
            carried = len(body.inputs) - 2 if node.kind == "Loop" else 0
            changed |= self._raise(
                body.inputs[2 * (node.kind == "Loop") + carried :] + node.outputs[carried:], Location.DEVICE
            )
            groups = list(zip(body.inputs[2:], node.outputs, node.inputs[2:], body.outputs[1:]))[:carried]
        for subgraph in node.subgraphs.values():
            changed |= self._settle(subgraph)
        for group in groups:
            values = [value for value in group if value is not None]
            # A carried float is data that the body works on, however it starts.
            is_data = node.kind == "Loop" and values[0].dtype not in SYMBOLIC_TYPES
            if is_data or any(self.location(value) is not Location.HOST for value in values):
                changed |= self._raise(values[: 1 if node.kind == "If" else 2], Location.DEVICE)
        return changed

    def _pass_on_demand(self, node: Node) -> None:
        wanted: Iterable[Value | None]
        if node.subgraphs:
            wanted = node.inputs[: {"If": 1, "Loop": 2}.get(node.kind, 0)]
        elif node.kind in METADATA:
            wanted = []
        else:
            wanted = node.inputs if self.on_host(node) else node.host_inputs
        for value in wanted:
            if value and value.producer and self.location(value) is Location.EITHER:
                self._wanted_on_host.add(value.producer)


def host_only_reason(node: Node) -> str | None:
    if needs_reference(node):
        return "it has no tensor meaning, so onnx.reference runs it"
    if any(value.dtype in HOST_ONLY for value in _operands(node) + node.outputs):
        return "Metal has no float64 and no strings"
    return None


def _operands(node: Node) -> list[Value]:
    """The inputs that the node's operator takes as tensors."""
    forms = node.input_forms if node.operator else []
    return [value for value, form in zip(node.inputs, forms) if value and form not in READ_ON_HOST]
