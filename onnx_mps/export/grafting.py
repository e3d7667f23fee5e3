"""Cuts a piece out of a graph, and joins new nodes to the values of one."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.defs import onnx_opset_version

from onnx_mps.analysis.builder import Builder
from onnx_mps.ir import Graph, Node, Value, constant
from onnx_mps.ir.editing import prune, reads, replace_uses, set_inputs, sort_nodes

_MEASURING = ("Shape", "Size")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


def scopes_of(graph: Graph, outer: ChainMap[str, Value] | None = None) -> Iterator[tuple[Graph, ChainMap[str, Value]]]:
    """Each graph with the values that it can read, by name. Its own are in the first map."""
    own = [*graph.inputs, *(graph.source.stored if graph.source else ()), *(y for n in graph.nodes for y in n.outputs)]
    visible = (outer or ChainMap()).new_child({value.name: value for value in own if value.name})
    yield graph, visible
    for subgraph in (subgraph for node in graph.nodes for subgraph in node.subgraphs.values()):
        yield from scopes_of(subgraph, visible)


def add_node(graph: Graph, name: str, op: str, *inputs: Value | None, **attributes: Any) -> Value:
    """Add a named standard node at the graph's end, where it stays until `sort_nodes` gives it its place."""
    return Builder(graph.nodes).add_named(name, op, *inputs, **attributes)


def cone(results: Iterable[Value], arguments: Collection[Value | None]) -> dict[Node, None]:
    """The nodes that compute `results` from `arguments`. A tensor of which only the shape is read is not followed."""
    found: dict[Node, None] = {}
    pending = list(results)
    while pending:
        value = pending.pop()
        if value not in arguments and (node := value.producer) and node not in found:
            found[node] = None
            pending += [] if node.kind in _MEASURING else reads(node)
    return found


def detach(value: Value) -> Value:
    """Take a value from its node, which gives the returned one instead. Its readers wait for `attach`."""
    assert value.producer
    outputs, instead = value.producer.outputs, Value("", value.facts)
    outputs[outputs.index(value)] = instead
    instead.producer, value.producer = value.producer, None
    return instead


def attach(graph: Graph, source: Value, detached: Value) -> None:
    """Have `source` give the detached value. That stays until `tidy`, so that other edits can still refer to it."""
    graph.nodes.append(Node("Identity", [source], [detached], {}, "", onnx_opset_version(), []))


def tidy(graph: Graph) -> bool:
    """Finish the edits: drop the nodes of `attach` and what nothing reads any more, and sort the rest."""
    for node in list(graph.walk()):
        if node.kind == "Identity" and not node.origins and not node.removed:
            source = node.present_inputs[0]
            if not source.name:
                source.name, source.declared = node.output.name, node.output.declared
            replace_uses(node.output, source)
    prune(graph)
    return sort_nodes(graph)


def converted(graph: Graph, value: Value, dtype: int | None, name: str) -> Value:
    """The value, cast to `dtype` if that is another width of its kind. A module takes either, a graph does not."""
    if None in (dtype, value.dtype) or dtype == value.dtype or (dtype in _FLOATS) != (value.dtype in _FLOATS):
        return value
    return add_node(graph, name, "Cast", value, to=dtype)


def extract(graph: Graph, arguments: Sequence[Value | None], results: Sequence[Value]) -> tuple[Graph, list[Value]]:
    """The part of `graph` from `arguments` to `results`, which takes its nodes; and the other values that it reads.

    The piece has an input for each argument, and then one for each of those others.
    """
    inside = cone(results, arguments)
    tensors = {*arguments, *(value for node in inside for value in node.outputs)}
    for node in inside:
        if node.kind == "Shape" and node.inputs[0] not in tensors:
            measure_instead(graph, node, [value for value in arguments if value])
    inside = cone(results, arguments)
    own = {value for node in inside for value in node.outputs}
    own |= {value for node in inside for body in node.subgraphs.values() for value in _defined_in(body)}
    read = dict.fromkeys([*(value for node in inside for value in reads(node)), *results])
    others = [value for value in read if value not in own and value not in arguments and value.data is None]

    inputs = []
    for value in (*arguments, *others):
        inputs.append(Value(value.name, value.facts._replace(contents=None)) if value else Value(""))
        if value is not None:
            replace_uses(value, inputs[-1])
    piece = Graph(inputs, [node for node in graph.nodes if node in inside], results)
    graph.nodes = [node for node in graph.nodes if node not in inside]
    _forget_users([*inputs, *own, *piece.leaves()], piece)
    prune(piece)
    sort_nodes(piece)
    return piece, others


def _defined_in(graph: Graph) -> list[Value]:
    bodies = [graph, *(body for node in graph.walk() for body in node.subgraphs.values())]
    return [value for body in bodies for value in (*body.inputs, *(y for node in body.nodes for y in node.outputs))]


def _forget_users(values: Iterable[Value], piece: Graph) -> None:
    nodes = list(piece.walk())
    members = {piece, *nodes, *(body for node in nodes for body in node.subgraphs.values())}
    for value in values:
        value.users = {user: count for user, count in value.users.items() if user in members}


def measure_instead(graph: Graph, shape: Node, tensors: Sequence[Value]) -> bool:
    """Have a Shape node's readers take its sizes from `tensors`, if those are known to have them.

    Exporters read a size once, from wherever it first appears, while a block reads it from its own arguments.
    """
    source, name = shape.present_inputs[0], shape.origins[0].name
    axes = range(source.rank or 0)[shape.attributes.get("start") : shape.attributes.get("end")]
    needed = {axis for user in shape.output.users for axis in _axes_read(user, axes)}
    places = {key: (x, axis) for x in reversed(tensors) for axis in range(x.rank or 0) for key in _keys(x, axis)}
    found = {axis: next((places[key] for key in _keys(source, axis) if key in places), None) for axis in axes}
    sizes = source.shape or ()
    if not axes or any(found[axis] is None and not isinstance(sizes[axis], int) for axis in needed):
        return False

    def size(axis: int) -> Value:
        if (place := found[axis]) is None:
            return constant([sizes[axis] if axis in needed else 0], np.int64)
        return add_node(graph, name, "Shape", place[0], start=place[1], end=place[1] + 1)

    shape.op, shape.attributes, shape.opset, shape.source = "Concat", {"axis": 0}, onnx_opset_version(), None
    set_inputs(shape, list(map(size, axes)))
    return True


def _axes_read(user: Node | Graph, axes: Sequence[int]) -> Sequence[int]:
    """The axes whose sizes a reader of a shape needs, among those that the shape lists."""
    picked = user.present_inputs[1].constant if isinstance(user, Node) and user.kind == "Gather" else None
    return axes if picked is None else [axes[index] for index in picked.ravel()]


def _keys(value: Value, axis: int) -> list[object]:
    """What identifies an open size: its symbol, and the name that the file declares for it."""
    size, declared = (value.shape or ())[axis], value.declared.type.tensor_type.shape.dim if value.declared else ()
    names = [declared[axis].dim_param] if len(declared) == value.rank and declared[axis].dim_param else []
    return [] if isinstance(size, int) else [size, *names]
