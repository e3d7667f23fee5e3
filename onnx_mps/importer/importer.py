"""A ModelProto as a `Graph`: sorted, with constants as leaves and facts inferred. `importer.writer` is the way back."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    TensorProto,
    helper,
)
from onnx.defs import onnx_opset_version

from onnx_mps.analysis.inference import infer, settle_carried_ranks
from onnx_mps.errors import ModelFileError, UnsupportedError
from onnx_mps.importer.exporters import ExportRecord, scope_of
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.functions import (
    MOST_EXPANDED_NODES,
    MOST_NESTING,
    check_expansion,
    function_key,
    standard_body,
    too_large,
)
from onnx_mps.importer.protos import in_execution_order, origin_of, stored_tensors
from onnx_mps.importer.scopes import Stack, fill_in_stacks, stack_of
from onnx_mps.importer.tensors import narrowed, tensor_data
from onnx_mps.importer.validation import check_inputs, check_node
from onnx_mps.ir import Binding, Data, Graph, Node, Origin, Value
from onnx_mps.ir.editing import prune
from onnx_mps.ir.facts import UNKNOWN, Facts, declared_facts, unknown_sizes
from onnx_mps.ir.graph import Model
from onnx_mps.ir.operators import CUSTOM, find
from onnx_mps.ir.schemas import find_schema
from onnx_mps.ir.sources import GraphSource, LeafSource, NodeSource

_CONSTANT_TYPES = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype", "stash_type", "softmax_precision")


@dataclass
class _Scope:
    """The graph or function body whose nodes are being read.

    `caller` is set inside a function, whose `attributes` the nodes can refer to.
    """

    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    nodes: list[Node] = field(default_factory=list)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    caller: Origin | None = None
    module: str = ""
    stack: Stack | None = None
    depth: int = 0


def import_graph(file: ModelFile, narrow_float64: bool = False) -> Graph:
    """The graph to run: with functions inlined, and without what the outputs do not need."""
    graph = _Importer(file, narrow_float64, inlines=True).main_graph()
    prune(graph)
    return graph


def import_model(file: ModelFile, *, inline: bool = False) -> Model:
    """The whole file, to edit and write back. Unless `inline`, a function's call stays one node."""
    importer = _Importer(file, False, inlines=inline)
    graph = importer.main_graph()
    stored = [importer.leaf(tensor.name, tensor) for tensor in importer.tensors]
    return Model(graph, file.proto, read_opsets(file.proto), [] if inline else list(file.proto.functions), stored)


class _Importer:
    def __init__(self, file: ModelFile, narrow_float64: bool, inlines: bool) -> None:
        self.file, self.narrow_float64, self.inlines = file, narrow_float64, inlines
        self.functions = {function_key(function): function for function in file.proto.functions}
        self.record = ExportRecord(file.proto)
        self.tensors = stored_tensors(file.proto)  # held, so that their ids stay theirs
        self.sites = {id(tensor): site for site, tensor in enumerate(self.tensors)}
        self.leaves: dict[int, Value] = {}
        self.expanded = 0
        self.without_stack: set[Node] = set()

    def main_graph(self) -> Graph:
        check_expansion(self.file.proto)
        graph = self.graph(self.file.proto.graph, _Scope(ChainMap(), read_opsets(self.file.proto)), None)
        fill_in_stacks(graph, self.without_stack)
        return graph

    def graph(self, proto: GraphProto, outer: _Scope, given: Sequence[Facts] | None) -> Graph:
        scope = replace(outer, values=outer.values.new_child(), nodes=[], depth=outer.depth + 1)
        for tensor in proto.initializer:
            scope.values[tensor.name] = self.leaf(tensor.name, tensor)
        inputs = []
        for index, info in enumerate(value for value in proto.input if value.name not in scope.values.maps[0]):
            facts = declared_facts(info.type)
            if given is not None:
                passed = given[index] if index < len(given) else UNKNOWN
                facts = Facts(passed.dtype or facts.dtype, passed.shape, facts.containers or passed.containers)
            inputs.append(Value(info.name, facts._replace(dtype=self.element_type(facts.dtype))))
        scope.values.update({value.name: value for value in inputs})
        self.read_nodes(proto.node, scope)
        graph = Graph(
            inputs, scope.nodes, [self.defined(info.name, scope, "The graph returns") for info in proto.output]
        )
        graph.declared_shapes = [
            [max(d.dim_value, 0) for d in info.type.tensor_type.shape.dim] for info in proto.output
        ]
        graph.source = _graph_source(proto, scope.values.maps[0])
        return graph

    def element_type(self, code: Any) -> Any:
        return TensorProto.FLOAT if self.narrow_float64 and code == TensorProto.DOUBLE else code

    def data(self, tensor: TensorProto) -> Data:
        data = tensor_data(tensor, self.file)
        return narrowed(data) if self.element_type(data.onnx_type) != data.onnx_type else data

    def leaf(self, name: str, tensor: TensorProto) -> Value:
        """The leaf of a stored tensor. There is only one, however often the tensor's function is called."""
        site = self.sites.get(id(tensor))
        if site is None:
            return _stored(name, self.data(tensor), tensor)
        if site not in self.leaves:
            data = self.data(tensor)
            data.bindings = (Binding(site, data.shape),)
            data.name, data.provenance = self.record.describe(name, tensor)
            self.leaves[site] = _stored(name, data, tensor)
        return self.leaves[site]

    def defined(self, name: str, scope: _Scope, reader: object) -> Value:
        value = scope.values.get(name)
        if value is None:
            raise ModelFileError(
                f"{reader} {name!r}, which is undefined: no input, initializer or node gives it. Export it again."
            )
        return value

    def read_nodes(self, protos: Sequence[NodeProto], scope: _Scope) -> None:
        self.expanded += len(protos) if scope.caller else 0
        if scope.depth > MOST_NESTING or self.expanded > MOST_EXPANDED_NODES:
            raise too_large()
        for proto in in_execution_order(protos):
            for name, value in zip(proto.output, self.node(proto, scope)):
                if name and name in scope.values.maps[0]:
                    raise ModelFileError(
                        f"The value {name!r} is defined twice, last by {origin_of(proto)}. Export the model again."
                    )
                scope.values[name] = value

    def node(self, proto: NodeProto, scope: _Scope) -> Sequence[Value | None]:
        attributes = {
            attribute.name: scope.attributes[attribute.ref_attr_name] if attribute.ref_attr_name else attribute
            for attribute in proto.attribute
            if not attribute.ref_attr_name or attribute.ref_attr_name in scope.attributes
        }
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        if self.inlines:  # these are annotations, which ONNX's checker ignores too
            attributes = {name: attribute for name, attribute in attributes.items() if not name.startswith("__")}
        opset = effective_opset(domain, proto.op_type, scope.opsets.get(domain, 1))
        if find(CUSTOM + domain, proto.op_type, opset):
            domain = CUSTOM + domain
        own = self.functions.get((domain, proto.op_type, proto.overload))
        if own is None:
            check_node(proto, attributes, domain, opset)
        if proto.op_type == "Constant" and not domain and len(attributes) == 1 and proto.output:
            leaf = self.constant(proto.output[0], *attributes.popitem())
            if leaf.source and not scope.caller:
                leaf.source = leaf.source._replace(constant=proto)
            return [leaf]
        origin = origin_of(proto)
        inputs = [
            (scope.values[name] if name in scope.values else self.defined(name, scope, f"In the graph, {origin} reads"))
            if name
            else None
            for name in proto.input
        ]
        while inputs and inputs[-1] is None:
            inputs.pop()
        if own is None:
            check_inputs(proto, attributes, inputs, domain, opset)
        module = scope_of(proto) or scope.module
        stack = scope.stack if scope.caller else stack_of(proto)
        body_results = None
        if function := own or standard_body(domain, proto, opset, attributes, inputs):
            # A standard body may hold the node's subgraph, which reads outer values.
            values = ChainMap() if own else scope.values.new_child()
            caller = scope.caller or origin
            call = _Scope(values, scope.opsets, scope.nodes, attributes, caller, module, stack, scope.depth + 1)
            if self.inlines:
                return self.inline(function, proto, inputs, call)
            if own:  # the body is read aside, for the facts of its results
                stand_ins = [value and Value(value.name, value.facts, value.data) for value in inputs]
                body_results = self.inline(function, proto, stand_ins, replace(call, nodes=[]))

        # Only names of the file's own graphs identify a value.
        outputs = [Value("" if scope.caller else name) for name in proto.output]
        plain = {name: self.attribute(name, a) for name, a in attributes.items() if a.type != AttributeProto.GRAPH}
        origins = [origin] if scope.caller is None else [scope.caller._replace(op=f"{origin.op} in {scope.caller.op}")]
        node = Node(proto.op_type, inputs, outputs, plain, domain, opset, origins, module)
        node.stack = stack or ()
        self.without_stack.update([node] if stack is None else [])
        read = {name: (plain.get(name), attribute) for name, attribute in attributes.items()}
        node.source = NodeSource(proto, scope.opsets.get(domain, 1), read)
        for name, attribute in attributes.items():
            if attribute.type == AttributeProto.GRAPH:
                node.subgraphs[name] = self.graph(attribute.g, scope, _body_inputs(node, attribute.g))
        settle_carried_ranks(node)
        if outputs and body_results is None:
            infer(node)
        for value, result in zip(outputs, body_results or ()):
            value.facts = result.facts
        scope.nodes.append(node)
        return outputs

    def inline(
        self, function: FunctionProto, call: NodeProto, inputs: Sequence[Value | None], scope: _Scope
    ) -> list[Value]:
        scope.values.update(zip(function.input, [*inputs, *[None] * len(function.input)]))
        scope.attributes = {default.name: default for default in function.attribute_proto} | dict(scope.attributes)
        imports: Sequence[OperatorSetIdProto] = function.opset_import
        scope.opsets = {**scope.opsets, **{entry.domain.removesuffix("ai.onnx"): entry.version for entry in imports}}
        self.read_nodes(function.node, scope)
        results = []
        for inner, outer in zip(function.output, call.output):
            value = self.defined(inner, scope, f"Function {function.name!r} returns") if outer else Value("")
            if scope.caller == origin_of(call) and not value.name:
                value.name = outer
            results.append(value)
        return results

    def constant(self, name: str, kind: str, attribute: AttributeProto) -> Value:
        if attribute.HasField("t"):
            return self.leaf(name, attribute.t)
        array = np.array(self.attribute(kind, attribute), _CONSTANT_TYPES.get(kind, object))
        return _stored(name, Data.of(array), None)

    def attribute(self, name: str, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, TensorProto):
            return self.data(value)
        if isinstance(value, list):
            return tuple(_text(item) for item in value)
        return self.element_type(value) if name in _TYPE_ATTRIBUTES else _text(value)


def _stored(name: str, data: Data, tensor: TensorProto | None) -> Value:
    leaf = Value(name, data=data)
    leaf.source = LeafSource(data, tensor)
    return leaf


def _graph_source(proto: GraphProto, defined: Mapping[str, Value | None]) -> GraphSource:
    """Record how a graph was written, and give each of its values its declared type."""
    for info in (*proto.value_info, *proto.input):
        if (value := defined.get(info.name)) is not None and value.name == info.name:
            value.declared = info
    listed = [value for info in proto.input if (value := defined.get(info.name))]
    stored = [value for name, value in defined.items() if value and value.source and value.name == name]
    return GraphSource(proto, listed, stored, {leaf for leaf in stored if not leaf.users}, list(proto.output))


def _text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _body_inputs(node: Node, body: GraphProto) -> list[Facts]:
    """What the node passes to its subgraph at the first step. Sizes may change at later ones."""
    passed = [value.facts if value else UNKNOWN for value in node.inputs]

    def less_axes(facts: Facts, count: int) -> Facts:
        rank = None if facts.shape is None or len(facts.shape) < count else len(facts.shape) - count
        return Facts(facts.dtype, unknown_sizes(rank), facts.containers)

    if node.kind == "Loop":
        # The counter and the condition are scalars, unless the body declares them as vectors, as tf2onnx does.
        shapes = [(1,) if declared_facts(info.type).shape else () for info in body.input[:2]]
        return [
            *map(Facts, (TensorProto.INT64, TensorProto.BOOL), shapes),
            *(less_axes(facts, 0) for facts in passed[2:]),
        ]
    batched = int(node.opset < 9)  # Scan then starts with the rows' lengths, and all else has a batch axis
    states = len(passed) - node.attributes.get("num_scan_inputs", 0)
    return [less_axes(facts, batched + (index >= states)) for index, facts in enumerate(passed) if index >= batched]


def read_opsets(model: ModelProto) -> dict[str, int]:
    opsets = {entry.domain.removesuffix("ai.onnx"): entry.version for entry in model.opset_import}
    if not opsets:
        # The opsets come after the graph, so they are the first thing that a cut-off download loses.
        raise ModelFileError(
            "The model names no opset: it is truncated or was built without one. Download or export it again."
        )
    if opsets.get("", 0) > onnx_opset_version():
        newest = f"opset {opsets['']} is newer than {onnx_opset_version()}, the newest that is known here"
        raise UnsupportedError([f"{newest}; upgrade onnx and onnx-mps, or export with an older opset"])
    return {"": onnx_opset_version()} | {domain: min(version, 1 << 30) for domain, version in opsets.items()}


def effective_opset(domain: str, op: str, version: int) -> int:
    """The opset by which a node is read.

    onnxruntime's optimiser writes operators, such as LayerNormalization, under opsets older than they are.
    """
    if domain or find_schema(domain, op, version):
        return version
    return next(
        (later for later in range(version, onnx_opset_version() + 1) if find_schema(domain, op, later)), version
    )
