"""Which nodes are stock `nn` layers, and how each is constructed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from onnx import TensorProto
from torch import nn

from onnx_mps.ir import Node, Role, Value
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, TORCH_TYPES
from onnx_mps.ops.helpers.quantized_products import Product, Window
from onnx_mps.ops.helpers.quantized_weights import WeightFormat
from onnx_mps.ops.standard.normalization import EPSILON, MOMENTUM
from onnx_mps.passes.quantized.building import LAYERS as QUANTIZED_LAYERS

# What a quantised layer calls its node's inputs after the first.
_TENSORS = (
    "weight_quantized", "weight_scale", "weight_zero_point",
    "bias_quantized", "bias_quantized_scale", "bias_quantized_zero_point", "weight_groups",
)  # fmt: skip


class LayerSpec(NamedTuple):
    """How to construct a stock layer. Nodes with equal specs are one layer, called several times.

    operand: the position of the node's input that the layer is called with.
    training: the file runs the node in training mode, so the layer starts in it.
    """

    kind: type[nn.Module]
    arguments: tuple[tuple[str, Any], ...]
    weights: tuple[tuple[str, Value], ...]
    operand: int = 0
    training: bool = False


def layer_spec(node: Node) -> LayerSpec | None:
    make = _SPECS.get(node.kind)
    if make is None or (make is not _recurrent and any(value.users for value in node.outputs[1:])):
        return None
    return make(node)


def _spec(kind: type[nn.Module], weights: dict[str, Value | None], **arguments: Any) -> LayerSpec | None:
    """A spec with these weights, or None unless all are stored, in one dtype and with the roles that it needs."""
    present = {name: value for name, value in weights.items() if value is not None}
    for name, value in present.items():
        if value.data is None or value.data.role is not (Role.FROZEN if name.startswith("running") else Role.LEARNED):
            return None
    if len({value.dtype for value in present.values()}) != 1:
        return None
    return LayerSpec(kind, tuple(arguments.items()), tuple(present.items()))


def _shape(value: Value | None) -> tuple[int, ...]:
    return value.data.shape if value is not None and value.data is not None else ()


def shortest(number: float) -> float:
    """The shortest number that gives the file's float32, so that 1e-05 prints as such."""
    return float(str(np.float32(number)))


def _epsilon(node: Node) -> float:
    epsilon = node.attributes.get("epsilon", EPSILON)
    return epsilon if node.present_inputs[-1].dtype == TensorProto.DOUBLE else shortest(epsilon)


def _affine(node: Node) -> dict[str, Value | None]:
    return {"weight": node.input(1), "bias": node.input(2)}


def _channels(node: Node) -> int | None:
    """The length of the weights of a norm, if they are all vectors of that length."""
    shapes = {_shape(value) for value in node.present_inputs[1:]}
    shape = shapes.pop() if len(shapes) == 1 else ()
    same_type = all(value.dtype in (None, node.present_inputs[-1].dtype) for value in node.present_inputs)
    return shape[0] if len(shape) == 1 and same_type else None


def _linear(node: Node) -> LayerSpec | None:
    shape = _shape(node.input(1))
    if len(shape) != 2:
        return None
    return _spec(nn.Linear, _affine(node), in_features=shape[1], out_features=shape[0], bias=node.input(2) is not None)


def _conv(node: Node) -> LayerSpec | None:
    shape, get = _shape(node.input(1)), node.attributes.get
    rank, groups = len(shape) - 2, get("group", 1)
    pads, strides, dilations = (
        get(name) or (default,) * rank for name, default in (("pads", 0), ("strides", 1), ("dilations", 1))
    )
    plain = (
        get("auto_pad", "NOTSET") == "NOTSET" and not get("output_shape") and pads[:rank] == (pads * 2)[rank : 2 * rank]
    )
    if (
        not 1 <= rank <= 3
        or not plain
        or min(pads) < 0
        or (get("kernel_shape") or shape[2:]) != shape[2:]
        or groups < 1
        or shape[0] % groups
    ):
        return None
    settings = {
        "kernel_size": shape[2:],
        "stride": strides,
        "padding": pads[:rank],
        "dilation": dilations,
        "groups": groups,
    }
    channels = shape[1] * groups, shape[0]
    if node.op == "ConvTranspose":
        channels, settings["output_padding"] = channels[::-1], get("output_padding") or (0,) * rank
        if any(extra >= stride for extra, stride in zip(settings["output_padding"], strides)):
            return None
    kind = getattr(nn, f"{node.op}{rank}d")
    has_bias = node.input(2) is not None
    return _spec(kind, _affine(node), in_channels=channels[0], out_channels=channels[1], bias=has_bias, **settings)


def _embedding(node: Node) -> LayerSpec | None:
    table, indices = node.present_inputs
    shape = _shape(table)
    if len(shape) != 2 or node.attributes.get("axis", 0) not in (0, -2) or (indices.is_constant and indices.rank == 0):
        return None
    spec = _spec(nn.Embedding, {"weight": table}, num_embeddings=shape[0], embedding_dim=shape[1])
    return spec and spec._replace(operand=1)


def _trailing_norm(node: Node) -> LayerSpec | None:
    x, shape = node.present_inputs[0], _shape(node.input(1))
    if (
        node.attributes.get("axis", -1) != -len(shape)
        or not shape
        or x.dtype not in (None, node.present_inputs[-1].dtype)
    ):
        return None
    # A weight of size 1 may be broadcast, which the stock layers cannot do.
    if (1 in shape and (x.shape or ())[-len(shape) :] != shape) or any(
        _shape(v) != shape for v in node.present_inputs[1:]
    ):
        return None
    settings = {"normalized_shape": shape, "eps": _epsilon(node)}
    if node.op == "LayerNormalization":
        return _spec(nn.LayerNorm, _affine(node), bias=node.input(2) is not None, **settings)
    return _spec(nn.RMSNorm, _affine(node), **settings)


def _group_norm(node: Node) -> LayerSpec | None:
    channels, groups, x = _channels(node), node.attributes["num_groups"], node.present_inputs[0]
    # Before opset 21 the weights are per group, unless an exporter ignored that.
    per_channel = node.opset >= 21 or channels != groups or (x.shape or ())[1:2] == (channels,)
    if not channels or groups < 1 or channels % groups or not per_channel or len(node.present_inputs) < 3:
        return None
    eps = _epsilon(node)
    return _spec(nn.GroupNorm, _affine(node), num_groups=groups, num_channels=channels, eps=eps)


def _for_rank(name: str, node: Node) -> type[nn.Module]:
    return getattr(nn, f"{name}{min(max((node.present_inputs[0].rank or 4) - 2, 1), 3)}d")


def _instance_norm(node: Node) -> LayerSpec | None:
    channels, eps = _channels(node), _epsilon(node)
    return (
        _spec(_for_rank("InstanceNorm", node), _affine(node), num_features=channels, eps=eps, affine=True)
        if channels
        else None
    )


def _batch_norm(node: Node) -> LayerSpec | None:
    channels, get = _channels(node), node.attributes.get
    if not channels or not get("spatial", 1) or node.present_inputs[0].rank == 1:
        return None
    weights = _affine(node) | {"running_mean": node.input(3), "running_var": node.input(4)}
    # ONNX's momentum weighs the old statistics, torch's the new ones.
    settings = {"eps": _epsilon(node), "momentum": round(1 - get("momentum", MOMENTUM), 7)}
    spec = _spec(_for_rank("BatchNorm", node), weights, num_features=channels, **settings)
    return spec and spec._replace(training=bool(get("training_mode", node.opset < 14 and len(node.outputs) > 1)))


def _prelu(node: Node) -> LayerSpec | None:
    shape = _shape(node.input(1))
    return _spec(nn.PReLU, _affine(node), num_parameters=shape[0]) if shape else None


def _dropout(node: Node) -> LayerSpec | None:
    ratio, training = node.argument("ratio", 1, 0.5), node.argument("training_mode", 2, False)
    if not (isinstance(ratio, float) and isinstance(training, bool) and 0 <= ratio < 1):
        return None
    if (training and "seed" in node.attributes) or node.output.dtype not in CONVERTIBLE_FLOATS:
        return None
    return LayerSpec(nn.Dropout, (("p", round(ratio, 7)),), (), training=training)


def _recurrent(node: Node) -> LayerSpec | None:
    weights, mode = node.present_inputs[-len(node.inputs[3:]) :], node.attributes["mode"]
    settings = {name: node.attributes[name] for name in ("num_layers", "batch_first", "bidirectional")}
    suffixes = [
        f"_l{n}{way}"
        for n in range(settings["num_layers"])
        for way in ("", "_reverse")[: 1 + settings["bidirectional"]]
    ]
    stems = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")[: len(weights) // len(suffixes)]
    settings |= {"input_size": _shape(weights[0])[1], "hidden_size": _shape(weights[1])[1], "bias": len(stems) > 2}
    kind, _, activation = mode.partition("_")
    settings |= {"nonlinearity": activation.lower()} if activation else {}
    names = [stem + suffix for suffix in suffixes for stem in stems]
    return _spec(getattr(nn, kind), dict(zip(names, weights)), **settings)


def _quantized(node: Node) -> LayerSpec | None:
    """The spec of a quantised layer, or None unless all its tensors are stored.

    It names the stock class. The argument `product` tells `nn.building` to take the quantised subclass of that.
    """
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
    return LayerSpec(kind, tuple(arguments.items()), tuple(item for item in tensors.items() if not item[1].is_constant))


def _stock_form(node: Node, shape: tuple[int, ...]) -> tuple[type[nn.Module], dict[str, Any]]:
    """The stock class of a quantised layer, and the arguments that construct it."""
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


_SPECS: dict[str, Callable[[Node], LayerSpec | None]] = {
    "onnx_mps.Linear": _linear,
    "Conv": _conv,
    "ConvTranspose": _conv,
    "Gather": _embedding,
    "LayerNormalization": _trailing_norm,
    "RMSNormalization": _trailing_norm,
    "SimplifiedLayerNormalization": _trailing_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "BatchNormalization": _batch_norm,
    "onnx_mps.ChannelPRelu": _prelu,
    "Dropout": _dropout,
    "onnx_mps.Recurrent": _recurrent,
    **dict.fromkeys(QUANTIZED_LAYERS, _quantized),
}
