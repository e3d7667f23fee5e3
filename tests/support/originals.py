"""Small models of real families, each beside the module that is loaded from its export."""

import copy
import functools

import torch
from torch import nn
from torchvision import models

import onnx_mps
from onnx_mps.demo_model import UNet
from tests.support.nn_models import export, perturbed


class Encoder(nn.Module):
    def __init__(self, family, layers=3, **settings):
        from transformers import AutoConfig, AutoModel

        super().__init__()
        sizes = {"vocab_size": 60, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48}
        self.model = AutoModel.from_config(AutoConfig.for_model(family, num_hidden_layers=layers, **sizes | settings))

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def resnet():
    class Narrow(models.ResNet):
        def _make_layer(self, block, planes, *arguments, **options):
            return super()._make_layer(block, planes // 16, *arguments, **options)

    model = Narrow(models.resnet.BasicBlock, [2, 2, 1, 2])
    model.fc = nn.Linear(32, 5)
    return model


def vgg():
    features = models.vgg.make_layers([4, 4, "M", 6, 6, "M", 8, 8, 8, "M"], batch_norm=False)
    model = nn.Sequential(features, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 5))
    return model


def convnext():
    return models.ConvNeXt([models.convnext.CNBlockConfig(8, 12, 2), models.convnext.CNBlockConfig(12, None, 1)])


BUILDERS = {
    "resnet": resnet,
    "vgg": vgg,
    "convnext": convnext,
    "vit": lambda: models.VisionTransformer(32, 8, num_layers=2, num_heads=2, hidden_dim=16, mlp_dim=24),
    "unet": UNet,
    "bert": lambda: Encoder("bert"),
    "deep bert": lambda: Encoder("bert", layers=12),
    "llama": lambda: Encoder("llama", num_key_value_heads=2, use_cache=False, attn_implementation="eager"),
    "gpt2": lambda: Encoder("gpt2", use_cache=False, bos_token_id=1, eos_token_id=2),
    "albert": lambda: Encoder("albert", embedding_size=16),
}


def arguments(name, device="cpu", batch=3):
    generator = torch.Generator().manual_seed(batch)
    if name in ("resnet", "vgg", "convnext", "vit", "unet"):
        given = [torch.randn(batch, 3, 32, 32, generator=generator), torch.rand(batch, generator=generator)]
        return tuple(x.to(device) for x in given[: 1 + (name == "unet")])
    ids = torch.randint(3, 60, (batch, 4 + batch), generator=generator)
    mask = torch.ones_like(ids)
    mask[-1, -2:] = 0
    return ids.to(device), mask.to(device)


@functools.cache
def _exported(name, exporter):
    torch.manual_seed(0)
    model, example = perturbed(BUILDERS[name]().eval()), arguments(name, batch=2)
    axes = [(0, 1) if x.dim() == 2 else (0,) for x in example]
    options = {"do_constant_folding": False} if (name, exporter) == ("resnet", "torchscript") else {}
    return model, export(model, example, exporter, axes, **options)


def pair(name, exporter="torchscript", device="cpu", **options):
    """Our module on `device`, and the original on the CPU."""
    model, file = _exported(name, exporter)
    return onnx_mps.load(file, **options).to(device), copy.deepcopy(model)
