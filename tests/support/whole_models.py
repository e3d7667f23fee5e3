"""Writes the folders of vision-language models, hybrid decoders and mixtures of experts, at any size."""

import copy
import inspect
from unittest.mock import patch

import torch
import transformers

from tests.support import tracing
from tests.support.folders import SIZES, TOKENS, cache_of, original, save_configs, save_tokenizer

# Older releases of transformers have another name for it.
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"


def export(model, call, inputs, outputs, path):
    """Trace `call(**inputs)` under the names of `model`'s layers. Batches, lengths and counts of images are dynamic."""

    def axes(name):
        if name.startswith("past_key_values"):
            return {0: "batch", 2: "encoder_sequence_length" if ".encoder." in name else "past_sequence_length"}
        if name.startswith("pixel"):
            return {0: "images", 1: "tiles"} if inputs["pixel_values"].ndim == 5 else {0: "images"}
        if name.startswith(("past", "input_features", "encoder")):
            return {0: "batch"}
        return {0: "batch", 1: "total_sequence_length" if name == "attention_mask" else "sequence_length"}

    tracing.trace(model, call, inputs, outputs, path, axes)


def write_one_pass(model, folder, inputs, outputs):
    export(model, lambda **given: tuple(map(model(**given).get, outputs)), inputs, outputs, folder / "model.onnx")
    save_configs(model, folder)


def pairs(stem, layers, part=""):
    return [f"{stem}.{i}.{part}{kind}" for i in layers for kind in ("key", "value")]


def write_decoder(model, path, embedded=False, states=None):
    """One graph for every step. `embedded`: it takes no ids. `states`: further inputs, which layers replace."""
    config, states = model.config.get_text_config(), states or {}
    kinds = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    attending = [i for i, kind in enumerate(kinds) if "attention" in kind]
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    past = {name: torch.zeros(2, config.num_key_value_heads, 3, size) for name in pairs("past_key_values", attending)}

    def call(**given):
        states.update({name: given.pop(name) for name in states})
        tensors = {name: given.pop(name) for name in past}
        # A layer without attention gets another's keys, which it never reads.
        cache = cache_of(
            [tensors.get(name, tensors[next(iter(past))]) for name in pairs("past_key_values", range(len(kinds)))]
        )
        hidden = model.base_model(**given, **{CACHE: cache}, use_cache=True).last_hidden_state
        present = [x for i in attending for x in (cache.layers[i].keys, cache.layers[i].values)]
        return model.get_output_embeddings()(hidden), *present, *states.values()

    tokens = torch.randint(3, 60, (2, 5))
    inputs = {"inputs_embeds": torch.randn(2, 5, config.hidden_size)} if embedded else {"input_ids": tokens}
    # With padding, or the tracer would record the shortcut for none.
    inputs |= {"attention_mask": torch.ones(2, 8).triu().long(), "position_ids": torch.arange(3, 8).repeat(2, 1)}
    outputs = ["logits", *pairs("present", attending), *(name.replace("past", "present") for name in states)]
    export(model, call, inputs | past | states, outputs, path)


def write_vision_language(model, folder):
    """An Idefics3, such as SmolVLM, in the three graphs of transformers.js."""
    inner, config = model.model, model.config.vision_config

    def embed(pixel_values, patch_attention_mask):
        """The original's arithmetic on positions is exported with wrong types. This is the same in integers."""
        layer, side = inner.vision_model.embeddings, config.image_size // config.patch_size
        used = patch_attention_mask.long()
        rows, columns = (torch.arange(side) * side // line.sum(1, keepdim=True) for line in (used[:, :, 0], used[:, 0]))
        positions = ((rows[:, :, None] * side + columns[:, None]) * used).flatten(1)
        return layer.patch_embedding(pixel_values).flatten(2).transpose(1, 2) + layer.position_embedding(positions)

    def see(pixel_values, pixel_attention_mask):
        images, masks = pixel_values.flatten(0, 1), pixel_attention_mask.flatten(0, 1)
        is_real = images.abs().flatten(1).amax(1) > 0
        patches = masks[is_real][:, :: config.patch_size, :: config.patch_size].contiguous()
        return inner.connector(inner.vision_model(images[is_real], patches).last_hidden_state)

    sides = (config.image_size,) * 2
    images = {"pixel_values": torch.randn(1, 2, 3, *sides), "pixel_attention_mask": torch.ones(1, 2, *sides).bool()}
    images["pixel_attention_mask"][0, 0, -config.patch_size :] = False
    table, tokens = torch.nn.ModuleDict({"embed_tokens": model.get_input_embeddings()}), torch.ones(2, 5).long()
    with torch.no_grad(), patch.object(inner.vision_model.embeddings, "forward", embed):
        export(inner, see, images, ["image_features"], folder / "onnx/vision_encoder.onnx")
        export(
            table, lambda input_ids: table.embed_tokens(input_ids), {"input_ids": tokens}, ["inputs_embeds"],
            folder / "onnx/embed_tokens.onnx",
        )  # fmt: skip
        write_decoder(model, folder / "onnx/decoder_model_merged.onnx", embedded=True)
    save_configs(model, folder)


def smolvlm_folder(folder):
    """A tiny one with its processor, whose chat template puts a message between the words `w4` and `w6`."""
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    sides = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": False}
    template = "w4 {% for part in messages[0].content %}{{ part.text or '<image>' }} {% endfor %}w6"
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sides), tokenizer, image_seq_len=4, chat_template=template
    )
    processor.save_pretrained(folder)
    sizes = SIZES | {"intermediate_size": 48}
    model = original(
        "Idefics3ForConditionalGeneration", image_token_id=processor.image_token_id, pad_token_id=0,
        text_config=sizes | TOKENS | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
    )  # fmt: skip
    write_vision_language(model, folder)
    return model


def write_hybrid(model, folder):
    """An LFM2, whose convolutions keep their last inputs in `past_conv.N`."""
    traced, states = copy.deepcopy(model), {}
    for i, layer in enumerate(traced.model.layers):
        if mixer := getattr(layer, "conv", None):
            rows = mixer.conv.kernel_size[0] - 1
            mixer.conv.padding, states[f"past_conv.{i}"] = (0,), torch.zeros(2, model.config.hidden_size, rows)

            def convolve(hidden_states, mixer=mixer, name=f"past_conv.{i}", rows=rows, **_):
                before, after, x = mixer.in_proj(hidden_states).transpose(1, 2).chunk(3, 1)
                window = torch.cat([states[name], before * x], 2)
                states[name] = window[..., -rows:]
                return mixer.out_proj((after * mixer.conv(window)).transpose(1, 2))

            mixer.forward = convolve
    write_decoder(traced, folder / "model.onnx", states=states)
    save_configs(model, folder)


class _MoE(torch.autograd.Function):
    """Is traced as the operator. Only the shape of its result matters."""

    @staticmethod
    def forward(ctx, x, scores, first, second, k):
        return torch.zeros_like(x)

    @staticmethod
    def symbolic(g, x, scores, first, second, k):
        absent = g.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        settings = {"activation_type_s": "swiglu", "swiglu_fusion_i": 1, "normalize_routing_weights_i": 1, "k_i": k}
        return g.op("com.microsoft::MoE", x, scores, first, absent, second, **settings).setType(x.type())


def write_mixture(model, folder):
    """A Mixtral, with a MoE node for each layer's experts."""
    traced = copy.deepcopy(model)
    for layer in traced.model.layers:
        block, experts = layer.mlp, layer.mlp.experts
        experts.gate_up_proj.data = torch.stack(experts.gate_up_proj.chunk(2, 1), 2).flatten(1, 2)

        def mix(x, block=block, experts=experts):
            scores = torch.nn.functional.linear(x.flatten(0, 1), block.gate.weight)
            return _MoE.apply(x, scores, experts.gate_up_proj, experts.down_proj, model.config.num_experts_per_tok)

        block.forward = mix
    write_decoder(traced, folder / "model.onnx")
    save_configs(model, folder)


def write_speech(model, folder):
    """A Whisper, with a decoder for the first step and one for the later ones."""
    config, encoder = model.config, model.get_encoder()
    sound = {"input_features": torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)}
    export(encoder, lambda **given: encoder(**given)[0], sound, ["last_hidden_state"], folder / "encoder_model.onnx")
    layers, heads = range(config.decoder_layers), config.decoder_attention_heads
    own, cross = (pairs("past_key_values", layers, part) for part in ("decoder.", "encoder."))

    def call(input_ids, encoder_hidden_states=None, **past):
        parts = [cache_of([past[name] for name in names if past]) for names in (own, cross)]
        states = past[cross[0]].transpose(1, 2).flatten(2) if past else encoder_hidden_states  # only its shape is read
        cache = {CACHE: transformers.EncoderDecoderCache(*parts)}
        logits = model(decoder_input_ids=input_ids, encoder_outputs=(states,), **cache).logits
        return logits, *(
            x for part in parts[: 1 if past else 2] for layer in part.layers for x in (layer.keys, layer.values)
        )

    present = [name.replace("past_key_values", "present") for name in own + cross]
    first = {"input_ids": torch.ones(2, 4).long(), "encoder_hidden_states": encoder(**sound)[0].detach()}
    export(model, call, first, ["logits", *present], folder / "decoder_model.onnx")
    later = {"input_ids": torch.ones(2, 1).long()}
    for names, rows in (own, 3), (cross, config.max_source_positions):
        later |= {name: torch.zeros(2, heads, rows, config.d_model // heads) for name in names}
    export(model, call, later, ["logits", *present[: len(own)]], folder / "decoder_with_past_model.onnx")
    save_configs(model, folder)
