"""Maps the keys of one format's `state_dict` to a module's own.

Whatever a weight is called, it belongs to the same tensor of the file. So keys are matched by that tensor's site.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onnx_mps.compat.inventory import Inventory, as_stored, fits, rearranged, same_layers, weight_at
from onnx_mps.ir import Binding
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.layers.batch_norms.layer import is_restored
from onnx_mps.nn.layers.batch_norms.loading import first_state
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.ties import SECOND_NAMES

State = dict[str, Any]


class Relowered(NamedTuple):
    """A graph as another format lowered it, beside today's. It says nothing of what a user has done to the module.

    ranks: by path, where `parameters()` visited each weight and layer of that format.
    folded: by site, the shape of a tensor that was held as the exporter had folded it.
    """

    old: Inventory
    today: Inventory
    ranks: dict[str, int]
    folded: dict[int, tuple[int, ...]]


_RELOWERED: WeakKeyDictionary[KeptGraph, dict[int, Relowered]] = WeakKeyDictionary()


class KeyMap:
    """Where each entry of a module's `state_dict` was in another format. `live` is always the module's own state.

    It holds for the module as it is now: peft moves layers, for example. So each load makes its own.

    layers: by a layer's path, the path that the same layer had.
    weights: for each other weight, the stored tensors that it holds, and the weight that held each.
    added: the weights and layers that the other format did not have at all.
    first: the values under which the restored BatchNorms do nothing, as they did in that format.
    folded: by today's path, the shape of a weight that was held as the exporter had folded it.
    ranks: as in `Relowered`.
    """

    def __init__(self, module: nn.Module, relowered: Relowered) -> None:
        old, today, self.ranks, folded = relowered
        self.layers, holders = same_layers(old, today), old.holders()
        self.weights: dict[str, list[tuple[Binding, str, Binding]]] = {}
        others = {path: each for path, each in today.bindings.items() if path.rpartition(".")[0] not in self.layers}
        for path, bindings in others.items():
            if parts := [(binding, *holders[binding.site]) for binding in bindings if binding.site in holders]:
                self.weights[path] = parts
        # A layer that has gained a bias, say, still takes its counters and adapters from the one that held its weight.
        for path in today.layers.keys() - self.layers.keys():
            for _, old_path, _ in self.weights.get(f"{path}.weight", [])[:1]:
                if (owner := old_path.rpartition(".")[0]) in old.layers:
                    self.layers[path] = owner
        for path, holder in module.named_modules():
            for key in (f"{path}.{name}" for name in vars(holder).get(SECOND_NAMES, ())):
                first = next((each for each in today.bindings if weight_at(module, each) is weight_at(module, key)), "")
                if first and (binding := today.bindings[first][0]).site in holders:
                    self.weights[key] = [(binding, *holders[binding.site])]
        self.folded = {path: folded[new.site] for path, ((new, _, _), *_) in self.weights.items() if new.site in folded}
        self.added = others.keys() - self.weights.keys()
        restored = {path: layer for path, layer in module.named_modules() if is_restored(layer)}
        self.added |= restored.keys()
        self.first = {f"{path}.{name}": x for path, each in restored.items() for name, x in first_state(each).items()}

    def old_keys(self, key: str) -> list[str]:
        """The keys that held the values of `key`. Whatever lies inside a layer, such as an adapter, moves with it."""
        if key in self.weights:
            return [old for _, old, _ in self.weights[key]]
        owner = key
        while owner and owner not in self.layers and owner not in self.added:
            owner = owner.rpartition(".")[0]
        return [] if owner in self.added else [self.layers.get(owner, "") + key.removeprefix(owner)]

    def fit(self, live: State, given: State) -> tuple[int, bool]:
        """How many of the given keys are this format's, and whether they are all that it stored."""
        old_keys = {old for key in live for old in self.old_keys(key)}
        keys = with_adapter_names(given, old_keys - live.keys()).keys()
        return len(keys & old_keys), keys >= old_keys

    def upgraded(self, live: State, given: State, modules: set[str]) -> State:
        """The given state with the module's keys. `modules` are the paths that its metadata lists."""
        return self._renamed(live, given)

    def _renamed(self, live: State, given: State, refused: frozenset[str] = frozenset()) -> State:
        """The state under the module's keys.

        What cannot be placed, and what is `refused`, stays as it is, for torch to report.
        """
        sources = {key: self.old_keys(key) for key in live}
        old_keys = {old for olds in sources.values() for old in olds}
        given = with_adapter_names(given, old_keys - live.keys())
        # A key may now name another weight than it did. It has its old meaning if all the others are old, too.
        has_new_keys = any(key in live and key not in old_keys for key in given)
        is_whole = not has_new_keys and old_keys <= given.keys()
        is_old = is_whole or (not has_new_keys and any(key not in live for key in old_keys & given.keys()))
        usable = {key for key in old_keys & given.keys() if is_old or key not in live} - refused

        upgraded, used = {}, set()
        for key, olds in sources.items():
            if olds and usable.issuperset(olds) and (is_old or key not in given):
                upgraded[key] = self._converted(key, live[key], given) if key in self.weights else given[olds[0]]
                used.update(olds)
            elif is_whole and not olds:
                upgraded[key] = torch.full_like(live[key], self.first[key]) if key in self.first else live[key].detach()
        return {key: value for key, value in given.items() if key not in used} | upgraded

    def _converted(self, key: str, current: Tensor, given: State) -> Any:
        (binding, old, old_binding), *others = parts = self.weights[key]
        if not isinstance(given[old], Tensor):
            return given[old]
        if not others and binding == old_binding and current.shape == given[old].shape:
            return given[old]
        if not all(fits(given[old], old_binding) for _, old, old_binding in parts):
            return given[old]  # torch reports its shape
        return rearranged(current, [(new, as_stored(given[old], old_binding)) for new, old, old_binding in parts])


def lowered_once(module: OnnxModule, format: int, lower: Callable[[OnnxModule, int], Relowered]) -> Relowered:
    """What `lower` gives. Lowering takes seconds, so all modules with this graph share the result."""
    known = _RELOWERED.setdefault(module.onnx_source, {})
    if format not in known:
        known[format] = lower(module, format)
    return known[format]


def with_adapter_names(given: State, old_keys: set[str]) -> State:
    """Put the adapter's name back into peft's stored keys.

    peft stores `lora_A.weight` for `lora_A.default.weight`, and completes only the keys whose layer it finds.
    """
    completed = defaultdict(list)
    for key in old_keys:
        completed[re.sub(r"(\.lora_\w+)\.[^.]+", r"\1", key)].append(key)
    return {completed[key][0] if len(completed[key]) == 1 else key: value for key, value in given.items()}


def offset_keys(module: OnnxModule) -> list[str]:
    """The weights that the file stores with one added, such as Gemma's norms."""
    return [path for path, binding in module.onnx_source.bindings if binding.offset]


def holds_sums(keys: list[str], live: State, given: State) -> bool:
    """Whether the given state holds `1 + weight` under these keys, as format 1 did. Only the values tell."""
    pairs = [(given[key], live[key]) for key in keys if shape_of(given.get(key)) == shape_of(live.get(key)) is not None]
    steps = [
        float(theirs.float().mean()) - float(ours.float().mean())
        for theirs, ours in pairs
        if not (theirs.is_meta or ours.is_meta)
    ]
    return bool(steps) and abs(sum(steps) / len(steps) - 1) < 0.25


def shape_of(value: Any) -> Any:
    """The shape of a state's entry, or None if it is no tensor or has no shape yet."""
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None
