"""A `state_dict` with the original's keys and shapes, on its way into and out of the graphs' modules."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, KeysView, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.compat.keys import with_adapter_names
from onnx_mps.compat.optimizers import expects_old_state, note_format
from onnx_mps.compat.pretrained import OLD_PREFIXES
from onnx_mps.compat.states import adapt_moved_layers, key_map
from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.forms import as_original, had_frozen_norms_train
from onnx_mps.nn.layers.quantized import QuantizedLayer
from onnx_mps.nn.layers.quantized_training import in_floats

_PEFT_CHILDREN = {"base_layer", "modules_to_save"}


@torch.no_grad()
def checkpoint_state(model: nn.Module, state: Mapping[str, Tensor] | None = None) -> dict[str, Tensor]:
    """The `state_dict`, and float weights for quantised and adapted layers, which the original class would miss."""
    weights: dict[str, Tensor] = {}
    for path, layer in _special_layers(model):
        plain: Any = layer
        if hasattr(layer, "modules_to_save"):
            plain = next((layer.modules_to_save[name] for name in layer.active_adapters), layer.original_module)
        plain = in_floats(copy.deepcopy(plain)).cpu()
        if hasattr(plain, "base_layer"):
            plain.merge()
            plain = plain.base_layer
        weights |= plain.state_dict(prefix=f"{path}.")
        as_original(weights, f"{path}.", plain)
    return weights | dict(state or model.state_dict())


def _special_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost layers that are quantised, or that peft has wrapped."""
    for name, child in module._modules.items():
        if isinstance(child, QuantizedLayer) or (child is not None and child._modules.keys() & _PEFT_CHILDREN):
            yield prefix + name, child
        elif child is not None:
            yield from _special_layers(child, f"{prefix}{name}.")


def prepare(model: Any, state: dict[str, Any], prefix: str) -> None:
    """Edit the entries under `prefix` just before torch loads them, as each graph's module would if it were loaded."""
    given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    prepared = dict(given)
    for part, feeder in model._onnx_runner.feeders.items():
        module, shown, old_prefix = feeder.module, model._onnx_shown[part], OLD_PREFIXES.get(part, " ")
        for key in (overruled := _overruled_keys(given, shown)):
            del given[key], prepared[key], state[prefix + key]
        old = {key: [key.removeprefix(old_prefix)] for key in given if key.startswith(old_prefix)}
        keys = old or _translated(given, [(theirs, ours) for ours, theirs in shown])
        own = {names[0]: given[key] for key, names in keys.items()}
        # peft has taken the old prefix off an adapter's keys, but the layers' names may have changed too.
        may_be_old = old or any(".lora_" in key for key in own)
        version = None if may_be_old else 3 if own.keys() - module.state_dict().keys() else module._version
        adapt_moved_layers(model, module, own)
        unchanged = set() if old or overruled else set(own)  # the others are entered under each of their names
        module._load_from_state_dict(own, "", {"version": version}, False, [], [], [])
        if had_frozen_norms_train(module, own):
            note_format(module, key_map(module, 2 if old else 3))
        elif old and not expects_old_state(module):
            # The graph's keys are today's, but the model lists them in another order.
            note_format(module, key_map(module, 3))
        own = with_adapter_names(own, set(module.state_dict()))
        if old:
            as_original(own, "", module)
        for key in (key for key, names in keys.items() if old or names[0] not in own):
            prepared.pop(key, None)
        new_keys = _translated(own, shown)
        prepared |= {name: own[key] for key in own.keys() - unchanged for name in new_keys.get(key, [key])}
    ours = model.state_dict().keys()
    _complete_shared_tables(model, prepared)
    _refuse_misfit(model, ours, prepared)
    # A checkpoint has such layers twice: as they are, and as plain weights for the original class.
    for path, layer in _special_layers(model):
        if all(key in prepared for key in layer.state_dict(prefix=f"{path}.")):
            for key in [
                key for key in prepared if key.startswith(f"{path}.") and key not in ours and "lora_" not in key
            ]:
                del prepared[key]
    for key in given.keys() - prepared.keys():
        del state[prefix + key]
    state.update((prefix + key, value) for key, value in prepared.items())


def _overruled_keys(state: Mapping[str, Any], shown: list[tuple[str, str]]) -> list[str]:
    """The keys of LoRA on `shared`, if the state also has LoRA for the stack's embedding that is the same layer here.

    The original has two layers, and never calls the outer one.
    """
    adapted = {key.partition(".lora_")[0] for key in state if ".lora_embedding_" in key}
    tables = [(ours, theirs) for ours, theirs in shown if theirs in adapted]
    uncalled = [a for ours, a in tables for same, b in tables if ours == same and a.count(".") < b.count(".")]
    return [key for key in state if ".lora_" in key and key.partition(".lora_")[0] in uncalled]


def _complete_shared_tables(model: nn.Module, state: dict[str, Any]) -> None:
    """Give an embedding that has several paths its table under each, if the state has it under one."""
    paths: dict[int, list[str]] = {}
    for path, layer in model.named_modules(remove_duplicate=False):
        if isinstance(layer, nn.Embedding) and "weight" in layer._parameters:
            paths.setdefault(id(layer.weight), []).append(f"{path}.weight")
    for keys in paths.values():
        for table in [state[key] for key in keys if key in state][:1]:
            state |= {key: table for key in keys if key not in state}


def _translated(keys: Iterable[str], paths: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """The other names of each key that lies at or under the first of a pair of paths."""
    others: dict[str, list[str]] = {}
    for path, other in paths:
        others.setdefault(path, []).append(other)
    translated = {}
    for key in keys:
        path = key
        while path and path not in others:
            path = path.rpartition(".")[0]
        if path:
            translated[key] = [other + key.removeprefix(path) for other in others[path]]
    return translated


def _refuse_misfit(model: nn.Module, ours: KeysView[str], state: Mapping[str, Any]) -> None:
    """Refuse a state of which no key fits.

    peft and `Trainer` load with `strict=False`, and would go on with a model that has taken nothing.
    """
    # The head that an adapter brings along may fit where the adapter does not.
    keys = [key for key in state if ".lora_" in key] or list(state)
    if keys and ours.isdisjoint(keys):
        example = next((key for key in ours if ".lora_" in key), next(iter(ours), ""))
        raise InputError(
            f"None of these weights fits this {type(model).__name__}: they have keys such as {keys[0]!r}, and the "
            f"model has keys such as {example!r}. They may be for another architecture or another task."
        )
