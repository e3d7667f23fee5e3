"""Conversions between element types."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS, SUB_BYTE_BITS, TORCH_TYPES
from onnx_mps.mps.workarounds.empty import unless_empty
from onnx_mps.ops.helpers.narrow_floats import RoundMode, decode_if_coded, encode
from onnx_mps.ops.registry import op, with_attributes_of

_NARROW = CODED_FLOATS | frozenset(SUB_BYTE_BITS)
_FNUZ = (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ)


def _low_bits(x: Tensor, onnx_type: int) -> Tensor:
    """Keep as many bits of each byte as a sub-byte type has, extending the sign if it is signed."""
    unused = 8 - SUB_BYTE_BITS[onnx_type]
    return (x.view(TORCH_TYPES[onnx_type]) << unused) >> unused


@op("Cast", expression=lambda attributes: "x != 0.0f" if attributes["to"] == TensorProto.BOOL else "x")
def cast(
    x: Tensor,
    *,
    to: int,
    saturate: int = 1,
    round_mode: RoundMode = "up",
    input_types: tuple[int | None, ...],
    torch_types: Mapping[int, torch.dtype],
    opset: int,
) -> Tensor:
    if to in _NARROW and to == input_types[0]:
        return x
    x = decode_if_coded(x, input_types[0])
    if to not in _NARROW:
        return x.to(torch_types[to])
    if to in _FNUZ and opset < 24 and x.is_floating_point():
        # Until then an infinity did not saturate in these types.
        x = x.masked_fill(x.abs() == math.inf, math.nan)
    if to in CODED_FLOATS:
        return encode(x, to, bool(saturate), round_mode)
    if not x.is_floating_point():
        return _low_bits(x.to(torch.uint8), to)
    count = 2 ** SUB_BYTE_BITS[to]
    lowest = -count // 2 if TORCH_TYPES[to].is_signed else 0
    rounded = unless_empty(torch.round, x).clamp(lowest, lowest + count - 1)
    # Floats out of range are undefined in the specification. They give 0 in onnx.reference, and so here.
    return rounded.masked_fill(~((x > lowest - 1) & (x < lowest + count)), 0).to(TORCH_TYPES[to])


@op("CastLike", axes="broadcast")
@with_attributes_of(cast, without=["to", "torch_types"])
def cast_like(x: Tensor, target_type: Tensor, *, input_types: tuple[int | None, ...], **attributes: Any) -> Tensor:
    to = input_types[1] or 0
    return cast(x, to=to, input_types=input_types, torch_types={to: target_type.dtype}, **attributes)


@op("BitCast")
def bit_cast(
    x: Tensor, *, to: int, input_types: tuple[int | None, ...], torch_types: Mapping[int, torch.dtype]
) -> Tensor:
    if to in SUB_BYTE_BITS:
        return _low_bits(x, to)
    # The bits meant are those of the declared type, even after `.half()`.
    declared = x if input_types[0] is None else x.to(TORCH_TYPES[input_types[0]])
    if declared.element_size() != TORCH_TYPES[to].itemsize:
        raise ValueError(f"{declared.dtype} and {TORCH_TYPES[to]} differ in width")
    return declared.view(TORCH_TYPES[to]).to(torch_types[to])
