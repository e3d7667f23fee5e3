"""How each ONNX element type is held in torch.

Metal has no kernels for the narrow types, so they are held one element a byte, where every operator that only
moves data works on them: 2-bit and 4-bit integers by value, and floats of 8 bits or fewer as their bit patterns.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

_NAMES: dict[int, str] = {code: name for name, code in TensorProto.DataType.items()}

# Bits per element of the types that a file stores several to a byte.
SUB_BYTE_BITS: dict[int, int] = {
    code: bits
    for code, name in _NAMES.items()
    for prefix, bits in (("INT2", 2), ("UINT2", 2), ("INT4", 4), ("UINT4", 4), ("FLOAT4", 4), ("FLOAT6", 6))
    if name.startswith(prefix)
}
CODED_FLOATS = frozenset(code for code, name in _NAMES.items() if name.startswith(("FLOAT8", "FLOAT6", "FLOAT4")))
# The types that `.half()`, `.bfloat16()` and `.float()` convert.
CONVERTIBLE_FLOATS: tuple[int, ...] = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
# Metal cannot hold these, so their nodes run on the host.
HOST_ONLY = frozenset({TensorProto.DOUBLE, TensorProto.COMPLEX128, TensorProto.STRING})

TORCH_TYPES: dict[int, torch.dtype] = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.BFLOAT16: torch.bfloat16,
    TensorProto.DOUBLE: torch.float64,
    TensorProto.COMPLEX64: torch.complex64,
    TensorProto.COMPLEX128: torch.complex128,
    TensorProto.BOOL: torch.bool,
    TensorProto.INT8: torch.int8,
    TensorProto.INT16: torch.int16,
    TensorProto.INT32: torch.int32,
    TensorProto.INT64: torch.int64,
    TensorProto.UINT8: torch.uint8,
    TensorProto.UINT16: torch.uint16,
    TensorProto.UINT32: torch.uint32,
    TensorProto.UINT64: torch.uint64,
    **dict.fromkeys([*SUB_BYTE_BITS, *CODED_FLOATS], torch.uint8),
    TensorProto.INT4: torch.int8,
    TensorProto.INT2: torch.int8,
}

# What callers pass and get for the coded floats that torch has a dtype for.
FLOAT8_VIEWS: dict[int, torch.dtype] = {
    TensorProto.FLOAT8E4M3FN: torch.float8_e4m3fn,
    TensorProto.FLOAT8E4M3FNUZ: torch.float8_e4m3fnuz,
    TensorProto.FLOAT8E5M2: torch.float8_e5m2,
    TensorProto.FLOAT8E5M2FNUZ: torch.float8_e5m2fnuz,
    TensorProto.FLOAT8E8M0: torch.float8_e8m0fnu,
}


def type_name(code: int | None) -> str:
    if code in (TensorProto.FLOAT, TensorProto.DOUBLE):
        return "float32" if code == TensorProto.FLOAT else "float64"
    return _NAMES.get(code, "unknown").lower() if code else "unknown"


class Packed(NamedTuple):
    """A 2-bit or 4-bit weight as the file stores it: flat uint8, the first element in the lowest bits."""

    data: Tensor
    shape: tuple[int, ...]
    onnx_type: int

    def unpack(self) -> Tensor:
        bits = SUB_BYTE_BITS[self.onnx_type]
        # Shifting up and then down again also extends the sign of the signed types.
        to_top = torch.arange(8 - bits, -1, -bits, device=self.data.device, dtype=torch.int32).to(torch.uint8)
        elements = (self.data[:, None] << to_top).view(TORCH_TYPES[self.onnx_type]) >> (8 - bits)
        return elements.flatten()[: math.prod(self.shape)].reshape(self.shape)
