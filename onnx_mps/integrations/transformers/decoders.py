"""Models that generate: decoders and encoder-decoders. `generate` itself is transformers' own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, GenerationConfig, GenerationMixin, PreTrainedConfig
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast, Seq2SeqLMOutput
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.base import OnnxPreTrainedModel, as_output
from onnx_mps.integrations.transformers.feeding import PER_TOKEN, Feeder
from onnx_mps.integrations.transformers.split_decoders import SWITCH
from onnx_mps.nn.module import OnnxModule
from onnx_mps.ops.contrib.decoding_step import owning_caches


class _Decoder(OnnxPreTrainedModel, GenerationMixin):
    accepts_loss_kwargs = True
    generate = owning_caches()(GenerationMixin.generate)

    def _prepare_generation_config(self, *arguments: Any, **options: Any) -> tuple[GenerationConfig, dict[str, Any]]:
        """A file without a cache is given the whole text at each step."""
        config, model_arguments = super()._prepare_generation_config(*arguments, **options)  # type: ignore[misc]
        if not self.feeder.cache:
            config.use_cache = False
        return config, model_arguments

    def _prepare_position_ids_for_generation(self, *arguments: Any) -> Tensor | None:
        return super()._prepare_position_ids_for_generation(*arguments) if self.feeder.needs_positions else None

    def _decode(
        self, given: dict[str, Any], cache: Cache | None, use_cache: bool | None, logits_to_keep: int | Tensor = 0
    ) -> dict[str, Any]:
        if (by_older_name := given.pop("past_key_values", None)) is not None:
            cache = by_older_name
        if cache is not None and not isinstance(cache, Cache):
            raise InputError(f"The cache must be a transformers Cache, not a {type(cache).__name__}.")
        if use_cache is None:
            use_cache = getattr(self.config, "use_cache", True)
        if cache is None and use_cache and self.feeder.cache:
            cache = self.feeder.cache.new_cache()
        tokens = given["input_ids"] if given["input_ids"] is not None else given["inputs_embeds"]
        if tokens is None:
            raise InputError("Pass input_ids or inputs_embeds.")
        length = tokens.shape[-1] if given["input_ids"] is not None else tokens.shape[1]
        if length > 1 and SWITCH in self.feeder.inputs and cache is not None and cache.get_seq_length():
            # The branch with a cache is traced on one token, and many such exports are right for no other length.
            steps = [self._run(_part(given, i, i + 1, length), cache, is_causal=True) for i in range(length)]
            kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
            return {"logits": torch.cat([step["logits"] for step in steps], 1)[:, kept], "cache": cache}
        is_packed = self.feeder.counts_tokens and given["attention_mask"] is not None
        if length > 1 and is_packed and self.feeder.gives_only_last_logits:
            # Packing would put padding last, so the last token gets a step of its own.
            between = self.feeder.cache.new_cache() if cache is None else cache
            self._run(_part(given, 0, length - 1, length), between, is_causal=True)
            return self._run(_part(given, length - 1, length, length), between, is_causal=True) | {"cache": cache}
        return self._run(given, cache, is_causal=True, logits_to_keep=logits_to_keep) | {"cache": cache}

    def _logits_for_loss(self, results: Mapping[str, Any]) -> Tensor:
        if self.feeder.gives_only_last_logits and SWITCH not in self.feeder.inputs:
            raise InputError("This file gives only the last token's logits, so it has no loss for labels.")
        return results["logits"].contiguous()


def _part(given: Mapping[str, Any], start: int, stop: int, length: int) -> dict[str, Any]:
    """The arguments for some of `length` new tokens."""
    part = dict(given) | {name: given[name][:, start:stop] for name in PER_TOKEN if given.get(name) is not None}
    if (mask := given["attention_mask"]) is not None:
        part["attention_mask"] = mask[:, : mask.shape[1] - length + stop]
    return part


class OnnxModelForCausalLM(_Decoder):
    """A decoder, such as GPT-2 or Llama."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        token_type_ids: Tensor | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> Any:
        # Not in the signature, where `Trainer` would take it for a label that every batch must have.
        shift_labels = inputs.pop("shift_labels", None)
        inputs |= {"input_ids": input_ids, "attention_mask": attention_mask, "position_ids": position_ids}
        inputs |= {"inputs_embeds": inputs_embeds, "token_type_ids": token_type_ids}
        results = self._decode(inputs, cache, use_cache, logits_to_keep)
        if labels is not None or shift_labels is not None:
            logits, count = self._logits_for_loss(results), inputs.get("num_items_in_batch")
            results["loss"] = ForCausalLMLoss(logits, labels, logits.shape[-1], count, shift_labels=shift_labels)
        return as_output(CausalLMOutputWithPast, results, return_dict)

    def _get_name(self) -> str:
        """`Trainer`'s label smoothing shifts the labels only for the names of transformers' own decoders."""
        return MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(self.config.model_type, "LlamaForCausalLM")


class OnnxEncoder(OnnxPreTrainedModel):
    """The encoder of an encoder-decoder."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        input_features: Tensor | None = None,
        input_values: Tensor | None = None,
        pixel_values: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
    ) -> Any:
        """Has no `**inputs`, so that `generate` passes only what an encoder takes."""
        inputs = {"input_features": input_features, "input_values": input_values, "pixel_values": pixel_values}
        if input_ids is not None:
            inputs[self.main_input_name] = input_ids
        if self.config.model_type != "whisper":  # whose encoder ignores the mask in transformers too
            inputs["attention_mask"] = attention_mask
        wishes = {"output_attentions": output_attentions, "output_hidden_states": output_hidden_states}
        results = self._run(inputs | wishes | {"inputs_embeds": inputs_embeds})
        results = {name.removeprefix("encoder_"): result for name, result in results.items()}
        return as_output(BaseModelOutput, results, return_dict)


class OnnxModelForSeq2SeqLM(_Decoder):
    """An encoder-decoder, such as T5. `onnx_module` is the decoder, and `encoder.onnx_module` the encoder."""

    def __init__(self, config: PreTrainedConfig, module: OnnxModule, feeder: Feeder, encoder: OnnxEncoder) -> None:
        super().__init__(config, module, feeder)
        self.add_module("encoder", encoder)
        self.main_input_name = encoder.main_input_name

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        encoder_outputs: Any = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        decoder_inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        input_features: Tensor | None = None,
        input_values: Tensor | None = None,
        pixel_values: Tensor | None = None,
        decoder_position_ids: Tensor | None = None,
        return_dict: bool | None = None,
        **inputs: Any,
    ) -> Any:
        if encoder_outputs is None:
            encoder_outputs = self.encoder(
                input_ids, attention_mask, input_features, input_values, pixel_values, inputs_embeds
            )
        if decoder_input_ids is None and decoder_inputs_embeds is None:
            if labels is None:
                raise InputError("Pass decoder_input_ids or labels, or call generate.")
            decoder_input_ids = self.prepare_decoder_input_ids_from_labels(labels)
        inputs |= {"input_ids": decoder_input_ids, "attention_mask": decoder_attention_mask}
        inputs |= {"inputs_embeds": decoder_inputs_embeds, "position_ids": decoder_position_ids}
        inputs["encoder_hidden_states"] = encoder_outputs[0]
        if "encoder_attention_mask" in self.feeder.inputs:
            inputs["encoder_attention_mask"] = attention_mask
        results = self._decode(inputs, cache, use_cache) | {"encoder_last_hidden_state": encoder_outputs[0]}
        if labels is not None:
            logits, count = self._logits_for_loss(results), inputs.get("num_items_in_batch")
            results["loss"] = ForMaskedLMLoss(logits, labels.contiguous(), logits.shape[-1], count)
        return as_output(Seq2SeqLMOutput, results, return_dict)

    def prepare_decoder_input_ids_from_labels(self, labels: Tensor) -> Tensor:
        """The labels one step later, behind the decoder's first token, with padding in place of -100."""
        padding = self._token("pad_token_id")
        ids = labels.masked_fill(labels == -100, padding)
        if self.config.model_type in ("mbart", "plbart"):  # these start with the language, which is the last label
            first = ids.gather(1, (ids != padding).sum(1, keepdim=True) - 1)
        else:
            first = ids.new_full((len(ids), 1), self._token("decoder_start_token_id"))
        return torch.cat([first, ids[:, :-1]], 1)

    def _token(self, name: str) -> int:
        for config in (self.config, self.generation_config):
            if (token := getattr(config, name, None)) is not None:
                return token
        raise InputError(f"Set config.{name}, which is needed to make the decoder's inputs from labels.")
