"""Reads a layer's quantised weights from the nodes that hold them.

Each function gives None for tensors that do not fit each other. Their node then stays as it is, and reports them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx import TensorProto

from onnx_mps.ir import Node, Role, Value, produced_by
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, SUB_BYTE_BITS, TORCH_TYPES
from onnx_mps.ir.quantizers import BYTES, DEQUANTIZE
from onnx_mps.ir.sizes import static_shape
from onnx_mps.ops.helpers.quantized_weights import WeightFormat
from onnx_mps.passes.weights import is_view


class QuantizedWeight(NamedTuple):
    """A layer's stored codes, with their format and scales. `groups` is the `g_idx` of MatMulNBits."""

    format: WeightFormat
    codes: Value
    scale: Value
    zero_point: Value | None
    groups: Value | None = None

    @property
    def tensors(self) -> tuple[Value, Value, Value | None]:
        return self.codes, self.scale, self.zero_point

    def flipped(self) -> QuantizedWeight:
        """The transposed matrix, from the same tensors."""
        return self._replace(format=self.format._replace(transposed=not self.format.transposed))


def stored_size(value: Value | None) -> int | None:
    return value.data.size if value and value.data else None


def _is_weight(codes: Value | None) -> bool:
    return bool(codes and codes.data and codes.data.role is Role.FROZEN)


def _is_scale(scale: Value | None) -> bool:
    return bool(scale and stored_size(scale) and scale.dtype in CONVERTIBLE_FLOATS)


def _untransposed(value: Value) -> tuple[Value, bool]:
    """The matrix behind a Transpose, and whether there was one."""
    node = produced_by(value, "Transpose")
    return (node.present_inputs[0], True) if node and is_view(node) else (value, False)


def fits_dequantize(codes: Value, scale: Value | None, zero_point: Value | None, axis: int, block_size: int) -> bool:
    """Whether these are stored tensors that DequantizeLinear accepts."""
    if not (codes.data and scale and scale.data and _is_scale(scale)) or codes.dtype not in TORCH_TYPES:
        return False
    shape, held = codes.data.shape, TORCH_TYPES[codes.data.onnx_type]
    if held.is_floating_point or held.itemsize > 4:
        return False
    if zero_point and (stored_size(zero_point) != scale.data.size or zero_point.dtype != codes.dtype):
        return False
    if scale.data.size == 1:
        return True
    if not -len(shape) <= axis < len(shape) or (zero_point and zero_point.shape != scale.shape):
        return False
    blocked = list(shape)
    blocked[axis] = -(-shape[axis] // (block_size or 1))
    return list(scale.data.shape) == (blocked if block_size else [shape[axis]])


def linear_weight(
    codes: Value | None, scale: Value | None, zero_point: Value | None, axis: int = 0, block_size: int = 0
) -> QuantizedWeight | None:
    """A weight from tensors in DequantizeLinear's layout. The codes may be a stored matrix's transpose."""
    if codes is None or scale is None:
        return None
    codes, transposed = _untransposed(codes)
    if (transposed and block_size) or not (codes.data and _is_weight(codes)):
        return None
    if codes.dtype in SUB_BYTE_BITS and zero_point and zero_point.is_constant and stored_size(zero_point) != 1:
        return None  # it would arrive unpacked
    axis = -1 - axis if transposed else axis
    if not fits_dequantize(codes, scale, zero_point, axis, block_size):
        return None
    shape, onnx_type = codes.data.shape, codes.data.onnx_type
    axis, block_size = (0, 0) if stored_size(scale) == 1 else (axis % len(shape), block_size)
    bits = SUB_BYTE_BITS.get(onnx_type, 8 * TORCH_TYPES[onnx_type].itemsize)
    format = WeightFormat("linear", shape, block_size, bits, onnx_type, axis, transposed)
    return QuantizedWeight(format, codes, scale, zero_point)


def integer_weight(
    codes: Value | None, scale: Value | None, zero_point: Value | None, axis: int
) -> QuantizedWeight | None:
    """The second operand of an integer product, whose features lie along `axis`."""
    return linear_weight(codes, scale, zero_point, axis) if codes and codes.dtype in BYTES else None


def dequantizing_node(value: Value | None) -> Node | None:
    """The DequantizeLinear that gives `value`, unless it also changes the type of float."""
    node = produced_by(value, *DEQUANTIZE)
    return node if node and len(node.inputs) > 1 and node.output.dtype == node.input_types[1] else None


def dequantized_weight(value: Value | None) -> QuantizedWeight | None:
    """The stored tensors behind a DequantizeLinear, or behind its transpose."""
    if value is None:
        return None
    value, transposed = _untransposed(value)
    if (node := dequantizing_node(value)) is None:
        return None
    get = node.attributes.get
    weight = linear_weight(node.input(0), node.input(1), node.input(2), get("axis", 1), get("block_size", 0))
    return weight.flipped() if weight and transposed else weight


def _nbits_weight(
    codes: Value | None, scale: Value | None, zero_point: Value | None, shape: tuple[int, int], block: int, bits: int
) -> QuantizedWeight | None:
    rows, blocks = shape[0], -(-shape[1] // block)
    if codes is None or scale is None or not (_is_weight(codes) and _is_scale(scale)):
        return None
    sizes = {codes: rows * blocks * block * bits // 8, scale: rows * blocks}
    if zero_point is not None:
        is_packed = zero_point.dtype == TensorProto.UINT8
        sizes[zero_point] = rows * ((blocks * bits + 7) // 8 if is_packed else blocks)
    for value, size in sizes.items():
        if stored_size(value) != size or not (value.rank == 1 or (value.shape or ())[:1] == (rows,)):
            return None
    if codes.dtype != TensorProto.UINT8:
        return None
    return QuantizedWeight(WeightFormat("nbits", shape, block, bits), codes, scale, zero_point)


def matmul_nbits_weight(node: Node) -> QuantizedWeight | None:
    get, groups = node.attributes.get, node.input(4)
    shape, block = (node.attributes["N"], node.attributes["K"]), node.attributes["block_size"]
    weight = _nbits_weight(node.input(1), node.input(2), node.input(3), shape, block, get("bits", 4))
    if weight is None or (groups is not None and (stored_size(groups) or 0) < shape[1]):
        return None
    return weight._replace(groups=groups)


def bnb4_weight(node: Node) -> QuantizedWeight | None:
    (_, codes, absmax), get = node.present_inputs, node.attributes.get
    shape, block = (node.attributes["N"], node.attributes["K"]), node.attributes["block_size"]
    size = math.prod(shape)
    if not (_is_weight(codes) and _is_scale(absmax)) or block < 1:
        return None
    if stored_size(codes) != (size + 1) // 2 or stored_size(absmax) != -(-size // block):
        return None
    format = WeightFormat("nf4" if get("quant_type") else "fp4", shape, block, 4, transposed=not get("transB", 1))
    return QuantizedWeight(format, codes, absmax, None)


def block_quantized_table(node: Node) -> QuantizedWeight | None:
    """The table of a GatherBlockQuantized. One that is tied to the head is a Reshape of its weights."""
    table, get = node.present_inputs[0], node.attributes.get
    shape, block, bits = static_shape(table), get("block_size", 128), get("bits", 4)
    if shape is None or len(shape) != 2 or get("gather_axis", 0) not in (0, -2) or get("quantize_axis", 1) % 2 != 1:
        return None
    if table.dtype != TensorProto.UINT8:
        weight = linear_weight(table, node.input(2), node.input(3), 1, block)
        if weight is None or not weight.format.block_size:
            return None
        return weight._replace(format=weight.format._replace(zeros_outside=True))
    reshape = produced_by(table, "Reshape")
    codes = reshape.inputs[0] if reshape else table
    return _nbits_weight(codes, node.input(2), node.input(3), (shape[0], shape[1] * 8 // bits), block, bits)
