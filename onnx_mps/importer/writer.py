"""Writes a `Model` as a ModelProto. What was read from a file and not edited comes out as it went in."""

from __future__ import annotations

import io
from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from functools import partial
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnx_mps.importer.files import ByteRange, ModelFile
from onnx_mps.importer.opsets import settle_opset
from onnx_mps.importer.protos import copy_fields, held_tensors, walk
from onnx_mps.importer.tensors import byte_count
from onnx_mps.ir.data import Data
from onnx_mps.ir.dtypes import SUB_BYTE_BITS
from onnx_mps.ir.graph import Graph, Model, Node, Value
from onnx_mps.ir.operators import CUSTOM
from onnx_mps.ir.schemas import attribute_proto, type_proto
from onnx_mps.ir.sources import GraphSource
from onnx_mps.text import unique

_LARGEST_EMBEDDED = 1024  # elements
_FIRST_IR_WITH_UNLISTED_INITIALIZERS = 4
_CONTENTS = set(TensorProto.DESCRIPTOR.fields_by_name) - {"name", "doc_string", "metadata_props"}


class Written(NamedTuple):
    """A model as a proto that still lacks its big tensors.

    pending: the tensors of `proto` that lack their bytes, each with its leaf. No weight has been read yet.
    """

    proto: ModelProto
    pending: list[tuple[TensorProto, Value]]


def write(model: Model) -> Written:
    """The model as a proto. Nodes of other opsets are converted first, which edits the graph."""
    settle_opset(model)
    proto, writer = ModelProto(), _Writer(model)
    copy_fields(model.header, proto, but=("graph", "functions"))
    writer.graph(model.graph, proto.graph, ChainMap())
    for function in model.functions:
        proto.functions.append(function)
        writer.refresh(*(held_tensors(walk(each.node), [each]) for each in (function, proto.functions[-1])))
    for entry in proto.opset_import:
        if (domain := entry.domain.removesuffix("ai.onnx")) == "":
            entry.version = model.opsets[domain]
    imported = {entry.domain.removesuffix("ai.onnx") for entry in proto.opset_import}
    proto.opset_import.extend(
        helper.make_opsetid(domain, version) for domain, version in writer.opsets.items() if domain not in imported
    )
    return Written(proto, writer.pending)


def raw_bytes(data: Data) -> np.ndarray:
    """The contents as `raw_data` holds them, as a flat array."""
    if data.read_packed:
        return data.read_packed().numpy().ravel()
    if data.onnx_type in SUB_BYTE_BITS:
        return np.frombuffer(numpy_helper.from_array(data.array).raw_data, np.uint8)
    return data.array.ravel().view(np.uint8)


def is_unchanged(leaf: Value) -> bool:
    return leaf.source is not None and leaf.data is leaf.source.data


class _Writer:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.pending: list[tuple[TensorProto, Value]] = []
        self.opsets: dict[str, int] = {}
        self.names: dict[Value, str] = {}
        self.by_tensor = {id(leaf.source.tensor): leaf for leaf in model.stored if leaf.source}
        nodes = list(model.graph.walk())
        self.by_origin = {node.origins[0]: node.source.proto for node in nodes if node.source and node.origins}
        self.read = model.graph.leaves()
        self.is_read = set(self.read)
        self.owned = {leaf for graph in model.graph.graphs() if graph.source for leaf in graph.source.stored}

    def graph(self, graph: Graph, proto: GraphProto, visible: ChainMap[str, Value]) -> None:
        source, visible = graph.source or GraphSource(), visible.new_child()
        copy_fields(source.proto, proto, but=("node", "initializer", "input", "output", "value_info"))
        proto.name = proto.name or "graph"
        leaves = [leaf for leaf in source.stored if leaf in self.is_read or leaf in source.unread]
        leaves += [leaf for leaf in self.read if leaf not in self.owned] if graph is self.model.graph else []
        nodes = [node for node in graph.nodes if not node.removed]
        results = [value for node in nodes for index, value in enumerate(node.outputs) if _is_named(node, index)]
        ports = self._name_values(graph, source, leaves, results, visible)

        present = {*graph.inputs, *leaves}
        listed = dict.fromkeys([value for value in source.listed if value in present] + graph.inputs)
        initializers = [leaf for leaf in leaves if not (leaf.source and leaf.source.constant)]
        if graph is self.model.graph and 0 < self.model.header.ir_version < _FIRST_IR_WITH_UNLISTED_INITIALIZERS:
            listed |= dict.fromkeys(initializers)
        proto.input.extend(self._info(value) for value in listed)
        for leaf in initializers:
            self._tensor(leaf, proto.initializer.add(), self.names[leaf])
        self._nodes(nodes, [leaf for leaf in leaves if leaf.source and leaf.source.constant], source, proto, visible)
        for value, port in zip(graph.outputs, ports):
            if self.names[value] != port.name and port.name not in (output.name for output in proto.output):
                proto.node.append(helper.make_node("Identity", [self.names[value]], [port.name]))
            proto.output.append(port)

        in_file = list(source.proto.value_info)
        position = {id(info): index for index, info in enumerate(in_file)}
        described = [value for value in leaves + results if value.declared and value not in listed]
        described.sort(key=lambda value: position.get(id(value.declared), len(position)))
        proto.value_info.extend(self._info(value) for value in described)

    def _name_values(
        self, graph: Graph, source: GraphSource, leaves: list[Value], results: list[Value], taken: ChainMap[str, Value]
    ) -> list[ValueInfoProto]:
        """Name the graph's values, inputs and outputs first. Gives the outputs as they are declared."""
        for value in graph.inputs:
            self._claim(value, value.name, taken)
        ports, local = [], set(results)
        for index, value in enumerate(graph.outputs):
            port = ValueInfoProto(name=value.name or "output")
            if index < len(source.outputs):
                port.CopyFrom(source.outputs[index])
            elif value.dtype:
                port.type.CopyFrom(type_proto(value.facts))
            if taken.get(port.name, value) is not value:
                port.name = unique(port.name, taken.__contains__)
            if value not in self.names and (value in local or value.name == port.name):
                self.names[value] = port.name
            taken[port.name] = value
            ports.append(port)
        # Those with a name go first, so that a name made up for another takes none of theirs.
        others = [value for value in leaves + results if value not in self.names]
        for value in others:
            if value.name and value.name not in taken:
                self._claim(value, value.name, taken)
        for value in others:
            if value not in self.names:
                # As PyTorch's exporters spell them, so that a constant is not taken for a weight.
                made_up = f"val_{len(self.names)}" if value.producer else f"Constant_{len(self.names)}_output_0"
                self._claim(value, value.name or made_up, taken)
        return ports

    def _claim(self, value: Value, wanted: str, taken: MutableMapping[str, Value]) -> None:
        self.names[value] = name = unique(wanted or "input", taken.__contains__)
        taken[name] = value

    def _info(self, value: Value) -> ValueInfoProto:
        info = ValueInfoProto()
        info.CopyFrom(value.declared or ValueInfoProto(type=type_proto(value.facts)))
        info.name = self.names[value]
        if value.data and not is_unchanged(value):
            info.type.CopyFrom(helper.make_tensor_type_proto(value.data.onnx_type, value.data.shape))
        return info

    def _nodes(
        self,
        nodes: list[Node],
        constants: list[Value],
        source: GraphSource,
        proto: GraphProto,
        visible: ChainMap[str, Value],
    ) -> None:
        """Write the nodes. Constant nodes, which are leaves here, go back where the file had them."""
        in_file = list(source.proto.node)
        position = {id(node): index for index, node in enumerate(in_file)}
        waiting = {leaf: position.get(id(leaf.source.constant), -1) for leaf in constants if leaf.source}
        queue = sorted(waiting, key=waiting.__getitem__, reverse=True)
        names: set[str] = set()

        def flush(leaves: Iterable[Value]) -> None:
            for leaf in leaves:
                if waiting.pop(leaf, None) is not None:
                    self._constant(leaf, written := proto.node.add())
                    _claim_node_name(written, names)

        for node in nodes:
            while queue and node.source and waiting.get(queue[-1], -1) < position.get(id(node.source.proto), -1):
                flush([queue.pop()])
            flush(node.present_inputs + [leaf for graph in node.subgraphs.values() for leaf in graph.leaves()])
            self._node(node, written := proto.node.add(), visible)
            _claim_node_name(written, names)
        flush(reversed(queue))

    def _node(self, node: Node, proto: NodeProto, visible: ChainMap[str, Value]) -> None:
        """Write one node.

        A node that a pass added takes the name and metadata of its origin, which place it in the same module.
        """
        like = node.source.proto if node.source else self.by_origin.get(node.origins[0]) if node.origins else None
        like, domain = like or NodeProto(), node.domain.removeprefix(CUSTOM)
        is_same_operator = (like.op_type, like.domain.removesuffix("ai.onnx")) == (node.op, domain)
        dropped = ("attribute", "input", "output") + (() if is_same_operator else ("domain", "overload", "doc_string"))
        copy_fields(like, proto, but=dropped)
        proto.op_type = node.op
        if domain:
            proto.domain = domain
        self.opsets.setdefault(domain, self.model.opsets.get(domain, node.opset))
        if node.origins and node.origins[0].name:
            proto.name = node.origins[0].name
        proto.input.extend("" if value is None else self.names[value] for value in node.inputs)
        if node.source and is_same_operator and not any(like.input[len(node.inputs) :]):
            proto.input.extend(like.input[len(node.inputs) :])
        proto.output.extend(self.names.get(value, "") for value in node.outputs)

        read = node.source.attributes if node.source else {}
        for name in dict.fromkeys([*read, *node.attributes, *node.subgraphs]):
            if name in node.subgraphs:
                attribute = proto.attribute.add(name=name, type=AttributeProto.GRAPH)
                self.graph(node.subgraphs[name], attribute.g, visible)
            elif name in node.attributes and name in read and node.attributes[name] is read[name][0]:
                proto.attribute.append(read[name][1])
                proto.attribute[-1].name = name
                self.refresh([read[name][1].t], [proto.attribute[-1].t])
            elif name in node.attributes:
                proto.attribute.append(attribute_proto(node, name))

    def _constant(self, leaf: Value, proto: NodeProto) -> None:
        assert leaf.source and leaf.source.constant
        copy_fields(leaf.source.constant, proto, but=("attribute", "output"))
        proto.output.append(self.names[leaf])
        if leaf.source.tensor is None and is_unchanged(leaf):
            proto.attribute.extend(leaf.source.constant.attribute)
        else:
            self._tensor(leaf, proto.attribute.add(name="value", type=AttributeProto.TENSOR).t)

    def _tensor(self, leaf: Value, proto: TensorProto, name: str | None = None) -> None:
        assert leaf.data
        data, stored = leaf.data, (leaf.source and leaf.source.tensor) or TensorProto()
        if is_unchanged(leaf) and stored.data_type and stored.data_location != TensorProto.EXTERNAL:
            proto.CopyFrom(stored)
        else:
            copy_fields(stored, proto, but=_CONTENTS)
            proto.MergeFrom(TensorProto(data_type=data.onnx_type, dims=data.shape))
            if data.onnx_type == TensorProto.STRING:
                proto.string_data.extend(numpy_helper.from_array(data.array).string_data)
            elif data.known_array is not None and data.size <= _LARGEST_EMBEDDED:
                proto.raw_data = raw_bytes(data).tobytes()
            else:
                self.pending.append((proto, leaf))
        if name is not None:
            proto.name = name

    def refresh(self, originals: list[TensorProto], copies: list[TensorProto]) -> None:
        """Give the copies of some of the file's tensors their present contents."""
        for stored, tensor in zip(originals, copies):
            if (leaf := self.by_tensor.get(id(stored))) is not None:
                tensor.Clear()
                self._tensor(leaf, tensor)


def _is_named(node: Node, index: int) -> bool:
    """Whether the node's output needs a name. An optional one that the file leaves out does not."""
    in_file = node.source.proto.output[index : index + 1] if node.source else []
    return bool(node.outputs[index].name or node.outputs[index].users or all(in_file))


def _claim_node_name(proto: NodeProto, taken: set[str]) -> None:
    if proto.name:
        proto.name = unique(proto.name, taken.__contains__)
        taken.add(proto.name)


def rewrite_file(file: ModelFile, model: Model) -> None:
    """Make `model`, which `import_model` read from `file`, the file's contents. No big tensor is read until needed.

    This is for the edits that `load` makes to the model itself, which a saved file shares.
    """
    written = write(model)
    for tensor, leaf in written.pending:
        assert leaf.data
        if is_unchanged(leaf) and leaf.source and leaf.source.tensor:
            tensor.data_location = TensorProto.EXTERNAL
            tensor.external_data.extend(leaf.source.tensor.external_data)
        else:
            tensor.MergeFrom(file.stand_in(ByteRange(partial(_stream, leaf.data), 0, byte_count(tensor))))
    file.proto = written.proto


def _stream(data: Data) -> io.BytesIO:
    return io.BytesIO(raw_bytes(data).data)
