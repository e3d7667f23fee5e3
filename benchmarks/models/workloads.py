"""The models that are timed: each one's file in the zoo, its PyTorch original and its inputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torchvision
import transformers
from torch import Tensor, nn
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from tests.support import zoo

TOKENS = 128


@dataclass(frozen=True)
class Workload:
    """The originals have random weights. `has_batch_norm`: a training step runs in training mode.

    Otherwise it runs in eval mode, since an exported graph has no dropout.
    quantized: other files of the same model, each with the error that it is allowed beside onnxruntime.
    compiled: `torch.compile` of the original is timed too, at the first batch size.
    """

    file: str
    original: Callable[[], nn.Module]
    inputs: Callable[[int], list[np.ndarray]]
    batches: tuple[int, int]
    has_batch_norm: bool = False
    quantized: Mapping[str, float] = field(default_factory=dict)
    compiled: bool = False


class FirstOutput(nn.Module):
    """A Hugging Face model that takes its inputs in the file's order."""

    def __init__(self, model: nn.Module, *names: str) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.names, inputs)))[0]


def minilm() -> nn.Module:
    config = transformers.BertConfig(hidden_size=384, num_hidden_layers=6, intermediate_size=1536)
    return FirstOutput(transformers.BertModel(config, False), "input_ids", "attention_mask", "token_type_ids")


def distilgpt2() -> nn.Module:
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))
    return FirstOutput(model, "input_ids", "attention_mask")


def whisper() -> nn.Module:
    config = transformers.WhisperConfig(d_model=384, encoder_layers=4, encoder_attention_heads=6, encoder_ffn_dim=1536)
    encoder = WhisperEncoder._from_config(config, attn_implementation="sdpa")
    return FirstOutput(encoder.requires_grad_(), "input_features")  # its positions too, as in the file


def text(batch: int) -> list[np.ndarray]:
    """Token ids, mask and token types. Every second sample is padded."""
    ids = np.random.default_rng(0).integers(1996, 8000, (batch, TOKENS))
    ids[1::2, -20:] = 0
    return [ids, (ids != 0).astype(np.int64), np.zeros_like(ids)]


def noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def photos(batch: int) -> list[np.ndarray]:
    return [noise(batch, 3, 224, 224)]


WORKLOADS = {
    "MiniLM": Workload(
        "minilm", minilm, text, (1, 64), quantized={"minilm_q4": 1e-3, "minilm_int8": 5e-2}, compiled=True
    ),
    "MobileNetV3": Workload("mobilenetv3_ts", torchvision.models.mobilenet_v3_small, photos, (1, 128), compiled=True),
    "ResNet-18": Workload(
        "resnet18_bn",
        torchvision.models.resnet18,
        photos,
        (1, 64),
        has_batch_norm=True,
        quantized={"resnet18_qdq": 5e-2},
    ),
    "DistilGPT2": Workload("distilgpt2_dynamo", distilgpt2, lambda n: text(n)[:2], (1, 16)),
    "Whisper encoder": Workload("whisper_enc_ts", whisper, lambda n: [noise(n, 80, 3000)], (1, 16)),
    "U-Net": Workload("unet_ts", lambda: zoo.torch_model("unet"), lambda n: [noise(n, 3, 128, 128), noise(n)], (1, 64)),
}
