"""Sets restored BatchNorms up in a model, and lets it load states and adapters that have them otherwise or not at all.

Pickles name the hooks here.
"""

from __future__ import annotations

import re
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.nn.layers.batch_norms.identity import STATE
from onnx_mps.nn.layers.batch_norms.layer import (
    LOADED_MOMENTUM,
    VERDICT,
    awaits_statistics,
    is_restored,
    set_waiting,
    start_waiting,
)

_PEFT_STEPS = re.compile(r"\.(base_layer|original_module|modules_to_save\.[^.]+)")  # what peft puts into a path


def mark_restored(model: nn.Module, biases: dict[str, str]) -> None:
    """Have the BatchNorms that were just built as the identity wait for their statistics, and follow loaded states.

    biases: by the path of each, the path of the bias that it had been folded into.
    """
    if not biases:
        return
    layers = [model.get_submodule(path) for path in biases]
    start_waiting(model, layers)
    for layer in layers:
        layer.register_load_state_dict_pre_hook(_allow_absence)
        layer.register_load_state_dict_post_hook(_follow_state)
    model.register_load_state_dict_pre_hook(partial(_fit_biases, biases))


@torch.no_grad()
def follow_original(layer: Any, convolution: Any, originals: tuple[Any, Any]) -> None:
    """Give a restored BatchNorm, and the convolution before it, the settings and keys that their originals have."""
    norm, original_convolution = originals
    if norm.eps != layer.eps:
        layer.running_var.add_(layer.eps - norm.eps)
    layer.eps, layer.momentum = norm.eps, norm.momentum
    vars(layer)[LOADED_MOMENTUM] = norm.momentum
    if original_convolution.bias is None and convolution.bias is not None:
        layer.running_mean.sub_(convolution.bias)
        convolution.bias = None


# States


def first_state(layer: Any) -> dict[str, float]:
    """By name, the value of each tensor of a restored BatchNorm that is still the identity."""
    return dict(zip(STATE, (1, 0, 0, 1 - layer.eps))) | {"num_batches_tracked": 0}


def _allow_absence(layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a `state_dict` from before the layer came back lack it, as long as the layer is still the identity."""
    first = first_state(layer)
    if not awaits_statistics(layer) or layer.weight.is_meta or any(prefix + name in state for name in STATE):
        return
    tensors = {name: getattr(layer, name).detach() for name in first}
    if all((tensor.cpu() - first[name]).abs().max() < 1e-6 for name, tensor in tensors.items()):
        state.update((prefix + name, tensor) for name, tensor in tensors.items())


def _follow_state(layer: Any, _: Any) -> None:
    """After a `state_dict` is loaded, let the layer await statistics exactly if it has counted no batch."""
    count = layer.num_batches_tracked
    set_waiting(layer, count is not None and not count.is_meta and not count.item())
    vars(layer).get(VERDICT, {}).clear()


def _fit_biases(biases: dict[str, str], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Edit a state that has no bias in front of a BatchNorm where the model has one, or the reverse."""
    members, lacking = dict(model.named_modules(remove_duplicate=False)), {}
    unwrapped = {_PEFT_STEPS.sub("", key) for key in state}
    for path, bias in biases.items():
        owner, key = bias.rpartition(".")[0], f"{prefix}{path}.running_mean"
        if not isinstance(mean := state.get(key), Tensor) or f"{prefix}{owner}.weight" not in state:
            if prefix + bias in unwrapped:
                _return_bias(members, owner, path)
            continue
        if getattr(members.get(owner), "bias", True) is None and prefix + bias in state:
            state[key] = mean - state.pop(prefix + bias).to(mean)
        elif getattr(members.get(owner), "bias", None) is not None and prefix + bias not in state:
            lacking[prefix + bias] = torch.zeros_like(mean)
    # The original's own state lacks most. One that is lost from a state of ours is still reported.
    state.update(lacking if 2 * len(lacking) > len(biases) else {})


@torch.no_grad()
def _return_bias(members: dict[str, Any], convolution: str, norm: str) -> None:
    """Undo `follow_original`'s move of a bias, also in peft's copies, for an adapter that has trained it."""
    found = [(_PEFT_STEPS.sub("", path), layer) for path, layer in members.items()]
    layers = {layer for path, layer in found if path == convolution and layer._parameters.get("bias", True) is None}
    norms = list(dict.fromkeys(layer for path, layer in found if path == norm and is_restored(layer)))
    if layers and norms:
        bias = norms[0].bias - norms[0].running_mean
        for layer in layers:
            layer.bias = nn.Parameter(bias.clone(), layer.weight.requires_grad or norms[0].bias.requires_grad)
        for layer in norms:
            layer.running_mean.add_(bias)


# peft's copies of whole modules


def let_adapters_lack_them(wrapper: Any) -> None:
    """If `wrapper` is peft's for `modules_to_save`, let it load an adapter from before the BatchNorms came back.

    peft demands every key that the wrapper lists. So the BatchNorms' are not listed, and follow the others by a hook.
    So does a bias that the adapter has for a convolution without one; see `_return_bias`.
    """
    if "modules_to_save" not in wrapper._modules or is_restored(wrapper.original_module):
        return
    layers = dict(wrapper.original_module.named_modules())
    paths = tuple(f"{path}." for path, layer in layers.items() if is_restored(layer))
    lacking = (path for path, layer in layers.items() if hasattr(layer, "in_channels") and layer.bias is None)
    if paths := (*paths, *(f"{path}.bias".lstrip(".") for path in lacking)):
        vars(wrapper)["adapter_state_dict_load_map"] = partial(_listed_keys, wrapper, paths)
        wrapper.register_load_state_dict_pre_hook(partial(_place_unlisted_keys, paths))


def _listed_keys(wrapper: Any, paths: tuple[str, ...], adapter: str) -> dict[str, str]:
    keys = type(wrapper).adapter_state_dict_load_map(wrapper, adapter)
    return {key: place for key, place in keys.items() if not key.startswith(paths)}


def _place_unlisted_keys(paths: tuple[str, ...], wrapper: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    copies = (f"{prefix}modules_to_save.{adapter}." for adapter in wrapper.modules_to_save)
    if home := next((each for each in copies if any(key.startswith(each) for key in state)), None):
        for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix).startswith(paths)]:
            state[home + key.removeprefix(prefix)] = state.pop(key)
