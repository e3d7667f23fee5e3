"""Tiny PyTorch models of common architectures, and their exports."""

import functools
import io
import warnings

import torch
import transformers
from torch import nn

WIDTH, HEADS, VOCABULARY = 16, 4, 50
_SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": HEADS, "intermediate_size": 24}
_CONFIGS = {
    "bert": _SIZES | {"vocab_size": VOCABULARY},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": HEADS, "vocab_size": VOCABULARY, "use_cache": False},
    "llama": _SIZES | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "use_cache": False},
    "vit": _SIZES | {"image_size": 8, "patch_size": 4},
    "t5": {"d_model": WIDTH, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": HEADS, "vocab_size": VOCABULARY},
}
ARCHITECTURES = (*_CONFIGS, "multihead")


class Transformer(nn.Module):
    def __init__(self, name, attention):
        super().__init__()
        config = transformers.AutoConfig.for_model(name, **_CONFIGS[name], initializer_range=0.3)
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        self.model = model.encoder if name == "t5" else model

    def forward(self, x, mask=None):
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask)).last_hidden_state


class Multihead(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.eager = attention == "eager"
        self.layers = nn.ModuleList(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True) for _ in range(2))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, x, x, key_padding_mask=mask == 0, need_weights=self.eager)[0]
        return x


def original(name, attention):
    torch.manual_seed(0)
    model = Multihead(attention) if name == "multihead" else Transformer(name, attention)
    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.1 * torch.randn_like(vector)
    return model.eval()


def inputs(name, batch=2, length=5):
    generator = torch.Generator().manual_seed(batch)
    if name == "vit":
        return (torch.randn(batch, 3, 8, 8, generator=generator),)
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[-1, -2:] = 0
    if name == "multihead":
        return torch.randn(batch, length, WIDTH, generator=generator), mask
    return torch.randint(VOCABULARY, (batch, length), generator=generator), mask


def export(model, arguments, axes, dynamo):
    """The file's bytes, with `axes` of each input dynamic."""
    names = [f"input{index}" for index in range(len(arguments))]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for _ in names)
            program = torch.onnx.export(model, arguments, input_names=names, dynamic_shapes=shapes, verbose=False)
            return program.model_proto.SerializeToString()
        file, named = io.BytesIO(), {name: {axis: f"axis{axis}" for axis in axes} for name in names}
        torch.onnx.export(model, arguments, file, input_names=names, dynamic_axes=named, dynamo=False, opset_version=17)
        return file.getvalue()


@functools.cache
def exported(name, attention, dynamo):
    return export(original(name, attention), inputs(name), (0,) if name == "vit" else (0, 1), dynamo)
