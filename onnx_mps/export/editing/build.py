"""Builds the graph of a loaded model or block: the kept graph, edited to compute what the module does now."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from onnx_mps.export.editing.batches import open_batch, wants_open_batch
from onnx_mps.export.editing.branches import add_branches
from onnx_mps.export.editing.call_sites import Boundaries, CallSite, call_sites_in
from onnx_mps.export.editing.heads import Heads
from onnx_mps.export.editing.resizing import follow_channels, follow_views, mismatched_channels
from onnx_mps.export.editing.restored import fold_restored_layers
from onnx_mps.export.editing.snapshot import Snapshot
from onnx_mps.export.editing.splicing import Splicer, check_layers_in_place
from onnx_mps.export.editing.weights import Weights
from onnx_mps.export.grafting import extract, tidy
from onnx_mps.export.naming import lift
from onnx_mps.export.pieces import Build, GraphPiece, Request
from onnx_mps.export.ports import declare_block_inputs, name_block_ports
from onnx_mps.export.refusal import label, out_of_place, refusal, refuse_any
from onnx_mps.export.shapes import conflict_in, declare_again, downstream, infer_as_declared, infer_node, shapes_in
from onnx_mps.export.unwrapping import LoadedFrom
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.writer import write
from onnx_mps.ir import Graph, Value
from onnx_mps.ir.editing import sort_nodes
from onnx_mps.ir.graph import Model
from onnx_mps.lowering.tree import is_under
from onnx_mps.nn.code import fetch
from onnx_mps.sizes.widths import find_width_ties, rewrite_widths
from onnx_mps.torch_internals import version_of


def build_loaded(request: Request, loaded_at: LoadedFrom, build: Build) -> GraphPiece:
    site = _own_site(request, loaded_at)
    code = site.callee if site else loaded_at.kept.lowered.programs[""]
    snapshot = Snapshot(request.module, loaded_at, code, [site] if site else [], request.replaces)
    if request.replaces:
        refuse_any([*snapshot.problems, *_bypassed_modules(snapshot)])
    piece = _unedited(request, loaded_at, site)
    if piece.is_tied and not (request.slot and request.slot.suits(loaded_at)):
        raise out_of_place(request.path or loaded_at.path)
    if not request.dynamic_batch and wants_open_batch(request, snapshot, piece.model.graph):
        request = replace(request, dynamic_batch=True)
        piece = _unedited(request, loaded_at, site)

    structure = _structure(piece.model.graph)
    weights = _edit(piece.model, snapshot, request, build)
    is_in_doubt = request.dynamic_batch or any(map(_has_overwritten_constant, snapshot.modules.values()))
    piece.is_edited = is_in_doubt or _structure(piece.model.graph) != structure
    refuse_any(weights.missing(piece.model.graph))
    if request.replaces:  # a check of parity compares every layer's result
        fold_restored_layers(piece.model.graph, weights)
    if site:
        lift(piece.model.graph, loaded_at.path)
    if site and not request.path:
        name_block_ports(piece.model.graph)
    return piece


def _structure(graph: Graph) -> list[object]:
    """A graph's nodes and the shapes of its tensors, which is all that can make it invalid."""
    nodes = [(node, node.op, list(node.inputs), dict(node.attributes)) for node in graph.walk()]
    return [nodes, [(leaf.dtype, leaf.shape) for leaf in graph.leaves()]]


def _has_overwritten_constant(module: nn.Module) -> bool:
    constants = (module._buffers.get(name) for name in module._non_persistent_buffers_set)
    return any(constant is not None and version_of(constant) for constant in constants)


def _unedited(request: Request, loaded_at: LoadedFrom, site: CallSite | None) -> GraphPiece:
    """The file's graph, or for a block, the part of it between the block's arguments and results."""
    model = import_model(loaded_at.kept.file(), inline=bool(request.dynamic_batch or request.path or site))
    if request.dynamic_batch:
        open_batch(model, loaded_at.kept)
    if site is None:
        return GraphPiece(model)
    size_names = infer_as_declared(model.graph)
    if (boundary := Boundaries(model.graph).find(site)) is None:
        raise refusal(f"the file has no value for what {label(request.path)} returns, so it cannot be cut out")
    model.graph, others = extract(boundary.graph, boundary.arguments, boundary.results)
    declare_block_inputs(model.graph, size_names)
    captured = {formal: formal.name for formal in model.graph.inputs[len(boundary.arguments) :]}
    return GraphPiece(model, captured, is_tied=bool(others) or None in boundary.arguments)


def _own_site(request: Request, loaded_at: LoadedFrom) -> CallSite | None:
    """The call whose nodes stand for a block: the one at which it is being saved, or else its first."""
    if request.slot and loaded_at == (request.slot.kept, request.slot.site.path):
        return request.slot.site
    return next(
        (site for site in call_sites_in(loaded_at.kept.lowered.programs[""]) if site.path == loaded_at.path), None
    )


def _bypassed_modules(snapshot: Snapshot) -> Iterator[str]:
    """The changes to a layer that a direct reader of its weight would miss.

    Where the graph also reads a layer's weight directly, that reader misses what was put around the layer.
    """
    for path, reader in dict.fromkeys(snapshot.direct_reads()):
        owner = path.rpartition(".")[0]
        if snapshot.is_replaced(reader) or not is_under(path, snapshot.loaded_at.path):
            continue
        if snapshot.is_replaced(owner):
            yield f"the graph also reads {path!r} directly, so the module that holds it cannot be replaced"
        elif path in snapshot.weights and snapshot.in_tree[owner] is not snapshot.modules[owner]:
            weight, read = snapshot.weights[path].cpu(), fetch(snapshot.in_tree[owner], (path.rpartition(".")[2],))
            if not torch.equal(read.cpu().to(weight.dtype), weight):
                yield f"{path!r} has an adapter, but the graph also reads it without; merge the adapter first"


def _edit(model: Model, snapshot: Snapshot, request: Request, build: Build) -> Weights:
    graph, boundaries = model.graph, Boundaries(model.graph)
    if request.replaces:
        check_layers_in_place(snapshot, boundaries)
    heads = Heads(model, snapshot, boundaries)
    for path, reason in list(heads.misfits()):
        if not request.replaces or path not in snapshot.kept.layers:
            raise refusal(reason)
        if not snapshot.is_replaced(path):
            snapshot.replace(path, reason)
    weights = Weights(model, snapshot)
    resized = [path for path, _, _ in weights.bound if weights.tensors[path].shape != snapshot.kept.shapes[path]]
    open_shapes = shapes_in(graph)
    if changes_sizes := bool(resized or snapshot.replaced or snapshot.lengths):
        infer_as_declared(graph)
    before, width_ties = shapes_in(graph), find_width_ties(graph) if changes_sizes else {}

    changed = _put_weights(weights, heads, boundaries, resized)
    if request.path or snapshot.loaded_at.path:
        weights.name_by_paths()
    add_branches(snapshot.adapters, snapshot.sites, boundaries)
    refuse_any(heads.stop_training())
    if resized:
        sort_nodes(graph)
        follow_channels(graph, changed, open_shapes)
    splicer = Splicer(request, model, snapshot, boundaries, build)
    changed += splicer.run()
    affected, problems = downstream(graph, changed), list[str]()
    if changed:
        infer_as_declared(graph)
        rewrite_widths(graph, width_ties, infer_node)
        problems += follow_views(graph, snapshot, affected, before)
    if (changes_sizes or any(node.source is None for node in graph.walk())) and not tidy(graph):
        problems.append("a new module reads a size from a value that is computed after it")
    if changed:
        declare_again(graph, affected, splicer.ranks)
        # An example that ran has shown that the channels fit.
        problems += ([] if splicer.ranks else mismatched_channels(graph, affected)) or _conflicts(model)
    names = ", ".join(map(repr, [*resized, *snapshot.replaced, *snapshot.lengths]))
    refuse_any(f"the new size of {names} does not fit the graph: {problem}" for problem in problems[:1])
    return weights


def _put_weights(weights: Weights, heads: Heads, boundaries: Boundaries, resized: list[str]) -> list[Value]:
    """Give the graph the module's weights. Gives the leaves that changed their size."""
    weights.untie(boundaries)
    changed = []
    for path, leaf, binding in weights.bound:
        if path in resized:
            binding = heads.resize(path, leaf, binding, tuple(weights.tensors[path].shape))
            changed.append(leaf)
        weights.assign(path, leaf, binding)
    heads.add_biases(weights)
    return changed


def _conflicts(model: Model) -> list[str]:
    """What onnx's own inference finds wrong, unless the file was so before."""
    conflict = conflict_in(write(model).proto) if model.graph.source else ""
    return [conflict] if conflict and not conflict_in(model.header) else []
