"""Models that run once and generate nothing: encoders of text, images and sound, with or without a task's head."""

from __future__ import annotations

import warnings
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import modeling_outputs
from transformers.loss import loss_utils
from transformers.utils import ModelOutput

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.base import OnnxPreTrainedModel, as_output
from onnx_mps.nn.layers.quantized import QuantizedLayer


class OnnxModel(OnnxPreTrainedModel):
    """A model without a head, or with one whose loss is not known here. Its outputs have the file's names."""

    accepts_loss_kwargs = False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        position_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        input_values: Tensor | None = None,
        input_features: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> Any:
        """The usual inputs are spelled out because `Trainer` drops the columns that it does not find here."""
        # The first positional argument is the main input, whatever that is.
        inputs |= {"pixel_values": pixel_values, "input_values": input_values, "input_features": input_features}
        if input_ids is not None:
            inputs[self.main_input_name] = input_ids
        inputs |= {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        inputs |= {"position_ids": position_ids, "inputs_embeds": inputs_embeds}
        results = self._run(inputs)
        if "token_embeddings" in results:  # as sentence-transformers' exports call it
            results.setdefault("last_hidden_state", results["token_embeddings"])
        if labels is not None:
            results["loss"] = self._loss(results.get("logits"), labels.to(self.device), inputs)
        return as_output(self._output_class(), results, return_dict)

    def _output_class(self) -> type[ModelOutput]:
        if "logits" in self.feeder.results:
            return modeling_outputs.SequenceClassifierOutput
        return modeling_outputs.BaseModelOutputWithPooling

    def _loss(self, logits: Any, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
        raise InputError("No loss is known for this model's outputs. Leave out labels, and compute one from them.")


class _Classifier(OnnxModel):
    output_class: ClassVar[type[ModelOutput]]

    def _output_class(self) -> type[ModelOutput]:
        return self.output_class

    def _loss(self, logits: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
        return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class _Labeller(_Classifier):
    """A classifier whose labels the configuration counts."""

    def __setattr__(self, name: str, value: Any) -> None:
        """A new head may have another number of labels."""
        super().__setattr__(name, value)
        if name in ("classifier", "score") and isinstance(value, nn.Module):
            widths = [layer.out_features for layer in value.modules() if isinstance(layer, nn.Linear)]
            if widths:
                self._count_labels(widths[-1])

    def _count_labels(self, count: int) -> None:
        if self.config.num_labels != count:
            self.config.num_labels = count

    def _follow_head(self, logits: Tensor) -> None:
        self._count_labels(logits.shape[-1])
        for name, child in self.onnx_module.named_children():
            copies = getattr(child, "modules_to_save", {})
            if torch.is_grad_enabled() and any(isinstance(layer, QuantizedLayer) for layer in copies.values()):
                warnings.warn(
                    f"The weight of {name!r} is quantised, so peft cannot train it. Before get_peft_model, set "
                    f"model.{name} = nn.Linear(...), or load with dequantize=True.",
                    stacklevel=2,
                )


class OnnxModelForSequenceClassification(_Labeller):
    """Labels or scores for a whole text, image or sound."""

    output_class = modeling_outputs.SequenceClassifierOutput

    def _loss(self, logits: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
        self._follow_head(logits)
        return loss_utils.ForSequenceClassificationLoss(labels, logits.float(), self.config)


class OnnxModelForTokenClassification(_Labeller):
    """A label for each token."""

    output_class = modeling_outputs.TokenClassifierOutput

    def _loss(self, logits: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
        self._follow_head(logits)
        return super()._loss(logits, labels, inputs)


class OnnxModelForMaskedLM(_Classifier):
    """A word for each token."""

    output_class = modeling_outputs.MaskedLMOutput


class OnnxModelForMultipleChoice(_Classifier):
    """One of several texts."""

    output_class = modeling_outputs.MultipleChoiceModelOutput


class OnnxModelForCTC(_Classifier):
    """A letter or a blank for each frame of a sound, as in Wav2Vec2."""

    output_class = modeling_outputs.CausalLMOutput

    def _loss(self, logits: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Tensor:
        # torch has no CTC loss for mps.
        scores, labels, config = logits.float().log_softmax(-1).transpose(0, 1).cpu(), labels.cpu(), self.config
        frames = torch.full((len(labels),), len(scores))
        if inputs["attention_mask"] is not None:
            frames = inputs["attention_mask"].sum(-1).cpu()
            for kernel, stride in zip(config.conv_kernel, config.conv_stride):
                frames = (frames - kernel) // stride + 1
        real = labels >= 0
        options = (config.pad_token_id, config.ctc_loss_reduction, config.ctc_zero_infinity)
        return F.ctc_loss(scores, labels[real], frames, real.sum(-1), *options).to(logits.device)


class OnnxModelForQuestionAnswering(OnnxPreTrainedModel):
    """Where an answer starts and ends."""

    accepts_loss_kwargs = False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        start_positions: Tensor | None = None,
        end_positions: Tensor | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> Any:
        inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "token_type_ids": token_type_ids}
        results = self._run(inputs)
        if start_positions is not None and end_positions is not None:
            positions = (start_positions.to(self.device), end_positions.to(self.device))
            results["loss"] = loss_utils.ForQuestionAnsweringLoss(
                results["start_logits"], results["end_logits"], *positions
            )
        return as_output(modeling_outputs.QuestionAnsweringModelOutput, results, return_dict)
