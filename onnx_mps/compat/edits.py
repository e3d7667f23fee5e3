"""Takes back the edits that `load` makes to a file and that formats 1 and 2 did not make."""

from __future__ import annotations

import io
from functools import partial

from onnx import TensorProto

from onnx_mps.compat.inventory import Inventory
from onnx_mps.importer.batch_norms import RESTORED
from onnx_mps.importer.files import ByteRange, ModelFile
from onnx_mps.importer.protos import all_nodes, stored_tensors
from onnx_mps.importer.tensors import byte_count, tensor_data
from onnx_mps.importer.unfolding import UNFOLDED


def share_copies(file: ModelFile, today: Inventory, *marks: str) -> None:
    """Have the file's nodes, and the inventory, use a tensor's source in place of each copy with one of these marks."""
    initializers = file.proto.graph.initializer
    sites = {tensor.name: site for site, tensor in enumerate(initializers)}
    for mark in marks:
        marked = {t.name: t.doc_string.removeprefix(mark) for t in initializers if t.doc_string.startswith(mark)}
        sources = {copy: source for copy, source in marked.items() if source in sites}
        for node in all_nodes(file.proto) if sources else ():
            node.input[:] = [sources.get(name, name) for name in node.input]
        moved = {sites[copy]: sites[source] for copy, source in sources.items()}
        for bindings in today.bindings.values():
            bindings[:] = [binding._replace(site=moved.get(binding.site, binding.site)) for binding in bindings]


def remove_restored_nodes(file: ModelFile) -> None:
    """Take out the layers that came back for training. Their tensors stay, unread, so that all keep their sites."""
    nodes = file.proto.graph.node
    producers = {name: node for node in nodes for name in node.output}
    for index, node in reversed(list(enumerate(nodes))):
        if node.doc_string == RESTORED:
            before = producers[node.input[0]]
            before.output[0] = node.output[0]
            if node.metadata_props:  # the exporter's own record of the layer's scope
                before.ClearField("metadata_props")
                before.metadata_props.extend(node.metadata_props)
            del nodes[index]


def fold_again(file: ModelFile) -> dict[int, tuple[int, ...]]:
    """Take back `unfold_parameters`, with zeros for values. Gives, by site, the shape of each folded tensor."""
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
