"""The common ground of the edits that undo an exporter's work: `ties`, `unfolding` and `batch_norms`.

They edit the file's protos, since editing a `Graph` would import and write every file once more.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from onnx import NodeProto, TensorProto

from onnx_mps.importer.exporters import ExportRecord
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.tensors import tensor_data
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.text import unique


class FileEditor:
    """A file's main graph, with what an edit looks up in it by name.

    weights: the initializers that hold floats.
    reads: the nodes that read a value, each with the input's position. Edits do not update this.
    inputs, ports: the names of the graph's inputs, and those with the names of its outputs.
    names: all that are taken.
    """

    def __init__(self, file: ModelFile) -> None:
        self.file, self.graph, self.record = file, file.proto.graph, ExportRecord(file.proto)
        self.is_from_pytorch = self.record.is_from_pytorch
        self.weights = {t.name: t for t in self.graph.initializer if t.data_type in CONVERTIBLE_FLOATS}
        self.inputs = {value.name for value in self.graph.input}
        self.ports = self.inputs | {value.name for value in self.graph.output}
        self.names = self.ports | {tensor.name for tensor in self.graph.initializer}
        self.reads: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        for node in self.graph.node:
            self.names.update(node.output)
            for position, name in enumerate(node.input):
                self.reads[name].append((node, position))

    def readers(self, name: str) -> list[NodeProto]:
        return [node for node, _ in self.reads[name]]

    def array(self, tensor: TensorProto) -> np.ndarray:
        return tensor_data(tensor, self.file).array

    def original(self, tensor: TensorProto) -> str:
        """The name of the parameter that the tensor was made from, or else its own."""
        return self.record.describe(tensor.name, tensor)[0]

    def claim(self, wanted: str) -> str:
        self.names.add(name := unique(wanted, self.names.__contains__))
        return name

    def compute(self, tensor: TensorProto, nodes: Iterable[NodeProto], beside: NodeProto | None, at: int = 0) -> None:
        """Put nodes in the place of a stored tensor. They come to stand `at` that index, in the module of `beside`."""
        for index, node in enumerate(nodes, at):
            if beside is not None:  # exporters record the module in either of these
                node.name = f"{beside.name}_{node.op_type}_{node.output[0].replace('/', '_')}"
                node.metadata_props.extend(each for each in beside.metadata_props if not each.key.endswith("fx_node"))
            self.graph.node.insert(index, node)
        self.remove(tensor)

    def remove(self, tensor: TensorProto) -> None:
        self.weights.pop(tensor.name, None)
        self.graph.initializer.remove(tensor)
