"""Weights that the original's `state_dict` has in another form than a graph's layers hold them.

A layer gets an attribute that says so. Pickles hold those attributes, so their names must stay.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.pytorch_utils import Conv1D

from onnx_mps.compat.inventory import weight_at

_TRANSPOSED = "_onnx_transposed"  # the weight is the other way round, as in GPT-2
_NORMED = "_onnx_normed"  # the weight is a length and a direction, as in wav2vec 2.0. It holds `weight_norm`'s dim
# One table of positions, which the TorchScript exporter has cut into the patches' rows and the class token's, to
# resize the former. It holds the table's name and shape.
_JOINED = "_onnx_joined"
_UNLISTED = "_onnx_unlisted"  # the buffers that are left out, such as Swin's index
_RENAMED = "_onnx_renamed"  # by the original's key, ours for the same tensor, if it has no other
_ALIASES = "_onnx_aliases"  # likewise, where the original has the tensor under our key too
# By the original's key, ours for the same values, the original's shape, and what ours has added to them.
_MOVED = "_onnx_moved"
_SECONDS = "_onnx_seconds"  # by a key that the original lacks, its key for the same tensor
_FROZEN_NORM = "_onnx_frozen_norm"  # a BatchNorm is only a scale and a shift, as DETR's are. It holds the epsilon

_NORM_STATE = ("weight", "bias", "running_mean", "running_var")
_LENGTH, _DIRECTION = "parametrizations.weight.original0", "parametrizations.weight.original1"


def mark_form(layer: nn.Module, original: Any) -> None:
    """Note on a module how its original stores their tensors."""
    marks, weights = vars(layer), dict(layer.named_parameters(recurse=False))
    if isinstance(original, Conv1D):
        marks[_TRANSPOSED] = True
    if is_frozen_norm(layer, original):
        marks[_FROZEN_NORM] = getattr(original, "eps", 1e-5)
    steps: Any = original.parametrizations["weight"] if parametrize.is_parametrized(original, "weight") else ()
    if [type(step).__name__ for step in steps] == ["_WeightNorm"] and "weight" in weights:
        marks[_NORMED] = steps[0].dim
    if weights.keys() >= {"weight", "weight_1"} and weights["weight"].numel() > weights["weight_1"].numel():
        size = weights["weight"].numel() + weights["weight_1"].numel()
        for name, table in original.named_parameters(recurse=False):
            if "position" in name and table.numel() == size:
                marks[_JOINED] = name, table.shape
    # A table of which the file has looked up every row.
    if (
        isinstance(original, nn.Embedding)
        and getattr(weights.get("weight_folded"), "shape", ()) == original.weight.shape
    ):
        marks[_RENAMED] = {"weight": "weight_folded"}
    if names := original._non_persistent_buffers_set & (layer._buffers.keys() - layer._non_persistent_buffers_set):
        marks[_UNLISTED] = names


def is_frozen_norm(layer: nn.Module, original: nn.Module) -> bool:
    """Whether the original is a BatchNorm without parameters, and the layer the scale and shift that it comes to."""
    if original._parameters or not original._buffers.keys() >= set(_NORM_STATE):
        return False
    size = original.get_buffer("weight").numel()
    return {key: tensor.numel() for key, tensor in layer.state_dict().items()} == {"weight": size, "bias": size}


def had_frozen_norms_train(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether the module's state is from before its frozen norms had the original's keys, when they were Parameters."""
    paths = [path for path, layer in module.named_modules() if _FROZEN_NORM in vars(layer)]
    return any(f"{path}.weight" in state and f"{path}.running_var" not in state for path in paths)


def mark_moved(layer: nn.Module, ours: str, theirs: str, shape: torch.Size, offset: int = 0) -> None:
    vars(layer).setdefault(_MOVED, {})[theirs] = ours, shape, offset


def mark_second_name(model: nn.Module, ours: str, theirs: str) -> None:
    vars(model).setdefault(_SECONDS, {})[ours] = theirs


def mark_aliases(model: nn.Module, tied: Mapping[str, Tensor]) -> None:
    """Note the second names of biases, such as RoBERTa's `lm_head.bias`. `tied` has the original's parameters."""
    ours = {key for key, _ in model.named_parameters(remove_duplicate=False)}
    firsts = {id(tensor): key for key, tensor in tied.items() if key in ours and key.endswith("bias")}
    vars(model)[_ALIASES] = {key: firsts[id(x)] for key, x in tied.items() if key not in ours and id(x) in firsts}


def as_original(state: dict[str, Any], prefix: str, module: nn.Module) -> None:
    """Give the module's entries the original's form. A transposed weight is a view."""
    for at, layer in _layers(module, prefix):
        marks = _marks(at, layer)
        for name in marks.get(_UNLISTED, ()):
            state.pop(at + name, None)
        for theirs, ours in (marks.get(_RENAMED, {}) | marks.get(_ALIASES, {})).items():
            if at + ours in state:
                state[at + theirs] = state.pop(at + ours) if _RENAMED in marks else state[at + ours]
        for ours, theirs in marks.get(_SECONDS, {}).items():
            if _are_one(state.get(at + ours), state.get(at + theirs)):
                del state[at + ours]
        for theirs, (ours, shape, offset) in marks.get(_MOVED, {}).items():
            if _has_size(state.get(at + ours), shape) and not (ours.endswith(".bias") and _adapts_biases(layer)):
                value = state.pop(at + ours)
                state[at + theirs] = (value - offset if offset else value).reshape(shape)
        if not isinstance(weight := state.get(f"{at}weight"), Tensor):
            continue
        if _TRANSPOSED in marks:
            state[f"{at}weight"] = weight.t()
        elif _FROZEN_NORM in marks:
            state[f"{at}weight"], state[f"{at}bias"] = weight.flatten(), state[f"{at}bias"].flatten()
            state[f"{at}running_mean"] = weight.new_zeros(weight.numel())
            state[f"{at}running_var"] = weight.new_full([weight.numel()], 1 - marks[_FROZEN_NORM])
        elif _NORMED in marks:
            state[at + _LENGTH] = torch.norm_except_dim(weight, 2, marks[_NORMED])
            state[at + _DIRECTION] = state.pop(f"{at}weight")
        elif _JOINED in marks:
            name, shape = marks[_JOINED]
            parts = [_rows(state.pop(at + each)) for each in ("weight", "weight_1")]
            state[at + name] = torch.cat(parts[::-1] if _token_is_first(shape) else parts).view(shape)


def as_loaded(state: dict[str, Any], prefix: str, module: nn.Module) -> None:
    """The reverse of `as_original`."""
    for at, layer in _layers(module, prefix):
        marks = _marks(at, layer)
        for name in marks.get(_UNLISTED, ()):
            state.setdefault(at + name, layer._buffers[name])
        for theirs, ours in (marks.get(_RENAMED, {}) | marks.get(_ALIASES, {})).items():
            if at + theirs in state:
                state.setdefault(at + ours, state.pop(at + theirs))
        for ours, theirs in marks.get(_SECONDS, {}).items():
            with suppress(AttributeError):  # its layer has been wrapped or replaced
                if _has_size(value := state.get(at + theirs), shape := layer.get_parameter(ours).shape):
                    state.setdefault(at + ours, value.reshape(shape))
        for theirs, (ours, shape, offset) in marks.get(_MOVED, {}).items():
            if _has_size(state.get(at + theirs), shape) and _has_size(own := weight_at(layer, ours), shape):
                value = state.pop(at + theirs)
                state[at + ours] = (value + offset if offset else value).reshape(own.shape)
        if _TRANSPOSED in marks and isinstance(weight := state.get(f"{at}weight"), Tensor):
            state[f"{at}weight"] = weight.t()
        elif _FROZEN_NORM in marks and state.keys() >= {at + name for name in _NORM_STATE}:
            weight, bias, mean, variance = (state.pop(at + name) for name in _NORM_STATE)
            scale = weight * (variance + marks[_FROZEN_NORM]).rsqrt()
            for name, value in (("weight", scale), ("bias", bias - mean * scale)):
                state[at + name] = value.reshape(getattr(layer, name).shape)
        elif _NORMED in marks and state.keys() >= {at + _LENGTH, at + _DIRECTION}:
            length, direction = state.pop(at + _LENGTH), state.pop(at + _DIRECTION)
            state[f"{at}weight"] = direction * (length / torch.norm_except_dim(direction, 2, marks[_NORMED]))
        elif _JOINED in marks and getattr(state.get(at + marks[_JOINED][0]), "shape", None) == marks[_JOINED][1]:
            table = state.pop(at + marks[_JOINED][0])
            patches, token = layer.get_parameter("weight"), layer.get_parameter("weight_1")
            count = len(_rows(token))
            rows = _rows(table).roll(-count, 0) if _token_is_first(table.shape) else _rows(table)
            state[f"{at}weight"] = (rows[:-count].T if patches.ndim == 4 else rows[:-count]).reshape(patches.shape)
            state[f"{at}weight_1"] = rows[-count:].reshape(token.shape)


def _marks(prefix: str, layer: nn.Module) -> Mapping[str, Any]:
    """The layer's marks. peft looks for the keys of its copy in `modules_to_save`, so those must stay."""
    is_copy = ".modules_to_save." in prefix
    return {_TRANSPOSED: True} if is_copy and _TRANSPOSED in vars(layer) else {} if is_copy else vars(layer)


def _adapts_biases(model: nn.Module) -> bool:
    """Whether peft trains all of the model's biases. It saves those whose keys end in `.bias`."""
    return any(getattr(config, "bias", None) == "all" for config in vars(model).get("peft_config", {}).values())


def _has_size(value: Any, shape: torch.Size) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.numel() == shape.numel()


def _are_one(first: Any, second: Any) -> bool:
    return isinstance(first, Tensor) and isinstance(second, Tensor) and first.data_ptr() == second.data_ptr()


def _rows(part: Tensor) -> Tensor:
    """A part of a table as a row for each position. The patches' part may be laid out as an image."""
    return part.flatten(2)[0].T if part.ndim == 4 else part.flatten(0, -2)


def _token_is_first(shape: torch.Size) -> bool:
    """So it is among ViT's positions, which have an axis for the batch. In BEiT's table of biases it is last."""
    return len(shape) == 3


def _layers(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The module and those in it, with the prefix of their keys. A shell among them converts its own entries."""
    yield prefix, module
    for name, child in module._modules.items():
        if child is not None and not hasattr(child, "_onnx_shell"):
            yield from _layers(child, f"{prefix}{name}.")
