"""Takes back the edits that `load` makes to a file and that formats 1 and 2 did not make."""

from __future__ import annotations

from onnx_mps.compat.inventory import Inventory
from onnx_mps.importer.batch_norms import RESTORED
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import all_nodes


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
