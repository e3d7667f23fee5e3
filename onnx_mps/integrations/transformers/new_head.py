"""A new head for another number of labels, as in `from_pretrained(..., num_labels=...)`.

A classifier's head is resized. A file without a head, or a language model, becomes the backbone of a classifier whose
head, and any pooler that the file lacks, are the original's own layers with fresh weights.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from onnx_mps.errors import InputError
from onnx_mps.export.editing.call_sites import call_sites_in
from onnx_mps.integrations.transformers.one_pass import Runner
from onnx_mps.integrations.transformers.original import build_original


def set_labels(config: PreTrainedConfig, labels: Mapping[str, Any]) -> None:
    """Put the label options of `from_pretrained` into the configuration."""
    names = {int(number): label for number, label in labels.get("id2label", {}).items()}
    count = labels.get("num_labels", len(names) or config.num_labels)
    if names and len(names) != count:
        raise InputError(f"num_labels is {count}, but id2label has {len(names)} labels.")
    if count != config.num_labels:
        config.num_labels, config.problem_type = count, None
    if names:
        config.id2label, config.label2id = names, {label: number for number, label in names.items()}
    for name in labels.keys() & {"label2id", "problem_type"}:
        setattr(config, name, labels[name])


def count_labels(model: Any, head: nn.Module) -> None:
    """Let the configuration follow a head that the user has put in."""
    widths = [layer.out_features for layer in head.modules() if isinstance(layer, nn.Linear)]
    if widths and "Classification" in type(model).__name__ and model.config.num_labels != widths[-1]:
        model.config.num_labels = model.num_labels = widths[-1]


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
        model.set_submodule(path, _initialise(model, after[path]))


def _shapes(layer: nn.Module) -> list[torch.Size]:
    return [weight.shape for weight in layer.parameters(recurse=False)]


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


def _initialise(model: Any, head: nn.Module) -> nn.Module:
    """Give a module from the meta device the weights that it would start with in the original."""
    for layer in head.to_empty(device="cpu").modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()  # type: ignore[operator]
        model._init_weights(layer)
    return head.to(model.dtype)


class NewHeadRunner(Runner):
    """Runs the original's own `forward`, in which the backbone is the graph."""

    def calls(self, path: str) -> bool:
        return path == self.kind.base_model_prefix

    def after_loading(self, model: Any) -> None:
        fresh, backbone = build_original(self.kind, self.config), model.base_model
        lacking = [(model, name, child) for name, child in fresh.named_children() if child is not fresh.base_model]
        if "pooler_output" not in self.feeders["model"].results and getattr(fresh.base_model, "pooler", None):
            lacking.append((backbone, "pooler", fresh.base_model.pooler))
        for shell, name, layer in lacking:
            shell._onnx_shell.absent -= {name}
            setattr(shell, name, _initialise(model, layer))

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        if not model._onnx_shell.path:
            return self.kind.forward(model, **given, return_dict=True)
        return _pooled(dict(super().__call__(model, given)), model._onnx_shell.spare._modules.get("pooler"))

    def to_save(self, model: Any, part: str) -> nn.Module:
        return _Classifier(model)


def _pooled(results: dict[str, Any], pooler: nn.Module | None) -> dict[str, Any]:
    return results if pooler is None else results | {"pooler_output": pooler(results["last_hidden_state"])}


class _Classifier(nn.Module):
    """The same model in the form that `save_onnx` takes: the graph's module as a child, and its inputs as arguments."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.prefix = model.base_model_prefix
        self.inputs, self.outputs = list(model.feeder.inputs), list(model.feeder.outputs)
        self._modules |= {self.prefix: model.onnx_module, **model._onnx_shell.spare._modules}
        self.pooler = model.base_model._onnx_shell.spare._modules.get("pooler")
        vars(self)["original"] = build_original(model._onnx_runner.kind, model.config)  # not as a child

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        returned = self._modules[self.prefix](*(inputs[name] for name in self.inputs))  # type: ignore[misc]
        results = dict(zip(self.outputs, returned if isinstance(returned, tuple) else [returned]))
        results = _pooled({"last_hidden_state": results.get("token_embeddings")} | results, self.pooler)
        output = BaseModelOutputWithPoolingAndCrossAttentions(
            results["last_hidden_state"], results.get("pooler_output")
        )
        original: Any = copy.copy(self.original)
        vars(original).update({"_modules": self._modules, self.prefix: lambda *_, **__: output})
        taken = inspect.signature(original.forward).parameters
        logits = original.forward(**{name: x for name, x in inputs.items() if name in taken}).logits
        # A decoder keeps the inputs for its cache, which are known by their outputs.
        return {"logits": logits} | {name: y for name, y in results.items() if name.startswith("present")}
