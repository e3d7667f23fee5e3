"""Tiny models of 49 architectures with random weights, exported with every size fixed.

An architecture is a function that gives a module and its inputs. An input is a function from a random generator to
one sample's array, or, where it has no batch axis, an array that all samples share.
"""

import importlib
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import _pytree

from tests.support.nn_models import repeating_heads
from tests.support.zoo import ZOO_DIR

EXPORTERS = ("torchscript", "dynamo")
# torch.export fails on these, so there is no file to test.
NOT_BY_DYNAMO = ("batch_second_transformer", "timm_beit", "xlnet")


def floats(*shape):
    return lambda rng: rng.standard_normal(shape, np.float32)


def tokens(rng):
    return rng.integers(3, 50, (1, 8))


def padding_mask(rng):
    return (np.arange(8) < rng.integers(4, 9, (1, 1))).astype(np.int64)


class Tensors(nn.Module):
    """Passes its inputs under `names`, and keeps the first `count` tensors of the result."""

    def __init__(self, model, names=(), count=1):
        super().__init__()
        self.model, self.names, self.count = model, names, count

    def forward(self, *inputs):
        result = self.model(**dict(zip(self.names, inputs))) if self.names else self.model(*inputs)
        return tuple(leaf for leaf in _pytree.tree_leaves(result) if isinstance(leaf, torch.Tensor))[: self.count]


def torchvision(name, size=32, **options):
    module, _, builder = f"torchvision.models.{name}".rpartition(".")
    return getattr(importlib.import_module(module), builder)(num_classes=5, **options), [floats(1, 3, size, size)]


def resnet():
    from torchvision.models.resnet import BasicBlock

    return torchvision("ResNet", block=BasicBlock, layers=[1, 1, 1, 1])


def convnext():
    from torchvision.models.convnext import CNBlockConfig

    return torchvision("ConvNeXt", block_setting=[CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)])


def regnet():
    from torchvision.models.regnet import BlockParams

    return torchvision("RegNet", block_params=BlockParams([1, 1], [16, 32], [8, 8], [1.0, 1.0], [2, 2], 0.25))


def lraspp():
    from torchvision.models.segmentation.lraspp import LRASPP

    class Backbone(nn.Module):
        def __init__(self):
            super().__init__()
            self.low, self.high = nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 16, 3, 2)

        def forward(self, x):
            low = self.low(x)
            return {"low": low, "high": self.high(low)}

    return Tensors(LRASPP(Backbone(), 8, 16, 3, 8)), [floats(1, 3, 32, 32)]


def timm(name, size=32, **options):
    import timm

    return timm.create_model(name, num_classes=5, **options), [floats(1, 3, size, size)]


def mixer():
    from timm.models import MlpMixer

    return MlpMixer(num_classes=5, img_size=32, patch_size=8, embed_dim=16, num_blocks=1), [floats(1, 3, 32, 32)]


def transformers(name, inputs, *, head="AutoModel", count=1, attention="sdpa", **settings):
    import transformers

    config = transformers.AutoConfig.for_model(name, **settings)
    config.use_cache = False
    model = getattr(transformers, head).from_config(config, attn_implementation=attention)
    return Tensors(model, tuple(inputs), count), list(inputs.values())


def diffusers(name, inputs, **settings):
    import diffusers

    return Tensors(getattr(diffusers, name)(**settings), tuple(inputs)), list(inputs.values())


def ultralytics(config, count=1):
    from ultralytics.nn import tasks

    description = tasks.yaml_model_load(config) | {"scales": {"n": [0.1, 0.125, 1024]}, "scale": "n", "nc": 3}
    model = (tasks.SegmentationModel if "seg" in config else tasks.DetectionModel)(description, verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return Tensors(model, count=count), [floats(1, 3, 64, 64)]


class Recurrent(nn.Module):
    """Batch-second outputs, and an initial state that the exporter expands to one sample."""

    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(6, 8, 2, batch_first=True, bidirectional=True), nn.GRU(16, 4, batch_first=True)

    def forward(self, x):
        steps, (state, _) = self.lstm(x)
        return self.gru(steps)[0][:, -1], state


def batch_second_transformer():
    model = nn.Transformer(16, 4, 1, 1, 24)
    mask = np.tril(np.full((5, 5), 2, np.float32))
    return Tensors(model, ("src", "tgt", "tgt_mask")), [floats(7, 1, 16), floats(5, 1, 16), mask]


_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24}
_TEXT = {"input_ids": tokens, "attention_mask": padding_mask}
_IMAGE = {"pixel_values": floats(1, 3, 32, 32)}
_SEQ2SEQ = {
    "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "vocab_size": 50,
}  # fmt: skip
_WAVE = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 4}
_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
_BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4, "sample_size": 8}
text = partial(transformers, inputs=_TEXT, vocab_size=50, **_SIZES)
vision = partial(transformers, inputs=_IMAGE)
speech = partial(transformers, inputs={"input_values": floats(1, 400)}, **_SIZES, **_WAVE)

# fmt: off
ARCHITECTURES = {
    "resnet": resnet,
    "mobilenet_v3": partial(torchvision, "mobilenet_v3_small", width_mult=0.25),
    "shufflenet": partial(torchvision, "ShuffleNetV2", stages_repeats=[2, 1, 1],
                          stages_out_channels=[8, 8, 16, 16, 32]),
    "squeezenet": partial(torchvision, "squeezenet1_1"),
    "densenet": partial(torchvision, "DenseNet", growth_rate=4, block_config=(1, 1), num_init_features=8),
    "regnet": regnet,
    "convnext": convnext,
    "vit": partial(torchvision, "VisionTransformer", image_size=32, patch_size=8, num_layers=1, num_heads=2,
                   hidden_dim=16, mlp_dim=24),
    "swin": partial(torchvision, "SwinTransformer", patch_size=[4, 4], embed_dim=8, depths=[2, 1], num_heads=[2, 2],
                    window_size=[4, 4]),
    "lraspp": lraspp,
    "lstm_gru": lambda: (Recurrent(), [floats(1, 5, 6)]),
    "batch_second_transformer": batch_second_transformer,
    "timm_convnext_v2": partial(timm, "convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "timm_deit": partial(timm, "deit_tiny_distilled_patch16_224", **_VIT),
    "timm_beit": partial(timm, "beit_base_patch16_224", **_VIT),
    "timm_cait": partial(timm, "cait_xxs24_224", **_VIT),
    "timm_swin_v2": partial(timm, "swinv2_tiny_window8_256", img_size=32, window_size=4, embed_dim=8, depths=(2, 1),
                            num_heads=(2, 2)),
    "timm_mixer": mixer,
    "timm_xcit": partial(timm, "xcit_nano_12_p16_224", img_size=32, embed_dim=32, depth=1, cls_attn_layers=1),
    "timm_maxvit": partial(timm, "maxvit_pico_rw_256", 64, img_size=64, embed_dim=(32, 32), depths=(1, 1),
                           block_type=("M", "M")),
    "timm_resnest": partial(timm, "resnest14d", stem_width=8, channels=(8, 8, 16, 16)),
    "timm_pvt": partial(timm, "pvt_v2_b0", depths=(1, 1), embed_dims=(8, 16), num_heads=(1, 2), sr_ratios=(2, 1),
                        mlp_ratios=(2, 2)),
    "bert": partial(text, "bert", count=2),
    "roberta": partial(text, "roberta", head="AutoModelForSequenceClassification", attention="eager"),
    "deberta": partial(text, "deberta-v2", attention="eager", relative_attention=True, pos_att_type=["c2p", "p2c"],
                       position_buckets=8),
    "mpnet": partial(text, "mpnet", attention="eager"),
    "gpt2": partial(text, "gpt2", head="AutoModelForSequenceClassification", pad_token_id=0),
    "llama": partial(text, "llama", head="AutoModelForCausalLM", attention="eager", num_key_value_heads=2),
    "bloom": partial(text, "bloom", attention="eager"),
    "xlnet": partial(transformers, "xlnet", _TEXT, attention="eager", vocab_size=50, d_model=16, n_layer=1, n_head=4,
                     d_inner=24, use_mems_eval=False),
    "t5": partial(transformers, "t5", _TEXT | {"decoder_input_ids": tokens}, attention="eager", vocab_size=50,
                  d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=4),
    "bart": partial(transformers, "bart", _TEXT | {"decoder_input_ids": tokens}, **_SEQ2SEQ),
    "clip_text": partial(text, "clip_text_model", count=2, eos_token_id=2),
    "clip_vision": partial(vision, "clip_vision_model", count=2, image_size=32, patch_size=8, **_SIZES),
    "siglip_vision": partial(vision, "siglip_vision_model", count=2, image_size=32, patch_size=8, **_SIZES),
    "dinov2": partial(vision, "dinov2", image_size=48, patch_size=8, **_SIZES),
    "segformer": partial(vision, "segformer", head="AutoModelForSemanticSegmentation", attention="eager",
                         num_encoder_blocks=2, depths=[1, 1], hidden_sizes=[8, 16], decoder_hidden_size=8),
    "mobilevit": partial(transformers, "mobilevit", {"pixel_values": floats(1, 3, 64, 64)}, attention="eager",
                         hidden_sizes=[8, 8, 8], neck_hidden_sizes=[8] * 7, num_attention_heads=2),
    "yolos": partial(vision, "yolos", head="AutoModelForObjectDetection", count=2, image_size=[32, 48], patch_size=8,
                     num_detection_tokens=3, use_mid_position_embeddings=False,
                     **_SIZES),
    "wav2vec2": partial(speech, "wav2vec2", num_conv_pos_embeddings=4),
    "wavlm": partial(speech, "wavlm", attention="eager", num_conv_pos_embeddings=4),
    "whisper": partial(transformers, "whisper", {"input_features": floats(1, 8, 20), "decoder_input_ids": tokens,
                                                 "decoder_attention_mask": padding_mask},
                       num_mel_bins=8, max_source_positions=10, pad_token_id=0, **_SEQ2SEQ),
    "ast": partial(transformers, "audio-spectrogram-transformer", {"input_values": floats(1, 36, 26)}, count=2,
                   max_length=36, num_mel_bins=26, **_SIZES),
    "conditional_unet": partial(
        diffusers, "UNet2DConditionModel",
        {"sample": floats(1, 4, 8, 8), "timestep": np.array(7), "encoder_hidden_states": floats(1, 3, 8)},
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("UpBlock2D", "UpBlock2D"),
        mid_block_type=None, cross_attention_dim=8, attention_head_dim=2, **_BLOCKS),
    "vae": partial(diffusers, "AutoencoderKL", {"sample": floats(1, 3, 8, 8)},
                   down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **_BLOCKS),
    "dit": partial(
        diffusers, "DiTTransformer2DModel",
        {"hidden_states": floats(1, 4, 8, 8), "timestep": lambda rng: rng.integers(0, 9, 1),
         "class_labels": lambda rng: rng.integers(0, 9, 1)},
        num_attention_heads=2, attention_head_dim=8, num_layers=1, sample_size=8, num_embeds_ada_norm=10),
    "yolo_v8": partial(ultralytics, "yolov8n.yaml"),
    "yolo_11_segment": partial(ultralytics, "yolo11n-seg.yaml", count=2),
    "yolo_v10": partial(ultralytics, "yolov10n.yaml"),
}
# fmt: on


def _randomise(model):
    """Heads and layer scales start at zero, which would hide the rest of the model."""
    for name, tensor in model.state_dict().items():
        if name.endswith("running_var"):
            tensor.uniform_(0.5, 1.5)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.ndim > 1:
            parameter.data.normal_(0, (parameter.numel() / len(parameter)) ** -0.5)
        elif parameter.requires_grad:
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.1)


def batch_axis(name):
    return int(name.startswith("batch_second"))


def joined(name, samples):
    """The inputs of several samples as one batch."""
    first, second = samples[0], samples[-1]
    columns = zip(first, second, zip(*samples))
    return [one if one is other else np.concatenate(column, batch_axis(name)) for one, other, column in columns]


def exported(name, exporter, batch=1):
    """The file, and the inputs of five samples. A shared input is the same array in each."""
    path = ZOO_DIR / "_fixed_sizes" / f"{name}-{exporter}-{batch}.onnx"
    if not path.with_suffix(".npz").exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        model, makers = ARCHITECTURES[name]()
        _randomise(model)
        rng = np.random.default_rng(0)
        # Samples are stacked; a shared input is a stack of one.
        stacks = [np.stack([make(rng) for _ in range(5)]) if callable(make) else make[None] for make in makers]
        example = tuple(map(torch.as_tensor, joined(name, _samples(stacks)[:batch])))
        options = {"external_data": False} if exporter == "dynamo" else {"dynamo": False, "opset_version": 17}
        with warnings.catch_warnings(action="ignore"), repeating_heads():
            torch.onnx.export(model.eval(), example, path, verbose=False, **options)
        np.savez(path.with_suffix(".npz"), *stacks)
    return path, _samples(list(np.load(path.with_suffix(".npz")).values()))


def _samples(stacks):
    firsts = [np.asarray(stack[0]) for stack in stacks]
    return [[stack[i] if len(stack) > 1 else first for stack, first in zip(stacks, firsts)] for i in range(5)]


# They need no package beyond torchvision and transformers, and export in a moment.
QUICK = ("convnext", "vit", "swin", "lstm_gru", "batch_second_transformer", "gpt2", "deberta", "wavlm")

LIMIT = 1e-4  # of the result's norm: float32 sums in another order, through a few layers


def case(name, exporter, batch):
    is_quick = name in QUICK and exporter == "torchscript"
    return pytest.param(name, exporter, batch, marks=() if is_quick else pytest.mark.download)


CASES = [case(name, by, 1) for by in EXPORTERS for name in ARCHITECTURES if by != "dynamo" or name not in NOT_BY_DYNAMO]

CASES += [case(name, "torchscript", 2) for name in ARCHITECTURES]

CASES += [case(name, "dynamo", 2) for name in ("vit", "swin", "bert", "deberta", "gpt2", "siglip_vision", "yolo_v10")]


def error(found, expected):
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)
