"""A new head for another number of labels."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from onnx_mps.errors import InputError
from onnx_mps.export.editing.call_sites import call_sites_in


def resize_heads(model: Any, old: nn.Module, new: nn.Module) -> None:
    """Put in a fresh layer wherever the original's has another size with the new labels than with the file's.

    old, new: the original, built for the two numbers of labels.
    """
    before, after = dict(old.named_modules()), dict(new.named_modules())
    changed = [path for path, layer in after.items() if _shapes(layer) != _shapes(before[path])]
    present = dict(model.named_modules(remove_duplicate=False))
    if not any(path in present for path in changed):
        raise InputError(
            "This file has no head whose width is the number of labels. Export the model for a classification task, "
            "or without any head."
        )
    for path in (path for path in changed if path in present):
        model.set_submodule(path, initialise(model, after[path]))


def find_states(model: Any) -> str:
    """The file's name for the last hidden states of a language model, which the first layer of its head reads."""
    module, backbone = model.onnx_module, set(model.base_model.modules())
    for site in call_sites_in(module.onnx_program):
        layer = module.get_submodule(site.path)
        if isinstance(layer, nn.Linear) and layer not in backbone and site.reads[0] and not site.branch:
            return site.reads[0]
    raise InputError(
        "The head of this language model cannot be told from its backbone, so no classifier can take its place. "
        "Load it with trainable=True, or export the model without any head."
    )


def initialise(model: Any, head: nn.Module) -> nn.Module:
    """Give a module from the meta device the weights that it would start with in the original."""
    for layer in head.to_empty(device="cpu").modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
        model._init_weights(layer)
    return head.to(model.dtype)


def _shapes(layer: nn.Module) -> list[torch.Size]:
    return [weight.shape for weight in layer.parameters(recurse=False)]


def count_labels(model: Any, head: nn.Module) -> None:
    """Let the configuration follow a head that the user has put in."""
    widths = [layer.out_features for layer in head.modules() if isinstance(layer, nn.Linear)]
    if widths and "Classification" in type(model).__name__ and model.config.num_labels != widths[-1]:
        model.config.num_labels = model.num_labels = widths[-1]
