"""`load`, which turns an ONNX file into a module."""

from __future__ import annotations

import gc
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from torch import nn

from onnx_mps.analysis.roles import assign_roles
from onnx_mps.analysis.support import require_support
from onnx_mps.errors import InputError
from onnx_mps.importer.batch_norms import restore_batch_norms, restored_sites
from onnx_mps.importer.converters import apply_converters
from onnx_mps.importer.defaults import keep_defaults_open
from onnx_mps.importer.files import ModelFile, ModelSource, open_model
from onnx_mps.importer.importer import import_graph
from onnx_mps.importer.naming import restore_names
from onnx_mps.importer.tensors import store_densely
from onnx_mps.importer.ties import restore_ties
from onnx_mps.importer.unfolding import unfold_parameters
from onnx_mps.ir import Graph
from onnx_mps.lowering.cutting import cut
from onnx_mps.lowering.lower import plan_tree
from onnx_mps.lowering.options import Options
from onnx_mps.lowering.overrides import RoleName, make_buffers, override_roles
from onnx_mps.nn.building import build_tree
from onnx_mps.nn.kept import KeptGraph, roles_of, weights_consulted
from onnx_mps.nn.layers.batch_norms.loading import mark_restored
from onnx_mps.nn.layers.quantized_training import warn_when_training_starts
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.ties import add_second_names, refuse_to_train_apart, tie_copies
from onnx_mps.passes import genai
from onnx_mps.passes.quantized.dequantize import dequantize_file


def load(
    source: ModelSource,
    *,
    outputs: Sequence[str] | str | None = None,
    trainable: bool = True,
    optimize: bool = True,
    float64: Literal["exact", "narrow"] = "exact",
    dequantize: bool = False,
    split_projections: bool = True,
    roles: Mapping[str, RoleName] | None = None,
    batch_norms: bool | None = None,
    dynamic_axes: Mapping[str, Iterable[int]] | None = None,
) -> OnnxModule:
    """Translate an ONNX model into a module, on the CPU and in eval mode.

    source: a path, the file's bytes, or a ModelProto.
    outputs: cut the graph at these values or modules, which give the module's outputs.
    trainable: with False the weights are frozen and the model becomes one function, which allows more rewrites.
    optimize: with False, no rewrite for speed is made.
    float64: "exact" runs float64 nodes on the host; "narrow" computes them in float32 on the device.
    dequantize: give the float model of a quantised file, with stock layers and no rounding of activations.
    split_projections: with False, the `qkv_proj` of an onnxruntime-genai file stays one layer, as in Phi-3.
    roles: by name or pattern, the stored tensors that are to be a "parameter", a "buffer" or a "constant".
    batch_norms: a trainable module gets back the BatchNorms that the file shows to have been folded away. With True
        it also gets them where the file does not show it, as in Ultralytics' and Paddle's; with False it gets none.
    dynamic_axes: by input, the axes that you vouch for: no constant of the graph came from their exported sizes.
    """
    if float64 not in ("exact", "narrow"):
        raise InputError(f'float64 must be "exact" or "narrow", not {float64!r}.')
    if batch_norms and not trainable:
        raise InputError("batch_norms=True is for training, so it cannot be combined with trainable=False.")
    options = Options(
        trainable,
        optimize,
        float64,
        dequantize,
        split_projections=split_projections,
        batch_norms=batch_norms,
        dynamic_axes=tuple((name, axis) for name, axes in (dynamic_axes or {}).items() for axis in axes),
    )
    # A surrounding context must not decide where or how the weights are made.
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False), _collector_paused():
        return build_module(*read_graph(source, outputs, options, roles or ()), options, roles)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause Python's cycle collector. A graph is many objects that stay, and searching them takes a third of a load."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def read_graph(
    source: ModelSource, outputs: Sequence[str] | str | None, options: Options, named: Collection[str] = ()
) -> tuple[ModelFile, Graph]:
    """Open a file, undo what its exporter did to the weights and layers, and import its graph.

    named: the names and patterns of the tensors whose roles the user has chosen.
    """
    file = open_model(source)
    store_densely(file)
    if options.trainable and options.split_projections:
        genai.split_projections(file)
    if options.dequantize:
        dequantize_file(file)
    restore_ties(file)
    if options.trainable:
        unfold_parameters(file, named)
    if options.trainable and options.batch_norms is not False:
        restore_batch_norms(file, everywhere=bool(options.batch_norms))
    if outputs is not None:
        cut(file, [outputs] if isinstance(outputs, str) else list(outputs), options)
    return file, import_graph(file, options.float64 == "narrow")


def build_module(
    file: ModelFile, graph: Graph, options: Options, roles: Mapping[str, RoleName] | None = None
) -> OnnxModule:
    """Decide the tensors' roles and names, lower the graph, and build the tree of modules with its weights."""
    converted = apply_converters(graph)
    require_support(graph)
    assign_roles(graph)
    defaults = keep_defaults_open(graph, file.proto)
    overridden = override_roles(graph, roles, plan_tree(file, options, converted).bindings) if roles else {}
    restore_names(graph, file.proto)
    kept = KeptGraph(options, roles_of(graph), converted)
    with weights_consulted(graph) as consulted:
        tree = kept.lower(file, graph)
    module = build_tree(tree, kept)
    kept.keep(file, tree, module, consulted | defaults)  # importing reads what it takes for a constant
    tie_copies(module, kept, file.proto)
    add_second_names(module, tree)
    make_buffers(module, [path for path, binding in kept.bindings if overridden.get(binding.site)])
    if options.trainable:
        _prepare_for_training(module, file)
        refuse_to_train_apart(module, kept, file.proto, set(overridden))
    return module


def _prepare_for_training(module: OnnxModule, file: ModelFile) -> None:
    """Make the settings that matter only once the module trains."""
    kept = module.onnx_source
    if any(weight.dtype == torch.float16 for weight in module.parameters()):
        # Adam's epsilon is zero in float16, so its first step would give NaN.
        module._apply(lambda tensor: tensor.float() if tensor.dtype == torch.float16 else tensor)
    for table in (layer for layer in module.modules() if type(layer) is nn.Embedding):
        # Training leaves no row at zero, except the one that gets no gradient.
        rows = (torch.linalg.vector_norm(table.weight.detach(), dim=1) == 0).nonzero()
        if len(rows) == 1 and len(table.weight) > 2:
            table.padding_idx = int(rows)
    warn_when_training_starts(module)
    paths: dict[int | None, str] = {binding.site: path for path, binding in kept.bindings}
    biases = {paths.get(mean, ""): paths.get(bias, "") for mean, bias in restored_sites(file.proto).items()}
    layers = {mean.rpartition(".")[0]: bias for mean, bias in biases.items()}
    mark_restored(module, {path: bias for path, bias in layers.items() if path in kept.layers})
