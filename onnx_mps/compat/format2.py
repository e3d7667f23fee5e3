"""Opens `state_dict`s and pickled modules of formats 2 and 3.

A pickle keeps the tree and the names that it was stored with: its graph is lowered with that `Options.format`.
The keys of a `state_dict` are found by lowering the module's graph in the same way.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnx_mps.compat.edits import remove_restored_nodes, share_copies
from onnx_mps.compat.format1.roles import reads_of, role_of
from onnx_mps.compat.inventory import Inventory, file_of_module, grouped, layer_origins
from onnx_mps.compat.keys import KeyMap, Relowered, lowered_once
from onnx_mps.importer.ties import FRESH
from onnx_mps.ir import Graph
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.names import is_folded_result
from onnx_mps.lowering.tree import join
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.module import OnnxModule


def upgrade_kept_graph(kept: KeptGraph, state: dict[str, Any]) -> None:
    """Edit the pickled state of a kept graph, before `kept` takes it."""
    state["options"]["format"] = 2
    if state["options"].pop("format1_layers", False):
        from onnx_mps.compat.format1.replay import Format1Graph

        state["options"]["format"], kept.__class__ = 1, Format1Graph


class EarlierKeys(KeyMap):
    """The key map for format 2 or 3."""

    def __init__(self, module: OnnxModule, format: int) -> None:
        relowered = lowered_once(module, format, _lower_as)
        super().__init__(module, relowered)
        old, today = relowered.old, relowered.today
        # A layer that is new, such as a restored BatchNorm, keeps what it has.
        filled = {path.rpartition(".")[0] for path in self.weights}
        self.added |= today.layers.keys() - self.layers.keys() - filled - old.layers.keys()
        if format == 3:  # it had all of today's layers, and the second names of weights
            self.added, self.weights = set(), {path: x for path, x in self.weights.items() if path in today.bindings}


def _lower_as(module: OnnxModule, format: int) -> Relowered:
    kept, file = module.onnx_source, file_of_module(module)
    then = replace(kept, options=replace(kept.options, format=format))
    today = Inventory.of(kept)
    if format == 2:
        share_copies(file, today, FRESH)
        remove_restored_nodes(file)
    graph = then.graph(file)
    if format == 2:
        _fix_folded_results(graph)
    tree = then.lower(file, graph)
    layers = {path: entry.layer.kind.__name__ for path, entry in tree.root.walk() if entry.layer}
    old = Inventory(grouped(tree.bindings), layers, layer_origins(then))
    order = (key for path, entry in tree.root.walk() for key in (path, *(join(path, x) for x in entry.weights)))
    return Relowered(old, today, {key: rank for rank, key in enumerate(order)}, {})


def _fix_folded_results(graph: Graph) -> None:
    """Format 2 took what a simplifier had folded into a Constant node for a constant, unless a layer read it."""
    for leaf in graph.leaves():
        data = leaf.data
        if data and not leaf.is_constant and data.provenance is Provenance.LITERAL and is_folded_result(leaf.name):
            data.role = role_of(data, list(reads_of(leaf)))
