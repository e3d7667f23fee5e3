"""Walking a ModelProto."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from graphlib import CycleError
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, StringStringEntryProto, TensorProto

from onnx_mps.errors import ModelFileError
from onnx_mps.ir import Origin
from onnx_mps.ir.search import in_order


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def walk(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from walk(graph.node)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    for holder in (model.graph, *model.functions):
        yield from walk(holder.node)


def stored_tensors(model: ModelProto) -> list[TensorProto]:
    """Every tensor in the model. Its position here is its site, which pickled modules store: keep the order."""
    return [*model.graph.initializer, *held_tensors(all_nodes(model), model.functions)]


def held_tensors(nodes: Iterable[NodeProto], functions: Iterable[FunctionProto] = ()) -> list[TensorProto]:
    """The tensors in the attributes of these nodes, and in the default attributes of these functions."""
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [attribute for function in functions for attribute in function.attribute_proto]
    return [tensor for each in attributes for tensor in ([each.t] if each.HasField("t") else each.g.initializer)]


def copy_fields(source: Any, target: Any, but: Container[str]) -> None:
    """Merge one message into another, without the named fields, which may be too large to copy."""
    target.MergeFrom(type(source)(**{kind.name: value for kind, value in source.ListFields() if kind.name not in but}))


def data_locations(model: ModelProto) -> list[StringStringEntryProto]:
    """The entries whose `value` names the file of external data that holds a tensor."""
    return [entry for tensor in stored_tensors(model) for entry in tensor.external_data if entry.key == "location"]


def origin_of(node: NodeProto) -> Origin:
    domain = "" if node.domain == "ai.onnx" else node.domain
    return Origin(
        node.name, f"{domain}.{node.op_type}" if domain else node.op_type, next(filter(None, node.output), "")
    )


def names_read(node: NodeProto) -> list[str]:
    """The names of a node's inputs, and of the outer values that its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        inside = [name for inner in graph.node for name in names_read(inner)] + [value.name for value in graph.output]
        names += [name for name in inside if name not in local]
    return names


def in_execution_order(nodes: Sequence[NodeProto], roots: Iterable[str] | None = None) -> list[NodeProto]:
    """Sort nodes so that each follows what it reads. With `roots`, keep only what those values need."""
    nodes = list(nodes)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    starts = range(len(nodes)) if roots is None else sorted(producers[name] for name in roots if name in producers)

    def needs(index: int) -> list[int]:
        return [producers[name] for name in names_read(nodes[index]) if name in producers]

    try:
        return [nodes[index] for index in in_order(starts, needs)]
    except CycleError as error:
        culprit = origin_of(nodes[error.args[0]])
        raise ModelFileError(f"The graph has a cycle: {culprit} depends on its own output. Export it again.") from None
