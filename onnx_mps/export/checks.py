"""Finds the states of a module that no file can hold, wherever in the tree they are."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import nn

from onnx_mps.export.refusal import label, refuse_any
from onnx_mps.export.unwrapping import WEIGHT_HOOKS, is_compiled
from onnx_mps.nn.block import Block
from onnx_mps.torch_internals import global_forward_hooks

_METHODS = {"__call__", "forward", "_conv_forward"}  # those that a call of a module goes through
_STOCK_PACKAGES = ("torch.nn.", "onnx_mps.nn.")
_NEFTUNE = "neftune_post_forward_hook"  # `Trainer`'s noise for embeddings, which does nothing in eval mode


def refuse_unsavable(module: nn.Module) -> None:
    refuse_missing_values(module)
    refuse_any([*_changed_code(module), *_patched_classes(module), *_diverged(module)])


def refuse_missing_values(module: nn.Module) -> None:
    stored = (*module.named_parameters(), *module.named_buffers())
    refuse_any(f"the weight {path!r} has no values" for path, x in stored if nn.parameter.is_lazy(x) or x.is_meta)


def _changed_code(root: nn.Module) -> Iterator[str]:
    if any(global_forward_hooks):
        yield "a forward hook is registered for all modules, and may change their results: remove it before saving"
    for path, module in root.named_modules():
        if is_compiled(module):  # it shows the hooks of the module inside
            continue
        if isinstance(module, Block) and module.onnx_graph_edited:
            yield f"the fx graph was edited in {label(path)}"
        for name in sorted(vars(module).keys() & _METHODS):
            yield f"the {name} method of {label(path)} was replaced"
        hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
        if not all(isinstance(hook, WEIGHT_HOOKS) or getattr(hook, "__name__", "") == _NEFTUNE for hook in hooks):
            yield f"{label(path)} has a forward hook, which may change its result: remove the hook before saving"


def _patched_classes(root: nn.Module) -> Iterator[str]:
    """The methods of torch's and our own classes that something else has replaced."""
    kinds = dict.fromkeys(kind for module in root.modules() for kind in type(module).__mro__)
    for kind in (kind for kind in kinds if kind.__module__.startswith(_STOCK_PACKAGES)):
        for name in sorted(vars(kind).keys() & _METHODS):
            namespace = getattr(vars(kind)[name], "__globals__", {"__name__": ""})
            if not namespace.get("__name__", kind.__module__).startswith(_STOCK_PACKAGES):
                yield f"the method {name} of the class {kind.__name__} was replaced: put the code in a subclass"


def _diverged(module: nn.Module) -> Iterator[str]:
    """The weights and statistics that hold NaN or infinity.

    Only what training changes is looked at. A buffer that is a mask may well hold infinities.
    """
    statistics = [(path, x) for path, x in module.named_buffers() if path.rpartition(".")[2].startswith("running_")]
    for path, weight in (*module.named_parameters(), *statistics):
        if weight.is_floating_point() and weight.layout == torch.strided and not weight.isfinite().all():
            yield f"the weight {path!r} holds NaN or infinity, as after training that diverged"
