"""Rewrites a `state_dict` of format 1 with today's keys, just before torch loads it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from onnx_mps.importer.unfolding import INDEX, TABLE
from onnx_mps.ir import Binding
from onnx_mps.ir.names import FOLDED
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.storage.format1.layout import Layout, as_stored, file_of, fits, rearranged, same_layers
from onnx_mps.nn.storage.format1.names import layout_of
from onnx_mps.nn.storage.format1.replay import fold_again, replayed, share_copies
from onnx_mps.nn.ties import SECOND_NAMES

State = dict[str, Any]


@dataclass
class _KeyMap:
    """layers: by today's path, the path that the same layer had.

    weights: for each other weight of today, the stored tensors that it holds, and the weight that held each.
    added: the weights that format 1 did not have at all.
    folded: by today's path, the shape of a weight that format 1 held as the exporter had folded it.
    """

    layers: dict[str, str]
    weights: dict[str, list[tuple[Binding, str, Binding]]]
    added: set[str]
    folded: dict[str, tuple[int, ...]]

    def old_keys(self, key: str) -> list[str]:
        """Whatever lies inside a layer, such as an adapter or a new head's children, moves with it."""
        if key in self.weights:
            return [old for _, old, _ in self.weights[key]]
        owner = key
        while owner and owner not in self.layers:
            owner = owner.rpartition(".")[0]
        return [] if key in self.added else [self.layers.get(owner, "") + key.removeprefix(owner)]


_KEY_MAPS: WeakKeyDictionary[KeptGraph, _KeyMap] = WeakKeyDictionary()


def upgrade(module: nn.Module, kept: KeptGraph, state: State, prefix: str, may_be_old: bool) -> None:
    """Edits the entries of `state` under `prefix`. What it cannot place stays as it is, for torch to report."""
    live = module.state_dict(keep_vars=True)
    given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    resized = [key for key in live.keys() & given.keys() if _shape(live[key]) != _shape(given[key])]
    lacks_weights = may_be_old and given.keys() != live.keys() and any(key in given for key in kept.shapes)
    if not (resized or lacks_weights or given.keys() - live.keys() or _lacks_index(live, given)):
        return
    if kept not in _KEY_MAPS:
        _KEY_MAPS[kept] = _key_map(module, kept)
    keys = _KEY_MAPS[kept]
    with torch.no_grad():
        refused = _from_the_original(keys, live, given, _lists_weightless_modules(state, prefix, keys))
        upgraded = _renamed(keys, live, given, may_be_old, refused)
        for key, shape in keys.folded.items():
            # A migrated module still holds the tensor folded, under a name of today.
            owner = key.rpartition(".")[0]
            beside = [each for each in upgraded.keys() - live.keys() if each.rpartition(".")[0] == owner]
            if key not in upgraded and [_shape(upgraded[each]) for each in beside] == [shape]:
                upgraded[key] = upgraded.pop(beside[0])
            if isinstance(upgraded.get(key), Tensor) and key in live:
                _fit_unfolded(module, key, shape, live, upgraded)
    for key in given:
        del state[prefix + key]
    state.update((prefix + key, value) for key, value in upgraded.items())


def _shape(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) and not nn.parameter.is_lazy(value) else None


def _lacks_index(live: State, given: State) -> bool:
    return any(key.endswith(INDEX) for key in live.keys() - given.keys())


def _renamed(keys: _KeyMap, live: State, given: State, may_be_old: bool, refused: set[str]) -> State:
    sources = {key: keys.old_keys(key) for key in live}
    old_keys = {old for olds in sources.values() for old in olds}
    given = _with_adapter_names(given, old_keys - live.keys())
    # A key may now name another weight than it did. It has its old meaning if all the others are old, too.
    has_new_keys = any(key in live and key not in old_keys for key in given)
    is_whole = may_be_old and not has_new_keys and old_keys <= given.keys()
    is_old = is_whole or (may_be_old and not has_new_keys and any(key not in live for key in old_keys & given.keys()))
    usable = {key for key in old_keys & given.keys() if is_old or key not in live}
    usable -= refused

    upgraded, used = {}, set()
    for key, olds in sources.items():
        if olds and usable.issuperset(olds) and (is_old or key not in given):
            upgraded[key] = _converted(keys, key, live[key], given) if key in keys.weights else given[olds[0]]
            used.update(olds)
        elif is_whole and not olds:
            upgraded[key] = live[key].detach()
    return {key: value for key, value in given.items() if key not in used} | upgraded


def _with_adapter_names(given: State, old_keys: set[str]) -> State:
    """peft stores `lora_A.weight` for `lora_A.default.weight`, and completes only the keys whose layer it finds."""
    completed = defaultdict(list)
    for key in old_keys:
        completed[re.sub(r"(\.lora_\w+)\.[^.]+", r"\1", key)].append(key)
    return {completed[key][0] if len(completed[key]) == 1 else key: value for key, value in given.items()}


def _converted(keys: _KeyMap, key: str, current: Tensor, given: State) -> Any:
    (binding, old, old_binding), *others = parts = keys.weights[key]
    if key in keys.folded or not isinstance(given[old], Tensor):
        return given[old]
    if not others and binding == old_binding and current.shape == given[old].shape:
        return given[old]
    if not all(fits(given[old], old_binding) for _, old, old_binding in parts):
        return given[old]  # torch reports its shape
    return rearranged(current, [(binding, as_stored(given[old], old_binding)) for binding, old, old_binding in parts])


def _from_the_original(keys: _KeyMap, live: State, given: State, has_other_modules: bool) -> set[str]:
    """Format 1 offered `1 + weight` or `exp(log_std)` under the original's name, so the original's own state has the
    same keys. Those entries are told by their values, and are not taken.
    """
    pairs = {
        key: (given[olds[0]], tensor)
        for key, tensor in live.items()
        if len(olds := keys.old_keys(key)) == 1 and _shape(given.get(olds[0])) == _shape(tensor) is not None
        if tensor.is_floating_point() and not (tensor.is_meta or given[olds[0]].is_meta)
    }
    changed = {key: pair for key, pair in pairs.items() if FOLDED in key.rpartition(".")[2] and key not in given}
    if not changed:
        return set()
    stored, current = _samples(changed.values())
    is_offset = abs(float((stored - current).mean()) + 1) < 0.25
    drift = _drift(stored, current)
    others = _drift(*_samples(pair for key, pair in pairs.items() if key not in changed))
    # Of a model that was trained from new weights, the values tell nothing.
    is_original = (is_offset or drift > max(0.5, 2 * others)) and (others < 0.7 or has_other_modules)
    return {keys.old_keys(key)[0] for key in changed} if is_original else set()


def _lists_weightless_modules(state: State, prefix: str, keys: _KeyMap) -> bool:
    """torch notes every module in a state's metadata. Format 1 had no activations or the like among its own."""
    listed = {f"{path}." for path in getattr(state, "_metadata", ()) if path and path.startswith(prefix)}
    known = [*state, *(f"{prefix}{path}." for path in keys.layers.values())]
    return bool(listed - {key[: end + 1] for key in known for end, character in enumerate(key) if character == "."})


def _samples(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    sides = zip(*pairs, (torch.zeros(0), torch.zeros(0)))
    return [torch.cat([tensor.detach().flatten()[:1024].cpu().float() for tensor in side]) for side in sides]


def _drift(stored: Tensor, current: Tensor) -> float:
    return float((stored - current).norm() / current.norm().clamp(min=1e-12))


def _fit_unfolded(module: nn.Module, key: str, folded_shape: tuple[int, ...], live: State, state: State) -> None:
    """Copies of one value that have trained apart no longer fit the parameter, which then grows to hold them all."""
    value, current = state[key], live[key]
    index_key = key.removesuffix(TABLE) + INDEX
    if key.endswith(TABLE) and index_key in live:
        index = (state if index_key in state else live)[index_key].to(value.device)
        if value.shape == folded_shape:
            pairs = value.reshape(folded_shape[1], -1).T
            value = pairs.new_zeros(current.shape).index_copy_(0, index, pairs)
            if not torch.equal(value[index], pairs):
                value, index = pairs.contiguous(), torch.arange(len(pairs))
        # timm keeps the index out of its state.
        state[index_key] = index
        is_valid = value.shape[1:] == current.shape[1:] and len(value) == int(index.max()) + 1
    else:
        if value.shape == folded_shape and len(current) == 1 and bool((value == value[:1]).all()):
            value = value[:1]
        is_valid = value.shape == folded_shape
    state[key] = value
    if is_valid and value.shape != current.shape:
        current.data, current.grad = current.new_empty(value.shape), None


def _key_map(module: nn.Module, kept: KeptGraph) -> _KeyMap:
    today = Layout.of(kept)
    file = file_of(kept.skeleton, kept.consulted | kept.kept, today, lambda path: _weight_at(module, path))
    sources, folded = share_copies(file), fold_again(file)
    old = layout_of(replayed(file, kept.options, kept.converted))
    for bindings in today.bindings.values():
        bindings[:] = [binding._replace(site=sources.get(binding.site, binding.site)) for binding in bindings]

    layers, holders = same_layers(old, today), old.holders()
    weights = defaultdict(list)
    others = {path: bindings for path, bindings in today.bindings.items() if path.rpartition(".")[0] not in layers}
    for path, bindings in others.items():
        for binding in (binding for binding in bindings if binding.site in holders):
            weights[path].append((binding, *holders[binding.site]))
    # A layer that has gained a bias, say, still takes its counters and adapters from the one that held its weight.
    for path in today.layers.keys() - layers.keys():
        for _, old_path, _ in weights.get(f"{path}.weight", [])[:1]:
            if (owner := old_path.rpartition(".")[0]) in old.layers:
                layers[path] = owner
    for path, holder in module.named_modules():
        for key in (f"{path}.{name}" for name in vars(holder).get(SECOND_NAMES, ())):
            first = next((each for each in today.bindings if _weight_at(module, each) is _weight_at(module, key)), "")
            if first and (binding := today.bindings[first][0]).site in holders:
                weights[key] = [(binding, *holders[binding.site])]
    shapes = {path: folded[each.site] for path, (each, *_) in others.items() if each.site in folded}
    return _KeyMap(layers, dict(weights), others.keys() - weights.keys(), shapes)


def _weight_at(module: nn.Module, path: str) -> Tensor | None:
    try:
        weight = attrgetter(path)(module)
    except AttributeError:  # its layer has been replaced
        return None
    return weight if isinstance(weight, Tensor) else None
