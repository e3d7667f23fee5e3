"""Runs a model that generates: a decoder or an encoder-decoder, with any graphs for images and sounds before it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, modeling_outputs
from transformers.utils import ModelOutput

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.multimodal import TOKEN_TYPES, Embedder, TokenTypesError, has_media
from onnx_mps.integrations.transformers.one_pass import Runner, with_loss
from onnx_mps.integrations.transformers.original import calls_loss_function, output_class
from onnx_mps.integrations.transformers.padding import PER_TOKEN
from onnx_mps.integrations.transformers.pieces import SIGHT, Pieces
from onnx_mps.integrations.transformers.split_decoders import SWITCH
from onnx_mps.integrations.transformers.training_pass import without_effects

# With fewer tokens, all their logits cost less than compiling the graph again without its head.
_LONG_PROMPT = 256
_ENCODER_ARGUMENTS = ("attention_mask", "output_attentions", "output_hidden_states")
_PLACES = ("attention_mask", "position_ids")
_LABELS = ("labels", "shift_labels", "num_items_in_batch")


class DecoderRunner(Runner):
    """Runs a decoder, such as Llama, and a model that puts images or sounds among a decoder's tokens."""

    output_class: type[ModelOutput] = modeling_outputs.CausalLMOutputWithPast

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.kind, self.config, self.feeders)

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        state = model._onnx_shell
        if "model" not in state.parts:
            return super().__call__(model, given)
        labels = {name: given.pop(name) for name in _LABELS if name in given}
        has_labels = "labels" in labels or "shift_labels" in labels
        inputs = dict(given) if has_labels else given
        features = self._embed(model, given, has_labels)
        if state.path:
            results = self._states(model, given)
        elif has_labels:
            results = self._with_loss(model, given, inputs, labels)
        else:
            results = self._logits(model, given)
        return results | _media_fields(model, features)

    def _with_loss(self, model: Any, given: dict[str, Any], inputs: Any, labels: Mapping[str, Any]) -> dict[str, Any]:
        """Run the decoder on `given`, and add the loss. `inputs` are the arguments that the original would get."""
        feeder = self.feeders["model"]
        if feeder.gives_only_last_logits and SWITCH not in feeder.inputs:
            raise InputError("This file gives only the last token's logits, so it has no loss for labels.")
        if getattr(self.config.get_text_config(), "output_router_logits", False):
            raise InputError(
                "The original's loss includes one for balancing its experts, which the file has no outputs for. "
                "Set config.output_router_logits = False to train without it."
            )
        loss_of = partial(self._loss_of, model, inputs, labels)
        return with_loss(feeder.head(), partial(self._decode, model, given), loss_of)

    def _loss_of(self, model: Any, inputs: Any, labels: Mapping[str, Any], results: dict[str, Any]) -> dict[str, Any]:
        if not calls_loss_function(self.kind):  # a few decoders have their own, and do not shift their labels
            return self.original_loss(model, results, inputs, labels)
        logits = results["logits"].contiguous()
        return {"loss": model.loss_function(logits=logits, vocab_size=logits.shape[-1], **{"labels": None, **labels})}

    def _logits(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        """Run the decoder for its logits.

        Where only some of a long prompt's are wanted, the head runs on those alone.
        """
        feeder, tokens = self.feeders["model"], given.get("input_ids", given.get("inputs_embeds"))
        kept = given.get("logits_to_keep", 0)
        is_long = isinstance(tokens, Tensor) and tokens.shape[:2].numel() >= _LONG_PROMPT
        chooses_itself = feeder.gives_only_last_logits or "num_logits_to_keep" in feeder.inputs
        if is_long and (torch.is_tensor(kept) or kept) and not chooses_itself:  # noqa: SIM102
            if (head := feeder.head()) and (ending := head.ending()):
                results = self._decode(model, given, body=head.body)
                return results | {"logits": ending(results["logits"])}
        return self._decode(model, given)

    def _embed(self, model: Any, given: dict[str, Any], has_labels: bool = False) -> dict[str, Tensor]:
        """If the embedding is a graph of its own, put `inputs_embeds` into `given`. Returns the media's features."""
        if "embedding" not in self.feeders:
            return {}
        if self.feeders["model"].has_positions_in_space and "position_ids" not in given:
            given |= _positions_in_space(model.base_model, given)
        ids = given.get("input_ids")
        features = self.embedder.embed(given)
        if "inputs_embeds" not in given:
            return features
        if (sight := self.embedder.take_sight(given, ids)) is not None and not self._sees_ahead(given):
            raise TokenTypesError(
                "With these token types, the original lets some tokens see later ones, such as those of an image. The "
                "decoder's file has no input for them, and each of its tokens sees only those before it. Export it "
                "with that input, or take token_type_ids and mm_token_type_ids out of the batch to run the model as "
                "the file's own runtimes do."
            )
        if sight is None and has_labels and self.embedder.may_look_ahead and self._sees_ahead(given):
            batch, length, _ = given["inputs_embeds"].shape
            sight = torch.arange(length, device="cpu").expand(batch, -1)  # or each token would see its label
        if sight is not None and (sight != sight.shape[1] - 1).any():
            given[SIGHT] = sight
        return features

    def _sees_ahead(self, given: Mapping[str, Any]) -> bool:
        """Whether all new tokens see each other, as exports of PaliGemma have it for their prompts."""
        feeder = self.feeders["model"]
        if (key := ("sees ahead",)) not in self._answers:
            if feeder.gives_only_last_logits or not feeder.inputs.keys().isdisjoint(TOKEN_TYPES):
                return False
            first = {name: given[name][:1, :1] for name in ("inputs_embeds", "per_layer_inputs") if name in given}
            with without_effects(feeder.module):
                alike, opposed = (
                    feeder.run({name: torch.cat([x, sign * x], 1) for name, x in first.items()})["logits"][0, 0].float()
                    for sign in (1, -1)
                )
            # Dynamic quantisation lets later tokens change a little in any graph.
            self._answers[key] = bool((alike - opposed).norm() > 0.05 * (alike - alike.mean()).norm())
        return self._answers[key]

    def before_generating(self, model: Any, inputs: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Put images and sounds into the prompt's embeddings at once, which every kind of search can then repeat."""
        if "embedding" not in self.feeders or not has_media(options):
            return inputs, options
        if _guesses_ahead(model, options) and not self.config.is_encoder_decoder:
            return inputs, options  # its first step has more tokens than the prompt, and it repeats no row
        given = {name: value for name, value in options.items() if value is not None}
        ids = given.setdefault("input_ids", inputs)
        with torch.no_grad():
            self._embed(model, given)
            if SIGHT in given:
                raise InputError("All tokens of a prompt see each other in this file, unlike with these token types.")
            if self.config.is_encoder_decoder:  # Florence-2's `generate` cannot start from embeddings
                wishes = {name: given[name] for name in _ENCODER_ARGUMENTS if name in given}
                given["encoder_outputs"] = model.get_encoder()(inputs_embeds=given.pop("inputs_embeds"), **wishes)
        return None, given | {"input_ids": ids}

    def features(self, model: Any, medium: str, given: dict[str, Any]) -> dict[str, Any] | None:
        found = self.embedder.encode(given) if "embedding" in self.feeders else {}
        return {"pooler_output": found[medium]} if medium in found else None

    def _states(self, model: Any, given: dict[str, Any]) -> dict[str, Any]:
        """The output of the backbone, without the head."""
        feeder = self.feeders["model"]
        if (head := feeder.head()) and head.takes_states and not feeder.gives_only_last_logits:
            results = self._decode(model, given, body=head.body)
            return {"last_hidden_state": results.pop("logits")} | results
        return self._decode(model, given, is_backbone=True)

    def _decode(self, model: Any, given: dict[str, Any], **options: Any) -> dict[str, Any]:
        """Run the decoder's graph on any number of new tokens, and extend the cache."""
        feeder, cache = self.feeders["model"], _pop_cache(given)
        tokens = given.get("input_ids", given.get("inputs_embeds"))
        if tokens is None:
            raise InputError("Pass input_ids or inputs_embeds.")
        logits_to_keep = given.pop("logits_to_keep", 0)
        decoder = _decoder_in(model) if options.get("is_backbone") or _wants_states(model, given) else model
        options = {"is_backbone": False, "is_causal": True} | options
        run: Callable[..., Any] = partial(self.run, decoder, feeder, **options)
        # A learned prefix comes without the encoder's part, which only the graph's first step computes.
        if feeder.cache.lacks_encoder(cache):
            first = {name: x[:, :1] if name in PER_TOKEN else x for name, x in given.items() if name not in _PLACES}
            run(first, cache=(fresh := feeder.cache.new_cache()))
            cache.cross_attention_cache = fresh.cross_attention_cache  # type: ignore[attr-defined]
        wants_cache = bool(feeder.cache and given.get("use_cache", getattr(self.config, "use_cache", True)))
        if tokens.shape[1] > 1 and (results := Pieces(feeder, run, tokens, cache, wants_cache)(given)) is not None:
            if "logits" in results:
                kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
                results["logits"] = results["logits"][:, kept]
            return results
        if cache is None and wants_cache:
            cache = feeder.cache.new_cache()
        if feeder.cache.states and not feeder.cache.own and "attention_mask" not in feeder.inputs:
            given.pop("attention_mask", None)  # the new tokens are real, and the state has never seen the padding
        return run(given, cache=cache, logits_to_keep=logits_to_keep) | {"cache": cache}


class EncoderDecoderRunner(DecoderRunner):
    """Runs an encoder-decoder, such as T5 or Whisper. `encoder_path` is the place of its encoder."""

    output_class = modeling_outputs.Seq2SeqLMOutput
    encoder_path: str

    def calls(self, path: str) -> bool:
        return path == self.encoder_path

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        state = model._onnx_shell
        if state.path == self.encoder_path:
            for name in ("labels", "logits_to_keep"):  # `generate` hands on `Seq2SeqTrainer`'s, and its assistant's
                given.pop(name, None)
            self._embed_for("encoder", model, given)
            results = Runner.__call__(self, model, given)
            return {name.removeprefix("encoder_"): result for name, result in results.items()}
        if "model" not in state.parts:
            return Runner.__call__(self, model, given)
        if "encoder" not in state.parts:  # the decoder alone
            self._embed_for("model", model, given)
            return self._states(model, given)

        labels: dict[str, Any] = {name: given.pop(name) for name in ("labels", "num_items_in_batch") if name in given}
        if "decoder_input_ids" not in given and "decoder_inputs_embeds" not in given:
            if "labels" not in labels:
                raise InputError("Pass decoder_input_ids or labels, or call generate.")
            given["decoder_input_ids"] = _decoder_inputs(model, labels["labels"])
        inputs, own = dict(given), self._take_decoders(given)
        encoded = given.pop("encoder_outputs", None)
        if encoded is None:
            self._embed_for("encoder", model, given)  # which may lengthen the mask
            encoded = model.get_submodule(self.encoder_path.removeprefix(state.path).lstrip("."))(**given)
        own["encoder_hidden_states"] = encoded[0]
        if "encoder_attention_mask" in self.feeders["model"].inputs and "attention_mask" in given:
            own["encoder_attention_mask"] = given["attention_mask"]
        self._embed_for("model", model, own)
        if "labels" in labels and state.path:
            raise InputError(f"{type(model).__name__} has no head, so it has no loss for labels.")
        if "labels" in labels:
            results = self._with_loss(model, own, inputs, labels)
        else:
            results = self._states(model, own) if state.path else self._decode(model, own)
        results = {
            f"decoder_{name}" if name in ("hidden_states", "attentions") else name: y for name, y in results.items()
        }
        results["encoder_last_hidden_state"] = encoded[0]
        if isinstance(encoded, Mapping):
            results |= {f"encoder_{name}": encoded[name] for name in ("hidden_states", "attentions") if name in encoded}
        return results

    def _loss_of(self, model: Any, inputs: Any, labels: Mapping[str, Any], results: dict[str, Any]) -> dict[str, Any]:
        return self.original_loss(model, {"logits": results["logits"]}, inputs, labels)

    def _take_decoders(self, given: dict[str, Any]) -> dict[str, Any]:
        """Take the decoder's arguments out of `given`, under its graph's names. The rest is the encoder's."""
        own: dict[str, Any] = {
            name: given[name] for name in ("output_attentions", "output_hidden_states") if name in given
        }
        for name in list(given):
            if name.startswith("decoder_") or name in ("cache", "past_key_values", "use_cache", "logits_to_keep"):
                own[name.removeprefix("decoder_")] = given.pop(name)
        return own

    def _embed_for(self, part: str, model: Any, given: dict[str, Any]) -> None:
        if "inputs_embeds" in self.feeders[part].inputs:
            self._embed(model, given)


def _pop_cache(given: dict[str, Any]) -> Any:
    """The cache, by any of the names that transformers has had for it."""
    caches = [given.pop(name) for name in ("cache", "past_key_values", "cache_params") if name in given]
    if caches and not isinstance(caches[0], Cache):
        raise InputError(f"The cache must be a transformers Cache, not a {type(caches[0]).__name__}.")
    return caches[0] if caches else None


def _guesses_ahead(model: Any, options: Mapping[str, Any]) -> bool:
    """Whether `generate` checks several guessed tokens at a time, which are an assistant's or come from the prompt."""
    settings = vars(options.get("generation_config") or model.generation_config) | dict(options)
    return any(settings.get(name) is not None for name in ("assistant_model", "prompt_lookup_num_tokens"))


def _wants_states(model: Any, given: Mapping[str, Any]) -> bool:
    return bool(given.get("output_hidden_states", getattr(model.config, "output_hidden_states", False)))


def _decoder_in(model: Any) -> Any:
    """The innermost shell that has the decoder's layers, whose original takes what the graph does."""
    while (inner := model.get_decoder()) is not model and hasattr(inner, "_onnx_runner"):
        model = inner
    return model


def _media_fields(model: Any, features: Mapping[str, Tensor]) -> dict[str, Any]:
    """The features as fields of the model's output, under either of the names that transformers has for them."""
    fields: dict[str, Any] = {}
    for medium, x in features.items():
        if f"{medium}_hidden_states" in getattr(output_class(model.forward), "__dataclass_fields__", ()):
            fields[f"{medium}_hidden_states"] = x
        else:
            fields[f"{medium}_outputs"] = modeling_outputs.BaseModelOutputWithPooling(pooler_output=x)
    return fields


def _positions_in_space(backbone: Any, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """`position_ids` with each token's time, row and column, if Qwen2-VL or its kin would not just count the tokens."""
    compute, ids = getattr(backbone, "compute_3d_position_ids", None), given.get("input_ids")
    if compute is None or ids is None:
        if has_media(given):
            raise InputError("This file takes positions in three dimensions. Pass position_ids.")
        return {}
    taken = {name: given.get(name) for name in inspect.signature(compute).parameters if name != "kwargs"}
    positions = compute(**taken | {"inputs_embeds": ids[..., None]})  # of which it reads the shape and the device
    return {} if positions is None else {"position_ids": positions[..., -ids.shape[1] :]}


def _decoder_inputs(model: Any, labels: Tensor) -> Tensor:
    """The labels one step later, behind the decoder's first token, with padding in place of -100."""
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return model.prepare_decoder_input_ids_from_labels(labels)

    def token(name: str) -> int:
        for config in (model.config, model.config.get_text_config(decoder=True), model.generation_config):
            if (found := getattr(config, name, None)) is not None:
                return found
        raise InputError(f"Set config.{name}, which is needed to make the decoder's inputs from labels.")

    ids = labels.masked_fill(labels == -100, token("pad_token_id"))
    return torch.cat([ids.new_full((len(ids), 1), token("decoder_start_token_id")), ids[:, :-1]], 1)
