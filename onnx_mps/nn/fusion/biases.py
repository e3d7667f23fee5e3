"""A Linear leaves its bias to the chain that follows it, since a product without one costs the host less."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.mps.kernels.generated.chain import Chain, Slot, Step
from onnx_mps.mps.kernels.watching import is_plain_inference
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.nn.layers.dispatch import call_layer, is_watched
from onnx_mps.nn.layers.quantized import QuantizedLinear

# Adds its second operand to its first.
ADD_BIAS = Chain(2, [Step(torch.add, (Slot(0), Slot(1)), {}, "a + b", {"a": Slot(0), "b": Slot(1)})])


def after_linear(plain: Callable[..., Any], biased: Callable[..., Any], has_norm: bool) -> Callable[..., Any]:
    """A function of a Linear, its input and the other arguments of `plain`, whose first operand is the layer's result.

    biased: the same function for the chain after `ADD_BIAS`. has_norm: both take a norm layer before their operands.
    """

    def linear_and_chain(layer: Any, x: Tensor, *others: Any, types: Any = None) -> Any:
        norm, operands = others[:has_norm], others[has_norm:]
        if is_plain_inference(x):
            bias = layer._parameters.get("bias") if type(layer) in (nn.Linear, QuantizedLinear) else None
            is_plain = type(bias) is nn.Parameter and bias.dtype is x.dtype and not is_watched(layer)
            if is_plain and (product := _without_bias(layer, x)) is not None:
                return biased(*norm, product, *operands, bias, types=types)
        return plain(*norm, call_layer(layer, x), *operands, types=types)

    return linear_and_chain


def _without_bias(layer: Any, x: Tensor) -> Tensor | None:
    if type(layer) is QuantizedLinear:
        return layer.block_product(x, None)
    weight = layer._parameters.get("weight")
    return linear(x, weight) if type(weight) is nn.Parameter else None
