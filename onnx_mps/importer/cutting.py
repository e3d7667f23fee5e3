"""Cuts a model at named values, for `load(outputs=...)`. The cut model is what the module keeps and saves."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from difflib import get_close_matches

from onnx import ValueInfoProto

from onnx_mps.analysis.builder import Builder
from onnx_mps.errors import InputError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.rewriting import rewrite_file
from onnx_mps.ir import Graph, Value
from onnx_mps.ir.editing import set_outputs
from onnx_mps.ir.facts import unknown_sizes
from onnx_mps.ir.schemas import type_proto


def cut(file: ModelFile, outputs: Sequence[str], second_names: Mapping[str, str]) -> None:
    """Keep what the named values need, and every input, so that the model is called as before.

    second_names: for an output that is not named after a value, the name of its value.
    """
    if not outputs:
        raise InputError("`outputs` is empty; name at least one value of the graph.")
    model = import_model(file)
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


def _find(name: str, known: Mapping[str, Value], graph: Graph) -> Value:
    if name in known:
        return known[name]
    by_node = [value.name for node in graph.nodes if node.origins[0].name == name for value in node.outputs]
    similar = by_node or get_close_matches(str(name), list(known))
    hint = f" Did you mean one of {similar}?" if similar else ""
    raise InputError(f"The graph has no value named {name!r}.{hint}")


def _port(value: Value) -> ValueInfoProto:
    """Only its rank is declared, since sizes that follow from weights change with a new head."""
    return ValueInfoProto(name=value.name, type=type_proto(value.facts._replace(shape=unknown_sizes(value.rank))))
