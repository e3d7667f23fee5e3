"""Runs a model that needs one pass and generates nothing, such as a classifier, a detector or CLIP."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, modeling_outputs
from transformers.utils import ModelOutput

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.dry_runs import DryRun, find_sources, is_ignored
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.losses import OriginalLoss
from onnx_mps.integrations.transformers.mounting import ShellState
from onnx_mps.integrations.transformers.original import (
    UnknownModel,
    build_original,
    output_class,
)
from onnx_mps.integrations.transformers.partial_runs import Head
from onnx_mps.integrations.transformers.taps import Taps
from onnx_mps.nn.chunked_loss import logits_for_loss

# Arguments of transformers' own that say nothing about a graph's results.
BOOKKEEPING = ("num_items_in_batch", "use_cache", "cache_position", "is_causal")
_FOR_LOSS = ("start_positions", "end_positions", "return_loss", "num_items_in_batch")
# In config.json: the weights of a model of two towers that cannot be read from either graph.
SCALARS = "onnx_mps_scalars"


class Runner:
    """Answers the calls of a model, and of the backbones and towers in it.

    kind: the original's class.
    feeders: by the part's name in `Layout`, what calls each graph.
    """

    scales_embeddings = False  # a graph looks tokens up, and scales the result behind its embedding layer

    def __init__(self, kind: type[PreTrainedModel], config: PreTrainedConfig, feeders: dict[str, Feeder]) -> None:
        self.kind, self.config, self.feeders = kind, config, feeders
        self._answers: dict[tuple[Any, ...], Any] = {}  # of dry runs

    def __getstate__(self) -> dict[str, Any]:
        rebuilt = ("original_loss", "embedder")
        return {name: value for name, value in vars(self).items() if name not in rebuilt} | {"_answers": {}}

    @property
    def output_class(self) -> type[ModelOutput]:
        """The class of the output, if the original's `forward` does not say."""
        if "logits" in self.feeders["model"].results:
            return modeling_outputs.SequenceClassifierOutput
        return modeling_outputs.BaseModelOutputWithPooling

    @cached_property
    def original_loss(self) -> OriginalLoss:
        return OriginalLoss(self.kind, self.config)

    def feeder_under(self, shell: ShellState) -> Feeder:
        return self.feeders["model" if "model" in shell.parts or not shell.parts else shell.parts[0]]

    def calls(self, path: str) -> bool:
        """Whether the whole model calls the shell at `path`, where otherwise a graph calls the block behind it."""
        return False

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        """The fields of the output of `model`, which is the whole model or a shell in it."""
        feeder = self.feeder_under(model._onnx_shell)
        labels = {name: given.pop(name) for name in list(given) if _is_label(name) and name not in feeder.inputs}
        if "input_ids" in given and model.main_input_name != "input_ids" and "input_ids" not in feeder.inputs:
            given.setdefault(model.main_input_name, given.pop("input_ids"))  # the first argument, whatever it is
        run = partial(self.run, model, feeder, dict(given))
        if any(value is not False for name, value in labels.items() if name != "num_items_in_batch"):
            is_wide = self.kind.__name__.endswith("MaskedLM") and "logits" in feeder.outputs
            loss_of = partial(self._loss, model, given=given, labels=labels)
            results = with_loss(feeder.head() if is_wide else None, run, loss_of)
        else:
            results = run()
        if "token_embeddings" in results:  # as sentence-transformers' exports call it
            results.setdefault("last_hidden_state", results["token_embeddings"])
        return results

    def _loss(self, model: Any, results: dict[str, Any], given: dict[str, Any], labels: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.kind.forward).parameters
        is_known = not parameters.keys().isdisjoint(labels) or issubclass(self.kind, UnknownModel)
        if model._onnx_shell.path or not is_known:
            raise InputError("No loss is known for this model's outputs. Leave out labels, and compute one from them.")
        if self.kind.__name__.endswith("Classification") and results["logits"].shape[-1] != self.config.num_labels:
            self.config.num_labels = results["logits"].shape[-1]  # the user has changed a layer of the head
        return self.original_loss(model, results, given, labels)

    def run(self, model: Any, feeder: Feeder, given: dict[str, Any], **options: Any) -> dict[str, Any]:
        """Run one graph, for what the original's `model` would return. `options` are those of `Feeder.run`."""
        for name in BOOKKEEPING:
            given.pop(name, None)
        wants_attentions = given.pop("output_attentions", False)
        if wants_attentions and not any(each.gives("attentions") for each in self.feeders.values()):
            raise InputError("output_attentions is not available, because the file has no such outputs.")
        wants_states = given.pop("output_hidden_states", getattr(model.config, "output_hidden_states", False))
        self._drop_ignored(model, feeder, given)

        wanted = ["hidden_states"] if wants_states and not feeder.gives("hidden_states") else []
        is_backbone = options.pop("is_backbone", self._is_backbone(model))
        if is_backbone and "last_hidden_state" not in feeder.results:
            wanted.append("last_hidden_state")
        taps = self._taps(model, given, wanted, is_backbone) if wanted else None
        results = feeder.run(given, taps=taps, may_skip=hasattr(self.kind, "get_text_features"), **options)
        for name in wanted:
            if not any(found.endswith(name) for found in results):
                frozen = "the model was loaded with trainable=False, which fuses it into one function"
                cause = (
                    frozen if feeder.module._onnx_is_flat else "the file does not name the layers that it comes from"
                )
                raise InputError(f"{name} is not available from {type(model).__name__}, because {cause}.")
        unwanted = ("attentions",) * (not wants_attentions) + ("hidden_states",) * (not wants_states)
        results = {name: y for name, y in results.items() if not (isinstance(y, tuple) and name.endswith(unwanted))}
        if is_backbone and (kind := output_class(model.forward)):  # without what the head has made of it
            return {name: y for name, y in results.items() if name in kind.__dataclass_fields__}  # type: ignore[attr-defined]
        return results

    def _is_backbone(self, model: Any) -> bool:
        """Whether the graph's outputs are those of some module around `model`."""
        return bool(model._onnx_shell.path) and not self.calls(model._onnx_shell.path)

    def _drop_ignored(self, model: Any, feeder: Feeder, given: dict[str, Any]) -> None:
        """Drop the arguments that the original never reads. Exporters leave those out, but callers still pass them."""
        for name in given.keys() - feeder.inputs.keys() - {"inputs_embeds", "position_ids"}:
            if (key := ("ignored", model._onnx_shell.path, name)) not in self._answers:
                parameter = inspect.signature(type(model)._onnx_class[0].forward).parameters.get(name)
                if not isinstance(given[name], Tensor):
                    if parameter is not None and given[name] == parameter.default:
                        del given[name]
                    continue
                may_be_passed = parameter is not None or name in ("token_type_ids", "attention_mask")
                self._answers[key] = may_be_passed and is_ignored(self._original(model), name, given)
            if self._answers[key]:
                del given[name]

    def _taps(self, model: Any, given: Mapping[str, Any], wanted: list[str], is_backbone: bool) -> Taps:
        if (key := ("sources", model._onnx_shell.path)) not in self._answers:
            # Preparing a mask or positions may need their values, and changes nothing about where results come from.
            inputs = {name: x for name, x in given.items() if not name.endswith(("attention_mask", "position_ids"))}
            run = DryRun(self._original(model), inputs | {"output_hidden_states": True})
            if run.error is not None:
                raise InputError(
                    f"{wanted[0]} is not available, because {type(model).__name__} cannot be followed without its "
                    f"weights ({type(run.error).__name__})."
                ) from run.error
            self._answers[key] = find_sources(run)
        sources = {
            name: source
            for name, source in self._answers[key].items()
            if (name.endswith("hidden_states") and "hidden_states" in wanted)
            or (is_backbone and not isinstance(source, list))
        }
        return Taps(model, sources)

    def _original(self, model: Any) -> nn.Module:
        return build_original(self.kind, self.config).get_submodule(model._onnx_shell.path)

    def features(self, model: Any, medium: str, given: dict[str, Any]) -> dict[str, Any] | None:
        """The output of `get_image_features` or its like, if the folder has a graph for that medium alone."""
        main = "input_ids" if medium == "text" else "pixel_values"
        for feeder in self.feeders.values() if hasattr(self.kind, "get_text_features") else ():
            if feeder.inputs.keys() & {"pixel_values", "input_ids"} == {main} and main in given:
                towers = (each for each in model.children() if getattr(each, "feeder", None) is feeder)
                results = self.run(next(towers, model), feeder, given, is_backbone=False)
                embeddings = [y for name, y in results.items() if name.endswith("_embeds")]
                return results | ({"pooler_output": embeddings[0]} if embeddings else {})
        return None

    def before_generating(self, model: Any, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        raise InputError("This file was exported without the head that generating needs.")

    def after_loading(self, model: Any) -> None:
        """Complete the model with what is in none of its graphs."""

    def to_save(self, model: Any, part: str) -> nn.Module:
        """The module to write to a part's file."""
        return self.feeders[part].module


class TwoGraphsRunner(Runner):
    """Runs a model of two towers that has a graph for each. The original's `forward` compares their features.

    The scale of the scores is in neither graph. It starts as in a new model, which will do for training alone.
    """

    def after_loading(self, model: Any) -> None:
        weights = build_original(self.kind, self.config).named_parameters(recurse=False)
        shapes = {name: weight.shape for name, weight in weights if weight.numel() == 1}
        self._fresh = {name: float(getattr(self.config, f"{name}_init_value", 0.0)) for name in shapes}
        saved = getattr(self.config, SCALARS, None) or {}
        for name, shape in shapes.items():
            setattr(model, name, nn.Parameter(torch.full(shape, float(saved.get(name, self._fresh[name])))))

    def to_save(self, model: Any, part: str) -> nn.Module:
        """The module to write to a part's file.

        This also puts the scale into the configuration, since no graph holds it.
        """
        if not self._is_fresh(model):
            setattr(self.config, SCALARS, {name: getattr(model, name).item() for name in self._fresh})
        return super().to_save(model, part)

    def _is_fresh(self, model: Any) -> bool:
        scalars = ((getattr(model, name), value) for name, value in self._fresh.items())
        return bool(self._fresh) and all(scalar.eq(value).all() for scalar, value in scalars)

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        if model._onnx_shell.path:
            return super().__call__(model, given)
        if self._is_fresh(model):
            self._say_that_scale_is_new(bool(given.get("return_loss")))
        return self.kind.forward(model, **given, return_dict=True)

    def _say_that_scale_is_new(self, is_training: bool) -> None:
        problem = f"The original's {' and '.join(self._fresh)} cannot be read from either graph"
        remedy = "Load them with `model.load_state_dict(..., strict=False)`"
        if not is_training:
            raise InputError(f"{problem}, and the scores need them. {remedy}, or use each tower's features.")
        warnings.warn(f"{problem}, so they start as in a new model. {remedy} to go on from its own.", stacklevel=2)


def with_loss(head: Head | None, run: Callable[..., dict[str, Any]], loss_of: Callable[..., Any]) -> dict[str, Any]:
    """The results of `run`, and the fields that `loss_of` makes of them. With a head, the loss may run in chunks."""
    if head is None or (ending := head.ending()) is None:
        results = run()
        return results | loss_of(results)
    results = run(body=head.body)
    with logits_for_loss(ending, results["logits"]) as results["logits"]:
        return results | loss_of(results)


def _is_label(name: str) -> bool:
    return "label" in name or name in _FOR_LOSS
