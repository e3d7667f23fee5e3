"""QuantizeLinear and DequantizeLinear: per tensor, per axis and blocked."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS, CONVERTIBLE_FLOATS, SUB_BYTE_BITS, TORCH_TYPES, Packed, type_name
from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.kernels.dequantize import dequantize
from onnx_mps.mps.kernels.granularity import align
from onnx_mps.mps.kernels.quantize import quantize
from onnx_mps.ops.helpers.narrow_floats import decode, encode
from onnx_mps.ops.helpers.shapes import InputFacts, first_shape, like
from onnx_mps.ops.registry import MaybePacked, op

_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)
# From this version on the scale's type sets the precision of the division. Before, runtimes divide in float32.
_PRECISION_SINCE = 23
_LONGEST_BLOCK = 2**31 - 1


def unpacked(value: Tensor | Packed) -> Tensor:
    return value.unpack() if isinstance(value, Packed) else value


def _stored(value: Tensor | Packed | None) -> tuple[Tensor | None, int]:
    """The tensor that holds `value`, and its bits an element if it is packed."""
    return (value.data, SUB_BYTE_BITS[value.onnx_type]) if isinstance(value, Packed) else (value, 0)


def stored_type(value: Tensor | Packed | None, input_types: InputFacts, index: int) -> int | None:
    if isinstance(value, Packed):
        return value.onnx_type
    return input_types[index] if index < len(input_types) else None


def _held_as(value: Tensor | Packed) -> torch.dtype:
    return TORCH_TYPES[value.onnx_type] if isinstance(value, Packed) else value.dtype


def _real_scale(scale: Tensor, onnx_type: int | None) -> Tensor:
    if scale.is_floating_point():
        return scale
    return decode(scale, onnx_type) if onnx_type == TensorProto.FLOAT8E8M0 else scale.float()


def _checked_axis(shape: Sequence[int], scale: Tensor, axis: int, block_size: int) -> int:
    """Check that the scales fit the tensor, and give `axis` counted from the front."""
    if scale.numel() == 1:
        return 0
    rank = len(shape)
    if not -rank <= axis < rank and rank != 1:
        raise ValueError(f"axis {axis} does not exist in a tensor of shape {list(shape)}")
    axis %= rank
    fitting = [*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]] if block_size else [shape[axis]]
    if list(scale.shape) != fitting:
        raise ValueError(
            f"the scale has shape {list(scale.shape)}, but a tensor of shape {list(shape)} with axis={axis} and "
            f"block_size={block_size} needs {fitting}"
        )
    return axis


def _one_for_each_scale(zero: Tensor | Packed | None, scale: Tensor) -> Tensor | Packed | None:
    if zero is None or zero.shape == scale.shape:
        return zero
    if math.prod(zero.shape) != 1:
        raise ValueError(f"the zero point has shape {list(zero.shape)}, but the scale has {list(scale.shape)}")
    return unpacked(zero).reshape(()).expand(scale.shape)


def _refuse_block_size(attributes: Attributes, input_types: InputFacts) -> str | None:
    block_size = attributes.get("block_size", 0)
    return None if 0 <= block_size <= _LONGEST_BLOCK else f"block_size is {block_size}"


def _refuse_quantizing(attributes: Attributes, input_types: InputFacts) -> str | None:
    precision = attributes.get("precision", 0)
    if precision and precision not in CONVERTIBLE_FLOATS:
        return f"division in {type_name(precision)} is not supported"
    return _refuse_block_size(attributes, input_types)


def _has_narrow_floats(arguments: Sequence[Any], keywords: Attributes) -> bool:
    data, _, *zero = keywords["input_types"]
    return not CODED_FLOATS.isdisjoint([data, *zero, keywords.get("output_dtype")])


def _quantized_type(input_types: InputFacts, attributes: Attributes) -> InputFacts:
    return [stored_type(None, input_types, 2) or TensorProto.UINT8]


_QUANTIZING: dict[str, Any] = {"shader": "quantize", "refuse": _refuse_quantizing, "rounds": True, "axes": "quantize"}
_DEQUANTIZING: dict[str, Any] = {
    "shader": "dequantize",
    "refuse": _refuse_block_size,
    "quantized": True,
    "axes": "quantize",
}


@op("QuantizeLinear", since=10, torch_suffices=_has_narrow_floats, **_QUANTIZING)
@op("QuantizeLinear", domain="com.microsoft", types=_quantized_type, shapes=first_shape, **_QUANTIZING)
def quantize_linear(
    x: Tensor,
    y_scale: Tensor,
    y_zero_point: MaybePacked | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    input_types: InputFacts = (),
    opset: int = 10,
) -> Tensor:
    scale_type = stored_type(y_scale, input_types, 1)
    target = output_dtype or stored_type(y_zero_point, input_types, 2)
    scale = _real_scale(y_scale, scale_type)
    axis = _checked_axis(x.shape, scale, axis, block_size)
    zero = _one_for_each_scale(y_zero_point, scale)

    precision = precision or (scale_type if opset >= _PRECISION_SINCE else None) or TensorProto.FLOAT
    in_half = precision in _HALF_TYPES
    if in_half or x.dtype != scale.dtype:
        common = TORCH_TYPES[precision] if in_half else torch.float32
        x, scale = x.to(common), scale.to(common)

    if target in CODED_FLOATS:
        parameters = [scale] if zero is None else [scale, decode(unpacked(zero), target)]
        values, scales, *zeros = align(x if in_half else x.float(), parameters, axis, block_size)
        quotient = (values / scales).float()
        return encode((quotient + zeros[0] if zeros else quotient).reshape(x.shape), target, bool(saturate))

    held = TORCH_TYPES[target] if target else torch.uint8 if zero is None else _held_as(zero)
    if held.itemsize > 2 or held.is_floating_point or (zero is not None and _held_as(zero) != held):
        zero_type = "no" if zero is None else f"a {_held_as(zero)}"
        raise ValueError(f"cannot quantise to {held} with {zero_type} zero point")
    zero_data, zero_bits = _stored(zero)
    bits = SUB_BYTE_BITS.get(target or 0, 8 * held.itemsize)
    return quantize(x, scale, zero_data, axis, block_size, held, bits, zero_bits, in_half)


@op("DequantizeLinear", since=10, torch_suffices=_has_narrow_floats, **_DEQUANTIZING)
@op("DequantizeLinear", domain="com.microsoft", types=like(1), shapes=first_shape, **_DEQUANTIZING)
def dequantize_linear(
    x: MaybePacked,
    x_scale: Tensor,
    x_zero_point: MaybePacked | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    input_types: InputFacts = (),
    torch_types: Mapping[int, torch.dtype] = TORCH_TYPES,
) -> Tensor:
    source, scale_type = stored_type(x, input_types, 0), stored_type(x_scale, input_types, 1)
    scale = _real_scale(x_scale, scale_type)
    axis = _checked_axis(x.shape, scale, axis, block_size)
    zero = _one_for_each_scale(x_zero_point, scale)
    result_type = output_dtype or scale_type
    dtype = torch_types[result_type] if result_type in CONVERTIBLE_FLOATS else scale.dtype
    if dtype != scale.dtype:
        scale = scale.to(torch.promote_types(dtype, scale.dtype))

    if source in CODED_FLOATS:
        parameters = [scale] if zero is None else [scale, decode(unpacked(zero), source)]
        values, scales, *zeros = align(decode(unpacked(x), source), parameters, axis, block_size)
        return ((values - zeros[0] if zeros else values) * scales.float()).to(dtype).reshape(x.shape)

    held = _held_as(x)
    if held.is_floating_point or held.itemsize > 4 or (zero is not None and _held_as(zero) != held):
        zero_type = "no" if zero is None else f"a {_held_as(zero)}"
        raise ValueError(f"cannot dequantise {held} with {zero_type} zero point")
    (codes, code_bits), (zero_data, zero_bits) = _stored(x), _stored(zero)
    y = dequantize(codes, scale, zero_data, list(x.shape), axis, block_size, code_bits, zero_bits, held.is_signed)
    return y if y.dtype == dtype else y.to(dtype)
