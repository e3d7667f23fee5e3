"""Opens an optimizer's `state_dict` of an earlier format, which knows the parameters only by their positions.

Nothing in such a state shows its format. But a run that resumes loads its module's state first, and that does.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer

from onnx_mps.compat.genai import joined_path, with_split_projections
from onnx_mps.compat.inventory import as_stored, fits, rearranged, weight_at
from onnx_mps.compat.keys import KeyMap, State
from onnx_mps.errors import InputError
from onnx_mps.nn.module import OnnxModule
from onnx_mps.nn.ties import all_instances

# The modules whose last state was an old one, each with the key map of that format.
_RESUMING: WeakKeyDictionary[OnnxModule, KeyMap] = WeakKeyDictionary()
_HOOKED: WeakSet[Optimizer] = WeakSet()


def note_format(module: OnnxModule, keys: KeyMap | None) -> None:
    """Have the module's existing optimizers expect states of the format of `keys`, or with None of today's."""
    _RESUMING.pop(module, None)
    if keys is None:
        return
    _RESUMING[module] = keys
    weights = set(module.parameters())
    # A `Trainer` that resumes would make its optimizer only after the model has been loaded.
    library = sys.modules.get("transformers.trainer")
    for trainer in all_instances(library.Trainer) if library else ():
        if vars(trainer).get("is_in_train") and not weights.isdisjoint(trainer.model.parameters()):
            trainer.create_optimizer()
    for optimizer in all_instances(Optimizer):
        groups = vars(optimizer).get("param_groups", ())  # a wrapper, such as accelerate's, has none of its own
        if optimizer not in _HOOKED and any(not weights.isdisjoint(group["params"]) for group in groups):
            optimizer.register_load_state_dict_pre_hook(_upgraded)
            _HOOKED.add(optimizer)


def expects_old_state(module: OnnxModule) -> bool:
    return module in _RESUMING


def load_optimizer_state(module: OnnxModule, optimizer: Optimizer, state: State, format: int = 2) -> None:
    """Load a state of format 2 or 3 into an optimizer, although the module has loaded none."""
    from onnx_mps.compat.format2 import EarlierKeys

    note_format(module, EarlierKeys(module, format))
    optimizer.load_state_dict(state)


class _OldParameter(NamedTuple):
    """Where a parameter of the old module was, and the name of the one that takes its state."""

    module: OnnxModule
    key: str
    name: str


class _OldSlot(NamedTuple):
    """A position in a stored group, with its count of values and the parameters that it has become, if any."""

    place: tuple[int, int]
    size: int
    heirs: list[tuple[Tensor, _OldParameter | None]]


def _upgraded(optimizer: Optimizer, state: State) -> State:
    """The state for today's parameters, of which new ones start afresh. One that cannot be old stays as it is."""
    sources: dict[Tensor, list[_OldParameter]] = {
        weight: [_OldParameter(module, key, name) for key in keys.old_keys(name)[:1]]
        for module, keys in list(_RESUMING.items())
        for name, weight in module.named_parameters()
    }
    groups, stored_groups = optimizer.param_groups, state["param_groups"]
    if len(groups) != len(stored_groups) or all(sources.keys().isdisjoint(group["params"]) for group in groups):
        return state
    upgraded: State = state | {"state": {}, "param_groups": []}
    positions = {weight: index for index, weight in enumerate(x for group in groups for x in group["params"])}
    for group, old in zip(groups, stored_groups):
        stored = [state["state"].get(position, {}) for position in old["params"]]
        # The group has the order that the user gave it, or else that of the old module.
        present, gone = _slots(group["params"], sources)
        orders = [each for each in (present, _aligned(present, gone, stored)) if len(each) == len(stored)]
        if not orders:
            return state
        for slot, entries in zip(max(orders, key=lambda slots: sum(map(_has_size, slots, stored))), stored):
            for weight, source in slot.heirs if entries else ():
                if not (source and source.name in _RESUMING[source.module].folded):  # it was spread out
                    upgraded["state"][positions[weight]] = {key: _converted(source, x) for key, x in entries.items()}
                    _check_fit(weight, source, upgraded["state"][positions[weight]])
        own = {"params": [positions[weight] for weight in group["params"]]}
        upgraded["param_groups"].append({name: x for name, x in old.items() if name != "param_names"} | own)
    return upgraded


def _check_fit(weight: Tensor, source: _OldParameter | None, entries: State) -> None:
    """Refuse moments of another size than their parameter's. torch's fused optimizers would write past their end."""
    for moment in (entries.get("exp_avg"), entries.get("momentum_buffer")):
        if isinstance(moment, Tensor) and moment.numel() != weight.numel():
            raise InputError(
                f"The stored optimizer has a state of shape {tuple(moment.shape)} in the place of "
                f"{repr(source.name) if source else 'a parameter'}, whose shape is {tuple(weight.shape)}. Group and "
                "order the parameters as the old optimizer did, or start a new one."
            )


def _slots(weights: list[Tensor], sources: dict[Tensor, list[_OldParameter]]) -> tuple[list[_OldSlot], list[_OldSlot]]:
    """The positions that a group's parameters had, and those that it may have had for tensors that train no more."""
    starts: dict[OnnxModule, int] = {}
    slots: dict[object, _OldSlot] = {}
    for index, weight in enumerate(weights):
        if weight not in sources:
            slots[weight] = _OldSlot((index, 0), weight.numel(), [(weight, None)])
        for source in sources.get(weight, ()):
            place = starts.setdefault(source.module, index), _rank(source.module, source.key)
            key = source.module, joined_path(source.module, source.key)
            slot = slots.get(key, _OldSlot(place, 0, []))
            slots[key] = _OldSlot(slot.place, slot.size + weight.numel(), [*slot.heirs, (weight, source)])
    gone = [
        _OldSlot((start, _rank(module, key)), size, [])
        for module, start in starts.items()
        for key, size in _gone(module)
    ]
    return list(slots.values()), gone


def _gone(module: OnnxModule) -> Iterator[tuple[str, int]]:
    """The old key and the size of each stored tensor that may have been a parameter, and has none of its own now.

    It may be a buffer, a copy of a matrix that is now shared, or a bias that has moved into a restored BatchNorm.
    """
    seen: set[object] = set()
    for path, binding in module.onnx_source.bindings:
        weight = weight_at(module, path)
        has_own = isinstance(weight, nn.Parameter) and weight not in seen
        if not (has_own or binding.site in seen or path.endswith(("running_mean", "running_var"))):
            yield from ((key, math.prod(binding.shape)) for key in _RESUMING[module].old_keys(path)[:1])
        seen.update((weight, binding.site))


def _aligned(present: list[_OldSlot], gone: list[_OldSlot], stored: list[State]) -> list[_OldSlot]:
    """The slots in the old module's order, with as many of those that are gone as the stored group has room for."""
    slots, room = list[_OldSlot](), len(stored) - len(present)
    for slot in sorted(present + gone, key=lambda slot: slot.place):
        if slot.heirs:
            slots.append(slot)
        elif room > 0 and (not stored[len(slots)] or _has_size(slot, stored[len(slots)])):
            slots.append(slot)
            room -= 1
    return slots


def _rank(module: OnnxModule, key: str) -> int:
    """Where the key came among the parameters. What lies inside a layer, such as an adapter, has the layer's place."""
    ranks = _RESUMING[module].ranks
    while key and key not in ranks:
        key = key.rpartition(".")[0]
    return ranks.get(key, 0)


def _has_size(slot: _OldSlot, entries: State) -> bool:
    return any(isinstance(entry, Tensor) and entry.numel() == slot.size for entry in entries.values())


def _converted(source: _OldParameter | None, value: Any) -> Any:
    """An entry of a parameter's state, laid out as the parameter is now."""
    if source is None or not isinstance(value, Tensor):
        return value
    module, key, name = source
    value = with_split_projections(module, {joined_path(module, key): value}).get(key, value)
    for new, _, old in _RESUMING[module].weights.get(name, [])[:1]:
        if value.ndim and fits(value, old):
            return rearranged(module.get_parameter(name), [(new._replace(offset=0), as_stored(value, old))])
    return value.clone()  # the parts of one parameter must not count their steps in one tensor
