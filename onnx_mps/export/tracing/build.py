"""Builds the graph of a user's module: its code as PyTorch exports it, around the nodes of its loaded parts."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from onnx import ModelProto, helper
from torch import nn

from onnx_mps.export.calls import Axis, CallArguments, evaluating, tensors_in
from onnx_mps.export.grafting import converted, tidy
from onnx_mps.export.naming import adopt, stack_to
from onnx_mps.export.pieces import Build, Grafter, GraphPiece, Request
from onnx_mps.export.ports import declare_ports, fixed_axes, part_arguments
from onnx_mps.export.refusal import brief, label, out_of_place, refusal
from onnx_mps.export.shapes import dimensions, infer_as_declared, open_axes_of
from onnx_mps.export.tracing.exporter import DEFAULT_OPSET, HARNESSED, export_run
from onnx_mps.export.tracing.probes import SizeProbe, groups_of, probe, probe_sizes
from onnx_mps.export.tracing.stand_ins import HostCopy, PartCall, Run
from onnx_mps.export.unwrapping import loaded_from, unwrapped
from onnx_mps.ir import Graph, Value, constant
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.editing import replace_uses
from onnx_mps.ir.graph import Model
from onnx_mps.lowering.tree import join
from onnx_mps.torch_internals import pytree


def build_own(request: Request, build: Build) -> GraphPiece:
    assert request.example
    module, slot, path = request.module, request.slot, request.path
    host = HostCopy(module, _halves_to_widen(request))
    with evaluating(module):
        try:
            run = host.run(request.example)
        except Exception as error:
            raise refusal(f"{label(path)} fails on the example inputs: {brief(error)}") from error
        if not run.outputs or any(isinstance(leaf, int | float) for leaf in pytree.tree_leaves(run.result)):
            raise refusal(f"{label(path)} must return tensors, and no Python numbers")
    pieces = [
        build(replace(request, module=each.part, example=each.call, path=join(path, each.path))) for each in run.parts
    ]
    opset = slot.opset if slot else max((piece.model.opsets[""] for piece in pieces), default=DEFAULT_OPSET)
    with evaluating(module):
        traced, open_axes, probes = _explore(host, run, pieces, request)
        model = export_run(host, traced, open_axes, probes, opset, path, hides=slot is not None)
    adopt(model.graph, HARNESSED)
    piece = _join(model, traced, pieces, request)
    if slot is None:
        model.header, model.opsets[""] = _header(opset, [each.model for each in pieces]), opset
    return piece


def _halves_to_widen(request: Request) -> list[torch.dtype]:
    """The half-precision types that the file does not use, and that are saved as float32.

    After `.half()` a module is still saved in its file's types, and so are its new layers.
    """
    parts = [place.kept.lowered for place in filter(None, map(loaded_from, request.module.modules()))]
    of_ports = {port.onnx_type for each in parts for port in (*each.inputs, *each.outputs)}
    in_file = {TORCH_TYPES.get(code or 0) for code in (request.slot.types if request.slot else of_ports)}
    return [dtype for dtype in (torch.float16, torch.bfloat16) if dtype not in in_file]


def _explore(
    host: HostCopy, run: Run, pieces: list[GraphPiece], request: Request
) -> tuple[Run, set[Axis], list[SizeProbe]]:
    """The run to export, the open axes of its inputs, and runs at other sizes to check the export with."""
    limits = [] if request.slot else [_fixed_by_file(*pair) for pair in zip(run.parts, pieces)]
    every = {(position, axis) for position, x in enumerate(run.call.tensors) for axis in range(x.dim())}
    open_axes = set(request.slot.open_axes) if request.slot else every
    probes, fixed = probe_sizes(host, run.call, open_axes, limits)
    open_axes -= fixed

    # An exporter cannot tell an open size of 1 from one that broadcasts.
    traced = run
    for group in groups_of(run.call, [(i, axis) for i, axis in open_axes if run.call.tensors[i].shape[axis] == 1]):
        if any(each.axes == group for each in probes) and (wider := probe(host, traced.call, group, 2)):
            traced = wider.run if len(wider.run.parts) == len(run.parts) else traced
    probes += [SizeProbe(frozenset(), run)] if traced is not run else []

    position = len(run.call.tensors)
    for each, piece in zip(traced.parts, pieces):
        infer_as_declared(piece.model.graph)
        for tensor, value in zip(tensors_in(each.result), piece.model.graph.outputs):
            open_axes |= {(position, axis) for axis in open_axes_of(value, tensor.shape)}
            position += 1
    return traced, open_axes, probes


def _fixed_by_file(each: PartCall, piece: GraphPiece) -> dict[Axis, int]:
    """The axes of a part's call that its file fixes at the example's size."""
    fixed, tensors = fixed_axes(each.part, each.call, piece.model.graph, each.path), each.call.tensors
    return {(position, axis): size for (position, axis), _, size in fixed if tensors[position].shape[axis] == size}


def _join(model: Model, run: Run, pieces: list[GraphPiece], request: Request) -> GraphPiece:
    """Put each part's nodes between the outputs and inputs that stand for its call."""
    graph, count = model.graph, len(run.call.tensors)
    inputs, supplied = graph.inputs[:count], iter(graph.inputs[count:])
    returned = at = len(tensors_in(run.result))
    piece, grafter = GraphPiece(model, mutated=run.mutated), Grafter(model)
    size_names: dict[object, str] = {}
    for each, part in zip(run.parts, pieces):
        path, inner = join(request.path, each.path), part.model.graph
        call = each.call.with_tensors(graph.outputs[at : at + len(each.call.tensors)])
        at += len(each.call.tensors)
        if part.is_tied and call != run.call.with_tensors(inputs):
            raise out_of_place(path)
        if len(inner.outputs) != len(tensors_in(each.result)):
            raise refusal(f"{path!r} returns something other than tensors")
        given, formals = part_arguments(each.part, call, path), part.arguments
        arguments = [_as_value(*pair, path) for pair in zip([*given, *[None] * len(formals)], formals)]
        for value, formal in zip(arguments, formals):
            named = zip((value and value.shape) or (), dimensions(formal.declared))
            size_names |= {size: declared.dim_param for size, declared in named if declared.dim_param}
        results = grafter.graft(graph, part, each.part, stack_to(request.module, each.path), arguments, "/Cast")
        piece.captured |= part.captured
        for result, stand_in in zip(results, supplied):
            replace_uses(stand_in, converted(graph, result, stand_in.dtype, "/Cast"))

    model.graph = Graph([*inputs, *piece.captured], graph.nodes, graph.outputs[:returned])
    for value in graph.outputs:
        value.users.pop(graph, None)
    if not tidy(model.graph):
        raise refusal(f"the export of {label(request.path)} reads a size from a loaded part before that has run")
    if request.slot is None:
        declare_ports(model.graph, _named_arguments(request.module, run.call), run.result, size_names)
    return piece


def _as_value(argument: Any, formal: Value, path: str) -> Value | None:
    if isinstance(argument, Value) or not formal.users:
        return argument if isinstance(argument, Value) else None
    holds_value = any(isinstance(leaf, Value) for leaf in pytree.tree_leaves(argument))
    if argument is None or not formal.dtype or formal.facts.containers or holds_value:
        raise refusal(f"{path!r} must be given a tensor for its input {formal.name!r}")
    return constant(argument, helper.tensor_dtype_to_np_dtype(formal.dtype))


def _named_arguments(module: nn.Module, call: CallArguments) -> dict[str, Any]:
    """The call's arguments, in order, under the names of the parameters of `forward`."""
    parameters = inspect.signature(unwrapped(module, "").forward).parameters.values()
    names = [each.name for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{index}" for index in range(len(names), len(call.args))]
    return dict(zip(names, call.args)) | call.kwargs


def _header(opset: int, parts: Sequence[Model]) -> ModelProto:
    """The header of a new file. It takes the metadata of the loaded models, such as their labels."""
    opsets = [helper.make_opsetid("", opset)]
    versions = [helper.find_min_ir_version_for(opsets), *(part.header.ir_version for part in parts)]
    header = ModelProto(ir_version=max(versions), producer_name="pytorch", opset_import=opsets)
    metadata = {entry.key: entry.value for part in reversed(parts) for entry in part.header.metadata_props}
    helper.set_model_props(header, metadata)
    return header
