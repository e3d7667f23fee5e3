"""Finds the changes to a module, other than to its weights, that its file would not have."""

from __future__ import annotations

import math
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from onnx_mps.export.heads import takes_bias
from onnx_mps.export.refusal import label, refuse_any
from onnx_mps.export.snapshot import WEIGHT_HOOKS, Snapshot, is_compiled
from onnx_mps.lowering.program import PATH, is_weight
from onnx_mps.nn.kept import Layer, settings_of
from onnx_mps.nn.layers import quantized


def refuse_changed_behaviour(snapshot: Snapshot) -> None:
    checks = (_changed_code, _changed_layers, _additions, _bypassed_adapters)
    refuse_any(problem for check in checks for problem in check(snapshot))


def _changed_code(snapshot: Snapshot) -> Iterator[str]:
    if snapshot.root.onnx_graph_edited:
        yield "the fx graph was edited"
    for path, module in (*snapshot.wrappers, *snapshot.modules.items()):
        if is_compiled(module):  # it shows the hooks of the module inside
            continue
        if "forward" in vars(module):
            yield f"the forward method of {label(path)} was replaced"
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(isinstance(hook, WEIGHT_HOOKS) for hook in hooks):
            yield f"{label(path)} has a forward hook, which may change its result: remove the hook before saving"


def _changed_layers(snapshot: Snapshot) -> Iterator[str]:
    for path, loaded in snapshot.source.layers.items():
        layer = snapshot.modules.get(path)
        if layer is None:
            yield f"layer {path!r} was removed"
        elif not _is_idle_dropout(loaded, layer):
            yield from _changed_layer(path, loaded, layer)


def _is_idle_dropout(loaded: Layer, layer: nn.Module) -> bool:
    stays_on = loaded.training and layer.training
    return loaded.kind == "Dropout" and type(layer) in (nn.Dropout, nn.Identity) and not stays_on


def _changed_layer(path: str, loaded: Layer, layer: nn.Module) -> Iterator[str]:
    kind = type_before_parametrizations(layer)
    if kind is not getattr(nn, loaded.kind, None) and kind is not getattr(quantized, loaded.kind, None):
        hint = "; to cut off a head, use load(path, outputs=[...])" if kind is nn.Identity else ""
        yield f"{path!r} is a {kind.__module__}.{kind.__name__}, but the file has a {loaded.kind} there{hint}"
        return
    settings = settings_of(layer)
    for name, expected in loaded.settings.items():
        if not _is_same(settings.get(name), expected):
            yield f"{path!r} has {name}={settings.get(name)!r}, but the file has {name}={expected!r}"


def _is_same(setting: Any, expected: Any) -> bool:
    if isinstance(setting, float) and isinstance(expected, float):
        return math.isclose(setting, expected, rel_tol=1e-6)  # the file has float32
    return setting == expected


def _additions(snapshot: Snapshot) -> Iterator[str]:
    source = snapshot.source
    known = {""}
    for path in (*source.shapes, *source.layers, *source.lowered.programs):
        while path not in known:
            known.add(path)
            path = path.rpartition(".")[0]
    for path in (*snapshot.modules, *snapshot.weights):
        owner, _, name = path.rpartition(".")
        if path in known or owner not in known:
            continue
        if (loaded := source.layers.get(owner)) is not None:
            replaced = type_before_parametrizations(snapshot.modules[owner]) is not getattr(nn, loaded.kind)
            if replaced or name == "num_batches_tracked" or (name == "bias" and takes_bias(loaded)):
                continue
        yield f"{path!r} was added, and the graph never uses it"


def _bypassed_adapters(snapshot: Snapshot) -> Iterator[str]:
    """Where the graph reads a layer's weight directly as well, that reader does not see the adapter."""
    program, wrapped = snapshot.root.onnx_program, dict(snapshot.wrappers)
    for path in {node.meta[PATH] for node in program.nodes() if is_weight(node)}:
        if path in snapshot.weights and path.rpartition(".")[0] in wrapped.keys() & snapshot.source.layers.keys():
            weight = snapshot.weights[path].cpu()
            if not torch.equal(attrgetter(path)(snapshot.root).cpu().to(weight.dtype), weight):
                yield f"{path!r} has an adapter, but the graph also reads it without; merge the adapter first"
