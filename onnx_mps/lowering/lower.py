"""`lower`: a graph becomes the plan of a module tree, with the fx code of each block."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from onnx_mps.analysis.placement import Placement
from onnx_mps.analysis.roles import assign_roles
from onnx_mps.importer.converters import restore_converted
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_graph
from onnx_mps.importer.naming import restore_names
from onnx_mps.importer.scopes import ExportedModules, exported_modules
from onnx_mps.ir import Graph, Value
from onnx_mps.lowering.builder import SCRATCH_KEYS
from onnx_mps.lowering.containers import arrange
from onnx_mps.lowering.graphs import translate
from onnx_mps.lowering.options import Options
from onnx_mps.lowering.outline import outline
from onnx_mps.lowering.parameters import restore_parameters
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.scopes import Scopes
from onnx_mps.lowering.tree import Tree
from onnx_mps.passes.genai import is_built_by_genai, restore_decoder
from onnx_mps.passes.pipeline import run_passes
from onnx_mps.sizes.rules import SizeRules


def lower(
    graph: Graph,
    options: Options,
    exported: ExportedModules,
    settings: list[Value],
    passes: Callable[..., SizeRules] = run_passes,
) -> Tree:
    """Rewrite the graph and plan its module tree. The graph's tensors must have their roles.

    settings: the inputs, such as a sample rate, that callers tend to pass from the host.
    """
    if options.format >= 3 and is_built_by_genai(graph):
        restore_decoder(graph)
        exported = replace(exported, called={path for node in graph.walk() for path in node.stack})
    for node in graph.walk() if options.flat else ():
        node.stack = ()
    size_rules = passes(graph, optimize=options.optimize, trainable=options.trainable, format=options.format)
    if options.format >= 3:
        restore_parameters(graph, exported.record, options.trainable)

    tree = Tree(graph, exported.from_pytorch, options.format)
    tree.size_rules = size_rules
    scopes = Scopes(graph, tree, exported)
    placement = Placement(graph, settings)
    flat = translate(graph, tree, placement, scopes, exported.size_names)
    has_scopes = any(node.stack for node in graph.walk())
    callees = outline(flat, tree, replace(exported, classes=scopes.classes)) if has_scopes else {"": flat}
    for path, callee in callees.items():
        if isinstance(callee, Program):
            tree.add(path).program = callee
        else:
            tree.add(path).layer = callee
    arrange(tree, set(map(scopes.path, exported.called)), scopes.classes)

    # They would keep the graph alive, and through it the file.
    for step in tree.root.program.nodes() if tree.root.program else ():
        for key in SCRATCH_KEYS:
            step.meta.pop(key, None)
    return tree


def plan_tree(file: ModelFile, options: Options, converted: dict[str, list[int | None]]) -> Tree:
    """The tree that a file gets with its default roles, for an option of `load` that names a module or a weight."""
    graph = import_graph(file, options.float64 == "narrow")
    restore_converted(graph, converted)
    assign_roles(graph)
    restore_names(graph, file.proto)
    return lower(graph, options, exported_modules(file.proto), [])
