"""Sees through what other libraries put around a module or its weights."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from onnx_mps.export.adapters import is_from_peft, without_peft

# Hooks that only compute a weight from others.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def unwrapped(module: nn.Module, path: str) -> nn.Module:
    """The module inside peft's, DistributedDataParallel's and torch.compile's wrappers, with its adapters merged."""
    while (inner := _inside(module, path)) is not None:
        module = inner
    return module


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that torch.compile gives, whose class is private."""
    return type(module).__name__ == "OptimizedModule"


def _inside(module: Any, path: str) -> nn.Module | None:
    if isinstance(module, DistributedDataParallel | DataParallel):
        return module.module
    if is_compiled(module):
        return module._orig_mod
    return without_peft(module, path) if is_from_peft(module) else None


def own_children(module: nn.Module) -> dict[str, nn.Module]:
    hidden = "parametrizations" if parametrize.is_parametrized(module) else None
    return {name: child for name, child in module._modules.items() if child is not None and name != hidden}


def own_weights(module: Any) -> dict[str, Tensor]:
    """Its parameters and persistent buffers, with parametrizations and pruning applied."""
    stored = module._parameters | module._buffers
    weights = {
        name: tensor
        for name, tensor in stored.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }
    for name, weight, parts in _derived_weights(module):
        weights[name] = weight
        for part in parts:
            del weights[f"{name}_{part}"]
    return weights


def _derived_weights(module: Any) -> Iterator[tuple[str, Tensor, tuple[str, ...]]]:
    """Computed afresh, since what a hook left is from before the last step. The parts are what it is stored as."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, BasePruningMethod):
            yield hook._tensor_name, hook.apply_mask(module), ("orig", "mask")
        elif isinstance(hook, WeightNorm):
            yield hook.name, hook.compute_weight(module), ("g", "v")
        elif isinstance(hook, SpectralNorm):
            yield hook.name, hook.compute_weight(module, do_power_iteration=False), ("orig", "u", "v")
    for name, steps in module.parametrizations.items() if parametrize.is_parametrized(module) else ():
        # A copy, because some parametrizations update their state in training mode.
        yield name, copy.deepcopy(steps).eval()(), ()
