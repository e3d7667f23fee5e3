"""Models of several graphs, decoders with a state, and tasks beyond text, against their originals."""

import copy
import json
import shutil

import onnx
import peft
import pytest
import torch
import torch.nn.functional as F
from transformers import AutoTokenizer, BatchEncoding

import onnx_mps
from onnx_mps.integrations.transformers.configs import model_config
from onnx_mps.tools.cli.generating import generate_text
from tests.support import folders
from tests.support.folders import HEADS, LAYERS, TOKENS, VOCABULARY, WIDTH, ids, mask, opened, original
from tests.support.whole_folders import (
    GRIDS,
    LAYER_SIZES,
    PLACEHOLDER,
    SOUND,
    TEXT,
    VIDEO,
    built_by_genai,
    florence_folder,
    granite_speech_folder,
    hybrid_folder,
    noise,
    one_pass_folder,
    paligemma_folder,
    prompt,
    qwen2_audio_folder,
    seq2seq_folder,
    towers_folder,
)
from tests.support.whole_models import write_mixture

CLOSE = {"rtol": 1e-3, "atol": 2e-4, "check_device": False}
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5}


def moved(batch, device):
    return BatchEncoding(dict(batch)).to(device)


def assert_same_tokens(ours, theirs, batch, **options):
    found = ours.generate(**moved(batch, ours.device), **GREEDY, **options)
    assert found.tolist() == theirs.generate(**batch, **GREEDY, **options).tolist()


def assert_same_loss(ours, theirs, batch, weight):
    """The loss, and its gradient for the weight at that path."""
    losses = ours(**moved(batch, ours.device)).loss, theirs(**batch).loss
    torch.testing.assert_close(*losses, **CLOSE)
    gradients = (torch.autograd.grad(loss, each.get_parameter(weight)) for loss, each in zip(losses, (ours, theirs)))
    torch.testing.assert_close(*gradients, **CLOSE)


def media_batch(name):
    if name == "voxtral":
        return prompt(3) | {"input_features": noise(2, 8, 24)}
    if name == "qwen2-vl":
        kinds = (prompt(4)["input_ids"] == PLACEHOLDER).long()
        return prompt(4) | {"pixel_values": noise(32, 24), "image_grid_thw": GRIDS, "mm_token_type_ids": kinds}
    return prompt(4) | {"pixel_values": noise(2, 3, 16, 16)}


def test_an_assistant_changes_no_token_behind_an_image(built):
    (folder, theirs), batch = built("llava"), {name: x[1:] for name, x in media_batch("llava").items()}
    found = opened(folder).generate(**batch, **GREEDY, assistant_model=opened(folder))
    assert found.tolist() == theirs.generate(**batch, **GREEDY).tolist()


def with_labels(batch):
    return batch | {
        "labels": batch["input_ids"].masked_fill(torch.arange(batch["input_ids"].shape[1]) < 7, -100).roll(-1, 1)
    }


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("name", ["llava", "llava for genai", "qwen2-vl", "voxtral"])
def test_images_and_sounds_among_tokens(built, name, gpu):
    folder, theirs = built(name)
    ours, batch = opened(folder).to(gpu), media_batch(name)
    assert_same_tokens(ours, theirs, batch)
    assert_same_tokens(ours, theirs, batch, num_beams=2)
    assert_same_tokens(ours, theirs, {"input_ids": ids(4)})
    merger = "visual.merger.mlp.0" if name == "qwen2-vl" else "multi_modal_projector.linear_1"
    assert_same_loss(ours, theirs, with_labels(batch), f"model.{merger}.weight")


def test_token_types_that_a_causal_decoder_cannot_follow_are_refused(tmp_path):
    theirs, batch = paligemma_folder(tmp_path, is_causal=True), media_batch("paligemma")
    ours, prefix = onnx_mps.from_pretrained(tmp_path), torch.zeros_like(batch["input_ids"])
    for call in ours, ours.generate:
        with pytest.raises(onnx_mps.InputError, match="lets some tokens see later ones"):
            call(**batch, token_type_ids=prefix)
    folders.save_tokenizer(tmp_path)
    typed = BatchEncoding({name: x[1:] for name, x in (batch | {"token_type_ids": prefix}).items()})
    with pytest.warns(UserWarning, match="Unlike its original"):  # the command line runs the file as it is
        assert generate_text(ours, AutoTokenizer.from_pretrained(tmp_path), typed, 1, 0, 0, False).new_tokens == 1
    for given in batch, batch | {"token_type_ids": prefix + 1}:
        torch.testing.assert_close(ours(**given).logits[:, 1:], theirs(**given).logits[:, 1:], **CLOSE)


def test_a_decoder_whose_tokens_all_see_each_other_follows_their_types(gpu, tmp_path):
    theirs, batch = paligemma_folder(tmp_path, is_causal=False), media_batch("paligemma")
    ours, columns = onnx_mps.from_pretrained(tmp_path).to(gpu), torch.arange(9)
    assert_same_tokens(ours, theirs, batch | {"token_type_ids": 0 * columns.repeat(2, 1)})
    batch["labels"] = batch["input_ids"].masked_fill(columns < 7, -100)
    for suffixes in [[7], [7]], [[7], [8]]:
        typed = batch | {"token_type_ids": (columns >= torch.tensor(suffixes)).long()}
        assert_same_loss(ours, theirs, typed, "model.multi_modal_projector.linear.weight")
    assert_same_loss(ours, theirs, batch, "model.multi_modal_projector.linear.weight")


def test_a_video_goes_through_the_image_encoder(built):
    folder, theirs = built("qwen2-vl")
    images, ours = media_batch("qwen2-vl"), opened(folder)
    batch = prompt(4) | {"pixel_values_videos": images["pixel_values"], "video_grid_thw": GRIDS}
    batch["input_ids"][batch["input_ids"] == PLACEHOLDER] = VIDEO
    batch["mm_token_type_ids"] = 2 * images["mm_token_type_ids"]
    assert_same_tokens(ours, theirs, batch)
    assert_same_loss(ours, theirs, with_labels(batch), "model.visual.merger.mlp.0.weight")


@pytest.mark.parametrize("build", [qwen2_audio_folder, granite_speech_folder])
def test_the_original_leaves_out_the_features_of_a_sounds_padding(build, gpu, tmp_path):
    theirs = build(tmp_path)
    if build is qwen2_audio_folder:
        batch = prompt(6) | {"input_features": noise(2, 8, 24), "feature_attention_mask": mask(24)}
        batch["feature_attention_mask"][1, 16:] = 0
    else:
        batch = prompt(4) | {"input_features": noise(2, 20, 8), "input_features_mask": mask(4).bool()}
        batch["input_features_mask"][1, 2:] = False
    batch["input_ids"][1, 3:5] = 9  # the second sound is shorter
    ours = onnx_mps.from_pretrained(tmp_path).to(gpu)
    assert_same_tokens(ours, theirs, batch)
    assert_same_loss(ours, theirs, with_labels(batch), "lm_head.weight")


def test_an_image_before_an_encoder_decoder(tmp_path):
    theirs, ours = florence_folder(tmp_path), onnx_mps.from_pretrained(tmp_path)
    bare = {"input_ids": ids(4), "attention_mask": mask(4), "pixel_values": noise(2, 3, 16, 16)}
    batch = bare | {"input_ids": F.pad(ids(4), (5, 0), value=PLACEHOLDER), "attention_mask": mask(9)}
    tokens, loss = theirs.generate(**batch, **GREEDY, num_beams=2), theirs(**batch, labels=ids(3)).loss
    for given in batch, bare:  # from transformers' processor, and from that of Florence-2's own repository
        assert ours.generate(**given, **GREEDY, num_beams=2).tolist() == tokens.tolist()
        torch.testing.assert_close(ours(**given, labels=ids(3)).loss, loss, **CLOSE)


def test_images_in_an_architecture_that_transformers_lacks(built, gpu, tmp_path):
    source, theirs = built("llava")
    config = shutil.copytree(source, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "architectures": ["Own"]}))
    assert_same_tokens(onnx_mps.from_pretrained(config.parent).to(gpu), theirs, media_batch("llava"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen2_5_VL", "Qwen3_5"])
def test_a_decoder_from_genais_builder_behind_images(name, tmp_path):
    """The folder has no config.json. Qwen3.5 also has states, so its padded rows run one by one."""
    pytest.importorskip("onnxruntime_genai")
    theirs = built_by_genai(tmp_path, name)
    ours, batch = onnx_mps.from_pretrained(tmp_path / "built"), media_batch("qwen2-vl")
    assert_same_tokens(ours, theirs, batch, num_beams=2, suppress_tokens=[PLACEHOLDER])
    assert_same_loss(ours, theirs, with_labels(batch), "model.visual.patch_embed.proj.weight")


def test_a_step_behind_images_keeps_their_positions(built):
    folder, theirs = built("qwen2-vl")
    batch, found = media_batch("qwen2-vl"), []
    del batch["attention_mask"]
    for model in opened(folder), theirs:
        found.append(model(ids(1), cache=model(**batch, use_cache=True).cache).logits)
    torch.testing.assert_close(*found, **CLOSE)


@pytest.mark.parametrize("name", ["llava", "llava for genai"])
def test_embeddings_beside_the_ids_are_used(built, name):
    """Qwen2-VL and Idefics3 take both, and read off the ids where an image belongs."""
    folder, theirs = built(name)
    ours = opened(folder)
    for batch in {"input_ids": ids(4)}, media_batch(name):
        tokens = batch.pop("input_ids")
        rows = theirs.get_input_embeddings()(tokens)
        batch["inputs_embeds"] = torch.where((tokens == PLACEHOLDER)[..., None], rows, -rows)
        torch.testing.assert_close(ours(tokens, **batch).logits[:, 1:], theirs(**batch).logits[:, 1:], **CLOSE)


def test_the_images_features_come_back(built):
    folder, theirs = built("llava")
    ours, batch = opened(folder), media_batch("llava")
    expected = torch.stack(theirs(**batch).image_outputs.pooler_output)
    torch.testing.assert_close(ours(**batch).image_outputs.pooler_output, expected, **CLOSE)
    for each in ours, ours.model:
        torch.testing.assert_close(each.get_image_features(batch["pixel_values"]).pooler_output, expected, **CLOSE)
    encoded = {"mm_encoder_outputs": {"image": theirs.get_image_features(batch["pixel_values"])}}
    torch.testing.assert_close(ours(**prompt(4), **encoded).logits, ours(**batch).logits, **CLOSE)
    with pytest.raises(onnx_mps.InputError, match="6 image tokens, but the image encoder gave 8"):
        ours(**batch | prompt(3))


@pytest.mark.parametrize("name", ["llava", "llava for genai"])
@pytest.mark.long
def test_lora_on_every_graph_is_saved_and_crosses(built, name, tmp_path):
    folder, theirs = built(name)
    ours, batch = opened(folder), media_batch(name)
    config = peft.LoraConfig(target_modules=r".*layers\.0\.self_attn\.[qv]_proj", init_lora_weights=False)
    tuned = peft.get_peft_model(ours, config)
    tuned(**with_labels(batch)).loss.backward()
    assert [weight.grad.any().item() for weight in tuned.parameters() if weight.requires_grad] == [True] * 8
    tuned.save_pretrained(tmp_path / "adapter")
    ours.save_pretrained(tmp_path / "whole")
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(theirs), tmp_path / "adapter")
    for other in (onnx_mps.from_pretrained(tmp_path / "whole"), adapted):
        torch.testing.assert_close(other(**batch).logits[:, 1:], tuned(**batch).logits[:, 1:], **CLOSE)


def test_a_graph_that_would_not_be_used_is_named(built, tmp_path):
    folder = shutil.copytree(built("llava")[0], tmp_path / "model")
    shutil.copy(folder / "onnx/embed_tokens.onnx", folder / "onnx/speech_head.onnx")
    with pytest.raises(onnx_mps.ModelFileError, match=r"not known:\n  onnx/speech_head.onnx"):
        onnx_mps.from_pretrained(folder)
    listed = ["embed_tokens.onnx", "vision_encoder.onnx", "decoder_model_merged.onnx"]
    assert len(onnx_mps.from_pretrained(folder, listed).onnx_graphs()) == 3
    for name in ("speech_head", "embed_tokens"):
        (folder / f"onnx/{name}.onnx").unlink()
    with pytest.raises(onnx_mps.UnsupportedError, match=r"vision_encoder\.onnx' would not be used"):
        onnx_mps.from_pretrained(folder)


@pytest.mark.parametrize(
    ("layers", "past", "present"),
    [
        (["conv", "full_attention"], "past_conv.0", "present_conv.0"),
        (["full_attention", "conv"], "past_key_values.1.conv_state", "present.1.conv_state"),
    ],
)
def test_a_decoder_with_a_state(layers, past, present, gpu, tmp_path):
    theirs = hybrid_folder(tmp_path, layers, past, present)
    ours, left = onnx_mps.from_pretrained(tmp_path).to(gpu), mask(6).flip(1)
    for batch in {"input_ids": ids(4)}, {"input_ids": ids(6) * left, "attention_mask": left}:
        assert_same_tokens(ours, theirs, batch)
        assert_same_tokens(ours, theirs, batch, num_beams=3)
    batch = {"input_ids": ids(6), "attention_mask": mask(6), "labels": ids(6).masked_fill(mask(6) == 0, -100)}
    assert_same_loss(ours, theirs, batch, f"model.layers.{layers.index('conv')}.conv.conv.weight")
    padded = {"input_ids": ids(6), "attention_mask": left}
    outputs = (each(**moved(padded, each.device), output_hidden_states=True) for each in (ours, theirs))
    torch.testing.assert_close(*([x[:, -1] for x in (y.logits, *y.hidden_states)] for y in outputs), **CLOSE)
    with pytest.raises(onnx_mps.InputError, match="output_attentions is not available for a padded batch"):
        ours(**moved(padded, ours.device), output_attentions=True)
    assert ours(**moved(batch, ours.device)).cache.get_seq_length() == 6
    assert_same_loss(ours.train(), theirs, batch, "model.embed_tokens.weight")  # in one pass, without a cache
    with pytest.raises(onnx_mps.InputError, match="cannot go back"):
        ours(ids(4).to(ours.device)).cache.crop(-1)


def test_a_decoder_with_nothing_but_a_state(tmp_path):
    """The graph is a running sum under Mamba-2's configuration, and its twin without a cache is the reference."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_heads": HEADS, "head_dim": 16, "n_groups": 1}
    model = original("Mamba2ForCausalLM", vocab_size=VOCABULARY, **sizes)

    def call(input_ids, **past):
        sums = sum(past.values()) + model.backbone.embeddings(input_ids).cumsum(1)
        return model.lm_head(sums.sin()), sums[:, -1:]

    state = {"past_recurrent.0": torch.zeros(2, 1, WIDTH)}
    folders.export(
        model, call, {"input_ids": ids(5), **state}, ["logits", "present_recurrent.0"], tmp_path / "model.onnx"
    )
    folders.save_configs(model, tmp_path)
    ours = onnx_mps.from_pretrained(tmp_path)
    for beams in (1, 3):
        alone = ours.generate(ids(4)[1:, 1:], num_beams=beams, use_cache=False, **GREEDY)
        for flag in (True, False):
            tokens = ours.generate(ids(4), attention_mask=mask(4).flip(1), num_beams=beams, use_cache=flag, **GREEDY)
            assert tokens[1:, 1:].tolist() == alone.tolist()
    torch.testing.assert_close(ours(ids(4)).logits, call(ids(4))[0], **CLOSE)


def test_a_mixture_of_experts(gpu, tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": HEADS}
    write_mixture(theirs := original("MixtralForCausalLM", **TEXT, **TOKENS, **experts), tmp_path)
    ours = onnx_mps.from_pretrained(tmp_path).to(gpu)
    assert_same_tokens(ours, theirs, {"input_ids": ids(4)})
    assert_same_loss(ours, theirs, {"input_ids": ids(6), "labels": ids(6)}, "model.layers.0.mlp.experts.down_proj")


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("apart", [False, True], ids=["one file", "two files"])
@pytest.mark.parametrize("name", ["CLIPModel", "SiglipModel"])
@pytest.mark.long
def test_two_towers(name, apart, gpu, tmp_path):
    theirs = towers_folder(tmp_path / "source", name, apart)
    ours = onnx_mps.from_pretrained(tmp_path / "source").to(gpu)
    text, images = {"input_ids": ids(6), "attention_mask": mask(6)}, {"pixel_values": noise(2, 3, 16, 16)}
    for method, batch in ("get_text_features", text), ("get_image_features", images):
        found = getattr(ours, method)(**moved(batch, ours.device))
        torch.testing.assert_close(found.pooler_output, getattr(theirs, method)(**batch).pooler_output, **CLOSE)
    if apart:
        with pytest.raises(onnx_mps.InputError, match=r"logit_scale.*either graph"):
            ours(**moved(text | images, ours.device))
        with pytest.warns(UserWarning, match="start as in a new model"):
            assert ours(**moved(text | images, ours.device), return_loss=True).loss.requires_grad
        ours.load_state_dict(dict(theirs.named_parameters(recurse=False)), strict=False)
    assert_same_loss(ours, theirs, text | images | {"return_loss": True}, "text_model.final_layer_norm.weight")
    ours.save_pretrained(tmp_path / "saved")
    scores = (
        each(**text, **images).logits_per_image for each in (onnx_mps.from_pretrained(tmp_path / "saved"), theirs)
    )
    torch.testing.assert_close(*scores, **CLOSE)


def test_two_files_take_their_scale_from_the_originals_weights_beside_them(built, tmp_path):
    source, theirs = built("clip in two files")
    theirs.save_pretrained(folder := shutil.copytree(source, tmp_path / "both"))
    onnx_mps.from_pretrained(folder).save_pretrained(tmp_path / "saved")
    batch = {"input_ids": ids(6), "pixel_values": noise(2, 3, 16, 16)}
    for each in folder, tmp_path / "saved":
        found = onnx_mps.from_pretrained(each)(**batch).logits_per_image
        torch.testing.assert_close(found, theirs(**batch).logits_per_image, **CLOSE)


def test_an_encoder_gets_its_own_inputs(gpu, tmp_path):
    sizes = {"hidden_size": WIDTH, "d_kv": 8, "d_ff": 48}
    text = sizes | {"vocab_size": VOCABULARY, "num_layers": LAYERS, "num_heads": HEADS}
    vision = sizes | {
        "patch_embed_hidden_size": 12,
        "seq_len": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": HEADS,
    }
    theirs = original("Pix2StructForConditionalGeneration", text_config=text, vision_config=vision)
    batch = {
        "flattened_patches": torch.cat([ids(12).view(2, 6, 2) % 3 + 1, noise(2, 6, 12)], 2),
        "attention_mask": mask(6),
    }
    seq2seq_folder(tmp_path, theirs, batch)
    ours = onnx_mps.from_pretrained(tmp_path).to(gpu)
    assert_same_tokens(ours, theirs, batch)
    assert_same_loss(ours, theirs, batch | {"labels": ids(4)}, "encoder.embeddings.patch_projection.weight")


def test_an_encoder_decoder_with_a_graph_for_its_embedding(tmp_path):
    heard = {"inputs_embeds": noise(2, 6, WIDTH), "attention_mask": mask(6)}
    theirs = seq2seq_folder(tmp_path, folders.t5(), heard, embedded=True)
    ours, batch = onnx_mps.from_pretrained(tmp_path), {"input_ids": ids(6), "attention_mask": mask(6)}
    assert_same_tokens(ours, theirs, batch)
    assert_same_loss(ours, theirs, batch | {"labels": ids(4)}, "shared.weight")


def test_an_output_that_only_the_first_step_gives(tmp_path):
    """Older releases of optimum hand the encoder's result through."""
    theirs = seq2seq_folder(tmp_path, folders.t5(), batch := {"input_ids": ids(6), "attention_mask": mask(6)})
    first = onnx.load(path := tmp_path / "decoder_model.onnx")

    def add_output(name):
        first.graph.node.append(onnx.helper.make_node("Identity", ["encoder_hidden_states"], [name]))
        first.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None] * 3))
        onnx.save(first, path)

    add_output("encoder_last_hidden_state")
    assert_same_tokens(onnx_mps.from_pretrained(tmp_path), theirs, batch)
    add_output("key.7")
    with pytest.raises(onnx_mps.ModelFileError, match=r"Only one of the decoder's two files gives 'key\.7'"):
        onnx_mps.from_pretrained(tmp_path)


def test_whispers_word_times(gpu, tmp_path):
    theirs, sound = folders.whisper(), noise(2, 8, 20)
    theirs.config.median_filter_width = 3
    settings = theirs.generation_config
    settings.alignment_heads, settings.no_timestamps_token_id, settings._from_model_config = [[0, 1], [1, 2]], 63, False
    seq2seq_folder(tmp_path, theirs, {"input_features": sound}, attentions=("decoder", "cross"))
    ours = onnx_mps.from_pretrained(tmp_path).to(gpu)
    found, expected = (
        each.generate(sound.to(each.device), return_token_timestamps=True, **GREEDY) for each in (ours, theirs)
    )
    assert expected["token_timestamps"].any()
    for field in ("sequences", "token_timestamps"):
        torch.testing.assert_close(found[field], expected[field], **CLOSE)

    outputs = []  # of several tokens behind a cache, which run one by one
    for each in ours, theirs:
        heard, start, rest = (x.to(each.device) for x in (sound, ids(2), ids(3)))
        cache = each(heard, decoder_input_ids=start, use_cache=True).cache
        outputs.append(each(heard, decoder_input_ids=rest, cache=cache, output_attentions=True))
    torch.testing.assert_close(*((y.decoder_attentions, y.cross_attentions) for y in outputs), **CLOSE)


def detector():
    model = original(
        "YolosForObjectDetection", **LAYER_SIZES, image_size=[16, 16], patch_size=8, num_detection_tokens=4
    )
    labels = [{"class_labels": torch.arange(count), "boxes": 0.2 + 0.3 * noise(count, 4).sigmoid()} for count in (1, 2)]
    return model, {"pixel_values": noise(2, 3, 16, 16)}, labels, ("logits", "pred_boxes")


def segmenter():
    stages = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "patch_sizes": [7, 3], "strides": [4, 2]}
    stages |= {"num_attention_heads": [1, 2], "mlp_ratios": [2, 2], "num_encoder_blocks": 2}
    model = original("SegformerForSemanticSegmentation", **stages, decoder_hidden_size=8, num_labels=3)
    labels = ids(32 * 32).view(2, 32, 32) % 3
    labels[:, 0] = model.config.semantic_loss_ignore_index
    return model, {"pixel_values": noise(2, 3, 32, 32)}, labels, ("logits",)


def frames():
    model = original("Wav2Vec2ForAudioFrameClassification", **SOUND, num_labels=3)
    return model, {"input_values": noise(2, 1000)}, F.one_hot(ids(6) % 3), ("logits",)


def conformer_frames():
    """Behind its encoder's dropout comes a module that needs only the length of its input."""
    model = original("Wav2Vec2ConformerForAudioFrameClassification", **SOUND, num_labels=3)
    return model, *frames()[1:]


def letters():
    model = original("Wav2Vec2ForCTC", **SOUND, vocab_size=VOCABULARY, **TOKENS)
    return model, {"input_values": noise(2, 1000)}, ids(3).masked_fill(mask(3) == 0, -100), ("logits",)


@pytest.mark.sweep(every=3)
@pytest.mark.parametrize("task", [detector, segmenter, frames, letters, conformer_frames])
def test_labels_give_the_originals_loss(task, gpu, tmp_path):
    theirs, inputs, labels, outputs = task()
    one_pass_folder(tmp_path, theirs, inputs, outputs)
    ours = onnx_mps.from_pretrained(tmp_path).to(gpu)
    weight = [key for key, _ in theirs.named_parameters() if key.endswith("weight")][-1]
    assert_same_loss(ours, theirs, inputs | {"labels": labels}, weight)


def detr(**settings):
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_features": ["stage1", "stage2", "stage3", "stage4"]}
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 48}
    backbone = {"model_type": "resnet", "embedding_size": 8, "layer_type": "basic"} | stages
    own = {"backbone_config": backbone, "d_model": WIDTH, "num_queries": 4}
    return {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()} | own | settings


def test_a_timm_backbone_opens_without_the_hub(monkeypatch):
    """transformers 4 saved DETR's configuration so."""
    monkeypatch.setattr("huggingface_hub.HfApi.repo_exists", lambda *_: pytest.fail("the hub was asked"))
    backbone = {"use_timm_backbone": True, "backbone": "resnet50", "backbone_kwargs": {"out_indices": [1, 2, 3, 4]}}
    assert (
        model_config({"model_type": "detr", "backbone_config": None} | backbone).backbone_config.backbone == "resnet50"
    )


def test_a_loss_from_a_module_with_tables(tmp_path):
    """MaskFormer's criterion holds its classes' weights."""
    sizes = {"fpn_feature_size": WIDTH, "mask_feature_size": WIDTH, "backbone_config": detr()["backbone_config"]}
    theirs = original("MaskFormerForInstanceSegmentation", decoder_config=detr(model_type="detr"), **sizes)
    images = {"pixel_values": noise(2, 3, 64, 64)}
    one_pass_folder(tmp_path, theirs, images, ("class_queries_logits", "masks_queries_logits"))
    labels = {"mask_labels": [noise(2, 64, 64).gt(0).float()] * 2, "class_labels": [torch.arange(2)] * 2}
    losses = (each(**images, **labels).loss for each in (onnx_mps.from_pretrained(tmp_path), theirs))
    torch.testing.assert_close(*losses, **CLOSE)


def rt_detr_folder(folder):
    backbone = detr()["backbone_config"] | {"model_type": "rt_detr_resnet", "out_features": ["stage3", "stage4"]}
    sizes = {"encoder_in_channels": [8, 8], "decoder_in_channels": [WIDTH] * 2, "feat_strides": [16, 32]}
    sizes |= {"encoder_hidden_dim": WIDTH, "encoder_layers": 1, "encode_proj_layers": [1], "num_feature_levels": 2}
    model = original("RTDetrForObjectDetection", **detr(backbone_config=backbone, **sizes))
    return one_pass_folder(folder, model, {"pixel_values": noise(2, 3, 64, 64)}, ("logits", "pred_boxes"))


@pytest.mark.long
def test_a_loss_has_its_auxiliary_terms(gpu, tmp_path):
    theirs, images = original("DetrForObjectDetection", **detr(auxiliary_loss=True)), noise(2, 3, 64, 64)
    one_pass_folder(tmp_path, theirs, {"pixel_values": images}, ("logits", "pred_boxes"))
    ours, batch = onnx_mps.from_pretrained(tmp_path).to(gpu), {"pixel_values": images, "labels": detector()[2]}
    assert_same_loss(ours, theirs, batch, "model.input_projection.weight")
    ours.config.auxiliary_loss = False
    found, expected = (each(**moved(batch, each.device)).loss_dict for each in (ours, theirs))
    assert len(found) < len(expected)
    torch.testing.assert_close(found, {name: expected[name] for name in found}, **CLOSE)


@pytest.mark.long
def test_gradients_end_where_the_original_detaches(gpu, tmp_path):
    theirs, ours = rt_detr_folder(tmp_path), onnx_mps.from_pretrained(tmp_path).to(gpu)
    batch = {"pixel_values": noise(2, 3, 64, 64), "labels": detector()[2]}
    with torch.inference_mode():  # as a check before training does
        ours(**moved(copy.deepcopy(batch), ours.device))
    for layer in ("decoder.bbox_embed.0.layers.0", "enc_output.0", "encoder_input_proj.0.1"):
        assert_same_loss(ours, theirs, batch, f"model.{layer}.bias")
    ours.config.auxiliary_loss = theirs.config.auxiliary_loss = False
    assert_same_loss(ours, theirs, batch, "model.decoder_input_proj.0.1.bias")

    with pytest.raises(onnx_mps.InputError, match=r"dropped.*denoising_class_embed.*config\.num_denoising = 0"):
        ours.train()(**moved(batch, ours.device))
    ours.config.num_denoising = 0
    ours.model.decoder.layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(onnx_mps.InputError, match=r"in place of 'model\.decoder\.layers\.0'"):
        ours(**moved(batch, ours.device))


@pytest.mark.long
def test_adapters_and_a_copied_head_train_behind_a_detach(tmp_path):
    theirs, batch = rt_detr_folder(tmp_path), {"pixel_values": noise(2, 3, 64, 64), "labels": detector()[2]}
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["enc_bbox_head"], init_lora_weights=False)
    ours = peft.get_peft_model(onnx_mps.from_pretrained(tmp_path), config)
    ours.save_pretrained(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter", is_trainable=True)
    gradients = []
    for model in ours, theirs:
        model.eval()(**batch).loss.backward()
        gradients.append({key: x.grad for key, x in model.named_parameters() if x.requires_grad})
    torch.testing.assert_close(*gradients, **CLOSE)


@pytest.mark.slow
@pytest.mark.parametrize("refines", [False, True])
def test_tied_heads_give_the_auxiliary_terms_of_every_layer(refines, tmp_path):
    theirs = original("DeformableDetrForObjectDetection", **detr(auxiliary_loss=True, with_box_refine=refines))
    one_pass_folder(tmp_path, theirs, images := {"pixel_values": noise(2, 3, 64, 64)}, ("logits", "pred_boxes"))
    batch, heads = images | {"labels": detector()[2]}, "model.decoder.bbox_embed" if refines else "bbox_embed"
    assert_same_loss(onnx_mps.from_pretrained(tmp_path), theirs, batch, f"{heads}.0.layers.0.weight")


def test_an_auxiliary_head_that_the_export_has_dropped_is_named(tmp_path):
    sizes = {"hidden_size": 8, "auxiliary_in_channels": 8, "auxiliary_channels": 8, "pool_scales": [1, 2]}
    theirs = original("UperNetForSemanticSegmentation", backbone_config=detr()["backbone_config"], **sizes)
    one_pass_folder(tmp_path, theirs, images := {"pixel_values": noise(2, 3, 64, 64)})
    ours, batch = onnx_mps.from_pretrained(tmp_path), images | {"labels": noise(2, 64, 64).gt(0).long()}
    with pytest.raises(onnx_mps.InputError, match=r"dropped.*auxiliary_head.*use_auxiliary_head = False"):
        ours(**batch)
    ours.config.use_auxiliary_head, theirs.auxiliary_head = False, None
    assert_same_loss(ours, theirs, batch, "decode_head.classifier.weight")


def test_the_logits_of_a_head_that_takes_the_labels_are_not_taken_for_its_loss(tmp_path):
    theirs = original("XLMWithLMHeadModel", vocab_size=VOCABULARY, emb_dim=WIDTH, n_layers=1, n_heads=2)
    batch = {"input_ids": ids(6), "attention_mask": mask(6)}
    one_pass_folder(tmp_path, theirs, batch)
    with pytest.raises(onnx_mps.InputError, match="No loss is known"):
        onnx_mps.from_pretrained(tmp_path)(**batch, labels=ids(6))


@pytest.mark.long
def test_terms_from_a_loop_over_layers_are_not_left_out(tmp_path):
    """The file has Mask2Former's queries and attention under no name that the original knows."""
    sizes = dict.fromkeys(("feature_size", "mask_feature_size", "hidden_dim", "dim_feedforward"), WIDTH)
    sizes |= {"encoder_layers": 1, "decoder_layers": 3, "num_queries": 4, "train_num_points": 16}
    theirs = original("Mask2FormerForUniversalSegmentation", backbone_config=detr()["backbone_config"], **sizes)
    images = {"pixel_values": noise(2, 3, 64, 64)}
    one_pass_folder(tmp_path, theirs, images, ("class_queries_logits", "masks_queries_logits"))
    labels = {"mask_labels": [noise(2, 64, 64).gt(0).float()] * 2, "class_labels": [torch.arange(2)] * 2}
    found = []
    for model in onnx_mps.from_pretrained(tmp_path), theirs:
        torch.manual_seed(0)  # the loss samples its points
        loss = model(**images, **labels).loss
        found.append((loss, torch.autograd.grad(loss, model.model.transformer_module.decoder.layernorm.weight)))
    torch.testing.assert_close(*found, **CLOSE)


def test_a_loss_with_weights_that_the_file_lacks_is_refused(tmp_path):
    """A speaker model's loss has a matrix of its own, which no export holds."""
    delays = {"tdnn_dim": [8], "tdnn_kernel": [1], "tdnn_dilation": [1], "xvector_output_dim": 4}
    sound = {"input_values": noise(2, 1000)}
    one_pass_folder(tmp_path, original("Wav2Vec2ForXVector", **SOUND, **delays), sound, ("logits", "embeddings"))
    with pytest.raises(onnx_mps.InputError, match=r"No loss is known for Wav2Vec2ForXVector.*dropped.*objective"):
        onnx_mps.from_pretrained(tmp_path)(**sound, labels=torch.tensor([0, 1]))


@pytest.mark.parametrize(
    ("name", "settings", "is_read"),
    [("DebertaV2", {"pooler_hidden_size": WIDTH}, False), ("MPNet", {}, False), ("Bert", {}, True)],
)
def test_token_types_are_dropped_only_if_the_original_ignores_them(name, settings, is_read, tmp_path):
    batch = {"input_ids": ids(6), "attention_mask": mask(6)}
    theirs = one_pass_folder(tmp_path, original(f"{name}ForSequenceClassification", **TEXT, **settings), batch)
    ours, batch = onnx_mps.from_pretrained(tmp_path), batch | {"token_type_ids": ids(6) % 2}
    if is_read:
        with pytest.raises(onnx_mps.InputError, match="no input for 'token_type_ids'"):
            ours(**batch)
    else:
        torch.testing.assert_close(ours(**batch).logits, theirs(**batch).logits, **CLOSE)
