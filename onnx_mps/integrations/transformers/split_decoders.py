"""Joins a split decoder into one graph, and parts it again.

optimum writes one file for the first step and another for the later ones, each with its own copy of the weights.
Fine-tuning needs one copy, so the two become the branches of an If, as in optimum's merged files.
"""

from __future__ import annotations

import hashlib
from typing import NamedTuple

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from onnx_mps.errors import ModelFileError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import names_read, subgraphs, walk
from onnx_mps.importer.tensors import embed_data
from onnx_mps.text import unique

SWITCH = "use_cache_branch"


class Interface(NamedTuple):
    """The names of a file's inputs and outputs, in order."""

    inputs: list[str]
    outputs: list[str]

    @classmethod
    def of(cls, graph: GraphProto) -> Interface:
        stored = {tensor.name for tensor in graph.initializer}
        return cls([info.name for info in graph.input if info.name not in stored], [i.name for i in graph.output])


def join(first: ModelFile, later: ModelFile) -> ModelProto:
    """One model that runs `later` if its input `use_cache_branch` is true, and `first` if not. Uses both up."""
    model, other = embed_data(first), embed_data(later).graph  # the joined model has no folder for external data
    graph = model.graph
    declared = {info.name: info for info in (*other.input, *graph.input)}
    inputs = [declared[name] for name in dict.fromkeys(Interface.of(graph).inputs + Interface.of(other).inputs)]
    outputs = {info.name: info for info in (*other.output, *graph.output)}
    order = list(dict.fromkeys(info.name for info in (*graph.output, *other.output)))

    _share_weights(graph, other)
    branches = {"else_branch": _branch(graph, order, outputs), "then_branch": _branch(other, order, outputs)}
    frame = helper.make_graph(
        [helper.make_node("If", [SWITCH], order, name="optimum::if", **branches)],
        graph.name,
        [*inputs, helper.make_tensor_value_info(SWITCH, TensorProto.BOOL, [1])],
        [outputs[name] for name in order],
    )
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
    graph.MergeFrom(frame)
    domains = {opset.domain for opset in model.opset_import}
    model.opset_import.extend(opset for opset in later.proto.opset_import if opset.domain not in domains)
    functions = {(function.domain, function.name) for function in model.functions}
    model.functions.extend(f for f in later.proto.functions if (f.domain, f.name) not in functions)
    return model


def part(joined: ModelProto, interface: Interface, with_past: bool) -> ModelProto:
    """One of the two models that `joined` was made of."""
    model = ModelProto()
    model.CopyFrom(joined)
    graph = model.graph
    switch = next(node for node in joined.graph.node if node.op_type == "If" and node.input[0] == SWITCH)
    branch = helper.get_node_attr_value(switch, "then_branch" if with_past else "else_branch")
    nodes = [node for node in joined.graph.node if node.op_type != "If" or node.input[0] != SWITCH] + list(branch.node)
    nodes += [
        helper.make_node("Identity", [inner.name], [outer])
        for inner, outer in zip(branch.output, switch.output)
        if inner.name != outer
    ]

    needed, kept = set(interface.outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            kept.append(node)
            needed.update(names_read(node))
    declared = {info.name: info for info in (*joined.graph.input, *joined.graph.output)}
    for field in ("node", "input", "output", "initializer", "value_info"):
        graph.ClearField(field)
    graph.node.extend(reversed(kept))
    graph.input.extend(declared[name] for name in interface.inputs)
    graph.output.extend(declared[name] for name in interface.outputs)
    graph.initializer.extend(t for t in (*joined.graph.initializer, *branch.initializer) if t.name in needed)
    return model


def _share_weights(graph: GraphProto, other: GraphProto) -> None:
    """Make `other` read the initializers of `graph`, which gains those that it lacks.

    The exporter numbers matrices differently in each file, so twins are found by their values. Among equal tensors,
    the twin is the one of the same name, or the one that the same node reads.
    """
    equals: dict[bytes, list[str]] = {}
    for tensor in graph.initializer:
        equals.setdefault(_digest(tensor), []).append(tensor.name)
    readers, other_readers = _readers(graph), _readers(other)
    other_results = {name for inner in _graphs(other) for node in inner.node for name in node.output}
    taken = {name for inner in _graphs(graph) for node in inner.node for name in node.output}
    taken |= other_results | {tensor.name for tensor in graph.initializer}

    def fresh(name: str) -> str:
        taken.add(name := unique(name, taken.__contains__))
        return name

    renamed = {tensor.name: fresh(tensor.name) for tensor in graph.initializer if tensor.name in other_results}
    for tensor in other.initializer:
        twins = equals.get(_digest(tensor), [])
        read_alike = (twin for twin in twins if readers.get(twin, set()) & other_readers.get(tensor.name, set()))
        twin = tensor.name if tensor.name in twins else next(read_alike, twins[0] if len(twins) == 1 else None)
        if twin is None:
            twin = fresh(tensor.name)
            graph.initializer.append(tensor)
            graph.initializer[-1].name = twin
        renamed[tensor.name] = twin
    for inner in _graphs(other):
        for node in inner.node:
            node.input[:] = [renamed.get(name, name) for name in node.input]
            node.output[:] = [renamed.get(name, name) for name in node.output]
        for info in (*inner.output, *inner.value_info):
            info.name = renamed.get(info.name, info.name)


def _digest(tensor: TensorProto) -> bytes:
    name, tensor.name = tensor.name, ""
    digest = hashlib.sha256(tensor.SerializeToString()).digest()
    tensor.name = name
    return digest


def _readers(graph: GraphProto) -> dict[str, set[tuple[str, int]]]:
    readers: dict[str, set[tuple[str, int]]] = {}
    for node in graph.node:
        for position, name in enumerate(node.input):
            readers.setdefault(name, set()).add((node.name, position))
    return readers


def _graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(inner for node in walk(graph.node) for inner in subgraphs(node))]


def _branch(graph: GraphProto, order: list[str], outputs: dict[str, ValueInfoProto]) -> GraphProto:
    """One half of the decoder as a branch of the If.

    A later step does not compute the encoder's keys and values again, so it passes on those that it was given.
    """
    own = {info.name: info for info in graph.output}
    sources = {name: name.replace("present", "past_key_values", 1) for name in order if name not in own}
    if "encoder_last_hidden_state" in sources:
        sources["encoder_last_hidden_state"] = "encoder_hidden_states"
    if strays := [name for name, source in sources.items() if name == source]:
        raise ModelFileError(
            f"Only one of the decoder's two files gives {', '.join(map(repr, strays))}, so they do not fit together. "
            "Export them again."
        )
    passed_on = [helper.make_node("Identity", [source], [name]) for name, source in sources.items()]
    results = [own.get(name, outputs[name]) for name in order]
    return helper.make_graph([*graph.node, *passed_on], graph.name, [], results, value_info=graph.value_info)
