"""Finds the original's keys and shapes for weights that no layer holds, and that the exporter has reshaped or renamed.

A dry run of the original shows in which module each parameter is used, and whether its values are still its own.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Size, Tensor, nn

from onnx_mps.integrations.transformers.dry_runs import DryRun, run_on_smallest_inputs
from onnx_mps.integrations.transformers.forms import mark_moved, mark_second_name
from onnx_mps.integrations.transformers.matching import is_within
from onnx_mps.integrations.transformers.original import build_original

_MADE_UP = re.compile(r"(weight|bias)(_folded)?(_\d+)?")  # what `load` calls a weight that has lost its name
# BART adds a bias behind its head. Once TorchScript has dropped its name, `load` takes it for the head's own.
_LOGITS_BIAS, _HEADS_BIAS = "final_logits_bias", "lm_head.bias"
# The functions that keep a tensor's values in their order, as long as they keep their count.
_IN_ORDER = {
    "contiguous", "dropout", "flatten", "float", "getitem", "reshape", "squeeze", "to", "type_as", "unsqueeze", "view",
}  # fmt: skip


def mark_loose_weights(model: Any, shapes: Mapping[str, Size]) -> None:
    """Note on the model's modules how their loose weights differ from the original's, whose state has these shapes."""
    state = model.state_dict(keep_vars=True)
    weights = {key: x for key, x in state.items() if isinstance(x, nn.Parameter) and x.shape != shapes.get(key)}
    named = {x: key for key, x in state.items() if key in shapes}
    unnamed: dict[tuple[str, int], list[str]] = defaultdict(list)
    for key, weight in weights.items():
        owner, _, name = key.rpartition(".")
        if key in shapes:
            if weight.numel() == shapes[key].numel() == max(weight.shape, default=1) == max(shapes[key], default=1):
                mark_moved(model.get_submodule(owner), name, name, shapes[key])
        elif weight in named:
            mark_second_name(model, key, named[weight])
        elif _MADE_UP.fullmatch(name):
            unnamed[owner, weight.numel()].append(name)
    missing = shapes.keys() - state.keys()
    if _LOGITS_BIAS in missing and _HEADS_BIAS in weights:
        mark_moved(model, _HEADS_BIAS, _LOGITS_BIAS, shapes[_LOGITS_BIAS])
    if {size for _, size in unnamed} & {shapes[key].numel() for key in missing}:
        original = build_original(model._onnx_runner.kind, model.config)
        modules = [feeder.module for feeder in model._onnx_runner.feeders.values()]
        run = run_on_smallest_inputs(original, modules)
        uses = _find_uses(run, {key: weight for key, weight in original.named_parameters() if key in missing})
        for (owner, size), names in unnamed.items():
            found = [(key, offset) for key, offset in uses[owner].items() if shapes[key].numel() == size]
            if len(found) == len(names) and all(offset is not None and is_within(key, owner) for key, offset in found):
                for name, (key, offset) in zip(names, found):
                    theirs = key.removeprefix(owner).lstrip(".")
                    mark_moved(model.get_submodule(owner), name, theirs, shapes[key], offset or 0)


def _find_uses(run: DryRun, parameters: Mapping[str, Tensor]) -> dict[str, dict[str, int | None]]:
    """Follow parameters to where they meet an activation.

    Returns, by module and key, what had been added to each by then. None if it had changed in another way.
    """
    found: dict[str, dict[str, int | None]] = defaultdict(dict)
    forms = {weight: (key, 0) for key, weight in parameters.items()}
    for operation in run.operations:
        name, tensors, result = operation.name, operation.tensors, operation.result
        reads_values = isinstance(result, Tensor) and not name.endswith("_like")
        for tensor in [x for x in tensors if x in forms] if reads_values else ():
            key, offset = forms[tensor]
            if name in _IN_ORDER and tensor is tensors[0] and result.numel() == tensor.numel():
                forms[result] = key, offset
            elif (
                name in ("add", "radd")
                and len(tensors) == 1
                and [x for x in operation.arguments if x is not tensor] == [1]
            ):
                forms[result] = key, offset + 1
            else:
                is_applied = any(x not in forms and x.ndim > 1 for x in tensors)
                is_whole = is_applied or name in ("expand", "repeat")
                uses = found[operation.running[-1]]
                uses[key] = offset if is_whole and uses.get(key, offset) == offset else None
    return found
