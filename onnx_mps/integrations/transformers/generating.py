"""Runs a model that generates: a decoder or an encoder-decoder, with any graphs for images and sounds before it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, modeling_outputs
from transformers.utils import ModelOutput

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.feeding import PER_TOKEN
from onnx_mps.integrations.transformers.multimodal import TOKEN_TYPES, Embedder, TokenTypesError, has_media
from onnx_mps.integrations.transformers.one_pass import Runner, with_loss
from onnx_mps.integrations.transformers.original import calls_loss_function, output_class
from onnx_mps.integrations.transformers.padding import PackedSamples, spread
from onnx_mps.integrations.transformers.split_decoders import SWITCH
from onnx_mps.integrations.transformers.training_pass import without_effects

# With fewer tokens, all their logits cost less than compiling the graph again without its head.
_LONG_PROMPT = 256
_ENCODER_ARGUMENTS = ("attention_mask", "output_attentions", "output_hidden_states")
_LABELS = ("labels", "shift_labels", "num_items_in_batch")
# Collators that pack samples say with these what the positions say too.
_SAMPLE_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
# Among the arguments, for a graph in which all new tokens see each other: for each, the last one that it may see.
_SIGHT = "last_seen_columns"


class DecoderRunner(Runner):
    """Runs a decoder, such as Llama, and a model that puts images or sounds among a decoder's tokens."""

    output_class: type[ModelOutput] = modeling_outputs.CausalLMOutputWithPast

    @cached_property
    def embedder(self) -> Embedder:
        return Embedder(self.kind, self.config, self.feeders)

    @cached_property
    def _has_usual_loss(self) -> bool:
        """Whether the loss is the usual one. A few decoders have their own, and do not shift their labels."""
        return calls_loss_function(self.kind)

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        state = model._onnx_shell
        if "model" not in state.parts:
            return super().__call__(model, given)
        labels = {name: given.pop(name) for name in _LABELS if name in given}
        has_labels = "labels" in labels or "shift_labels" in labels
        inputs = dict(given) if has_labels else given
        features = self._embed(model, given, has_labels)
        if state.path:
            return self._states(model, given) | _media_fields(model, features)
        if not has_labels:
            return self._logits(model, given) | _media_fields(model, features)
        return self._with_loss(model, given, partial(self._loss_of, model, inputs, labels)) | _media_fields(
            model, features
        )

    def _with_loss(self, model: Any, given: dict[str, Any], loss_of: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """Run the decoder, and add the fields that `loss_of` makes of its results."""
        self._require_all_logits()
        return with_loss(self.feeders["model"].head(), partial(self._decode, model, given), loss_of)

    def _loss_of(self, model: Any, inputs: Any, labels: Mapping[str, Any], results: dict[str, Any]) -> dict[str, Any]:
        if not self._has_usual_loss:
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

    def _require_all_logits(self) -> None:
        if self.feeders["model"].gives_only_last_logits and SWITCH not in self.feeders["model"].inputs:
            raise InputError("This file gives only the last token's logits, so it has no loss for labels.")
        if getattr(self.config.get_text_config(), "output_router_logits", False):
            raise InputError(
                "The original's loss includes one for balancing its experts, which the file has no outputs for. "
                "Set config.output_router_logits = False to train without it."
            )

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
            given[_SIGHT] = sight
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
        given = {name: value for name, value in options.items() if value is not None}
        ids = given.setdefault("input_ids", inputs)
        with torch.no_grad():
            self._embed(model, given)
            if _SIGHT in given:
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
        if tokens.shape[1] > 1 and (results := self._decode_in_pieces(run, given, tokens, cache)) is not None:
            if "logits" in results:
                kept = slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
                results["logits"] = results["logits"][:, kept]
            return results
        if cache is None and self._wants_cache(given):
            cache = feeder.cache.new_cache()
        if feeder.cache.states and not feeder.cache.own and "attention_mask" not in feeder.inputs:
            given.pop("attention_mask", None)  # the new tokens are real, and the state has never seen the padding
        return run(given, cache=cache, logits_to_keep=logits_to_keep) | {"cache": cache}

    def _wants_cache(self, given: Mapping[str, Any]) -> bool:
        return bool(self.feeders["model"].cache and given.get("use_cache", getattr(self.config, "use_cache", True)))

    def _decode_in_pieces(
        self, run: Callable[..., Any], given: dict[str, Any], tokens: Tensor, cache: Cache | None
    ) -> dict[str, Any] | None:
        """The results for several new tokens, if the graph would be wrong for them as they are. None if not."""
        feeder, length, mask = self.feeders["model"], tokens.shape[1], given.get("attention_mask")
        if (sight := given.pop(_SIGHT, None)) is not None:
            return self._decode_by_sight(run, given, sight, cache)
        if cache is None and mask is None and "position_ids" in given:
            for name in _SAMPLE_BOUNDS:
                given.pop(name, None)
            if samples := PackedSamples.find(given["position_ids"], len(tokens)):
                return samples.joined(run(samples.apart(given, PER_TOKEN)))
        if feeder.cache.states and mask is not None and not mask[:, -length:].all():
            # A state would take in the padding. Without a cache, nothing reads what comes after the real tokens.
            keeps = cache is not None or given.get("use_cache", self._wants_cache(given) and not feeder.module.training)
            if not keeps and (feeder.counts_tokens or _ends_with_padding(mask)):
                return run(given)
            between = feeder.cache.new_cache() if cache is None else cache
            return self._decode_rows(run, given, between) | {"cache": between if keeps else None}
        if SWITCH in feeder.inputs and cache is not None and cache.get_seq_length():
            # The branch with a cache is traced on one token, and many such exports are right for no other length.
            steps = [run(_part(given, i, i + 1, length), cache=cache) for i in range(length)]
            name = "logits" if "logits" in steps[0] else "last_hidden_state"
            return {name: torch.cat([step[name] for step in steps], 1), "cache": cache}
        if feeder.counts_tokens and feeder.gives_only_last_logits and mask is not None:
            # Padding would come last, so the last token gets a step of its own.
            between = feeder.cache.new_cache() if cache is None else cache
            first = run(_part(given, 0, length - 1, length), cache=between)
            last = run(_part(given, length - 1, length, length), cache=between)
            results = _concatenated([first, last], 1) | {name: last[name] for name in last.keys() & {"logits"}}
            return results | {"cache": between if cache is not None or self._wants_cache(given) else None}
        return None

    def _decode_by_sight(
        self, run: Callable[..., Any], given: dict[str, Any], sight: Tensor, cache: Cache | None
    ) -> dict[str, Any]:
        """Run together only the tokens that may see each other, and pass the earlier ones through the cache."""
        feeder, (batch, length) = self.feeders["model"], sight.shape
        columns = torch.arange(length, device="cpu")
        if (sight != sight[:1]).any():
            if cache is not None:
                raise InputError("With token types that differ between its rows, a batch cannot fill a cache.")
            rows = []
            for row in range(batch):
                names = given.keys() & {*PER_TOKEN, "attention_mask"}
                own = given | {name: given[name][row % len(given[name])][None] for name in names}
                rows.append(self._decode_by_sight(run, own, sight[row : row + 1], None))
            return _concatenated(rows, 0)
        stops = (columns[sight[0] == columns] + 1).tolist()
        between = feeder.cache.new_cache() if cache is None else cache
        steps = [run(_part(given, start, stop, length), cache=between) for start, stop in pairwise([0, *stops])]
        return _concatenated(steps, 1) | {"cache": between if cache is not None or self._wants_cache(given) else None}

    def _decode_rows(self, run: Callable[..., Any], given: dict[str, Any], cache: Cache) -> dict[str, Any]:
        """Run each row's real tokens alone, and put the results and the caches together as a padded batch has them."""
        feeder, mask = self.feeders["model"], given.pop("attention_mask")
        if cache.get_seq_length():
            raise InputError("This decoder has a state, so only the first tokens that it is given may be padded.")
        columns = [row.nonzero()[:, 0] for row in mask]
        caches, rows = [feeder.cache.new_cache() for _ in columns], []
        for row, (real, own_cache) in enumerate(zip(columns, caches)):
            tokens = {name: _tokens_of_row(name, given[name], row, real) for name in PER_TOKEN if name in given}
            rows.append(run(given | tokens, cache=own_cache))
        in_cache = (
            [torch.arange(len(real), device=real.device) for real in columns] if feeder.counts_tokens else columns
        )
        feeder.cache.write_rows(cache, caches, in_cache, mask.shape[1])
        names = [name for name, result in rows[0].items() if isinstance(result, Tensor)]
        return {name: spread([row[name] for row in rows], columns, 1, mask.shape[1]) for name in names}


class EncoderDecoderRunner(DecoderRunner):
    """Runs an encoder-decoder, such as T5 or Whisper. `encoder_path` is the place of its encoder."""

    output_class = modeling_outputs.Seq2SeqLMOutput
    encoder_path: str

    def calls(self, path: str) -> bool:
        return path == self.encoder_path

    def __call__(self, model: Any, given: dict[str, Any]) -> Mapping[str, Any]:
        state = model._onnx_shell
        if state.path == self.encoder_path:
            given.pop("labels", None)  # `Seq2SeqTrainer` hands them to `generate`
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
            results = self._with_loss(model, own, partial(self._loss_of, model, inputs, labels))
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


def _pop_cache(given: dict[str, Any]) -> Cache | None:
    """The cache, by any of the names that transformers has had for it."""
    caches = [given.pop(name) for name in ("cache", "past_key_values", "cache_params") if name in given]
    if caches and not isinstance(caches[0], Cache):
        raise InputError(f"The cache must be a transformers Cache, not a {type(caches[0]).__name__}.")
    return caches[0] if caches else None


def _ends_with_padding(mask: Tensor) -> bool:
    """Whether no row has padding before a real token."""
    return bool((mask[:, 1:].long() <= mask[:, :-1].long()).all())


def _wants_states(model: Any, given: Mapping[str, Any]) -> bool:
    return bool(given.get("output_hidden_states", getattr(model.config, "output_hidden_states", False)))


def _decoder_in(model: Any) -> Any:
    """The innermost shell that has the decoder's layers, whose original takes what the graph does."""
    while (inner := model.get_decoder()) is not model and hasattr(inner, "_onnx_runner"):
        model = inner
    return model


def _part(given: Mapping[str, Any], start: int, stop: int, length: int) -> dict[str, Any]:
    """The arguments for some of `length` new tokens."""
    part = dict(given) | {name: given[name][:, start:stop] for name in PER_TOKEN if name in given}
    if "position_ids" in given:
        part["position_ids"] = given["position_ids"][..., start:stop]
    if (mask := given.get("attention_mask")) is not None:
        part["attention_mask"] = mask[:, : mask.shape[1] - length + stop]
    return part


def _tokens_of_row(name: str, x: Tensor, row: int, columns: Tensor) -> Tensor:
    """Some tokens of one row of an argument, whose only row may stand for all."""
    axis = x.ndim - 2 if name == "position_ids" else 0  # positions in space have their three kinds first
    return x.narrow(axis, row % x.shape[axis], 1).index_select(axis + 1, columns)


def _concatenated(parts: list[dict[str, Any]], axis: int) -> dict[str, Any]:
    """The results of several runs as those of one, without their caches."""

    def join(*results: Any) -> Any:
        return tuple(map(join, *results)) if isinstance(results[0], tuple) else torch.cat(results, axis)

    return {name: join(*(part[name] for part in parts)) for name in parts[0].keys() - {"cache"}}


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
