"""A folder's way to a transformers model."""

from __future__ import annotations

import posixpath
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from onnx_mps.api import load
from onnx_mps.errors import ModelFileError, UnsupportedError
from onnx_mps.importer.files import open_model
from onnx_mps.integrations.transformers import configs, encoders
from onnx_mps.integrations.transformers.attention_nodes import AttentionNodes
from onnx_mps.integrations.transformers.base import OnnxPreTrainedModel
from onnx_mps.integrations.transformers.configs import CONFIG, GENERATION_CONFIG, Json
from onnx_mps.integrations.transformers.decoders import OnnxEncoder, OnnxModelForCausalLM, OnnxModelForSeq2SeqLM
from onnx_mps.integrations.transformers.feeding import Feeder
from onnx_mps.integrations.transformers.folders import Folder
from onnx_mps.integrations.transformers.layouts import GENAI_CONFIG, Layout, nearest
from onnx_mps.integrations.transformers.saving import Origin, current_settings
from onnx_mps.integrations.transformers.split_decoders import Interface, join
from onnx_mps.text import printable

# How the name of an architecture ends.
_HEADS: dict[str, type[OnnxPreTrainedModel]] = {
    "ForCausalLM": OnnxModelForCausalLM,
    "LMHeadModel": OnnxModelForCausalLM,
    "ForMaskedLM": encoders.OnnxModelForMaskedLM,
    "ForTokenClassification": encoders.OnnxModelForTokenClassification,
    "ForCTC": encoders.OnnxModelForCTC,
    "ForMultipleChoice": encoders.OnnxModelForMultipleChoice,
}


def build_model(folder: Folder, layout: Layout, load_options: Mapping[str, Any]) -> OnnxPreTrainedModel:
    """Load the layout's files, and wrap them in the class that suits their inputs and outputs."""
    origin = _read_origin(folder, layout)
    settings, generation, names = _read_settings(origin.files, folder.label)
    try:
        config = configs.model_config(settings)
    except Exception as error:  # each architecture validates its settings in its own way
        raise ModelFileError(f"The {CONFIG} of {folder.label!r} is not valid: {printable(str(error))}") from error
    config.name_or_path = folder.label

    source: Any = folder.fetch_model(layout.model)
    file = open_model(source)
    attention = AttentionNodes.of(file.proto.graph)
    if layout.with_past:
        later = open_model(folder.fetch_model(layout.with_past))
        origin.interfaces = [Interface.of(file.proto.graph), Interface.of(later.proto.graph)]
        source = join(file, later)
    module = load(source, **load_options)
    feeder = Feeder(module, config, names, attention)
    if feeder.cache and not hasattr(config.get_text_config(decoder=True), "num_hidden_layers"):
        config.num_hidden_layers = len(feeder.cache.own)  # `generate` sizes its cache by it

    model: OnnxPreTrainedModel
    if layout.encoder:
        if "logits" not in feeder.results:
            raise UnsupportedError([f"{layout.model!r} has no output 'logits'. Open its files with onnx_mps.load"])
        encoder_module = load(folder.fetch_model(layout.encoder), **load_options)
        encoder = OnnxEncoder(config, encoder_module, Feeder(encoder_module, config, {}, AttentionNodes(False, {})))
        model = _encoder_decoder_class(config)(config, module, feeder, encoder)
        _share_embedding(model)
    else:
        model = _model_class(config, feeder)(config, module, feeder)
    if model.can_generate():
        config.is_encoder_decoder = bool(layout.encoder)
        model.generation_config = configs.generation_config(generation, settings)
    origin.loaded = current_settings(model)
    model.origin = origin
    return model.eval()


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
    return settings | (files.get(CONFIG) or {}), files.get(GENERATION_CONFIG, generation), names


def _model_class(config: PreTrainedConfig, feeder: Feeder) -> type[OnnxPreTrainedModel]:
    """The graph's outputs decide, because a file may be exported for another task than its configuration names."""
    if {"start_logits", "end_logits"} <= set(feeder.results):
        return encoders.OnnxModelForQuestionAnswering
    if "logits" not in feeder.results or "pred_boxes" in feeder.results:
        return encoders.OnnxModel
    shape = feeder.outputs["logits"].shape or ()
    if feeder.cache and len(shape) != 2:
        return OnnxModelForCausalLM
    if len(shape) == 2:
        has_choices = "input_ids" in feeder.inputs and len(feeder.inputs["input_ids"].shape or ()) == 3
        return encoders.OnnxModelForMultipleChoice if has_choices else encoders.OnnxModelForSequenceClassification
    architecture = (config.architectures or [""])[0]
    gives_words = bool(shape) and shape[-1] == getattr(config, "vocab_size", None)
    for ending, kind in _HEADS.items():
        if architecture.endswith(ending) and len(shape) < 4:
            return kind
    if len(shape) != 3 or "input_ids" not in feeder.inputs:
        return encoders.OnnxModel
    if not gives_words:
        return encoders.OnnxModelForTokenClassification
    is_encoder = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return encoders.OnnxModelForMaskedLM if is_encoder else OnnxModelForCausalLM


def _encoder_decoder_class(config: PreTrainedConfig) -> type[OnnxModelForSeq2SeqLM]:
    if config.model_type != "whisper":
        return OnnxModelForSeq2SeqLM
    from onnx_mps.integrations.transformers.whisper import OnnxWhisperForConditionalGeneration

    return OnnxWhisperForConditionalGeneration


def _share_embedding(model: OnnxPreTrainedModel) -> None:
    """T5 and BART have one table of tokens, of which the encoder's file and the decoder's each hold a copy."""
    try:
        ours, theirs = model.get_input_embeddings(), model.encoder.get_input_embeddings()
    except NotImplementedError:
        return
    if type(ours.weight) is type(theirs.weight) is nn.Parameter and torch.equal(ours.weight, theirs.weight):
        theirs.weight = ours.weight
