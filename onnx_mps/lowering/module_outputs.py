"""Lets `load(outputs=...)` name a module of the original, such as `layer4`, in place of a value."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_mps.analysis.roles import assign_roles
from onnx_mps.errors import InputError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_graph
from onnx_mps.importer.naming import restore_names
from onnx_mps.importer.scopes import exported_modules
from onnx_mps.lowering import program
from onnx_mps.lowering.lower import lower
from onnx_mps.lowering.options import Options


def module_results(file: ModelFile, names: Sequence[str], options: Options) -> dict[str, str]:
    """For each module among `names`, the name of its first result in the file. A value's own name goes first."""
    proto = file.proto.graph
    values = {value.name for value in (*proto.input, *proto.initializer)}
    values.update(name for node in proto.node for name in node.output)
    if values.issuperset(names):
        return {}
    graph = import_graph(file, options.float64 == "narrow")
    assign_roles(graph)
    restore_names(graph, file.proto)
    tree = lower(graph, options, exported_modules(file.proto), [])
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
