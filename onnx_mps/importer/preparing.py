"""Edits to our copy of the proto. They come before the graph is built, so a saved file has them too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from difflib import get_close_matches

import numpy as np
from onnx import AttributeProto, GraphProto, SparseTensorProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnx_mps.errors import InputError, ModelFileError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import all_nodes, in_execution_order, names_read
from onnx_mps.importer.tensors import tensor_data

MOST_SPARSE_ELEMENTS = 1 << 28


def store_densely(file: ModelFile) -> None:
    """Give every possible weight a TensorProto of its own, so that it can be written back."""
    budget = MOST_SPARSE_ELEMENTS

    def dense(sparse: SparseTensorProto) -> TensorProto:
        nonlocal budget
        name, size = sparse.values.name, math.prod(sparse.dims)
        budget -= abs(size)
        if budget < 0:
            raise ModelFileError(
                f"The sparse tensor {name!r} is too large to hold densely: it has {size:,} elements, and the limit "
                f"for a model is {MOST_SPARSE_ELEMENTS:,}."
            )
        values, indices = (tensor_data(part, file).array for part in (sparse.values, sparse.indices))
        try:
            array = np.zeros(tuple(sparse.dims), values.dtype)
            array.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape), values)
        except (IndexError, ValueError) as error:
            raise ModelFileError(
                f"The sparse tensor {name!r} has indices outside its shape. Export it again."
            ) from error
        return numpy_helper.from_array(array, name)

    graphs = [file.proto.graph]
    for node in all_nodes(file.proto):
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                graphs.append(attribute.g)
            elif node.op_type != "Constant" or attribute.ref_attr_name:
                continue
            elif attribute.name == "sparse_value":
                attribute.CopyFrom(helper.make_attribute("value", dense(attribute.sparse_tensor)))
            elif attribute.name == "value_floats":
                attribute.CopyFrom(
                    helper.make_attribute("value", numpy_helper.from_array(np.array(attribute.floats, np.float32)))
                )
    for graph in graphs:
        graph.initializer.extend(dense(sparse) for sparse in graph.sparse_initializer)
        graph.ClearField("sparse_initializer")


def cut(graph: GraphProto, outputs: Sequence[str]) -> None:
    """Keep what the named values need, and every input, so that the model is called as before."""
    known = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    known += [name for node in graph.node for name in node.output if name]
    if not outputs:
        raise InputError("`outputs` is empty; name at least one value of the graph.")
    for name in set(outputs).difference(known):
        by_node = [output for node in graph.node if node.name == name for output in node.output]
        similar = by_node or get_close_matches(str(name), known)
        raise InputError(
            f"The graph has no value named {name!r}." + (f" Did you mean one of {similar}?" if similar else "")
        )
    kept = in_execution_order(graph.node, outputs)
    needed = {*outputs, *(name for node in kept for name in names_read(node))}
    declared = {value.name: value for value in graph.output}
    dropped = {tensor.name for tensor in graph.initializer} - needed
    edited = GraphProto(
        node=kept,
        input=[value for value in graph.input if value.name not in dropped],
        output=[declared.get(name, ValueInfoProto(name=name)) for name in outputs],
        initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
        value_info=[value for value in graph.value_info if value.name in needed and value.name not in outputs],
    )
    for field in ("node", "input", "output", "initializer", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(edited)
