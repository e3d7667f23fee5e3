"""Stock `nn` layers without weights: activations, pools and the like, where one is all that a scope runs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn

from onnx_mps.ir import Node
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.ir.graph import COMPUTED
from onnx_mps.lowering.layer_specs import LayerSpec, shortest

_PLAIN = {
    "Relu": nn.ReLU,
    "Sigmoid": nn.Sigmoid,
    "Tanh": nn.Tanh,
    "HardSwish": nn.Hardswish,
    "Mish": nn.Mish,
    "Softplus": nn.Softplus,
    "Softsign": nn.Softsign,
}


def weightless_spec(node: Node, original_class: str) -> LayerSpec | None:
    """The spec of the stock layer without weights that computes the node, if there is one.

    `original_class` is empty where the file does not record it.
    """
    if node.input_types[0] not in CONVERTIBLE_FLOATS or any(value.users for value in node.outputs[1:]):
        return None
    if node.kind in _PLAIN:
        return _spec(_PLAIN[node.kind])
    if node.kind == "Reshape":
        return _flatten(node) if original_class.endswith(".Flatten") else None
    return _SPECS[node.kind](node) if node.kind in _SPECS else None


def _spec(kind: type[nn.Module], **arguments: Any) -> LayerSpec:
    return LayerSpec(kind, tuple(arguments.items()), ())


def _clip(node: Node) -> LayerSpec | None:
    low, high = node.argument("min", 1), node.argument("max", 2)
    if not (isinstance(low, float) and isinstance(high, float) and low < high):
        return None
    return (
        _spec(nn.ReLU6) if (low, high) == (0, 6) else _spec(nn.Hardtanh, min_val=shortest(low), max_val=shortest(high))
    )


def _hard_sigmoid(node: Node) -> LayerSpec | None:
    get = node.attributes.get
    return _spec(nn.Hardsigmoid) if (get("alpha"), get("beta", 0.5)) == (float(np.float32(1 / 6)), 0.5) else None


def _softmax(node: Node) -> LayerSpec | None:
    axis = node.attributes.get("axis", -1 if node.opset >= 13 else 1)
    # Older versions join all the axes from `axis` on.
    is_one_axis = node.opset >= 13 or axis == -1 or axis + 1 == node.output.rank
    return _spec(getattr(nn, node.op), dim=axis) if is_one_axis else None


def _flatten(node: Node) -> LayerSpec | None:
    before, after = node.present_inputs[0].shape, node.output.shape
    if node.op == "Flatten":
        fits = node.attributes.get("axis", 1) == 1 and len(before or ()) > 1
    else:
        fits = bool(before and after and len(after) == 2 <= len(before) and before[0] == after[0])
    return _spec(nn.Flatten) if fits else None


def _for_rank(name: str, node: Node) -> type[nn.Module] | None:
    return getattr(nn, f"{name}{(node.present_inputs[0].rank or 0) - 2}d", None)


def _global_pool(node: Node) -> LayerSpec | None:
    kind, rank = _for_rank("AdaptiveMaxPool" if "Max" in node.op else "AdaptiveAvgPool", node), node.output.rank or 0
    if node.op.startswith("Reduce"):
        axes = node.argument("axes", 1)
        if axes is COMPUTED or not isinstance(axes, list | tuple) or not node.attributes.get("keepdims", 1) or not kind:
            return None
        if sorted(axis % rank for axis in axes) != list(range(2, rank)):
            return None
    return _spec(kind, output_size=1) if kind else None


def _pool(node: Node) -> LayerSpec | None:
    get, kernel = node.attributes.get, node.attributes["kernel_shape"]
    rank, is_max = len(kernel), node.op == "MaxPool"
    pads, dilations = get("pads") or (0,) * 2 * rank, get("dilations") or (1,) * rank
    kind = getattr(nn, f"{'Max' if is_max else 'Avg'}Pool{rank}d", None)
    is_even = get("auto_pad", "NOTSET") == "NOTSET" and pads[:rank] == pads[rank:]
    if not kind or not is_even or not all(0 <= 2 * pad <= size for pad, size in zip(pads, kernel)):
        return None
    window = {"kernel_size": kernel, "stride": get("strides") or (1,) * rank, "padding": pads[:rank]}
    settings = {name: _one_if_equal(sizes) for name, sizes in window.items()} | {"ceil_mode": bool(get("ceil_mode"))}
    if is_max:
        return _spec(kind, dilation=_one_if_equal(dilations), **settings)
    return _spec(kind, count_include_pad=bool(get("count_include_pad")), **settings) if max(dilations) == 1 else None


def _one_if_equal(sizes: tuple[Any, ...]) -> Any:
    return sizes[0] if len(set(sizes)) == 1 else sizes


def _upsample(node: Node) -> LayerSpec | None:
    """The spec of a Resize by whole factors, for which torch and ONNX place their samples alike."""
    get, scales = node.attributes.get, node.argument("scales", 2)
    if node.opset < 11 or not isinstance(scales, list) or not 3 <= len(scales) <= 5 or scales[:2] != [1, 1]:
        return None
    if get("antialias") or get("axes") or node.input(3) or any(scale < 1 or scale % 1 for scale in scales):
        return None
    factor, transform = _one_if_equal(tuple(scales[2:])), get("coordinate_transformation_mode", "half_pixel")
    if (get("mode", "nearest"), transform, get("nearest_mode")) == ("nearest", "asymmetric", "floor"):
        return _spec(nn.Upsample, scale_factor=factor, mode="nearest")
    if get("mode") == "linear" and transform in ("half_pixel", "align_corners"):
        mode = ("linear", "bilinear", "trilinear")[len(scales) - 3]
        return _spec(nn.Upsample, scale_factor=factor, mode=mode, align_corners=transform == "align_corners")
    return None


_SPECS: dict[str, Callable[[Node], LayerSpec | None]] = {
    "Gelu": lambda node: _spec(nn.GELU, approximate=node.attributes.get("approximate", "none")),
    "Swish": lambda node: _spec(nn.SiLU) if node.attributes.get("alpha", 1) == 1 else None,
    "LeakyRelu": lambda node: _spec(nn.LeakyReLU, negative_slope=shortest(node.attributes.get("alpha", 0.01))),
    "Elu": lambda node: _spec(nn.ELU, alpha=shortest(node.attributes.get("alpha", 1))),
    "Celu": lambda node: _spec(nn.CELU, alpha=shortest(node.attributes.get("alpha", 1))),
    "Selu": lambda node: None if node.attributes else _spec(nn.SELU),
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "Softmax": _softmax,
    "LogSoftmax": _softmax,
    "Flatten": _flatten,
    "GlobalAveragePool": _global_pool,
    "GlobalMaxPool": _global_pool,
    "ReduceMean": _global_pool,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Resize": _upsample,
}
