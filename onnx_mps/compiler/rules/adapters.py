"""Rules for the adapters that do not just join their layer's product, as a usual LoRA does.

One of them is DoRA, in which each row of the adapted matrix has a learned length.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.rules.products import Projection
from onnx_mps.compiler.rules.quantized import quantized_weight
from onnx_mps.compiler.symbols import Unsupported
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Value
from onnx_mps.ops.helpers.quantized_products import float_weight

_WIDE = torch.float32


def add_change(y: Tensor, change: Tensor, scale: float) -> Tensor:
    """A layer's result with that of an adapter added."""
    return (y + change * scale).to(y.dtype)


@rule(add_change)
def _add_change(t: Translation, y: Any, change: Any, scale: float) -> Value:
    y, change = t.floats(y), t.floats(change)
    t.work += 1
    return t.formula("y + change * scale", y.dtype, y=y, change=change, scale=float(scale))


def rescale(y: Tensor, lengths: Tensor, layer: Projection, rest: Tensor | None) -> Tensor:
    """From the result `y` of an adapted layer without a bias, what it gives with rows of these lengths, plus `rest`.

    As in peft, the rows' present lengths count as constants.
    """
    assert layer.adapter
    down, up, scale = layer.adapter[:3]
    with torch.no_grad():
        weight = layer.weights[0]
        if layer.product:
            codes, step, zero_point, *_, groups = layer.weights
            weight = float_weight(layer.product.format, down, codes, step, zero_point, groups)
        norms = torch.linalg.vector_norm((weight + scale * (up @ down)).float(), dim=1)
    scaled = y * (lengths / norms)
    return (scaled if rest is None else scaled + rest).to(y.dtype)


@rule(rescale)
def _rescale(t: Translation, y: Any, lengths: Any, layer: Projection, rest: Any) -> Value:
    assert layer.adapter
    weights, product, forward = layer.weights, layer.product, t.forward
    down, up, scale = layer.adapter[:3]
    y, lengths, rest, down, up = t.floats(y), t.floats(lengths), t.optional(rest), t.floats(down), t.floats(up)
    weight = quantized_weight(t, product, weights, _WIDE) if product else t.floats(weights[0])
    if lengths.shape != weight.shape[:1]:
        raise Unsupported
    dtype = t.autocast or down.dtype
    factors = (forward.dense(forward.cast(each, dtype)) for each in (up, down))
    change = forward.call(torch.mm, *factors, gives=forward.new(weight.shape, dtype))
    adapted = forward.formula("weight + scale * change", _WIDE, weight=weight, scale=float(scale), change=change)
    squares = forward.reduce("row_sum", forward.formula("x * x", _WIDE, x=adapted))
    norms = forward.store(forward.formula("sqrt(x)", _WIDE, x=squares)).viewed(lengths.shape)
    t.keep(norms, itself=True)
    t.work += 3
    return t.formula("y * (length / norm) + rest", y.dtype, y=y, length=lengths, norm=norms, rest=rest or 0.0)
