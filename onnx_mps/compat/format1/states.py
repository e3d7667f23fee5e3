"""The keys of a `state_dict` of format 1, and the few weights whose values it held in another form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compat.edits import fold_again, remove_restored_nodes, share_copies
from onnx_mps.compat.format1.names import inventory_of
from onnx_mps.compat.format1.replay import replayed
from onnx_mps.compat.inventory import Inventory, file_of_module
from onnx_mps.compat.keys import KeyMap, Relowered, State, holds_sums, lowered_once, offset_keys, shape_of
from onnx_mps.importer.ties import COPY_OF, FRESH
from onnx_mps.importer.unfolding import INDEX, TABLE
from onnx_mps.ir.names import FOLDED
from onnx_mps.nn.module import OnnxModule


class Format1Keys(KeyMap):
    """The key map for format 1.

    offset: the weights that format 1 held with one added.
    """

    def __init__(self, module: OnnxModule) -> None:
        super().__init__(module, lowered_once(module, 1, _replay))
        self.offset = offset_keys(module)

    def upgraded(self, live: State, given: State, modules: set[str]) -> State:
        if modules:  # a state with metadata has also kept the order of its keys
            self.ranks = {key: rank for rank, key in enumerate(given)}
        refused = _from_the_original(self, live, given, _lists_weightless_modules(self, given, modules))
        # Where the key is still the same, the value is left as it is unless it is the sum.
        kept_keys = [key for key in self.offset if self.old_keys(key) == [key]]
        refused |= set() if holds_sums(kept_keys, live, given) else set(kept_keys)
        return self._renamed(live, given, frozenset(refused))

    def fit_unfolded(self, live: State, state: State) -> None:
        """Edit the entries that hold a position bias or a class token spread out, as the exporter had folded it."""
        for key, shape in self.folded.items():
            # A migrated module still holds the tensor folded, under a name of today.
            owner = key.rpartition(".")[0]
            beside = [each for each in state.keys() - live.keys() if each.rpartition(".")[0] == owner]
            if key not in state and [shape_of(state[each]) for each in beside] == [shape]:
                state[key] = state.pop(beside[0])
            if isinstance(state.get(key), Tensor) and key in live:
                _fit_unfolded(key, shape, live, state)

    def _converted(self, key: str, current: Tensor, given: State) -> Any:
        return given[self.old_keys(key)[0]] if key in self.folded else super()._converted(key, current, given)


def _replay(module: OnnxModule, _: int) -> Relowered:
    kept = module.onnx_source
    today, file = Inventory.of(kept), file_of_module(module)
    share_copies(file, today, FRESH, COPY_OF)
    remove_restored_nodes(file)
    folded = fold_again(file)
    old = inventory_of(replayed(file, kept.options, kept.converted))
    return Relowered(old, today, {path: rank for rank, path in enumerate(old.bindings)}, folded)


def _from_the_original(keys: KeyMap, live: State, given: State, has_other_modules: bool) -> set[str]:
    """The given keys that hold the original model's values where format 1 held folded ones.

    Format 1 offered `1 + weight` or `exp(log_std)` under the original's name, so only the values tell the two apart.
    """
    pairs = {
        key: (given[olds[0]], tensor)
        for key, tensor in live.items()
        if len(olds := keys.old_keys(key)) == 1 and shape_of(given.get(olds[0])) == shape_of(tensor) is not None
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


def _lists_weightless_modules(keys: KeyMap, given: State, modules: set[str]) -> bool:
    """Whether the state's metadata lists modules such as activations, which format 1 did not have."""
    known = [*given, *(f"{path}." for path in keys.layers.values())]
    return bool(modules - {key[:end] for key in known for end, character in enumerate(key) if character == "."})


def _samples(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    sides = zip(*pairs, (torch.zeros(0), torch.zeros(0)))
    return [torch.cat([tensor.detach().flatten()[:1024].cpu().float() for tensor in side]) for side in sides]


def _drift(stored: Tensor, current: Tensor) -> float:
    return float((stored - current).norm() / current.norm().clamp(min=1e-12))


def _fit_unfolded(key: str, folded_shape: tuple[int, ...], live: State, state: State) -> None:
    """Unfold a stored value. If its copies have trained apart, the parameter grows to hold them all."""
    value, current = state[key], live[key]
    index_key = key.removesuffix(TABLE) + INDEX
    if key.endswith(TABLE) and index_key in live:
        index = (state if index_key in state else live)[index_key].to(value.device)
        if value.shape == folded_shape:
            pairs = value.reshape(folded_shape[1], -1).T
            value = pairs.new_zeros(current.shape).index_copy_(0, index, pairs)
            if not torch.equal(value[index], pairs):
                value, index = pairs.contiguous(), torch.arange(len(pairs))
        state[index_key] = index
        is_valid = value.shape[1:] == current.shape[1:] and len(value) == int(index.max()) + 1
    else:
        if value.shape == folded_shape and len(current) == 1 and bool((value == value[:1]).all()):
            value = value[:1]
        is_valid = value.shape == folded_shape
    state[key] = value
    if is_valid and value.shape != current.shape:
        current.data, current.grad = current.new_empty(value.shape), None
