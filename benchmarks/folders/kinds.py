"""One model of each kind of folder, a few layers deep at ordinary widths, with random weights."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from tests.support import whole_models

Batch = dict[str, Any]
NEW_TOKENS, STEPS = 16, 4


class Sizes(NamedTuple):
    width: int = 512
    layers: int = 4
    words: int = 8192
    side: int = 224
    length: int = 128
    rows: int = 8

    @property
    def encoder(self) -> dict[str, int]:
        shape = {"hidden_size": self.width, "intermediate_size": 4 * self.width, "num_hidden_layers": self.layers}
        return shape | {"num_attention_heads": self.width // 32 // 2 or 1}

    @property
    def decoder(self) -> dict[str, int]:
        tokens = {"vocab_size": self.words, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        return self.encoder | tokens | {"num_key_value_heads": self.encoder["num_attention_heads"]}

    def texts(self, length: int = 0) -> Batch:
        ids = torch.randint(4, self.words, (self.rows, length or self.length))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    def images(self) -> Batch:
        return {"pixel_values": torch.randn(self.rows, 3, self.side, self.side)}


TOY = Sizes(width=64, layers=2, words=64, side=64, length=8, rows=2)


class Kind(NamedTuple):
    """build: the original. write: its folder. batch: that of a training step.

    targets: the layers that LoRA adapts. Without any, all weights train.
    needs: the packages, beyond transformers.
    """

    build: Callable[[Sizes], Any]
    write: Callable[[Any, Path, Sizes], None]
    batch: Callable[[Any, Sizes], Batch]
    targets: tuple[str, ...] = ("q_proj", "v_proj")
    needs: tuple[str, ...] = ("peft",)


def _model(name: str, **settings: Any) -> Any:
    kind = getattr(transformers, name)
    return kind(kind.config_class(**settings, architectures=[name]))


def _writer(write: Callable[[Any, Path], None]) -> Callable[[Any, Path, Sizes], None]:
    return lambda model, folder, sizes: write(model, folder)


def _labelled_texts(model: Any, sizes: Sizes) -> Batch:
    return (texts := sizes.texts()) | {"labels": texts["input_ids"]}


def _vision_language(sizes: Sizes) -> Any:
    vision, text = sizes.encoder | {"image_size": sizes.side, "patch_size": 16}, sizes.decoder | {"model_type": "llama"}
    return _model(
        "Idefics3ForConditionalGeneration", vision_config=vision, text_config=text, image_token_id=3, pad_token_id=0
    )


def _captions(model: Any, sizes: Sizes) -> Batch:
    ids = torch.cat([torch.full((sizes.rows, (sizes.side // 32) ** 2), 3), sizes.texts()["input_ids"]], 1)
    pixels = sizes.images()["pixel_values"][:, None]
    images = {"pixel_values": pixels, "pixel_attention_mask": torch.ones_like(pixels[:, :, 0], dtype=torch.bool)}
    return images | {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "labels": ids.masked_fill(ids == 3, -100),
    }


def _clip(sizes: Sizes) -> Any:
    text = sizes.encoder | {"vocab_size": sizes.words, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return _model("CLIPModel", text_config=text, vision_config=sizes.encoder | {"image_size": sizes.side})


def _write_clip(model: Any, folder: Path, sizes: Sizes) -> None:
    inputs = sizes.texts(5) | sizes.images()
    inputs["attention_mask"][0, -1] = 0
    outputs = ["logits_per_image", "logits_per_text", "text_embeds", "image_embeds"]
    whole_models.write_one_pass(model, folder, inputs, outputs)


def _hybrid(sizes: Sizes) -> Any:
    return _model("Lfm2ForCausalLM", **sizes.decoder, layer_types=["conv", "full_attention"] * (sizes.layers // 2))


def _mixture(sizes: Sizes) -> Any:
    experts = {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": sizes.width}
    return _model("MixtralForCausalLM", **sizes.decoder | experts)


def _whisper(sizes: Sizes) -> Any:
    each = {"layers": sizes.layers, "attention_heads": sizes.encoder["num_attention_heads"], "ffn_dim": 4 * sizes.width}
    return _model(
        "WhisperForConditionalGeneration", d_model=sizes.width, vocab_size=sizes.words, pad_token_id=0, bos_token_id=1,
        eos_token_id=2, decoder_start_token_id=3, begin_suppress_tokens=None, max_source_positions=2 * sizes.length,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in each.items()},
    )  # fmt: skip


def _transcripts(model: Any, sizes: Sizes) -> Batch:
    sound = torch.randn(sizes.rows, model.config.num_mel_bins, 4 * sizes.length)
    return {"input_features": sound, "labels": sizes.texts(sizes.length // 2)["input_ids"]}


def _detector(sizes: Sizes) -> Any:
    return _model("YolosForObjectDetection", **sizes.encoder, image_size=[sizes.side] * 2, num_labels=10)


def _boxes(model: Any, sizes: Sizes) -> Batch:
    objects = [{"class_labels": torch.arange(3), "boxes": 0.2 + 0.3 * torch.rand(3, 4)} for _ in range(sizes.rows)]
    return sizes.images() | {"labels": objects}


def _segmenter(sizes: Sizes) -> Any:
    still = {"drop_path_rate": 0.0, "classifier_dropout_prob": 0.0}
    model = _model("SegformerForSemanticSegmentation", depths=[sizes.layers // 2] * 4, num_labels=10, **still)
    # The file holds the running statistics, where training uses the batch's. The losses agree if these are the same.
    norm = model.decode_head.batch_norm
    norm.momentum = 1.0
    with torch.no_grad():
        model.train()(**_masks(model, sizes))
    norm.momentum = 0.1
    return model


def _masks(model: Any, sizes: Sizes) -> Batch:
    torch.manual_seed(0)
    return sizes.images() | {"labels": torch.randint(10, (sizes.rows, sizes.side, sizes.side))}


def _write_dense(outputs: list[str], model: Any, folder: Path, sizes: Sizes) -> None:
    whole_models.write_one_pass(model, folder, sizes._replace(rows=2).images(), outputs)


def _stable_diffusion(sizes: Sizes) -> Any:
    import diffusers

    from tests.support import pipelines

    channels = (sizes.width // 4, sizes.width // 2)
    unet = pipelines.unet(
        cross_attention_dim=pipelines.WIDTH, sample_size=sizes.side // 8, block_out_channels=channels,
        attention_head_dim=channels[0] // 16 // 4 or 1,
    )  # fmt: skip
    with tempfile.TemporaryDirectory() as scratch:
        parts = pipelines.stable_diffusion(Path(scratch)).components | {"unet": unet}
    parts["vae"] = pipelines.vae(block_out_channels=channels)
    return diffusers.StableDiffusionPipeline(**parts, requires_safety_checker=False)


def _write_pipeline(pipeline: Any, folder: Path, sizes: Sizes) -> None:
    from tests.support import pipelines

    pipelines.pipeline_folder(folder, pipeline, {"prompt": "w5"})


def _noised(pipeline: Any, sizes: Sizes) -> Batch:
    config = pipeline.unet.config
    latents = torch.randn(sizes.rows, 4, config.sample_size, config.sample_size)
    texts = torch.randn(sizes.rows, 8, config.cross_attention_dim)
    return {"sample": latents, "timestep": torch.randint(1000, (sizes.rows,)), "encoder_hidden_states": texts}


KINDS = {
    "vision-language": Kind(_vision_language, _writer(whole_models.write_vision_language), _captions),
    "clip": Kind(_clip, _write_clip, lambda _, sizes: sizes.texts(32) | sizes.images() | {"return_loss": True}),
    "hybrid": Kind(_hybrid, _writer(whole_models.write_hybrid), _labelled_texts),
    "experts": Kind(_mixture, _writer(whole_models.write_mixture), _labelled_texts),
    "speech": Kind(_whisper, _writer(whole_models.write_speech), _transcripts),
    "detection": Kind(_detector, partial(_write_dense, ["logits", "pred_boxes"]), _boxes, (), ("scipy",)),
    "segmentation": Kind(_segmenter, partial(_write_dense, ["logits"]), _masks, (), ()),
    "diffusion": Kind(_stable_diffusion, _write_pipeline, _noised, ("to_q", "to_v"), ("diffusers", "peft")),
}
