"""A folder's JSON files as transformers' configuration objects. No code of the folder's is ever imported."""

from __future__ import annotations

import copy
import json
from typing import Any

from transformers import CONFIG_MAPPING, GenerationConfig, PreTrainedConfig

from onnx_mps.errors import UnsupportedError

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"

Json = dict[str, Any]

# These describe PyTorch code that is not run here, and some can name code to download.
_ABOUT_CODE = ("auto_map", "custom_pipelines", "quantization_config", "attn_implementation", "experts_implementation")
# With the value at which each does nothing. transformers warns about some if they are set at all.
_GENAI_SEARCH = {
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1,
}
_GENAI_SAMPLING = ("do_sample", "temperature", "top_k", "top_p")
_GENAI_BEAMS = ("early_stopping", "length_penalty")
_GENAI_LAYERS = ("hidden_size", "layer_types", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id")
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")


def model_config(settings: Json) -> PreTrainedConfig:
    """The configuration, of the class that transformers has for the model's type or else of its base class."""
    settings = {key: value for key, value in settings.items() if key.lstrip("_") not in _ABOUT_CODE}
    # JSON has no infinity, so transformers writes {"__float__": "Infinity"}, as in each Mamba-2's `time_step_limit`.
    settings = json.loads(json.dumps(settings), object_hook=lambda x: float(x["__float__"]) if "__float__" in x else x)
    if settings.get("use_timm_backbone") and settings.get("backbone_kwargs") and not settings.get("backbone_config"):
        # transformers would ask the hub whether the backbone's name is a repository, which fails without a network.
        named = {"model_type": "timm_backbone", "backbone": settings.get("backbone")}
        settings["backbone_config"] = named | settings["backbone_kwargs"]
    model_type = str(settings.get("model_type"))
    kind: Any = CONFIG_MAPPING[model_type] if model_type in CONFIG_MAPPING else PreTrainedConfig  # noqa: SIM401
    if kind is PreTrainedConfig and isinstance(settings.get("text_config"), dict):
        settings["text_config"] = model_config(settings["text_config"])  # transformers takes it for a configuration
    return kind(**settings, attn_implementation="eager")


def generation_config(settings: Json | None, model_settings: Json) -> GenerationConfig:
    """The settings for `generate`. Old folders have no file for them, and keep them among the model's."""
    if settings is None:
        config = GenerationConfig.from_model_config(copy.deepcopy(model_settings))
    else:
        config = GenerationConfig.from_dict(copy.deepcopy(settings))
    config.cache_implementation = None  # the graph decides how the cache grows
    return config


def settings_from_genai(genai: Json) -> tuple[Json, Json]:
    """What `config.json` and `generation_config.json` would say of an onnxruntime-genai model."""
    model, search = genai["model"], genai.get("search", {})
    decoder = model["decoder"]
    if model.get("encoder", {}).get("filename"):
        raise UnsupportedError(
            ["genai_config.json describes an encoder-decoder, whose encoder holds a part of the decoder's layers. "
             "Export the model with optimum, or open each file with onnx_mps.load"]
        )  # fmt: skip
    if decoder.get("pipeline"):
        raise UnsupportedError(["genai_config.json describes a pipeline of graphs. Open its files with onnx_mps.load"])
    spellings = {name.replace("_", ""): name for name in CONFIG_MAPPING}  # the builder has `gptoss` for `gpt_oss`
    model_type = model["type"] if model["type"] in CONFIG_MAPPING else spellings.get(model["type"], model["type"])
    tokens = _pick(model, _TOKENS)
    sizes = _pick(decoder, _GENAI_LAYERS)
    text = tokens | sizes | {
        "vocab_size": model["vocab_size"],
        "max_position_embeddings": model["context_length"],
        "head_dim": decoder["head_size"],
    }  # fmt: skip
    settings = text | _pick(model, _MEDIA_TOKENS) | {"model_type": model_type}
    if model_type in CONFIG_MAPPING and "text_config" in CONFIG_MAPPING[model_type].sub_configs:
        settings["text_config"] = text
    generation = tokens | {key: search[key] for key, idle in _GENAI_SEARCH.items() if search.get(key, idle) != idle}
    if search.get("do_sample"):
        generation |= _pick(search, _GENAI_SAMPLING)
    if search.get("num_beams", 1) > 1:
        generation |= _pick(search, _GENAI_BEAMS)
    return settings, generation


def names_from_genai(genai: Json) -> dict[str, str]:
    """The usual name of each input and output, by the name that the graph has for it."""
    decoder = genai["model"]["decoder"]
    declared = decoder.get("inputs", {}) | decoder.get("outputs", {})
    plain = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "logits")
    names = {declared[name]: name for name in plain if name in declared}
    for part in ("embedding", "vision", "speech"):
        graph = genai["model"].get(part, {})
        ports = graph.get("inputs", {}) | graph.get("outputs", {})
        names |= {
            own: usual for usual, own in ports.items() if usual.endswith(("_features", "_embeds", "pixel_values"))
        }
    for stem, usual in (("past", "past_key_values"), ("present", "present")):
        for kind in ("key", "value", "conv", "recurrent"):
            if pattern := declared.get(f"{stem}_{kind}_names"):
                for layer in range(decoder["num_hidden_layers"]):
                    names[pattern.replace("%d", str(layer))] = f"{usual}.{layer}.{kind}"
    return names


def _pick(settings: Json, keys: tuple[str, ...]) -> Json:
    return {key: settings[key] for key in keys if settings.get(key) is not None}
