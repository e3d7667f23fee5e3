"""Fine-tuning jobs at real widths with random weights: each has an original, its ONNX folder, batches and a loss.

The originals have no dropout, so that both sides compute the same gradients.
"""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torchvision
import transformers

import onnx_mps
from onnx_mps.testing.toolchain import cached
from tests.support import genai, tracing
from tests.support.nn_models import repeating_heads

NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
CLASSES = 10


# ---- originals, by their number of layers ----
def minilm(layers, dropout=NO_DROPOUT):
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=layers, intermediate_size=1536, **dropout)
    return transformers.BertModel(config, add_pooling_layer=False)


def vit_small(layers):
    sizes = {"hidden_size": 384, "num_hidden_layers": layers, "num_attention_heads": 6, "intermediate_size": 1536}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, num_labels=CLASSES, **NO_DROPOUT))


def smollm2(layers):
    config = transformers.LlamaConfig(
        vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=layers, num_attention_heads=9,
        num_key_value_heads=3, max_position_embeddings=8192, rms_norm_eps=1e-5, tie_word_embeddings=True,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def small_decoder(family, layers, **settings):
    config = transformers.AutoConfig.for_model(
        family, vocab_size=8192, hidden_size=256, intermediate_size=704, num_hidden_layers=layers, head_dim=64,
        num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=8192, **settings,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def t5(layers):
    sizes = {"vocab_size": 8192, "d_model": 256, "d_ff": 1024, "num_heads": 4, "num_layers": layers}
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def convnext(layers):
    """ConvNeXt-T has 3 layers here: that many blocks in three of its stages, and three times as many in the other."""
    stages = [(96, 192, layers), (192, 384, layers), (384, 768, 3 * layers), (768, None, layers)]
    settings = [torchvision.models.convnext.CNBlockConfig(*stage) for stage in stages]
    return torchvision.models.ConvNeXt(settings, layer_scale=0.1, num_classes=CLASSES)


def resnet(layers):
    """ResNet-18 has 2 blocks in each stage."""
    return torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [layers] * 4, num_classes=CLASSES)


def efficientnet(layers):
    """EfficientNet-B0, with at most `layers` blocks in a stage."""
    model = torchvision.models.efficientnet_b0(dropout=0.0, stochastic_depth_prob=0.0, num_classes=CLASSES)
    for stage in model.features[1:-1]:
        del stage[layers:]
    return model


# ---- their files ----
def trace(model, call, inputs, outputs, path):
    """Export `call(**inputs)`, which runs `model`, as optimum does."""

    def axes(name):
        if name == "pixel_values":
            return {0: "batch"}
        return {0: "batch", 2: "past_length"} if name.startswith("past") else {0: "batch", 1: f"{name}_length"}

    tracing.trace(model, call, inputs, outputs, path, axes)


def write_encoder(model, folder):
    if model.main_input_name == "pixel_values":
        inputs, output = {"pixel_values": images(2, 224)["pixel_values"]}, "logits"
    else:
        inputs, output = texts(2, 9), "last_hidden_state"
    trace(model, lambda **given: model(**given)[0], inputs, [output], folder / "model.onnx")


def write_decoder(model, folder):
    config = model.config
    names = [f"{i}.{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = {f"past_key_values.{name}": torch.zeros(2, config.num_key_value_heads, 3, config.head_dim) for name in names}

    def call(**given):
        tensors = [given.pop(name) for name in past]
        cache = transformers.DynamicCache(list(zip(tensors[::2], tensors[1::2])))
        return model(**given, cache=cache, use_cache=True).logits, *(x for layer in cache for x in layer[:2])

    inputs = {"input_ids": texts(2, 6)["input_ids"], "attention_mask": texts(2, 9)["attention_mask"]}
    inputs |= {"position_ids": torch.arange(3, 9).repeat(2, 1), **past}
    trace(model, call, inputs, ["logits", *(f"present.{name}" for name in names)], folder / "model.onnx")


def write_encoder_decoder(model, folder):
    heard, encoder = {key: texts(2, 9)[key] for key in ("input_ids", "attention_mask")}, model.get_encoder()
    trace(encoder, lambda **given: encoder(**given)[0], heard, ["last_hidden_state"], folder / "encoder_model.onnx")

    def call(input_ids, encoder_hidden_states, encoder_attention_mask):
        return model(
            None, encoder_attention_mask, input_ids, encoder_outputs=(encoder_hidden_states,), use_cache=False
        )[0]

    inputs = {"input_ids": texts(2, 6)["input_ids"], "encoder_hidden_states": encoder(**heard)[0].detach()}
    inputs["encoder_attention_mask"] = heard["attention_mask"]
    trace(model, call, inputs, ["logits"], folder / "decoder_model.onnx")


def write_classifier(model, folder):
    """With its BatchNorms unfolded."""
    torch.onnx.export(
        model, (images(2, 64)["pixel_values"],), folder / "model.onnx", dynamo=False, opset_version=17,
        do_constant_folding=False, input_names=["x"], dynamic_axes={"x": {0: "batch", 2: "height", 3: "width"}},
    )  # fmt: skip


# ---- batches, by their rows and their length or side ----
def texts(rows, length):
    """Every second text ends in padding."""
    ids = torch.randint(3, 8000, (rows, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(ids)
    mask[1::2, -(length // 5) :] = 0
    return {"input_ids": ids * mask, "attention_mask": mask, "token_type_ids": torch.zeros_like(ids)}


def labelled_texts(rows, length):
    ids, mask, _ = texts(rows, length).values()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def translations(rows, length):
    return labelled_texts(rows, length) | {"labels": labelled_texts(rows, length // 2)["labels"]}


def images(rows, side):
    pixels = torch.randn(rows, 3, side, side, generator=torch.Generator().manual_seed(rows))
    return {"pixel_values": pixels, "labels": torch.arange(rows) % CLASSES}


# ---- losses ----
def own_loss(model, batch):
    return model(**batch).loss


def decoder_loss(model, batch):
    """As `Trainer` calls a decoder, without a cache."""
    return model(**batch, use_cache=False).loss


def embedding_loss(model, batch):
    """Some features of the first token serve as logits, so that the loss adds few launches."""
    return F.cross_entropy(model(**batch).last_hidden_state[:, 0, :CLASSES], batch["token_type_ids"][:, 0])


def classifier_loss(model, batch):
    return F.cross_entropy(model(batch["pixel_values"]), batch["labels"])


@dataclass(frozen=True)
class Job:
    """One way to fine-tune one model.

    layers: the real model's depth. shapes: the rows and length of each step; the last is the one that is measured.
    lora: whether peft adapts all linear layers. Otherwise all weights train.
    """

    build: Callable
    layers: int
    write: Callable
    batch: Callable
    shapes: tuple
    loss: Callable
    lora: bool = False

    def pair(self, layers=None, **options):
        """The original and our module, with the same weights, on the CPU. `options` are those of `load`."""
        original = self.original(layers)
        folder = self.folder(original)
        if self.write is genai.write_genai_folder:
            genai.round_like_the_file(original)
        return original, open_folder(folder, **options)

    def original(self, layers=None):
        torch.manual_seed(0)
        model = self.build(layers or self.layers).eval()
        for vector in (parameter for parameter in model.parameters() if parameter.dim() == 1):
            vector.data += 0.05 * torch.randn_like(vector)  # or the exporter would merge the equal ones
        return model

    def folder(self, original):
        """The export of what `self.original` gave. It is made once and kept on disk."""

        def write(folder):
            folder.mkdir(exist_ok=True)
            with warnings.catch_warnings(action="ignore"), repeating_heads():
                self.write(original, folder)
            if isinstance(original, transformers.PreTrainedModel) and self.write is not genai.write_genai_folder:
                save_config(original, folder)

        versions = [str(package.__version__) for package in (torch, torchvision, transformers)]
        sources = [Path(__file__), Path(inspect.getfile(genai)), Path(inspect.getfile(tracing))]
        description = [repr(original), repr(next(original.parameters()).flatten()[:4].tolist()), self.write.__name__]
        return cached(type(original).__name__, [*description, *versions, *sources], write)


def save_config(model, folder):
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def open_folder(folder, **options):
    """Our module: a transformers model if the folder has a configuration."""
    if any(folder.glob("*config.json")):
        return onnx_mps.from_pretrained(folder, **options)
    return onnx_mps.load(folder / "model.onnx", **options)


_MINILM = partial(Job, minilm, 6, write_encoder, texts, ((16, 20), (16, 27), (16, 96)), embedding_loss)
_DECODER = partial(Job, layers=4, write=write_decoder, batch=labelled_texts, loss=decoder_loss, lora=True)
_IMAGES = partial(Job, write=write_classifier, batch=images, shapes=((2, 64), (3, 96), (8, 224)), loss=classifier_loss)
JOBS = {
    "minilm": _MINILM(),
    "minilm_lora": _MINILM(lora=True),
    "vit_lora": Job(vit_small, 12, write_encoder, images, ((2, 224), (3, 224), (8, 224)), own_loss, lora=True),
    "smollm2_lora": _DECODER(smollm2, layers=30, write=genai.write_genai_folder, shapes=((2, 20), (2, 27), (2, 384))),
    "long_lora": _DECODER(partial(small_decoder, "llama"), shapes=((1, 200), (1, 270), (1, 3000))),
    "qwen3_lora": _DECODER(partial(small_decoder, "qwen3"), shapes=((4, 20), (4, 27), (4, 256))),
    "t5_lora": Job(t5, 4, write_encoder_decoder, translations, ((8, 20), (8, 27), (8, 128)), own_loss, lora=True),
    "resnet": _IMAGES(resnet, 2),
    "convnext": _IMAGES(convnext, 3),
    "efficientnet": _IMAGES(efficientnet, 4),
}
