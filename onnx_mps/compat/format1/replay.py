"""Loads a file as format 1 did, to find out which layers and weights it had then."""

from __future__ import annotations

import io
from functools import partial
from typing import Any

from onnx import TensorProto

from onnx_mps.compat.format1.passes import run_format1_passes
from onnx_mps.compat.format1.roles import assign_roles
from onnx_mps.importer.converters import restore_converted
from onnx_mps.importer.files import ByteRange, ModelFile
from onnx_mps.importer.importer import import_graph
from onnx_mps.importer.protos import stored_tensors
from onnx_mps.importer.tensors import byte_count, tensor_data
from onnx_mps.importer.unfolding import UNFOLDED
from onnx_mps.ir import Graph
from onnx_mps.lowering.lower import lower
from onnx_mps.lowering.options import Options
from onnx_mps.nn.kept import KeptGraph


class Format1Graph(KeptGraph):
    """The kept graph of a module that needs the layers of format 1, since its user has hooked or replaced one."""

    _lower = staticmethod(partial(lower, passes=run_format1_passes))


def replayed(file: ModelFile, options: Options, converted: dict[str, Any]) -> Graph:
    graph = import_graph(file, options.float64 == "narrow")
    restore_converted(graph, converted)
    assign_roles(graph)
    for node in graph.walk():
        node.stack = ()  # there were no blocks to hold a rewrite back
    run_format1_passes(graph, optimize=options.optimize, trainable=options.trainable)
    return graph


def fold_again(file: ModelFile) -> dict[int, tuple[int, ...]]:
    """Takes back `unfold_parameters`, with zeros for values. Returns, by site, the shape of each folded tensor."""
    graph, tensors = file.proto.graph, stored_tensors(file.proto)
    sites = {tensor.name: site for site, tensor in enumerate(graph.initializer)}
    producers = {node.output[0]: node for node in graph.node if node.output}
    folded = {}
    for last in [node for node in graph.node if node.doc_string == UNFOLDED]:
        chain = [last]
        while chain[-1].input[0] in producers:
            chain.append(producers[chain[-1].input[0]])
        site, sizes = sites[chain[-1].input[0]], next(node for node in chain if node.op_type in ("Reshape", "Expand"))
        shape = tensor_data(tensors[sites[sizes.input[1]]], file).array.tolist()
        folded[site] = tuple(shape[axis] for axis in last.attribute[0].ints) if last.attribute else tuple(shape)
        tensor = TensorProto(name=last.output[0], data_type=tensors[site].data_type, dims=folded[site])
        size = byte_count(tensor)
        tensor.MergeFrom(file.stand_in(ByteRange(partial(io.BytesIO, bytes(size)), 0, size)))
        tensors[site].CopyFrom(tensor)
        for node in chain:
            graph.node.remove(node)
    return folded
