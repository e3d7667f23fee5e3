"""How the node of a quantised layer is constructed as a module.

Its spec names the stock class. The argument `product` tells `nn.building` to take the quantised subclass of that.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from onnx_mps.ir import Node, Role, Value
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, TORCH_TYPES
from onnx_mps.ops.helpers.quantized_products import Product, Window
from onnx_mps.ops.helpers.quantized_weights import WeightFormat

# What the layer calls the node's inputs after the first.
_TENSORS = (
    "weight_quantized", "weight_scale", "weight_zero_point",
    "bias_quantized", "bias_quantized_scale", "bias_quantized_zero_point", "weight_groups",
)  # fmt: skip

# The fields of a `LayerSpec`: the class, its arguments, and its weights by attribute.
Fields = tuple[type[nn.Module], tuple[tuple[str, Any], ...], tuple[tuple[str, Value], ...]]


def quantized_layer(node: Node) -> Fields | None:
    """None unless all its tensors are stored."""
    tensors = {name: value for name, value in zip(_TENSORS, node.inputs[1:]) if value is not None}
    if (bias := node.input(4)) and bias.dtype in CONVERTIBLE_FLOATS:
        tensors["bias"] = tensors.pop("bias_quantized")
    for name, value in tensors.items():
        if value.data is None or value.data.role is (Role.FROZEN if name == "bias" else Role.LEARNED):
            return None

    format: WeightFormat = node.attributes["format"]
    kind, arguments = _stock_form(node, format.layer_shape)
    arguments |= {
        "product": Product(**{name: value for name, value in node.attributes.items() if name not in ("window", "to")}),
        "compute_dtype": TORCH_TYPES[tensors["weight_scale"].dtype or 0],
        "constants": tuple(_constant(name, value) for name, value in tensors.items() if value.is_constant),
    }
    return kind, tuple(arguments.items()), tuple(item for item in tensors.items() if not item[1].is_constant)


def _stock_form(node: Node, shape: tuple[int, ...]) -> tuple[type[nn.Module], dict[str, Any]]:
    """The stock class and its arguments."""
    if node.op == "QuantizedLinear":
        return nn.Linear, {"in_features": shape[1], "out_features": shape[0]}
    if node.op == "QuantizedEmbedding":
        return nn.Embedding, {"num_embeddings": shape[0], "embedding_dim": shape[1]}
    window: Window = node.attributes["window"]
    arguments, channels = window._asdict() | {"kernel_size": shape[2:]}, (shape[1] * window.groups, shape[0])
    if window.output_padding is None:
        del arguments["output_padding"]
        name = f"Conv{len(shape) - 2}d"
    else:
        name, channels = f"ConvTranspose{len(shape) - 2}d", channels[::-1]
    return getattr(nn, name), arguments | {"in_channels": channels[0], "out_channels": channels[1]}


def _constant(name: str, value: Value) -> tuple[str, tuple[float, ...], tuple[int, ...], torch.dtype]:
    assert value.data
    tensor = value.data.read()
    return name, tuple(tensor.flatten().tolist()), value.data.shape, tensor.dtype
