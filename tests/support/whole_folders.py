"""Tiny folders of several graphs, of decoders with a state, and of tasks beyond text. Each returns its original."""

import copy
import json
import runpy
from unittest.mock import patch

import onnx
import torch
from torch import nn
from transformers import EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from tests.support.folders import (
    HEADS,
    LAYERS,
    SIZES,
    TOKENS,
    VOCABULARY,
    WIDTH,
    cache_names,
    cache_of,
    export,
    ids,
    mask,
    original,
    save_configs,
    save_tokenizer,
)

TEXT = SIZES | {"intermediate_size": 48}
LAYER_SIZES = {name: size for name, size in TEXT.items() if name != "vocab_size"}
VISION = LAYER_SIZES | {"image_size": 16, "patch_size": 8}
SOUND = LAYER_SIZES | {"conv_dim": [8, 8], "conv_kernel": [40, 8], "conv_stride": [20, 8]}
SOUND |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
PLACEHOLDER = VOCABULARY  # the token that stands for an image or a sound
VIDEO = 1  # and for a video, which no prompt has otherwise
GRIDS = torch.tensor([[1, 4, 4]] * 2)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def one_pass_folder(folder, model, inputs, outputs=("logits",), name="model.onnx"):
    def call(**given):
        results = model(**given)
        return tuple(results[output] for output in outputs)

    export(model, call, inputs, list(outputs), folder / name)
    save_configs(model, folder)
    return model


def decoder_file(model, path, embedded=True, positions=None, is_causal=True):
    """One graph for every step, as transformers.js writes a decoder."""
    past = {name: torch.zeros(2, HEADS, 3, WIDTH // HEADS) for name in cache_names("past_key_values")}

    def call(**given):
        cache = cache_of([given.pop(name) for name in past])
        if not is_causal:
            given["attention_mask"] = -1e30 * (1.0 - given["attention_mask"][:, None, None])
        states = model.get_decoder()(**given, cache=cache, use_cache=True).last_hidden_state
        return model.get_output_embeddings()(states), *(tensor for layer in cache for tensor in layer[:2])

    inputs = {"inputs_embeds": noise(2, 5, WIDTH)} if embedded else {"input_ids": ids(5)}
    inputs |= {"attention_mask": mask(8), "position_ids": mask(5).cumsum(1) if positions is None else positions, **past}
    export(model, call, inputs, ["logits", *cache_names("present")], path)


def embedding_file(model, path):
    table = nn.ModuleDict({"embed_tokens": model.get_input_embeddings()})
    export(table, lambda input_ids: table.embed_tokens(input_ids), {"input_ids": ids(5)}, ["inputs_embeds"], path)


def llama_folder(folder, **settings):
    model = original("LlamaForCausalLM", **TEXT, **TOKENS, **settings)
    decoder_file(model, folder / "model.onnx", embedded=False)
    save_configs(model, folder)
    return model


def gemma_folder(folder):
    model = original("GemmaForCausalLM", **TEXT, **TOKENS, num_key_value_heads=HEADS, head_dim=WIDTH // HEADS)
    return one_pass_folder(folder, model, {"input_ids": ids(5), "attention_mask": mask(5)})


def resnet_folder(folder):
    sizes = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 1], "layer_type": "basic"}
    model = original("ResNetForImageClassification", **sizes)
    return one_pass_folder(folder, model, {"pixel_values": noise(2, 3, 16, 16)})


def _language_model():
    heads = {"num_key_value_heads": HEADS, "head_dim": WIDTH // HEADS}
    return {"model_type": "llama", **TEXT, **TOKENS, "vocab_size": VOCABULARY + 1} | heads


def prompt(count):
    """Two prompts, each with `count` places for an image or a sound. The first is padded on the left."""
    tokens = torch.cat([ids(3), torch.full((2, count), PLACEHOLDER), ids(2)], 1)
    real = torch.ones_like(tokens)
    tokens[0, 0] = real[0, 0] = 0
    return {"input_ids": tokens, "attention_mask": real}


def llava_folder(folder):
    """Three graphs under `onnx/`, as transformers.js lays out SmolVLM, LLaVA and their kin."""
    vision = {"model_type": "clip_vision_model", **VISION}
    model = original(
        "LlavaForConditionalGeneration", text_config=_language_model(), vision_config=vision,
        image_token_id=PLACEHOLDER, image_seq_length=4,
    )  # fmt: skip

    def see(pixel_values):
        return torch.stack(model.get_image_features(pixel_values).pooler_output)

    def traced(pixel_values):
        states = model.model.vision_tower(pixel_values, output_hidden_states=True).hidden_states
        return model.model.multi_modal_projector(states[-2][:, 1:])

    images = noise(2, 3, 16, 16)
    torch.testing.assert_close(traced(images), see(images))
    return _media_folder(folder, model, traced, {"pixel_values": images})


def paligemma_folder(folder, is_causal):
    """The original's tokens see each other both ways if their types say so. In the graph either none do, or all."""
    text, vision = _language_model() | {"model_type": "gemma"}, VISION | {"projection_dim": WIDTH}
    model = original(
        "PaliGemmaForConditionalGeneration", text_config=text, vision_config=vision, image_token_index=PLACEHOLDER,
        projection_dim=WIDTH,
    )  # fmt: skip
    see = lambda pixel_values: model.model.get_image_features(pixel_values).pooler_output  # noqa: E731
    _media_folder(folder, model, see, {"pixel_values": noise(2, 3, 16, 16)})
    if not is_causal:
        decoder_file(model, folder / "onnx/decoder_model_merged.onnx", is_causal=False)
    return model


def genai_llava_folder(folder):
    """As onnxruntime-genai lays it out: its configuration names the graphs, and the embedding takes the features."""
    model = llava_folder(folder)
    (folder / "onnx/vision_encoder.onnx").rename(folder / "llava-vision.onnx")
    (folder / "onnx/decoder_model_merged.onnx").rename(folder / "llava-text.onnx")
    (folder / "onnx/embed_tokens.onnx").unlink()
    table = nn.ModuleDict({"embed_tokens": model.get_input_embeddings()})

    def embed(input_ids, visual):
        places = input_ids == PLACEHOLDER
        rows = torch.cat([visual.new_zeros(1, WIDTH), visual])[places.long().flatten().cumsum(0).view(places.shape)]
        return torch.where(places[..., None], rows, table.embed_tokens(input_ids))

    inputs = {"input_ids": prompt(4)["input_ids"], "visual": noise(8, WIDTH)}
    export(table, embed, inputs, ["inputs_embeds"], path := folder / "llava-embedding.onnx")
    file = onnx.load(path)
    count, width = file.graph.input[1].type.tensor_type.shape.dim
    count.dim_param, width.dim_value = "features", WIDTH
    onnx.save(file, path)
    decoder = {"filename": "llava-text.onnx", "head_size": WIDTH // HEADS, "num_hidden_layers": LAYERS}
    described = {"type": "llava", "vocab_size": VOCABULARY + 1, "context_length": 64, "decoder": decoder, **TOKENS}
    described["embedding"] = {"filename": path.name, "inputs": {"input_ids": "input_ids", "image_features": "visual"}}
    described["vision"] = {"filename": "llava-vision.onnx"}
    (folder / "genai_config.json").write_text(json.dumps({"model": described}))
    return model


def qwen2_vl_folder(folder):
    """Its decoder takes a time, a row and a column for each token. The image encoder is traced for two 4 x 4 grids."""
    text = _language_model() | {"model_type": "qwen2_vl_text"}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": WIDTH, "num_heads": 2, "patch_size": 2}
    model = original(
        "Qwen2VLForConditionalGeneration", text_config=text, vision_config=vision, image_token_id=PLACEHOLDER,
        video_token_id=VIDEO,
    )  # fmt: skip

    def see(pixel_values):
        return model.model.visual(pixel_values, grid_thw=GRIDS).pooler_output

    export(model.model, see, {"pixel_values": noise(32, 24)}, ["image_features"], folder / "onnx/vision_encoder.onnx")
    embedding_file(model, folder / "onnx/embed_tokens.onnx")
    decoder_file(model, folder / "onnx/decoder_model_merged.onnx", positions=mask(5).cumsum(1).repeat(3, 1, 1))
    save_configs(model, folder)
    return model


def built_by_genai(folder, name):
    """A Qwen whose decoder comes from onnxruntime-genai's own builder, in `built`, with graphs for the images."""
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "partial_rotary_factor": 1.0}
    # The builder takes any layer with as many results as there are words for the head.
    text = TEXT | TOKENS | {"vocab_size": 70, "hidden_size": 64, "num_key_value_heads": 2, "rope_parameters": rotary}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
    vision |= {"out_hidden_size": 64, "window_size": 8}
    if name == "Qwen3_5":
        text |= {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
        text |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 4}
    text["max_position_embeddings"], built = 64, folder / "built"
    model = original(
        f"{name}ForConditionalGeneration", text_config=text, vision_config=vision, image_token_id=PLACEHOLDER
    )
    model.save_pretrained(folder)
    save_tokenizer(folder)
    places = ["-i", str(folder), "-o", str(built), "-c", str(folder / "cache")]
    with patch("sys.argv", ["", *places, "-p", "fp32", "-e", "cpu", "--extra_options", "exclude_embeds=true"]):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    see = lambda pixel_values: model.model.visual(pixel_values, grid_thw=GRIDS).pooler_output  # noqa: E731
    export(model.model, see, {"pixel_values": noise(32, 24)}, ["image_features"], built / "vision.onnx")
    embedding_file(model, built / "embedding.onnx")
    described = json.loads((path := built / "genai_config.json").read_text())
    described["model"] |= {part: {"filename": f"{part}.onnx"} for part in ("vision", "embedding")}
    described["model"] |= {"image_token_id": PLACEHOLDER, "eos_token_id": TOKENS["eos_token_id"]}
    path.write_text(json.dumps(described))
    return model


def voxtral_folder(folder):
    """A decoder behind an audio encoder."""
    audio = LAYER_SIZES | {"num_mel_bins": 8, "max_source_positions": 12, "intermediate_size": 4 * WIDTH}
    model = original(
        "VoxtralForConditionalGeneration", text_config=_language_model(), audio_config=audio, audio_token_id=PLACEHOLDER
    )

    def hear(input_features):
        return model.model.get_audio_features(input_features).pooler_output

    return _media_folder(folder, model, hear, {"input_features": noise(2, 8, 24)})


def granite_speech_folder(folder):
    """Its encoder gives features for a sound's padding too, which the original leaves out."""
    encoder = {"input_dim": 8, "num_layers": 1, "hidden_dim": 16, "num_heads": 2, "dim_head": 8, "context_size": 10}
    projector = LAYER_SIZES | {"model_type": "blip_2_qformer", "encoder_hidden_size": 16, "num_hidden_layers": 1}
    model = original(
        "GraniteSpeechForConditionalGeneration", text_config=_language_model() | {"model_type": "granite"},
        encoder_config=encoder, window_size=10,
        projector_config=projector, audio_token_index=PLACEHOLDER, has_lora_adapter=False,
    )  # fmt: skip
    hear = lambda input_features: model.model.get_audio_features(input_features).pooler_output  # noqa: E731
    return _media_folder(folder, model, hear, {"input_features": noise(2, 20, 8)})


def qwen2_audio_folder(folder):
    """Its original calls the tower and the projector from `forward`, and has a loss of its own."""
    audio = {"num_mel_bins": 8, "encoder_layers": 1, "encoder_attention_heads": HEADS, "encoder_ffn_dim": 48}
    model = original(
        "Qwen2AudioForConditionalGeneration", text_config=_language_model(), audio_token_index=PLACEHOLDER,
        audio_config=audio | {"d_model": WIDTH, "max_source_positions": 12},
    )  # fmt: skip

    def hear(input_features, feature_attention_mask):
        hidden = -1e30 * (1.0 - feature_attention_mask[:, None, None, ::2])
        return model.model.multi_modal_projector(model.model.audio_tower(input_features, attention_mask=hidden)[0])

    return _media_folder(folder, model, hear, {"input_features": noise(2, 8, 24), "feature_attention_mask": mask(24)})


def _media_folder(folder, model, encode, inputs):
    medium, part = ("image", "vision") if "pixel_values" in inputs else ("audio", "audio")
    export(model.model, encode, inputs, [f"{medium}_features"], folder / f"onnx/{part}_encoder.onnx")
    embedding_file(model, folder / "onnx/embed_tokens.onnx")
    decoder_file(model, folder / "onnx/decoder_model_merged.onnx")
    save_configs(model, folder)
    return model


def florence_folder(folder):
    """An encoder-decoder behind an image encoder, which gives 5 features for an image."""
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 48}
    text = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    stage = {"depths": 1, "patch_size": 7, "patch_stride": 8, "patch_padding": 3, "patch_prenorm": False}
    stage |= {"embed_dim": 16, "num_heads": 2, "num_groups": 2}
    model = original(
        "Florence2ForConditionalGeneration", image_token_id=PLACEHOLDER,
        text_config=text | {"model_type": "bart", "vocab_size": VOCABULARY + 1, "d_model": WIDTH},
        vision_config={name: [size] for name, size in stage.items()} | {"window_size": 2, "projection_dim": WIDTH},
    )  # fmt: skip
    see = lambda pixel_values: model.model.get_image_features(pixel_values).pooler_output  # noqa: E731
    export(model.model, see, {"pixel_values": noise(2, 3, 16, 16)}, ["image_features"], folder / "vision_encoder.onnx")
    # Its own `forward` cannot start from the decoder's embeddings.
    bart = original("BartForConditionalGeneration", **text, vocab_size=VOCABULARY + 1, d_model=WIDTH)
    bart.model, bart.lm_head = model.model.language_model, model.lm_head
    seq2seq_folder(folder, bart, {"inputs_embeds": noise(2, 6, WIDTH), "attention_mask": mask(6)}, embedded=True)
    save_configs(model, folder)
    return model


def hybrid_folder(folder, layer_types, past, present):
    """An LFM2 of one convolution and one attention layer. `past`, `present`: the names of the convolution's state."""
    model = original("Lfm2ForCausalLM", **TEXT, **TOKENS, num_key_value_heads=HEADS, layer_types=layer_types,
                     block_auto_adjust_ff_dim=False)  # fmt: skip
    traced, attending, state = copy.deepcopy(model), layer_types.index("full_attention"), {}
    mixer = traced.model.layers[1 - attending].conv
    mixer.conv.padding = (0,)

    def convolve(hidden_states, **_):
        before, after, x = mixer.in_proj(hidden_states).transpose(1, 2).chunk(3, 1)
        window = torch.cat([state["past"], before * x], 2)
        state["present"] = window[..., -2:]
        return mixer.out_proj((after * mixer.conv(window)).transpose(1, 2))

    mixer.forward = convolve
    pair = [f"past_key_values.{attending}.{kind}" for kind in ("key", "value")]

    def call(**given):
        state["past"], cache = given.pop(past), cache_of([given.pop(name) for name in pair] * LAYERS)
        logits = traced(**given, cache=cache, use_cache=True).logits
        return logits, state["present"], cache.layers[attending].keys, cache.layers[attending].values

    inputs = {"input_ids": ids(5), "attention_mask": mask(8), "position_ids": mask(5).cumsum(1)}
    inputs |= {past: torch.zeros(2, WIDTH, 2)} | {name: torch.zeros(2, HEADS, 3, WIDTH // HEADS) for name in pair}
    outputs = ["logits", present, *(name.replace("past_key_values", "present") for name in pair)]
    export(traced, call, inputs, outputs, folder / "model.onnx")
    save_configs(model, folder)
    return model


def seq2seq_folder(folder, model, heard, embedded=False, attentions=()):
    """An encoder and a split decoder. `embedded`: both take embeddings. `attentions`: the kinds that come out."""
    encoder, wish = model.get_encoder(), {"output_attentions": True} if attentions else {}
    export(encoder, lambda **given: encoder(**given)[0], heard, ["last_hidden_state"], folder / "encoder_model.onnx")
    encoded = encoder(**heard)[0].detach()
    own, cross = cache_names("past_key_values", "decoder."), cache_names("past_key_values", "encoder.")
    weights = [f"{kind}_attentions.{i}" for kind in attentions for i in range(LAYERS)]

    def call(encoder_hidden_states=None, encoder_attention_mask=None, **given):
        tokens = {f"decoder_{name}": given.pop(name) for name in ("input_ids", "inputs_embeds") if name in given}
        cache = EncoderDecoderCache(*(cache_of([given[name] for name in names if given]) for names in (own, cross)))
        states = given[cross[0]].transpose(1, 2).flatten(2) if given else encoder_hidden_states  # for its shape
        results = model(
            attention_mask=encoder_attention_mask, **tokens, cache=cache, use_cache=True, **wish,
            encoder_outputs=BaseModelOutput(states),
        )  # fmt: skip
        parts = [cache.self_attention_cache] + ([] if given else [cache.cross_attention_cache])
        presents = (tensor for layers in zip(*parts) for layer in layers for tensor in layer[:2])
        return results.logits, *presents, *(each for kind in attentions for each in results[f"{kind}_attentions"])

    def tokens(length):
        return {"inputs_embeds": noise(2, length, WIDTH)} if embedded else {"input_ids": ids(length)}

    shared = {"encoder_attention_mask": heard["attention_mask"]} if "attention_mask" in heard else {}
    first = {**tokens(4), "encoder_hidden_states": encoded, **shared}
    outputs = ["logits", *cache_names("present", "decoder.", "encoder."), *weights]
    export(model, call, first, outputs, folder / "decoder_model.onnx")
    later = tokens(1) | shared
    for names, rows in (own, 3), (cross, encoded.shape[1]):
        later |= {name: noise(2, HEADS, rows, WIDTH // HEADS) for name in names}
    outputs = ["logits", *cache_names("present", "decoder."), *weights]
    export(model, call, later, outputs, folder / "decoder_with_past_model.onnx")
    if embedded:
        embedding_file(model, folder / "embed_tokens.onnx")
    save_configs(model, folder)
    return model


def towers_folder(folder, name, apart=False):
    """CLIP or SigLIP: as one graph, or as `text_model.onnx` and `vision_model.onnx`."""
    text_config = TEXT | TOKENS | {"max_position_embeddings": 8}
    model = original(name, text_config=text_config, vision_config=VISION)
    text, images = {"input_ids": ids(5), "attention_mask": mask(5)}, {"pixel_values": noise(2, 3, 16, 16)}
    if not apart:
        outputs = ("logits_per_image", "logits_per_text", "text_embeds", "image_embeds")
        return one_pass_folder(folder, model, text | images, outputs)
    for stem, inputs, kind in ("text", text, "text"), ("vision", images, "image"):
        features = getattr(model, f"get_{kind}_features")
        output = f"{kind}_embeds" if name == "CLIPModel" else "pooler_output"
        path = folder / f"{stem}_model.onnx"
        export(model, lambda features=features, **given: features(**given).pooler_output, inputs, [output], path)
    save_configs(model, folder)
    return model
