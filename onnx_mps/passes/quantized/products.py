"""Finds the integer products that quantisers spell in several nodes, and tells which scale is whose."""

from __future__ import annotations

from typing import NamedTuple

from onnx import TensorProto

from onnx_mps.ir import Node, Value
from onnx_mps.ir.quantizers import QUANTIZE
from onnx_mps.passes.quantized.weights import produced_by, stored_size
from onnx_mps.passes.weights import lies_along, static_shape


class ScaledProduct(NamedTuple):
    """node: a MatMulInteger or a ConvInteger. floored_bias: floats that are rounded down to the product's steps."""

    node: Node
    first_scale: Value
    second_scale: Value
    floored_bias: Value | None


def scaled_product(mul: Node) -> ScaledProduct | None:
    """What a Mul stands for, if it is `Cast(integer product) * (scale * scale)`."""
    for left, right in (mul.inputs, mul.inputs[::-1]):
        cast, scales = produced_by(left, "Cast"), produced_by(right, "Mul")
        if cast is None or scales is None or cast.output.dtype != TensorProto.FLOAT:
            continue
        total, bias = _without_floored_bias(cast.present_inputs[0], scales)
        if (node := produced_by(total, "MatMulInteger", "ConvInteger")) is None:
            continue
        first, second = ordered_scales(node.input(0), node.input(1), *scales.present_inputs)
        # A vector of scales lies along the last axis. Only for a matrix product's second operand are those features.
        has_features = node.op == "MatMulInteger" and second.rank == 1
        if _is_lone(first) and (has_features or _is_lone(second)):
            return ScaledProduct(node, first, second, bias)
    return None


def ordered_scales(a: Value | None, b: Value | None, first: Value, second: Value) -> tuple[Value, Value]:
    """The scales of the operands `a` and `b`. Quantisers write them in that order, but an optimiser may not keep it."""
    is_swapped = _own_scale(a) is second or _own_scale(b) is first or (stored_size(first) or 1) > 1
    return (second, first) if is_swapped else (first, second)


def _own_scale(codes: Value | None) -> Value | None:
    """The scale with which an activation was rounded."""
    if node := produced_by(codes, "DynamicQuantizeLinear"):
        return node.outputs[1]
    return node.inputs[1] if (node := produced_by(codes, *QUANTIZE)) else None


def _is_lone(scale: Value) -> bool:
    return scale.shape in ((), (1,))


def _without_floored_bias(total: Value, scales: Node) -> tuple[Value, Value | None]:
    """Older quantisers add `Reshape(Cast(Floor(bias / scales)))` to a ConvInteger. Gives that node's sum and `bias`."""
    add = produced_by(total, "Add")
    for product, steps in (add.present_inputs, add.present_inputs[::-1]) if add else ():
        conv, node = produced_by(product, "ConvInteger"), produced_by(steps, "Reshape")
        for kind in ("Cast", "Floor", "Div"):
            node = node and produced_by(node.inputs[0], kind)
        divisor = node and produced_by(node.inputs[1], "Mul")
        if conv and node and divisor and set(divisor.inputs) == set(scales.inputs):
            bias, shape = node.present_inputs[0], static_shape(conv.present_inputs[1]) or (0,)
            if (
                bias.data
                and bias.shape == shape[:1]
                and lies_along(static_shape(steps) or (), shape[0], len(shape) - 1)
            ):
                return product, bias
    return total, None
