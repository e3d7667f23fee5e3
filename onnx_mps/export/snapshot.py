"""The layers and weights that a module computes with now, under their paths at load."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from onnx_mps.errors import SaveError
from onnx_mps.export.adapters import is_from_peft, without_peft
from onnx_mps.nn.module import OnnxModule

# Hooks that only compute a weight from others.
WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


class Snapshot:
    """modules: without wrappers, adapters merged. wrappers: what was around them.

    weights: parameters and persistent buffers, with parametrizations and pruning applied.
    """

    def __init__(self, module: nn.Module) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.wrappers: list[tuple[str, nn.Module]] = []
        self.weights: dict[str, Tensor] = {}
        root = self._unwrap(module, "") if isinstance(module, nn.Module) else module
        if not isinstance(root, OnnxModule):
            raise SaveError(
                f"Expected a module from onnx_mps.load, not a {type(root).__name__}. "
                "A model of your own around one can be exported with torch.onnx.export."
            )
        self.root, self.source = root, root.onnx_source
        with torch.no_grad():
            self._add(root, "")

    def _add(self, module: nn.Module, path: str) -> None:
        prefix = f"{path}." if path else ""
        self.modules[path] = module
        self.weights.update((prefix + name, weight) for name, weight in _own_weights(module).items())
        for name, child in module._modules.items():
            if child is not None and not (name == "parametrizations" and parametrize.is_parametrized(module)):
                self._add(self._unwrap(child, prefix + name), prefix + name)

    def _unwrap(self, module: nn.Module, path: str) -> nn.Module:
        while (inner := _inside(module, path)) is not None:
            self.wrappers.append((path, module))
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


def _own_weights(module: Any) -> dict[str, Tensor]:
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
