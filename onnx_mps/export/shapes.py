"""Brings the shapes that a file declares up to date, after weights have changed size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping

from onnx import GraphProto, ModelProto, TensorShapeProto, ValueInfoProto, shape_inference

from onnx_mps.export.refusal import refusal
from onnx_mps.importer.protos import in_execution_order, names_read, subgraphs, walk


def declare_new_shapes(model: ModelProto, resized: Mapping[str, str], original: ModelProto) -> None:
    """Dynamic axes stay. A fixed size that follows from a resized weight is inferred again, or left open."""
    affected = set(resized)
    _spread(model.graph, affected)
    outputs = [(dimension, name, axis) for name, axis, dimension in _fixed_sizes(model.graph.output, affected)]
    for graph in [model.graph, *(graph for node in walk(model.graph.node) for graph in subgraphs(node))]:
        _forget(graph, affected)
    if (conflict := _conflict(model)) and not _conflict(original):
        raise refusal(f"the new size of {', '.join(map(repr, resized.values()))} does not fit the graph: {conflict}")
    inferred = shape_inference.infer_shapes(model, data_prop=True).graph.output
    sizes = {(name, axis): dimension.dim_value for name, axis, dimension in _fixed_sizes(inferred, affected)}
    for dimension, name, axis in outputs:
        if (name, axis) in sizes:
            dimension.dim_value = sizes[name, axis]


def _spread(graph: GraphProto, affected: set[str]) -> None:
    for node in in_execution_order(graph.node):
        for body in subgraphs(node):
            if not affected.isdisjoint(names_read(node)):
                affected.update(value.name for value in body.input)
            _spread(body, affected)
        inner = [value.name for body in subgraphs(node) for value in body.output]
        if not affected.isdisjoint([*node.input, *inner]):
            affected.update(filter(None, node.output))


def _forget(graph: GraphProto, affected: set[str]) -> None:
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in affected:
            del graph.value_info[index]
    stored = {tensor.name: tensor.dims for tensor in graph.initializer}
    for name, axis, dimension in _fixed_sizes([*graph.input, *graph.output], affected):
        if name in stored:
            dimension.dim_value = stored[name][axis]
        else:
            dimension.ClearField("dim_value")


def _fixed_sizes(
    values: Iterable[ValueInfoProto], names: set[str]
) -> Iterator[tuple[str, int, TensorShapeProto.Dimension]]:
    for value in values:
        for axis, dimension in enumerate(value.type.tensor_type.shape.dim if value.name in names else ()):
            if dimension.dim_value > 0:
                yield value.name, axis, dimension


def _conflict(model: ModelProto) -> str:
    try:
        shape_inference.infer_shapes(model, strict_mode=True)
    except shape_inference.InferenceError as error:
        return repr(str(error).strip().splitlines()[0])
    return ""
