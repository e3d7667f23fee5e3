"""Brings the rarer ways of storing a tensor to the usual one, before the graph is built."""

from __future__ import annotations

import math

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from onnx_mps.errors import ModelFileError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import all_nodes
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
