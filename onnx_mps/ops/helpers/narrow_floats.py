"""The floats of 8, 6 and 4 bits, to and from their bit patterns, by arithmetic that every device has."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS, type_name

RoundMode = Literal["up", "down", "nearest"]

_FLOAT32_MANTISSA_BITS = 23
_FLOAT32_BIAS = 127
_E8M0_NAN = 255
# In the "fnuz" formats NaN takes the place of negative zero.
_FNUZ_NAN = 0x80


class _BitFields(NamedTuple):
    exponent_bits: int
    mantissa_bits: int
    bias: int
    largest: int
    nan: int | None = None
    infinity: int | None = None

    @property
    def sign_bit(self) -> int:
        return 1 << (self.exponent_bits + self.mantissa_bits)


_FORMATS = {
    "float8e4m3fn": _BitFields(4, 3, bias=7, largest=0x7E, nan=0x7F),
    "float8e4m3fnuz": _BitFields(4, 3, bias=8, largest=0x7F, nan=_FNUZ_NAN),
    "float8e5m2": _BitFields(5, 2, bias=15, largest=0x7B, nan=0x7E, infinity=0x7C),
    "float8e5m2fnuz": _BitFields(5, 2, bias=16, largest=0x7F, nan=_FNUZ_NAN),
    "float6e2m3": _BitFields(2, 3, bias=1, largest=0x1F),
    "float6e3m2": _BitFields(3, 2, bias=3, largest=0x1F),
    "float4e2m1": _BitFields(2, 1, bias=1, largest=0x7),
}
# Keyed by name above, since older onnx releases lack some of the codes.
_FORMAT_OF = {code: _FORMATS[type_name(code)] for code in CODED_FLOATS - {TensorProto.FLOAT8E8M0}}


def decode(codes: Tensor, onnx_type: int) -> Tensor:
    """The float32 values of uint8 bit patterns."""
    every_code = torch.arange(256, dtype=torch.int32, device=codes.device)
    is_scale = onnx_type == TensorProto.FLOAT8E8M0
    table = _e8m0_values(every_code) if is_scale else _values(every_code, _FORMAT_OF[onnx_type])
    return table.index_select(0, codes.flatten().int()).reshape(codes.shape)


def decode_if_coded(x: Tensor, onnx_type: int | None) -> Tensor:
    return decode(x, onnx_type) if onnx_type is not None and onnx_type in CODED_FLOATS else x


def encode(x: Tensor, onnx_type: int, saturate: bool = True, round_mode: RoundMode = "up") -> Tensor:
    """The uint8 bit patterns nearest to `x`, ties to even. `round_mode` applies to float8e8m0 alone."""
    x = x.detach() if x.dtype == torch.float64 else x.detach().float()
    if x.numel() == 0:
        return x.to(torch.uint8)
    if onnx_type == TensorProto.FLOAT8E8M0:
        return _e8m0_codes(x, saturate, round_mode).to(torch.uint8)
    return _codes(x, _FORMAT_OF[onnx_type], saturate).to(torch.uint8)


def power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + _FLOAT32_BIAS) << _FLOAT32_MANTISSA_BITS).view(torch.float32)


def _values(codes: Tensor, form: _BitFields) -> Tensor:
    magnitude = codes & (form.sign_bit - 1)
    exponent = (magnitude >> form.mantissa_bits).clamp(min=1)
    significand = magnitude - ((exponent - 1) << form.mantissa_bits)
    values = significand * power_of_two(exponent - (form.bias + form.mantissa_bits))
    values = values.masked_fill(codes == _FNUZ_NAN if form.nan == _FNUZ_NAN else magnitude > form.largest, math.nan)
    if form.infinity is not None:
        values = values.masked_fill(magnitude == form.infinity, math.inf)
    return torch.where((codes & form.sign_bit) != 0, -values, values)


def _codes(x: Tensor, form: _BitFields, saturate: bool) -> Tensor:
    is_nan, negative = x != x, x.float().view(torch.int32) < 0
    magnitude = x.abs().masked_fill(is_nan, 0).clamp(max=2.0**2**form.exponent_bits)
    exponent = (magnitude.float().view(torch.int32) >> _FLOAT32_MANTISSA_BITS) - _FLOAT32_BIAS
    exponent = exponent.clamp(min=1 - form.bias)
    # A significand that rounds up to the next power of two carries into the exponent by itself.
    significand = torch.round(magnitude * power_of_two(form.mantissa_bits - exponent)).int()
    codes = ((exponent + (form.bias - 1)) << form.mantissa_bits) + significand
    if form.nan is None:
        # Without a NaN of their own these formats turn it into zero.
        codes = codes.clamp(max=form.largest)
    else:
        overflow = form.largest if saturate else form.infinity or form.nan
        codes = codes.masked_fill(codes > form.largest, overflow).masked_fill(is_nan, form.nan)
    if form.nan == _FNUZ_NAN:
        negative = negative & (codes != 0)
    return codes | (negative.int() * form.sign_bit)


def _e8m0_values(codes: Tensor) -> Tensor:
    # The smallest value, 2**-127, is a subnormal float32.
    bits = (codes << _FLOAT32_MANTISSA_BITS).clamp(min=1 << (_FLOAT32_MANTISSA_BITS - 1))
    return bits.view(torch.float32).masked_fill(codes == _E8M0_NAN, math.nan)


def _e8m0_codes(x: Tensor, saturate: bool, round_mode: RoundMode) -> Tensor:
    integer, mantissa_bits, bias = (torch.int64, 52, 1023) if x.dtype == torch.float64 else (torch.int32, 23, 127)
    bits = x.view(integer) & torch.iinfo(integer).max
    one = 1 << mantissa_bits
    exponent, mantissa = (bits >> mantissa_bits) - bias, bits & (one - 1)
    if x.dtype == torch.float32:
        # Among the subnormals, 2**-127 is the top bit of the mantissa.
        subnormal = bits < one
        exponent = exponent - (bits < one // 2).int()
        mantissa = torch.where(subnormal, (mantissa << 1) & (one - 1), mantissa)
    rounds_up_from = {"up": 1, "nearest": one // 2, "down": one}[round_mode]
    codes = exponent + (mantissa >= rounds_up_from) + _FLOAT32_BIAS
    if saturate:
        return codes.clamp(0, _E8M0_NAN - 1).masked_fill(x != x, _E8M0_NAN)
    return codes.masked_fill((exponent < -_FLOAT32_BIAS) | (codes > _E8M0_NAN), _E8M0_NAN)
