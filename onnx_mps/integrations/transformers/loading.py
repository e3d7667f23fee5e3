"""Loads a folder's files and builds a transformers model of them."""

from __future__ import annotations

import copy
import posixpath
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import PreTrainedConfig

from onnx_mps.api import load
from onnx_mps.compat.pretrained import adapter_key_mapping
from onnx_mps.errors import ModelFileError, UnsupportedError
from onnx_mps.importer.files import open_model
from onnx_mps.integrations.transformers import configs, original
from onnx_mps.integrations.transformers.base import OnnxPreTrainedModel, become_shells
from onnx_mps.integrations.transformers.caches import AttentionNodes
from onnx_mps.integrations.transformers.configs import CONFIG, GENERATION_CONFIG, Json
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.folders import Folder, HubFolder
from onnx_mps.integrations.transformers.generating import DecoderRunner, EncoderDecoderRunner
from onnx_mps.integrations.transformers.layouts import GENAI_CONFIG, Layout, nearest
from onnx_mps.integrations.transformers.loose_weights import mark_loose_weights
from onnx_mps.integrations.transformers.matching import match_graphs
from onnx_mps.integrations.transformers.mounting import Mounting
from onnx_mps.integrations.transformers.new_head import NewHeadRunner, find_states, resize_heads, set_labels
from onnx_mps.integrations.transformers.one_pass import SCALARS, Runner, TwoGraphsRunner
from onnx_mps.integrations.transformers.restoring import name_batch_norms, restore_for_training
from onnx_mps.integrations.transformers.saving import Origin, current_settings
from onnx_mps.integrations.transformers.split_decoders import Interface, join
from onnx_mps.integrations.transformers.tasks import build_classifier, build_for_graphs, ends_in_words, has_decoder
from onnx_mps.text import printable

_LABEL_SETTINGS = ("id2label", "label2id", "problem_type")


def build_model(
    folder: Folder, layout: Layout, load_options: Mapping[str, Any], labels: Mapping[str, Any]
) -> OnnxPreTrainedModel:
    """Load the layout's files, and put them in the original's place. `labels` are settings for another task."""
    origin = _read_origin(folder, layout)
    origin.reopen = partial(build_model, folder, layout, dict(load_options), dict(labels))
    settings, generation, names = _read_settings(origin.files, folder.label)
    try:
        config = configs.model_config(settings)
    except Exception as error:  # each architecture validates its settings in its own way
        raise ModelFileError(f"The {CONFIG} of {folder.label!r} is not valid: {printable(str(error))}") from error
    config.name_or_path = folder.label

    feeders = _load_graphs(folder, layout, origin, config, names, load_options)
    if labels and list(feeders) == ["model"] and ends_in_words(config, feeders):
        main = feeders["model"]
        states = find_states(assemble(copy.deepcopy(config), feeders))
        outputs = [states, *(port.name for name, port in main.outputs.items() if name not in main.results)]
        names |= {states: "last_hidden_state"}
        feeders = _load_graphs(folder, layout, origin, config, names, {**load_options, "outputs": outputs})
    if (cache := feeders["model"].cache) and not hasattr(config.get_text_config(decoder=True), "num_hidden_layers"):
        config.num_hidden_layers = len(cache.own) or 1  # `generate` sizes its cache by it

    is_backbone = list(feeders) == ["model"] and feeders["model"].results[0] in (
        "last_hidden_state",
        "token_embeddings",
    )
    if layout.vision and not layout.embedding and not settings.get(SCALARS):
        setattr(config, SCALARS, _scalars_beside(folder, layout))
    as_stored = copy.deepcopy(config)
    if labels:
        set_labels(config, labels)
    model = assemble(config, feeders, adds_head=is_backbone and bool(labels))
    if labels and config.num_labels != as_stored.num_labels and not is_backbone:
        kind = model._onnx_runner.kind
        resize_heads(model, *(original.build_original(kind, each) for each in (as_stored, config)))
    if model.can_generate():
        model.generation_config = configs.generation_config(generation, settings)
    origin.loaded = current_settings(model)
    for name in (SCALARS, *(("architectures", *_LABEL_SETTINGS) if labels else ())):
        origin.loaded[CONFIG].pop(name, None)  # they count as the user's changes
    model.origin = origin
    return model.eval()


def _load_graphs(
    folder: Folder,
    layout: Layout,
    origin: Origin,
    config: PreTrainedConfig,
    names: Mapping[str, str],
    load_options: Mapping[str, Any],
) -> dict[str, Feeder]:
    feeders = {}
    for part, name in layout.parts.items():
        source: Any = folder.fetch_model(name)
        attention = AttentionNodes(False, {})
        if part == "model":
            source = file = open_model(source)
            attention = AttentionNodes.of(file.proto.graph)
            if any("qkv_proj" in tensor.name for tensor in file.proto.graph.initializer) and _joins_projections(config):
                load_options = {"split_projections": False, **load_options}
            if layout.with_past:
                later = open_model(folder.fetch_model(layout.with_past))
                origin.interfaces = [Interface.of(file.proto.graph), Interface.of(later.proto.graph)]
                source = join(file, later)
            else:
                name_batch_norms(file, config, load_options)
        feeders[part] = Feeder(load(source, **load_options), config, names, attention)
    _refuse_misfits(layout, feeders)
    return feeders


def assemble(config: PreTrainedConfig, feeders: dict[str, Feeder], adds_head: bool = False) -> OnnxPreTrainedModel:
    """Build the original without its weights, and mount the graphs' modules in it."""
    main = feeders["model"]
    is_decoder = "encoder" in feeders or has_decoder(config, feeders)
    if is_decoder:
        config.is_encoder_decoder = "encoder" in feeders
    model = build_classifier(config, main) if adds_head else build_for_graphs(config, feeders, is_decoder)
    paths = {module: path for path, module in model.named_modules()}
    homes = dict.fromkeys(feeders, "")

    runner: Runner
    if "encoder" in feeders:
        runner = EncoderDecoderRunner(type(model), config, feeders)
        runner.encoder_path = homes["encoder"] = paths[model.get_encoder()]
    elif is_decoder:
        runner = DecoderRunner(type(model), config, feeders)
        if isinstance(model, original.UnknownModel):  # `Trainer` counts the tokens of a batch by it
            model.loss_type = "ForCausalLM"
    elif adds_head:
        runner, homes["model"] = NewHeadRunner(type(model), config, feeders), model.base_model_prefix
    else:
        runner = (TwoGraphsRunner if "vision" in feeders else Runner)(type(model), config, feeders)
    for part, modality in (("vision", "image"), ("audio", "audio")):
        if part in feeders:
            homes[part] = paths[model.get_encoder(modality)]
    if "embedding" in feeders:
        homes["embedding"] = paths[model.get_decoder()]

    modules = {part: feeder.module for part, feeder in feeders.items()}
    matches = match_graphs(model, modules, homes)
    restore_for_training(model, modules, matches)
    runner.scales_embeddings = original.scales_embeddings(model) and any(
        not any(hasattr(layer, "embed_scale") for layer in feeder.module.modules())
        for feeder in feeders.values()
        if "input_ids" in feeder.inputs
    )
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    mounting = Mounting(model, modules, homes, matches)
    model = become_shells(mounting, runner)
    mark_loose_weights(model, shapes)
    if isinstance(model, original.UnknownModel):
        first = feeders.get("encoder", main)
        if "input_ids" not in first.inputs and "embedding" not in feeders:
            model.main_input_name = model.get_encoder().main_input_name = next(iter(first.inputs))
    model._checkpoint_conversion_mapping = adapter_key_mapping(mounting.shown)  # which peft looks for
    runner.after_loading(model)
    return model


def _scalars_beside(folder: Folder, layout: Layout) -> dict[str, float] | None:
    """The scale of two towers' scores, if the original's weights are on disk too. It is not worth their download."""
    if not isinstance(folder, HubFolder) and (name := nearest(folder, layout, "model.safetensors")):
        # A clone without Git LFS has only a pointer.
        with suppress(SafetensorError), safe_open(folder.fetch(name), "pt") as weights:
            return {key: weights.get_tensor(key).item() for key in {"logit_scale", "logit_bias"} & {*weights.keys()}}
    return None


def _joins_projections(config: PreTrainedConfig) -> bool:
    """Whether the original has one layer for query, key and value, as Phi-3 has. Its file looks like any other."""
    text = config.get_text_config(decoder=True)
    kind: Any = original.class_for_task(text, [""])
    with suppress(Exception):  # there is no such class, or it needs settings that genai_config.json does not have
        return any(path.endswith("qkv_proj") for path, _ in original.build_original(kind, text).named_modules())
    return False


def _refuse_misfits(layout: Layout, feeders: Mapping[str, Feeder]) -> None:
    main = feeders["model"]
    if layout.encoder and "logits" not in main.results:
        raise UnsupportedError([f"{layout.model!r} has no output 'logits'. Open its files with onnx_mps.load"])
    takes_embeddings = any("inputs_embeds" in feeder.inputs for feeder in feeders.values())
    is_tower = not layout.embedding and "logits" not in main.results
    for name in filter(None, (layout.embedding, None if is_tower else layout.vision, layout.audio)):
        if not (layout.embedding and takes_embeddings):
            raise UnsupportedError(
                [f"{name!r} would not be used, since that takes a graph for the token embedding and one with an input "
                 f"'inputs_embeds'. To open the rest alone, pass file_name=[{layout.model!r}]"]
            )  # fmt: skip


def _read_origin(folder: Folder, layout: Layout) -> Origin:
    main = nearest(folder, layout, GENAI_CONFIG) or nearest(folder, layout, CONFIG)
    if main is None:
        raise ModelFileError(
            f"{folder.label!r} has neither {CONFIG} nor {GENAI_CONFIG} for {layout.model!r}. "
            "A bare ONNX file opens with onnx_mps.load."
        )
    home = posixpath.dirname(main)
    places = {name: posixpath.join(home, name) for name in (CONFIG, GENERATION_CONFIG, GENAI_CONFIG)}
    if places[GENAI_CONFIG] not in folder.names:
        places[GENERATION_CONFIG] = nearest(folder, layout, GENERATION_CONFIG) or GENERATION_CONFIG
    files = {name: folder.read_json(place) for name, place in places.items() if place in folder.names}
    return Origin(folder, home, layout, files)


def _read_settings(files: Mapping[str, Json], label: str) -> tuple[Json, Json | None, dict[str, str]]:
    """The settings of the model and of generation, and the usual names of the graph's inputs and outputs."""
    if GENAI_CONFIG not in files:
        return files[CONFIG], files.get(GENERATION_CONFIG), {}
    try:
        settings, generation = configs.settings_from_genai(files[GENAI_CONFIG])
        names = configs.names_from_genai(files[GENAI_CONFIG])
    except (AttributeError, KeyError, TypeError) as error:
        raise ModelFileError(f"{GENAI_CONFIG} of {label!r} lacks or misstates {printable(str(error))}.") from error
    own = files.get(CONFIG) or {}
    # In a model of several graphs, the decoder's sizes belong to a part of the configuration.
    return own if "text_config" in own else settings | own, files.get(GENERATION_CONFIG, generation), names
