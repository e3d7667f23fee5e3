"""Makes a decoder's `inputs_embeds` out of tokens, images and sounds, in a folder that has a graph for each.

The original's own `forward` puts the features among the tokens. It runs with the graphs' results in place of those of
its layers, and is stopped when it hands the embeddings to its language model.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.original import build_original
from onnx_mps.ir.dtypes import TORCH_TYPES


class _Medium(NamedTuple):
    """Videos, images or sounds, as an input of a model.

    `part` is its graph's field in `Layout`, `contents` are the names that processors give it, and `stems` are how its
    further arguments start.
    """

    name: str
    part: str
    contents: tuple[str, ...]
    stems: tuple[str, ...]


# Videos come first, since their names start like those of images.
_MEDIA = (
    _Medium("video", "vision", ("pixel_values_videos",), ("pixel_values_videos", "video_", "second_per_grid")),
    _Medium("image", "vision", ("pixel_values",), ("pixel_", "image_", "spatial_shapes")),
    _Medium(
        "audio",
        "audio",
        ("input_features", "input_values", "audio_values"),
        ("audio_", "input_features", "input_values", "feature_"),
    ),
)
_CONTENTS = tuple(name for medium in _MEDIA for name in medium.contents)
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_ENCODED = "mm_encoder_outputs"  # by medium, what `get_image_features` and its kin have returned
# For the current run of the original: the embeddings and each medium's features, until it has asked for them.
_RESULTS: ContextVar[dict[str, Any]] = ContextVar("results")


def has_media(given: Mapping[str, Any]) -> bool:
    return any(given.get(name) is not None for name in (*_CONTENTS, _ENCODED))


class TokenTypesError(InputError):
    """The original's attention follows the types of the tokens, and the decoder's graph cannot."""


class Embedder:
    """Runs the graphs before a decoder. `kind` is the original's class."""

    def __init__(self, kind: type[PreTrainedModel], config: PreTrainedConfig, feeders: Mapping[str, Feeder]) -> None:
        self._config, self._feeders = config, feeders
        self._merger = _OriginalMerger(build_original(kind, config).base_model)

    def encode(self, given: dict[str, Any]) -> dict[str, Tensor]:
        """Take the videos, images and sounds out of `given`, and return their features by medium."""
        found = {each.name: self._encode(each, given) for each in _MEDIA if each.part in self._feeders}
        for name, output in given.pop(_ENCODED, {}).items():
            if output is not None:
                found[name] = x if isinstance(x := output.pooler_output, Tensor) else torch.cat(list(x))
        return {name: features for name, features in found.items() if features is not None}

    def embed(self, given: dict[str, Any]) -> dict[str, Tensor]:
        """Replace the ids and the media in `given` by `inputs_embeds`. Returns the features by medium."""
        arguments, graph = dict(given), self._feeders["embedding"]
        features = self.encode(given)
        if (ids := given.pop("input_ids", None)) is None:
            if features:
                raise InputError("Images and sounds need input_ids, which say where they belong.")
            return features

        # onnxruntime-genai's embedding graph puts the features in by itself.
        inputs = {"input_ids": ids, **self._features_for(graph, features, ids.device)}
        places = {name: ids == _token(self._config, name) for name in features if f"{name}_features" not in inputs}
        for place in places.values():
            inputs["input_ids"] = inputs["input_ids"].masked_fill(place, 0)  # the table may have no row for it
        results = graph.run(inputs)
        embeddings = results.pop(graph.results[0])
        if (own := given.get("inputs_embeds")) is not None:  # the ids then only say where the features belong
            for name in features.keys() - places.keys():
                own = torch.where((ids == _token(self._config, name))[..., None], embeddings, own)
            embeddings = own
        given.update(results, inputs_embeds=embeddings)
        if places and (merged := self._merger(arguments, embeddings, features)) is not None:
            given["inputs_embeds"] = merged
        else:
            for name, place in places.items():
                self._place(given, name, place.to(embeddings.device), features[name].to(embeddings.dtype))
        return features

    @property
    def may_look_ahead(self) -> bool:
        """Whether the original takes types of tokens, which may let one token see later ones."""
        return not self._merger.arguments.isdisjoint(TOKEN_TYPES)

    def take_sight(self, given: dict[str, Any], ids: Tensor | None) -> Tensor | None:
        """Take the types of tokens out of `given`, unless the decoder has an input for them.

        Mostly they only mark the media's tokens, which the ids do too. If they let some tokens see later ones, this
        returns for each token the column of the last one that it sees.
        """
        is_typed = self._feeders.keys() & {"vision", "audio"}
        names = [name for name in TOKEN_TYPES if is_typed and name not in self._feeders["model"].inputs]
        types = {name: given.pop(name) for name in names if name in given}
        types = {name: each for name, each in types.items() if name in self._merger.arguments}
        if not types or (length := given["inputs_embeds"].shape[1]) == 1:
            return None
        tokens = {"inputs_embeds": given["inputs_embeds"].detach()} if ids is None else {"input_ids": ids}
        types = {name: each[:, -length:] for name, each in types.items()}
        if (sees := self._merger.visibility(tokens | types, given["inputs_embeds"].detach())) is None:
            return None
        columns, mask = torch.arange(length, device="cpu"), given.get("attention_mask")
        real = (columns >= 0)[None] if mask is None else mask[:, -length:].cpu() != 0
        last = ((sees.cpu() & real[:, None]) * columns).amax(-1)
        if not (real & (last > columns)).any():
            return None
        return last.masked_fill(~real, length - 1).flip(1).cummin(1)[0].flip(1)  # padding goes with what follows

    def _encode(self, medium: _Medium, given: dict[str, Any]) -> Tensor | None:
        """Take the medium's arguments out of `given`, and run its encoder on them."""
        feeder = self._feeders[medium.part]
        own = {name: given.pop(name) for name in list(given) if name.startswith(medium.stems)}
        contents = next((own.pop(name) for name in medium.contents if name in own), None)
        if contents is None:
            return None
        inputs = {next((name for name in feeder.inputs if name in _CONTENTS), next(iter(feeder.inputs))): contents}
        for name, value in own.items():
            # A graph for one medium has no need to say which: `image_grid_thw` is its `grid_thw`.
            stem = name.partition("_")[2]
            names = (name, stem, f"image_{stem}", "attention_mask" if name.endswith("mask") else name)
            if port := next((each for each in names if each in feeder.inputs), None):
                inputs[port] = value
            elif not (name.endswith(("_sizes", "_thw")) or self._merger.keeps(name, medium)):
                inputs[name] = value  # for the feeder to refuse. Sizes show in the number of features
        results = feeder.run(inputs)
        return results.get(f"{medium.name}_features", results[feeder.results[0]])

    def _features_for(self, graph: Feeder, features: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """The embedding graph's inputs for features. Those of an absent medium are empty."""
        inputs = {}
        for medium in _MEDIA:
            if port := graph.inputs.get(name := f"{medium.name}_features"):
                sizes = [size if isinstance(size, int) else 0 for size in port.shape or (0, 0)]
                sizes[-1] = sizes[-1] or self._config.get_text_config().hidden_size
                empty = torch.zeros(sizes, dtype=TORCH_TYPES[port.onnx_type or 1], device=device)
                found = features.get(medium.name, empty)
                inputs[name] = found.flatten(0, found.ndim - len(sizes))
        return inputs

    def _place(self, given: dict[str, Any], medium: str, place: Tensor, features: Tensor) -> None:
        """Put one feature wherever `place` is true, for an original that is unknown or could not do it."""
        embeddings, count, rows = given["inputs_embeds"], int(place.sum()), features.shape[:-1].numel()
        if count == rows:
            given["inputs_embeds"] = embeddings.masked_scatter(place[..., None], features)
        elif not count and "encoder" in self._feeders and features.shape[:-2] == embeddings.shape[:1]:
            # The processor in Florence-2's own repository writes no tokens for the image, which comes first.
            given["inputs_embeds"] = torch.cat([features, embeddings], 1)
            if (mask := given.get("attention_mask")) is not None:
                given["attention_mask"] = torch.cat([mask.new_ones(features.shape[:2]), mask], 1)
        else:
            raise InputError(
                f"The prompts have {count} {medium} tokens, but the {medium} encoder gave {rows} features. Either "
                "the batch is not from this model's processor, or the graph ends before the original has rearranged "
                "its features, as LLaVA-NeXT does with a weight that is then in no file."
            )


def _token(config: PreTrainedConfig, medium: str) -> int:
    for name in (f"{medium}_token_id", f"{medium}_token_index"):
        if (token := getattr(config, name, None)) is not None:
            return token
    raise InputError(f"Set config.{medium}_token_id, the token whose places the {medium}'s features take.")


class _Merged(Exception):
    """Stops the original's `forward`, and carries the embeddings and the mask that it has made."""


class _OriginalMerger:
    """Runs the start of the `forward` of an original's backbone, which has no weights."""

    def __init__(self, backbone: Any) -> None:
        self._backbone, self.arguments = backbone, inspect.signature(backbone.forward).parameters.keys()
        self._submodels = [module for module in backbone.modules() if isinstance(module, PreTrainedModel)]
        for module in list(backbone.modules())[1:]:
            if next(module.parameters(), None) is not None:
                module.forward = _embed_tokens if isinstance(module, nn.Embedding) else _skip_layer
        for medium in _MEDIA:
            vars(backbone)[f"get_{medium.name}_features"] = partial(_features_of, medium.name)
        for name in ("image", "audio"):  # a few originals call their tower directly
            if (tower := backbone.get_encoder(name)) not in (backbone, None):
                tower.forward = partial(_features_of, name)

    def keeps(self, argument: str, medium: _Medium) -> bool:
        """Whether the original takes the argument for the merging, and does not hand it to the medium's encoder."""
        encode = getattr(type(self._backbone), f"get_{medium.name}_features", self._backbone.forward)
        return argument in self.arguments and argument not in inspect.signature(encode).parameters

    def __call__(self, given: Mapping[str, Any], embeddings: Tensor, features: Mapping[str, Tensor]) -> Tensor | None:
        """The embeddings with the features in them. None if the original's code needs more than the graphs give."""
        # Some originals expect one tensor of features, and others a list of them.
        for forms in (features, {name: [x.flatten(0, -2)] for name, x in features.items()}):
            merged, _ = self._run(given, unread := {"tokens": embeddings, **forms})
            if merged is not None:
                return merged if len(unread) == 1 and merged.shape == embeddings.shape else None
        return None

    def visibility(self, given: Mapping[str, Tensor], embeddings: Tensor) -> Tensor | None:
        """For each token, which others it sees in any layer. None if the original makes no mask of its own."""
        _, found = self._run(given, {"tokens": embeddings})
        masks = [x for x in (found.values() if isinstance(found, dict) else [found]) if isinstance(x, Tensor)]
        # A mask is of bools or additive. Either way, the first token sees itself.
        return torch.stack([mask[:, 0] == mask[:, 0, :1, :1] for mask in masks]).any(0) if masks else None

    def _run(self, given: Mapping[str, Any], results: dict[str, Any]) -> tuple[Any, ...]:
        """The embeddings and the mask that the original hands to its language model, or two Nones."""
        for submodel in self._submodels:  # transformers reads the device and the dtype off the first parameter
            submodel._parameters = {"_marker": nn.Parameter(results["tokens"].new_empty(0), requires_grad=False)}
        taken = (self.arguments & given.keys()) - {"attention_mask", "cache", "past_key_values"}
        token = _RESULTS.set(results)
        try:
            self._backbone.forward(**{name: given[name] for name in taken})
        except _Merged as stop:
            return stop.args
        except Exception:  # whatever the original raises for the other form of features, or for a missing layer
            pass
        finally:
            _RESULTS.reset(token)
        return None, None


def _embed_tokens(ids: Tensor) -> Tensor:
    return _RESULTS.get()["tokens"]


def _features_of(medium: str, *arguments: Any, **options: Any) -> Any:
    features = _RESULTS.get().pop(medium)
    return BaseModelOutputWithPooling(last_hidden_state=features, pooler_output=features)


def _skip_layer(*arguments: Any, inputs_embeds: Tensor | None = None, **options: Any) -> Any:
    """Stands for the language model, or for a projector whose work the encoder's graph has done."""
    if inputs_embeds is not None:
        raise _Merged(inputs_embeds, options.get("attention_mask"))
    return arguments[0]
