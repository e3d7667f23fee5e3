"""Recognises each way in which files spell a quantised operator, as the float operator that it stands for.

This is the only code that knows where such a node has its codes, scales and zero points. Quantised layers,
`dequantize=True` and the edits of saving are all rewrites of its result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from onnx import TensorProto

from onnx_mps.ir import Node, Value, produced_by
from onnx_mps.ir.quantizers import QLINEAR, QUANTIZE
from onnx_mps.ir.sizes import static_shape
from onnx_mps.passes.fuse.matching import anything, op
from onnx_mps.passes.quantized.weights import (
    QuantizedWeight,
    block_quantized_table,
    bnb4_weight,
    matmul_nbits_weight,
    stored_size,
)
from onnx_mps.passes.weights import lies_along

PRODUCTS = ("Conv", "Gemm", "MatMul")
ATTENTION, EMBEDDINGS = "com.microsoft.Attention", "com.microsoft.EmbedLayerNormalization"
# The float operators of the QLinear family are spelt as in this version, where ReduceMean has its axes as an attribute.
QLINEAR_OPSET = 13
# The axes along which a matrix product's operands may have a scale each: the first's rows, the second's features.
_ROWS, _FEATURES = -2, -1


class Codes(NamedTuple):
    """Integers that stand for floats, described by the arguments of DequantizeLinear."""

    codes: Value
    scale: Value
    zero_point: Value | None
    axis: int = 1
    block_size: int = 0

    @property
    def before_dynamic_rounding(self) -> Value | None:
        """The floats from which a DynamicQuantizeLinear made these codes, if one did."""
        node = produced_by(self.codes, "DynamicQuantizeLinear")
        return node.inputs[0] if node and node.outputs == [self.codes, self.scale, self.zero_point] else None

    def dequantized(self, add: Callable[..., Value]) -> Value:
        """Add the DequantizeLinear that gives the floats. `add` is a builder's."""
        axis = self.axis % self.codes.rank if self.codes.rank else self.axis
        is_lone = stored_size(self.scale) == 1 or _is_lone(self.scale)
        granularity = {} if is_lone else {"axis": axis, "block_size": self.block_size}
        return add("DequantizeLinear", self.codes, self.scale, self.zero_point, **granularity)


# An input of the float operator: a value as it is, integers, or a matrix that is packed in blocks.
FormInput = Value | Codes | QuantizedWeight | None


class FloatForm(NamedTuple):
    """A quantised operator as a float one.

    node: the file's node that does the work, and so has the name and the attributes.
    bias: of a product. It is floats, or int32 in steps of the product of the operands' scales.
    floors_bias: the file rounds a float bias down to those steps.
    result_scale, result_zero_point: of a QLinear operator, which rounds its result to codes again.
    """

    node: Node
    kind: str
    inputs: list[Any]  # each a `FormInput`
    attributes: dict[str, Any]
    bias: Value | None = None
    floors_bias: bool = False
    result_scale: Value | None = None
    result_zero_point: Value | None = None


def float_form(node: Node) -> FloatForm | None:
    """The float form of a quantised operator, given its last node. None if its tensors do not fit."""
    recognize = _RECOGNIZERS.get(node.kind)
    return recognize(node) if recognize else None


def _codes(node: Node, codes: int, scale: int, zero_point: int, axis: int = 1) -> Codes | None:
    """The codes, scale and zero point that the node has at these positions."""
    integers, step = node.input(codes), node.input(scale)
    return Codes(integers, step, node.input(zero_point), axis) if integers and step else None


def _qlinear(node: Node) -> FloatForm | None:
    layout, get = QLINEAR[node.kind], node.attributes.get
    first, *others = range(len(node.inputs))[layout.operands]
    features = 0 if layout.op == "Conv" or get("transB") else _FEATURES
    operands = [_codes(node, at, at + 1, at + 2, _ROWS if at == first else features) for at in (first, *others)]
    if get("channels_last") or not all(operands):
        return None
    inputs = [node.inputs[0], *operands] if layout.op == "Where" else operands
    attributes = {name: value for name, value in node.attributes.items() if name not in ("channels_last", "opset")}
    bias = {"Conv": node.input(8), "Gemm": node.input(6)}.get(layout.op)
    if bias and "alpha" in attributes:
        attributes["beta"] = attributes["alpha"]  # QGemm scales its bias with the product
    scale, zero_point = node.input(layout.result), node.input(layout.result + 1)
    return FloatForm(node, layout.op, inputs, attributes, bias, result_scale=scale, result_zero_point=zero_point)


def _dynamic_matmul(node: Node) -> FloatForm:
    return FloatForm(node, "MatMul", [node.inputs[0], _codes(node, 1, 2, 3, _FEATURES)], {}, node.input(4))


def _integer_matmul_to_float(node: Node) -> FloatForm:
    return FloatForm(node, "MatMul", _operands(node, *node.present_inputs[2:4], zero_points=4), {}, node.input(6))


def _attention(node: Node) -> FloatForm:
    """The form of QAttention. The bias is that of its projection."""
    operands = _operands(node, *node.present_inputs[3:5], zero_points=6)
    return FloatForm(node, ATTENTION, [*operands, node.input(5), node.input(8)], node.attributes, node.input(2))


def _embeddings(node: Node) -> FloatForm:
    """The float form of QEmbedLayerNormalization, which has three tables, a gamma and a beta."""
    tensors = [_codes(node, position, position + 6, position + 11) for position in range(2, 7)]
    return FloatForm(node, EMBEDDINGS, [*node.inputs[:2], *tensors, node.input(7)], node.attributes)


def _matmul_in_blocks(node: Node) -> FloatForm | None:
    weight = matmul_nbits_weight(node) if node.op == "MatMulNBits" else bnb4_weight(node)
    return weight and FloatForm(node, "MatMul", [node.inputs[0], weight.flipped()], {}, node.input(5))


def _gather_in_blocks(node: Node) -> FloatForm | None:
    (codes, indices, scale, *_), get = node.present_inputs, node.attributes.get
    table: FormInput = block_quantized_table(node)
    if table is None and codes.dtype != TensorProto.UINT8:
        table = Codes(codes, scale, node.input(3), get("quantize_axis", 1), get("block_size", 128))
    return FloatForm(node, "Gather", [table, indices], {"axis": get("gather_axis", 0)}) if table else None


_SCALES = anything("one scale") * anything("other scale")
_INTEGER_CONV = op("ConvInteger").binding("product", lambda node: node)
_INTEGER_PRODUCT = op("MatMulInteger").binding("product", lambda node: node) | _INTEGER_CONV
# Older quantisers add a float bias to a convolution's integers, in steps of the scales.
_FLOORED_BIAS = op("Reshape", op("Cast", op("Floor", anything("bias") / _SCALES))).binding("steps", lambda node: node)
_TOTAL = op("Cast", _INTEGER_PRODUCT | _INTEGER_CONV + _FLOORED_BIAS).where(lambda y: y.dtype == TensorProto.FLOAT)
_SCALED_PRODUCT = _SCALES * _TOTAL


def _scaled_product(mul: Node) -> FloatForm | None:
    """The form of `Cast(MatMulInteger or ConvInteger) * (scale * scale)`."""
    if (match := _SCALED_PRODUCT.first(mul.output)) is None:
        return None
    node, bias = match.names["product"], match.names.get("bias")
    if bias:
        shape, steps = static_shape(node.present_inputs[1]) or (0,), static_shape(match.names["steps"].output)
        if not (bias.data and bias.shape == shape[:1] and lies_along(steps or (), shape[0], len(shape) - 1)):
            return None
    first, second = _operands(node, match.names["one scale"], match.names["other scale"], zero_points=2)
    # A vector of scales lies along the last axis. Only for a matrix product's second operand are those features.
    has_features = node.op == "MatMulInteger" and second.scale.rank == 1
    if not (_is_lone(first.scale) and (has_features or _is_lone(second.scale))):
        return None
    kind = node.op.removesuffix("Integer")
    return FloatForm(node, kind, [first, second], node.attributes, bias, floors_bias=bias is not None)


def _operands(node: Node, *scales: Value, zero_points: int) -> list[Codes]:
    """The first two inputs of an integer product. Their zero points start at position `zero_points`."""
    (a, b), (first, second) = node.present_inputs[:2], scales
    # Quantisers write the scales in the operands' order, but an optimiser may not keep it.
    if _own_scale(a) is second or _own_scale(b) is first or (stored_size(first) or 1) > 1:
        first, second = second, first
    return [Codes(a, first, node.input(zero_points), _ROWS), Codes(b, second, node.input(zero_points + 1), _FEATURES)]


def _own_scale(codes: Value | None) -> Value | None:
    """The scale with which an activation was rounded."""
    if node := produced_by(codes, "DynamicQuantizeLinear"):
        return node.outputs[1]
    return node.inputs[1] if (node := produced_by(codes, *QUANTIZE)) else None


def _is_lone(scale: Value) -> bool:
    return scale.shape in ((), (1,))


_RECOGNIZERS: dict[str, Callable[[Node], FloatForm | None]] = {
    **dict.fromkeys(QLINEAR, _qlinear),
    "Mul": _scaled_product,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.GatherBlockQuantized": _gather_in_blocks,
    "com.microsoft.MatMulBnb4": _matmul_in_blocks,
    "com.microsoft.MatMulIntegerToFloat": _integer_matmul_to_float,
    "com.microsoft.MatMulNBits": _matmul_in_blocks,
    "com.microsoft.QAttention": _attention,
    "com.microsoft.QEmbedLayerNormalization": _embeddings,
}
