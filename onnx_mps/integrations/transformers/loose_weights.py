"""Finds the original's keys and shapes for weights that no layer holds, and that the exporter has reshaped or renamed.

A dry run of the original shows in which module each parameter is used, and whether its values are still its own.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode

from onnx_mps.integrations.transformers.forms import mark_moved, mark_second_name
from onnx_mps.integrations.transformers.matching import is_within
from onnx_mps.integrations.transformers.original import build_original, dry_run
from onnx_mps.integrations.transformers.restoring import smallest_inputs

_MADE_UP = re.compile(r"(weight|bias)(_folded)?(_\d+)?")  # what `load` calls a weight that has lost its name
# The functions that keep a tensor's values in their order, as long as they keep their count.
_IN_ORDER = {"contiguous", "flatten", "float", "getitem", "reshape", "squeeze", "to", "type_as", "unsqueeze", "view"}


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
    if {size for _, size in unnamed} & {shapes[key].numel() for key in missing}:
        uses = _find_uses(model, missing)
        for (owner, size), names in unnamed.items():
            found = [(key, offset) for key, offset in uses[owner].items() if shapes[key].numel() == size]
            if len(found) == len(names) and all(offset is not None and is_within(key, owner) for key, offset in found):
                for name, (key, offset) in zip(names, found):
                    theirs = key.removeprefix(owner).lstrip(".")
                    mark_moved(model.get_submodule(owner), name, theirs, shapes[key], offset or 0)


def _find_uses(model: Any, keys: set[str]) -> dict[str, dict[str, int | None]]:
    """By module, the parameters among `keys` that its own code uses, in turn; see `_Uses`."""
    original = build_original(model._onnx_runner.kind, model.config)
    uses = _Uses({key: weight for key, weight in original.named_parameters() if key in keys})
    with ExitStack() as stack, suppress(Exception):  # what has been found before the code needs values still holds
        for path, module in original.named_modules():
            stack.enter_context(module.register_forward_pre_hook(partial(uses.enter, path)))
            stack.enter_context(module.register_forward_hook(uses.leave))
        example = smallest_inputs(original, [feeder.module for feeder in model._onnx_runner.feeders.values()])
        with uses:
            dry_run(original, example)
    return uses.found


class _Uses(TorchFunctionMode):
    """Follows parameters to where they meet an activation.

    found: by module and key, what had been added to the parameter by then. None if it had changed in another way.
    """

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.found: dict[str, dict[str, int | None]] = defaultdict(dict)
        self._forms = {weight: (key, 0) for key, weight in parameters.items()}
        self._running: list[str] = []

    def enter(self, path: str, *_: Any) -> None:
        self._running.append(path)

    def leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result, name = function(*arguments, **(keywords or {})), getattr(function, "__name__", "").strip("_")
        tensors = [x for x in (*arguments, *(keywords or {}).values()) if isinstance(x, Tensor)]
        reads_values = isinstance(result, Tensor) and not name.endswith("_like")
        for tensor in [x for x in tensors if x in self._forms] if reads_values else ():
            key, offset = self._forms[tensor]
            if name in _IN_ORDER and tensor is tensors[0] and result.numel() == tensor.numel():
                self._forms[result] = key, offset
            elif name in ("add", "radd") and len(tensors) == 1 and arguments[1] == 1:
                self._forms[result] = key, offset + 1
            else:
                # An activation is a meta tensor too. What the code makes from nothing is real, and gets folded in.
                is_applied = any(x.is_meta and x not in self._forms and x.ndim > 1 for x in tensors)
                is_whole = is_applied or name in ("expand", "repeat")
                uses = self.found[self._running[-1]]
                uses[key] = offset if is_whole and uses.get(key, offset) == offset else None
        return result
