"""Makes a decoder's `inputs_embeds` out of tokens, images and sounds, in a folder that has a graph for each."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from onnx_mps.errors import InputError
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.ir.dtypes import TORCH_TYPES


class _Medium(NamedTuple):
    """Images or sounds, as an input of a model.

    `part` is its graph's field in `Layout`, `contents` are the names that processors give it, and `stems` are how its
    further arguments start.
    """

    name: str
    part: str
    contents: tuple[str, ...]
    stems: tuple[str, ...]


_MEDIA = (
    _Medium("image", "vision", ("pixel_values",), ("pixel_", "image_", "spatial_shapes")),
    _Medium(
        "audio",
        "audio",
        ("input_features", "input_values", "audio_values"),
        ("audio_", "input_features", "input_values", "feature_"),
    ),
)


def has_media(given: Mapping[str, Any]) -> bool:
    return any(given.get(name) is not None for medium in _MEDIA for name in medium.contents)


def encode_media(feeders: Mapping[str, Feeder], given: dict[str, Any]) -> dict[str, Tensor]:
    """Take the images and sounds out of `given`, and return their features by medium."""
    found = {each.name: _encode(feeders[each.part], each, given) for each in _MEDIA if each.part in feeders}
    return {name: features for name, features in found.items() if features is not None}


def embed(feeders: Mapping[str, Feeder], config: PreTrainedConfig, given: dict[str, Any]) -> dict[str, Tensor]:
    """Replace the ids, images and sounds in `given` by `inputs_embeds`. Returns the features by medium."""
    media = [medium for medium in _MEDIA if medium.part in feeders]
    features = encode_media(feeders, given)
    for name in ("token_type_ids", "mm_token_type_ids") if media else ():
        if name not in feeders["model"].inputs:
            given.pop(name, None)  # they mark the media's tokens, which the ids do too
    ids, embedding = given.pop("input_ids", None), feeders["embedding"]
    if ids is None:
        if features:
            raise InputError("Images and sounds need input_ids, which say where they belong.")
        return features

    # onnxruntime-genai's embedding graph puts the features in by itself.
    inputs = {"input_ids": ids}
    places = {}
    for medium in media:
        found = features.get(medium.name)
        if port := embedding.inputs.get(f"{medium.name}_features"):
            sizes = [size if isinstance(size, int) else 0 for size in port.shape or (0, 0)]
            sizes[-1] = sizes[-1] or config.get_text_config().hidden_size
            empty = torch.zeros(sizes, dtype=TORCH_TYPES[port.onnx_type or 1], device=ids.device)
            inputs[f"{medium.name}_features"] = empty if found is None else found.flatten(0, found.ndim - len(sizes))
        elif found is not None:
            places[medium.name] = place = ids == _token(config, medium)
            inputs["input_ids"] = inputs["input_ids"].masked_fill(place, 0)  # the table may have no row for it
    results = embedding.run(inputs)
    embeddings = results.pop(embedding.results[0])
    for name, place in places.items():
        embeddings = _put(embeddings, place, features[name].flatten(0, -2), name)
    given.update(results, inputs_embeds=embeddings)
    return features


def _encode(feeder: Feeder, medium: _Medium, given: dict[str, Any]) -> Tensor | None:
    """Take the medium's arguments out of `given`, and run its encoder on them."""
    own = {name: given.pop(name) for name in list(given) if name.startswith(medium.stems)}
    contents = next((own.pop(name) for name in medium.contents if name in own), None)
    if contents is None:
        return None
    inputs = {next((name for name in feeder.inputs if name in medium.contents), next(iter(feeder.inputs))): contents}
    for name, value in own.items():
        # A graph for one medium has no need to say which: `image_grid_thw` is its `grid_thw`.
        names = (name, name.partition("_")[2], "attention_mask" if name.endswith("mask") else name)
        if port := next((each for each in names if each in feeder.inputs), None):
            inputs[port] = value
        elif not name.endswith(("_sizes", "_thw")):  # these show in the number of features, which is checked
            inputs[name] = value
    results = feeder.run(inputs)
    return results.get(f"{medium.name}_features", results[feeder.results[0]])


def _token(config: PreTrainedConfig, medium: _Medium) -> int:
    for name in (f"{medium.name}_token_id", f"{medium.name}_token_index"):
        if (token := getattr(config, name, None)) is not None:
            return token
    raise InputError(f"Set config.{medium.name}_token_id, the token whose places the {medium.name}'s features take.")


def _put(embeddings: Tensor, place: Tensor, rows: Tensor, name: str) -> Tensor:
    """The embeddings, with one of the rows in turn wherever `place` is true."""
    if (count := int(place.sum())) != len(rows):
        raise InputError(f"The prompts have {count} {name} tokens, but the {name} encoder gave {len(rows)} features.")
    place = place.to(embeddings.device)
    numbers = (place.flatten().cumsum(0) - 1).clamp(min=0)
    return torch.where(
        place[..., None], rows.to(embeddings.dtype).index_select(0, numbers).view_as(embeddings), embeddings
    )
