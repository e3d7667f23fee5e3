"""Opens an optimizer's `state_dict` of an earlier format, which knows the parameters only by their positions."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from onnx_mps.compat.format2 import EarlierKeys
from onnx_mps.compat.genai import joined_path, with_split_projections
from onnx_mps.compat.inventory import as_stored, rearranged
from onnx_mps.errors import InputError
from onnx_mps.nn.module import OnnxModule


def load_optimizer_state(module: OnnxModule, optimizer: Optimizer, state: dict[str, Any], format: int = 2) -> None:
    """Load a state of format 2 or 3 into an optimizer of the module's parameters. New parameters start afresh.

    The optimizer must group the parameters as the old one did.
    """
    with expect_old_state(module, optimizer, format):
        optimizer.load_state_dict(state)


def expect_old_state(module: OnnxModule, optimizer: Optimizer, format: int = 2) -> RemovableHandle:
    """Have the optimizer's own `load_state_dict` do as `load_optimizer_state`, for callers such as `Trainer`."""
    return optimizer.register_load_state_dict_pre_hook(partial(_upgraded, module, format))


def _upgraded(module: OnnxModule, format: int, optimizer: Optimizer, state: dict[str, Any]) -> dict[str, Any]:
    keys, names = EarlierKeys(module, format), {weight: name for name, weight in module.named_parameters()}
    ranks = {path: rank for rank, path in enumerate(keys.order)}
    upgraded: dict[str, Any] = optimizer.state_dict() | {"state": {}}
    for group, new, old in zip(optimizer.param_groups, upgraded["param_groups"], state["param_groups"], strict=True):
        if not names.keys() >= set(group["params"]):
            raise InputError("The optimizer has parameters that are not the module's.")
        sources = {weight: key for weight in group["params"] for key in keys.old_keys(names[weight])[:1]}
        ordered = sorted(sources.values(), key=partial(_rank, ranks))
        positions = dict.fromkeys(joined_path(module, key) for key in ordered)
        if len(positions) != len(old["params"]):
            raise InputError(f"A stored group has {len(old['params'])} parameters, and should have {len(positions)}.")
        stored = {key: state["state"].get(position, {}) for key, position in zip(positions, old["params"])}
        for position, weight in zip(new["params"], group["params"]):
            entries = stored[joined_path(module, sources[weight])] if weight in sources else {}
            for name, value in entries.items():
                upgraded["state"].setdefault(position, {})[name] = _converted(module, keys, names[weight], value)
        new.update({name: value for name, value in old.items() if name not in ("params", "param_names")})
    return upgraded


def _rank(ranks: dict[str, int], key: str) -> int:
    """Where the key came among the parameters. What lies inside a layer, such as an adapter, has the layer's place."""
    return ranks[key] if key in ranks else _rank(ranks, key.rpartition(".")[0])


def _converted(module: OnnxModule, keys: EarlierKeys, name: str, value: Any) -> Any:
    """An entry of a parameter's state, such as its momentum, laid out as the parameter `name` is now."""
    if not isinstance(value, Tensor):
        return value
    old_key = keys.old_keys(name)[0]
    value = with_split_projections(module, {joined_path(module, old_key): value})[old_key]
    if value.ndim and name in keys.weights:
        new, _, old = keys.weights[name][0]
        return rearranged(module.get_parameter(name), [(new._replace(offset=0), as_stored(value, old))])
    return value.clone()  # the parts of one parameter must not count their steps in one tensor
