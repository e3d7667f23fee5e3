"""Cuts a model at named values or modules, for `load(outputs=...)`. The module keeps and saves the cut model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from onnx import ValueInfoProto

from onnx_mps.analysis.builder import Builder
from onnx_mps.errors import InputError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.writer import rewrite_file
from onnx_mps.ir import Graph, Value
from onnx_mps.ir.editing import set_outputs
from onnx_mps.ir.facts import unknown_sizes
from onnx_mps.ir.schemas import type_proto
from onnx_mps.lowering import program
from onnx_mps.lowering.lower import plan_tree
from onnx_mps.lowering.options import Options


def cut(file: ModelFile, outputs: Sequence[str], options: Options) -> None:
    """Keep what the named values and modules need, and every input, so that the model is called as before."""
    if not outputs:
        raise InputError("`outputs` is empty; name at least one value of the graph.")
    second_names, model = _module_results(file, outputs, options), import_model(file)
    graph, source = model.graph, model.graph.source
    assert source
    named = (*graph.inputs, *source.stored, *(value for node in graph.nodes for value in node.outputs))
    known = {value.name: value for value in named if value.name}
    for name, first in second_names.items():
        known[name] = Builder(graph.nodes).add_named("", "Identity", known[first])
        known[name].name = name
    values = [_find(name, known, graph) for name in outputs]
    declared = {port.name: port for port in source.outputs}
    source.outputs, source.unread = [declared.get(value.name) or _port(value) for value in values], set()
    set_outputs(graph, values)
    for value in (value for value in values if value.producer):
        value.declared = None
    rewrite_file(file, model)


def _module_results(file: ModelFile, names: Sequence[str], options: Options) -> dict[str, str]:
    """For each module among `names`, the name of its first result in the file. A value's own name goes first."""
    proto = file.proto.graph
    values = {value.name for value in (*proto.input, *proto.initializer)}
    values.update(name for node in proto.node for name in node.output)
    if values.issuperset(names):
        return {}
    tree = plan_tree(file, replace(options, trainable=True), {})
    assert tree.root.program
    nodes = tree.root.program.nodes()
    calls = [node.meta for node in nodes if node.op == "call_module" and node.target != program.OWN_LAYER]
    found = {}
    for name in dict.fromkeys(names):
        if name in values or not isinstance(name, str) or not name or tree.find(name) is None:
            continue
        results = [meta[program.GIVES][0] for meta in calls if meta[program.PATH] == name]
        if len(results) > 1:
            raise InputError(f"The module {name!r} is called {len(results)} times. Name one of its results: {results}.")
        if not values.intersection(results):
            raise InputError(f"The file has no value that is the result of {name!r}. Name a module inside it.")
        found[name] = results[0]
    return found


def _find(name: str, known: Mapping[str, Value], graph: Graph) -> Value:
    if name in known:
        return known[name]
    by_node = [value.name for node in graph.nodes if node.origins[0].name == name for value in node.outputs]
    similar = by_node or get_close_matches(str(name), list(known))
    hint = f" Did you mean one of {similar}?" if similar else ""
    raise InputError(f"The graph has no value named {name!r}.{hint}")


def _port(value: Value) -> ValueInfoProto:
    """The declaration of a new output.

    It has only a rank, since sizes that follow from weights change with a new head.
    """
    return ValueInfoProto(name=value.name, type=type_proto(value.facts._replace(shape=unknown_sizes(value.rank))))
