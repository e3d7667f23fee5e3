"""Recognises a `state_dict` of an older format, and gives it the module's keys just before torch loads it."""

from __future__ import annotations

import copy
from typing import Any

import torch

from onnx_mps.compat.forms import part_forms
from onnx_mps.compat.genai import adapted_parts, with_split_projections
from onnx_mps.compat.keys import KeyMap, State, holds_sums, offset_keys, shape_of
from onnx_mps.compat.optimizers import note_format
from onnx_mps.errors import InputError
from onnx_mps.importer.unfolding import INDEX, TABLE
from onnx_mps.nn.layers.batch_norms.layer import is_restored
from onnx_mps.nn.module import OnnxModule


def upgrade_state(module: OnnxModule, state: State, prefix: str, version: int | None) -> None:
    """Edit the entries of `state` under `prefix`, if they are recognised as old.

    version: the format that the state's metadata gives. Safetensors files and adapters have none.
    """
    given = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
    adapt_moved_layers(module, module, given)
    is_older = version is None or version < module._version
    part_forms(module, given)
    live, upgraded = module.state_dict(keep_vars=True), with_split_projections(module, given)
    with torch.no_grad():
        may_be_old = is_older and _may_be_old(module, live, upgraded)
        keys = _best_key_map(module, live, upgraded, version) if may_be_old else None
        # Weights that are now one Parameter keep their keys, so only the metadata shows that they were several.
        had_copies = version in (2, 3) and is_older and _shares_matrices(module)
        note_format(module, keys or (key_map(module, version or 0) if had_copies else None))
        if keys:
            listed = {path.removeprefix(prefix) for path in getattr(state, "_metadata", ()) if path.startswith(prefix)}
            upgraded = keys.upgraded(live, upgraded, listed - {""})
        # What was trained in format 1 stays spread out in later formats.
        if _has_spread_out_weights(live, upgraded):
            key_map(module, 1).fit_unfolded(live, upgraded)
    for key in live.keys() - upgraded.keys():
        if key.endswith(INDEX) and key.removesuffix(INDEX) + TABLE in upgraded:
            upgraded[key] = live[key]  # timm keeps the index of a position bias out of its state
    for key in given.keys() - upgraded.keys():
        del state[prefix + key]
    state.update((prefix + key, value) for key, value in upgraded.items())


def adapt_moved_layers(host: torch.nn.Module, module: OnnxModule, given: State) -> None:
    """Add LoRA to the layers for which the state holds it under a path that they no longer have.

    peft has looked for such a layer's old name in vain, and would drop its weights without a word.

    host: what was handed to peft, which is `module` or the model around it.
    """
    paths = adapted_parts(module, given)
    adapted = {key.partition(".lora_A.")[0] for key in given if ".lora_A." in key}
    if adapted and (lost := adapted - dict(module.named_modules(remove_duplicate=False)).keys()):
        paths += [new for new, old in key_map(module, 2).layers.items() if old in lost]
    # peft sees a table only under the first of its names, which for T5's decoder is `shared`.
    tables = (path for path, layer in module.named_modules() if isinstance(layer, torch.nn.Embedding))
    paths += [path for path in tables if any(key.startswith(f"{path}.lora_embedding_A") for key in given)]
    name, config = next(reversed(getattr(host, "peft_config", {}).items()), ("", None))
    layers = {path: module.get_submodule(path) for path in paths}
    adapters = {path: getattr(layer, "lora_A", ()) for path, layer in layers.items()}
    bare = [path for path, names in adapters.items() if (name not in names if config else not names)]
    if not bare:
        return
    if config is None or not isinstance(config.target_modules, set):
        raise InputError(
            f"This adapter was trained on joined projections or under older names, and has weights for {bare[0]!r}. "
            "Add that layer and its like to the adapter's target_modules."
        )
    import peft

    parts = copy.copy(config)
    parts.target_modules, parts.modules_to_save = set(bare), None
    trained = {weight: weight.requires_grad for weight in module.parameters()}
    holder = torch.nn.Module()  # peft leaves its marks on this, and not on the model
    holder._modules.update(module._modules)
    peft.inject_adapter_in_model(parts, holder, name)
    for path in bare:
        module.set_submodule(path, holder.get_submodule(path).train(layers[path].training))
    for weight in module.parameters():
        weight.requires_grad_(trained.get(weight, not config.inference_mode))
    config.target_modules |= {path.rpartition(".")[2] for path in bare}


def _best_key_map(module: OnnxModule, live: State, given: State, version: int | None) -> KeyMap | None:
    """The key map of the older format that explains most of the given keys, if any explains one."""
    fits: dict[KeyMap, tuple[int, bool]] = {}
    # A state of format 2 may still have keys of format 1, if its module was opened from an older pickle.
    # `from_pretrained` passes 3 for any state with unknown keys, such as those of a pickle without its BatchNorms.
    oldest = 1 if version != 3 else 2 if any(map(is_restored, module.modules())) else 3
    for number in range(module._version - 1, oldest - 1, -1):
        keys = key_map(module, number)
        if number == 3 and all(new == old for new, old in keys.layers.items()):
            continue  # it differs from today's in the paths of some layers alone
        fits[keys] = keys.fit(live, given)
        if fits[keys] == (len(given), True):
            break
    best = max(fits, key=fits.__getitem__, default=None)
    return best if best and fits[best][0] else None


def _shares_matrices(module: OnnxModule) -> bool:
    matrices = [layer._parameters.get("weight") for layer in module.modules() if type(layer) is torch.nn.Linear]
    return len(set(matrices)) < len(matrices)


def _has_spread_out_weights(live: State, state: State) -> bool:
    """Whether the state may hold a position bias for every pair of patches, or a class token for every sample."""
    for key, tensor in live.items():
        ours, theirs = shape_of(tensor), shape_of(state.get(key))
        if key.endswith(TABLE) and ours != theirs and (theirs or state.keys() - live.keys()):
            return True
        if ours and theirs and ours != theirs and len(ours) > 1 and ours == (1, *theirs[1:]):
            return True
    return False


def _may_be_old(module: OnnxModule, live: State, given: State) -> bool:
    """Whether weights are missing or resized in a way that a change of format could explain. It costs next to nothing.

    A state that has all the module's keys is never old, whatever else it has. Nor is an adapter that fits.
    """
    if any(shape_of(live[key]) != shape_of(given[key]) for key in live.keys() & given.keys()):
        return True
    if holds_sums(offset_keys(module), live, given):
        return True
    has_weights = any(key in given for key in module.onnx_source.shapes)
    return bool(live.keys() - given.keys()) and bool(has_weights or given.keys() - live.keys())


def key_map(module: OnnxModule, number: int) -> Any:
    """The module's key map for an older format."""
    if number > 1:
        from onnx_mps.compat.format2 import EarlierKeys

        return EarlierKeys(module, number)
    from onnx_mps.compat.format1.states import Format1Keys

    return Format1Keys(module)
