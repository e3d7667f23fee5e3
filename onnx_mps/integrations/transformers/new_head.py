"""A classifier made of a file without a head, or of a language model, for `from_pretrained(..., num_labels=...)`.

The graph is the backbone. The head, and a pooler that the file lacks, are the original's own layers with fresh weights.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from onnx_mps.integrations.transformers.heads import initialise
from onnx_mps.integrations.transformers.one_pass import Runner
from onnx_mps.integrations.transformers.original import build_original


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
            setattr(shell, name, initialise(model, layer))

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
