"""`load`: a file's way to a module."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import torch
from onnx import GraphProto

from onnx_mps.analysis.placement import Placement
from onnx_mps.analysis.support import require_support
from onnx_mps.errors import InputError, ModelFileError
from onnx_mps.importer.converters import apply_converters
from onnx_mps.importer.files import ModelFile, ModelSource, open_model
from onnx_mps.importer.importer import import_graph
from onnx_mps.importer.preparing import cut, store_densely
from onnx_mps.importer.ties import restore_ties
from onnx_mps.ir import Graph
from onnx_mps.ir.schemas import type_proto
from onnx_mps.lowering.graphs import translate
from onnx_mps.lowering.program import anchors
from onnx_mps.lowering.tree import Tree
from onnx_mps.nn.calling import Port
from onnx_mps.nn.kept import keep_source
from onnx_mps.nn.module import OnnxModule, is_reserved
from onnx_mps.passes.pipeline import run_passes
from onnx_mps.text import printable

_LARGEST_SETTING = 8


def load(
    source: ModelSource,
    *,
    outputs: Sequence[str] | str | None = None,
    trainable: bool = True,
    optimize: bool = True,
    float64: Literal["exact", "narrow"] = "exact",
) -> OnnxModule:
    """Translate an ONNX model into a module, on the CPU and in eval mode.

    source: a path, the file's bytes, or a ModelProto.
    outputs: cut the graph at these values, which become the module's outputs.
    trainable: with False the weights are frozen, which allows more rewrites.
    optimize: with False, no rewrite for speed is made.
    float64: "exact" runs float64 nodes on the host; "narrow" computes them in float32 on the device.
    """
    if float64 not in ("exact", "narrow"):
        raise InputError(f'float64 must be "exact" or "narrow", not {float64!r}.')
    # A surrounding context must not decide where or how the weights are made.
    with (
        torch.inference_mode(False),
        torch.autocast("cpu", enabled=False),
        malformed_as_file_error(),
        _collector_paused(),
    ):
        file, graph = read_graph(source, outputs, narrow_float64=float64 == "narrow")
        apply_converters(graph)
        require_support(graph)
        return build_module(file, graph, trainable=trainable, optimize=optimize)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph's many objects would set off collections, each of which walks them all and frees nothing."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


@contextmanager
def malformed_as_file_error() -> Iterator[None]:
    """A graph can break ONNX's rules in more ways than are worth a check each."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(
            f"The graph is malformed ({type(error).__name__}: {printable(str(error))}). Run onnx.checker.check_model "
            "on it; if that passes, please report this as a fault of onnx-mps."
        ) from error


def read_graph(
    source: ModelSource, outputs: Sequence[str] | str | None = None, narrow_float64: bool = False
) -> tuple[ModelFile, Graph]:
    file = open_model(source)
    store_densely(file)
    restore_ties(file)
    if outputs is not None:
        cut(file.proto.graph, [outputs] if isinstance(outputs, str) else list(outputs))
    graph = import_graph(file, narrow_float64)
    for info, value in zip(file.proto.graph.output, graph.outputs):
        if outputs is not None and not info.HasField("type"):
            # Only the rank: sizes that follow from weights change with a new head.
            info.type.CopyFrom(type_proto(value.facts._replace(shape=value.shape and (None,) * len(value.shape))))  # type: ignore[arg-type]
    return file, graph


def ports_of(proto: GraphProto, graph: Graph) -> tuple[tuple[Port, ...], tuple[Port, ...]]:
    declared = {info.name: info for info in proto.input}
    inputs = tuple(Port.read(declared[value.name], value.facts) for value in graph.inputs)
    return inputs, tuple(Port.read(info, value.facts) for info, value in zip(proto.output, graph.outputs))


def _is_setting(port: Port) -> bool:
    sizes = [n if isinstance(n, int) else math.inf for n in port.shape or ()]
    return port.shape is not None and len(sizes) <= 1 and math.prod(sizes) <= _LARGEST_SETTING and not port.containers


def build_module(file: ModelFile, graph: Graph, *, trainable: bool, optimize: bool) -> OnnxModule:
    run_passes(graph, optimize=optimize, trainable=trainable)
    module = OnnxModule()
    inputs, module.onnx_outputs = ports_of(file.proto.graph, graph)
    tree = Tree(graph, trainable, is_reserved)
    placement = Placement(graph, [value for value, port in zip(graph.inputs, inputs) if _is_setting(port)])
    program, constants = translate(graph, tree, placement)
    for name, child in tree.root.named_children():
        module.add_module(name, child)
    for name, parameter in tree.root.named_parameters(recurse=False):
        module.register_parameter(name, parameter)
    for name, buffer in tree.root.named_buffers(recurse=False):
        module.register_buffer(name, buffer)
    for name, buffer in (anchors() | constants).items():
        module.register_buffer(name, buffer, persistent=False)
    module.onnx_inputs = inputs
    module._onnx_host_weights = tree.host_weights
    module.install(program)
    module.eval()
    for path in tree.in_training:
        module.get_submodule(path).train()
    overwrites = {site: array for value in tree.paths if value.data for site, array in value.data.overwrites.items()}
    module.onnx_source = keep_source(file, tree.bindings, module, overwrites)
    return module
