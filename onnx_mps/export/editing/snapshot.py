"""Compares a loaded model or block with what was loaded: which modules are still the file's, and which are new."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from onnx_mps.export.editing.call_sites import CallSite, call_sites_in
from onnx_mps.export.refusal import ask_for_example, label, refusal
from onnx_mps.export.unwrapping import (
    LoadedFrom,
    is_from_peft,
    is_plain_lora,
    loaded_from,
    own_children,
    own_weights,
    unwrapped,
)
from onnx_mps.importer.converters import CONVERTED
from onnx_mps.lowering import program
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.tree import is_under, join
from onnx_mps.nn.containers import Sequential
from onnx_mps.nn.kept import LoadedLayer, settings_of
from onnx_mps.nn.layers.batch_norms.layer import is_restored, stock_class
from onnx_mps.nn.layers.scaled import ScaledEmbedding
from onnx_mps.nn.ties import SECOND_NAMES

_IDLE_IN_EVAL_MODE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Snapshot:
    """A loaded model or block as it is now, compared with what was loaded.

    Paths are those at load, counted from the whole model.

    code: the program of the call that is being saved, and `sites` the calls within it.
    modules, weights: what the file's nodes can stand for. Wrappers are gone and adapters merged.
    adapters: peft's layers whose adapters cannot be merged, and so become branches.
    in_tree: the modules as the tree holds them, wrappers and all.
    replaced: for the outermost modules that the file's nodes cannot stand for, how they differ from the file.
    lengths: of the lists that have lost or gained members.
    problems: the changes that nothing can express.
    """

    def __init__(
        self, module: nn.Module, loaded_at: LoadedFrom, code: Program | None, sites: list[CallSite], replaces: bool
    ) -> None:
        """Unless `replaces`, every module is taken for the one that was loaded in its place."""
        self.kept, self.loaded_at, self.code, self._replaces = loaded_at.kept, loaded_at, code, replaces
        self.sites = sites + (list(call_sites_in(code)) if code else [])
        self.modules: dict[str, nn.Module] = {}
        self.weights: dict[str, Tensor] = {}
        self.adapters: dict[str, nn.Module] = {}
        self.replaced: dict[str, str] = {}
        self.lengths: dict[str, int] = {}
        self.problems: list[str] = []
        self.in_tree: dict[str, nn.Module] = {}
        self._sites: dict[str, list[CallSite]] = defaultdict(list)
        for site in self.sites:
            self._sites[site.path].append(site)
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        for path in (*self._sites, *self.kept.layers, *(path.rpartition(".")[0] for path in self.kept.shapes)):
            while path:
                path, _, name = path.rpartition(".")
                self._children[path][name] = None
        self._add(module, loaded_at.path)

    def sites_of(self, path: str) -> list[CallSite]:
        return self._sites.get(path, [])

    def members(self, path: str) -> int:
        """How many members the list at `path` was loaded with."""
        return len(self._children[path])

    def replace(self, path: str, reason: str) -> None:
        """Note that the module at `path` is new.

        Where the file has no values at the module's boundary, the chain around it is new as a whole.
        """
        if path == self.loaded_at.path:
            raise (refusal if loaded_from(unwrapped(self.in_tree[path], path)) else ask_for_example)(reason)
        parent, sites = path.rpartition(".")[0], self.sites_of(path)
        is_bounded = all(site.has_own_results and all(site.reads[:1]) for site in sites)
        if not is_bounded and parent != self.loaded_at.path and isinstance(self.modules.get(parent), nn.Sequential):
            return self.replace(parent, reason)
        for table in (self.modules, self.weights, self.adapters, self.replaced, self.lengths):
            for inside in [each for each in table if each == path or is_under(each, path)]:
                del table[inside]
        self.replaced[path] = reason

    def is_replaced(self, path: str) -> bool:
        return any(path == each or is_under(path, each) for each in self.replaced)

    def _add(self, held: nn.Module, path: str) -> None:
        self.in_tree[path] = held
        module = unwrapped(held, path)
        if is_from_peft(module) and is_plain_lora(module) and not self._difference(module.get_base_layer(), path):  # type: ignore[operator]
            self.adapters[path], module = module, module.get_base_layer()  # type: ignore[operator]
        if self._replaces and (reason := self._difference(module, path)):
            return self.replace(path, reason)
        self.modules[path] = module
        for name, weight in own_weights(module).items():
            self.weights[join(path, name)] = weight
            if weight.numel() and join(path, name) not in self.kept.shapes and not self._may_be_added(path, name):
                problem = f"{join(path, name)!r} was added, and the graph never uses it"
                if self._replaces and path in self.kept.layers:  # its own code may, as a norm's does with a new bias
                    return self.replace(path, problem)
                self.problems.append(problem)
        children, loaded = own_children(module), self._children[path]
        if self._replaces and any(site.in_list for name in loaded for site in self.sites_of(join(path, name))):
            children = {str(number): child for number, child in enumerate(children.values())}
            if len(children) != len(loaded):
                self.lengths[path] = len(children)
        else:
            self.problems += [f"{join(path, name)!r} was removed" for name in loaded if name not in children]
        for name, child in children.items():
            inner = join(path, name)
            if inner == CONVERTED or self.is_replaced(path):
                continue
            if name in loaded:
                self._add(child, inner)
            elif path in self.lengths:
                self.in_tree[inner], self.replaced[inner] = child, f"{inner!r} was added"
            elif not _is_placeholder(child):
                self.problems.append(f"{inner!r} was added, and the graph never uses it")

    def _may_be_added(self, path: str, name: str) -> bool:
        if name in vars(self.modules[path]).get(SECOND_NAMES, ()):
            return True
        layer = self.kept.layers.get(path)
        is_float = layer is not None and takes_bias(layer) and f"{path}.weight" in self.kept.shapes
        return (layer is not None and name == "num_batches_tracked") or (is_float and name == "bias")

    def _difference(self, module: nn.Module, path: str) -> str:
        """Why the file's nodes at `path` do not compute what the module does, if they do not."""
        kind = stock_class(type_before_parametrizations(module))
        kind = nn.Embedding if kind is ScaledEmbedding else kind  # its scale is among the settings
        found = f"{label(path)} is a {kind.__module__}.{kind.__name__}"
        if loaded_from(module) not in (None, (self.kept, path)) and (path in self.kept.layers or self.sites_of(path)):
            return f"{label(path)} was loaded elsewhere"
        if (layer := self.kept.layers.get(path)) is not None:
            stays_on = layer.training and module.training
            if layer.kind in ("Identity", "Dropout") and kind in _IDLE_IN_EVAL_MODE and not stays_on:
                return ""
            if not loaded_from(module) and f"{path}.weight_quantized" in self.kept.shapes:
                return f"{found}, but the file has a quantised {layer.kind} there"
            if not loaded_from(module) and (kind is not getattr(nn, layer.kind) or path in self.kept.lowered.programs):
                return (
                    f"{found}, but the file has {'its own' if kind.__name__ == layer.kind else 'a'} {layer.kind} there"
                )
            return next(_changed_settings(module, layer, path), "")
        callees = [site.callee for site in self.sites_of(path) if site.callee]
        if not callees or loaded_from(module):
            return ""
        if kind not in (Sequential, nn.Sequential) or (chain := _chain(callees[0])) is None:
            return f"{found}, but the file has its own nodes there"
        return "" if list(module._modules) == chain else f"{label(path)} has other children than in the file"

    def direct_reads(self) -> Iterator[tuple[str, str]]:
        """The weights that code reads without a layer's call: the path of each, and of the block that reads it."""
        callers = [(self.loaded_at.path, self.code), *((site.path, site.callee) for site in self.sites)]
        for caller, code in callers:
            for node in code.own_nodes() if code else ():
                if program.is_weight(node):
                    yield node.meta[program.PATH], caller


def takes_bias(layer: LoadedLayer) -> bool:
    return layer.kind == "Linear" or layer.kind.startswith("Conv")


def _is_placeholder(module: nn.Module) -> bool:
    """An empty group, which keeps the number of a child that the exporter dropped."""
    return type(module).__module__ == Sequential.__module__ and not any(module.children()) and not own_weights(module)


def _chain(code: Program) -> list[str] | None:
    """The children that a program calls in turn, if that is all that it does."""
    first, *calls, last = code.graph.nodes
    if any(node.op != "call_module" for node in calls):
        return None
    is_chain = all(node.args == (before,) for before, node in zip([first, *calls], [*calls, last]))
    return [str(node.target) for node in calls] if is_chain else None


def _changed_settings(module: nn.Module, layer: LoadedLayer, path: str) -> Iterator[str]:
    settings = settings_of(module)
    for name, expected in layer.settings.items():
        if not _is_same(settings.get(name), expected) and not is_restored(module):
            yield f"{path!r} has {name}={settings.get(name)!r}, but the file has {name}={expected!r}"


def _is_same(setting: Any, expected: Any) -> bool:
    if isinstance(setting, float) and isinstance(expected, float):
        return math.isclose(setting, expected, rel_tol=1e-6)  # the file has float32
    return setting == expected
