"""Sees through what other libraries put around a module or its weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from onnx_mps.export.refusal import label, refusal
from onnx_mps.nn.kept import KeptGraph

_TOLERANCE = 1e-4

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
    if isinstance(bias := vars(module).get("bias", stored.get("bias")), Tensor) and not loaded_from(module):
        weights["bias"] = bias  # a stock layer adds it however it is held, also as a plain attribute
    for name, weight, parts in _derived_weights(module):
        weights[name] = weight
        for part in parts:
            del weights[f"{name}_{part}"]
    return weights


def _derived_weights(module: Any) -> Iterator[tuple[str, Tensor, tuple[str, ...]]]:
    """Each weight that a hook or parametrization computes, with its name and those of its stored parts.

    It is computed afresh, since what a hook left is from before the last step.
    """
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


class LoadedFrom(NamedTuple):
    """The place at which a model, a block or a quantised layer was loaded. It keeps it when it is copied or moved."""

    kept: KeptGraph
    path: str


def loaded_from(module: nn.Module) -> LoadedFrom | None:
    state = vars(module)
    return LoadedFrom(state["_onnx_kept"], state["_onnx_path"]) if "_onnx_kept" in state else None


def chain_loaded_from(module: nn.Module) -> LoadedFrom | None:
    """Where a Sequential was loaded. Users edit those freely, so it says nothing about its children now."""
    place = vars(module).get("_onnx_loaded_at")
    return place and LoadedFrom(*place)


def is_from_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def without_peft(wrapper: Any, path: str) -> nn.Module | None:
    """The module that computes what the wrapper computes now."""
    from peft import PeftMixedModel, PeftModel
    from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
    from peft.utils.other import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(wrapper, PeftModel | PeftMixedModel):
        if any(config.is_prompt_learning for config in wrapper.peft_config.values()):
            raise refusal("a learned prompt is not a weight of the graph")
        return wrapper.base_model
    if isinstance(wrapper, BaseTuner):
        return wrapper.model
    if isinstance(wrapper, BaseTunerLayer) and loaded_from(wrapper.get_base_layer()):
        return None  # merging would round the adapter away in the quantised weights
    if isinstance(wrapper, BaseTunerLayer):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.device("cpu"):
            return _merged(wrapper, path)
    if not isinstance(wrapper, ModulesToSaveWrapper | TrainableTokensWrapper):
        return None
    if wrapper.disable_adapters or not wrapper.active_adapters:
        return wrapper.original_module
    if isinstance(wrapper, TrainableTokensWrapper):
        return wrapper.token_adapter
    return dict(wrapper.modules_to_save).get(wrapper.active_adapters[0], wrapper.original_module)


def _merged(adapted: Any, path: str) -> nn.Module:
    """Merges a copy, and checks it: peft's merge is not exact for every method and mix of adapters."""
    if adapted.merged and not adapted.disable_adapters:
        return adapted.base_layer
    try:
        layer = copy.deepcopy(adapted).cpu().eval()
        if not any(weight.dtype == torch.float64 for weight in layer.parameters()):
            layer.float()
        probe = _probe(layer.get_base_layer())
        expected = layer(probe)  # which also unmerges a disabled adapter
        if not layer.disable_adapters:
            layer.merge()
        error = (layer.get_base_layer()(probe) - expected).norm()
    except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError) as cause:
        raise refusal(f"the adapter of {label(path)} cannot be merged: {cause}") from cause
    if error > _TOLERANCE * expected.norm():
        raise refusal(f"merging the adapters of {label(path)} changes its result")
    return layer.get_base_layer()


def _probe(layer: Any) -> Tensor:
    if isinstance(layer, nn.Embedding):
        return torch.arange(0, layer.num_embeddings, math.ceil(layer.num_embeddings / 64))
    if hasattr(layer, "kernel_size"):
        shape = [
            layer.in_channels,
            *(n * d + 2 * p for n, d, p in zip(layer.kernel_size, layer.dilation, layer.padding)),
        ]
    else:
        shape = [layer.weight.shape[1]] if isinstance(layer, nn.Linear) else list(layer.weight.shape)
    return torch.randn(2, *shape, dtype=layer.weight.dtype, generator=torch.Generator().manual_seed(0))


def is_plain_lora(module: Any) -> bool:
    """Whether it adds `B(A(x))` for each active adapter, and nothing else. Variants such as DoRA are exported."""
    from peft.tuners.lora import layer as lora

    kinds = (lora.Linear, lora.Embedding, lora.Conv1d, lora.Conv2d, lora.Conv3d)
    return type(module) in kinds and not module.merged and not module.lora_variant.keys() & set(module.active_adapters)
