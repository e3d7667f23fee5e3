"""Reconciles example inputs with the sizes that a file declares, which a module does not insist on."""

from __future__ import annotations

from collections import defaultdict

from torch import nn

from onnx_mps.export.calls import Axis, Call, evaluating
from onnx_mps.export.pieces import Request
from onnx_mps.export.ports import fixed_axes
from onnx_mps.export.shapes import fix_size, fixed_sizes
from onnx_mps.export.snapshot import Snapshot
from onnx_mps.ir import Graph, Value


def at_declared_sizes(part: nn.Module, example: Call, graph: Graph, path: str) -> Call:
    """The example at the sizes that the graph fixes. If the module no longer takes one, the graph's is changed."""
    others: dict[tuple[int, int, int], list[tuple[Axis, Value]]] = defaultdict(list)
    for (position, axis), formal, declared in fixed_axes(part, example, graph, path):
        if (size := example.tensors[position].shape[axis]) != declared:
            others[axis, size, declared].append(((position, axis), formal))
    # Height and width may only be able to change together, so all are tried at once first.
    for keys in [list(others), *([key] for key in others)] if others else []:
        resized = example
        for key in (key for key in keys if key in others):
            resized = resized.resized([axis for axis, _ in others[key]], key[2])
        if resized is not example and _runs(part, resized):
            example = resized
            others = {key: places for key, places in others.items() if key not in keys}
    for (axis, size, _), places in others.items():
        for _, formal in places:
            fix_size(formal, axis, size)
    return example


def _runs(part: nn.Module, call: Call) -> bool:
    try:
        with evaluating(part):
            call.run(part)
    except Exception:  # a user's layer may refuse a size with any error
        return False
    return True


def wants_open_batch(request: Request, snapshot: Snapshot, graph: Graph) -> bool:
    """Whether a part that was exported for one batch size is given others by what is being saved around it."""
    if slot := request.slot:
        is_fixed = any(0 in fixed_sizes(value) for value in graph.inputs[:1])
        return is_fixed and slot.kept is not snapshot.kept and (0, 0) in slot.open_axes
    if not (request.path and request.example):
        return False
    tensors = request.example.tensors
    fixed = fixed_axes(snapshot.modules[snapshot.loaded_at.path], request.example, graph, request.path)
    return any(axis == 0 and tensors[position].shape[0] != size for (position, axis), _, size in fixed)
