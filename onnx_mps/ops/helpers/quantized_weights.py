"""The ways in which files store a layer's quantised weights, and the float weights that they stand for."""

from __future__ import annotations

import math
from functools import cache
from typing import Literal, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import SUB_BYTE_BITS, Packed
from onnx_mps.ir.quantizers import BYTES
from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows
from onnx_mps.ops.standard.quantize import dequantize_linear

_FP4 = [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
]  # fmt: skip


class WeightFormat(NamedTuple):
    """How a weight's codes, scales and zero points are laid out. Nodes carry it as their `format` attribute.

    scheme: whose layout it is. "linear" is DequantizeLinear's, with codes of `onnx_type` and scales along `axis`.
        "nbits" is MatMulNBits's, where each row is packed at `bits` an element. "fp4" and "nf4" are MatMulBnb4's.
    shape: of the weight as it is stored.
    block_size: how many elements share a scale. With 0 a whole channel does.
    transposed: the matrix is stored as MatMul reads it, which is the transpose of what `nn.Linear` holds.
    zeros_outside: a row outside the table reads as zeros, as in GatherBlockQuantized, and is no error.
    """

    scheme: Literal["linear", "nbits", "fp4", "nf4"]
    shape: tuple[int, ...]
    block_size: int = 0
    bits: int = 8
    onnx_type: int = TensorProto.UINT8
    axis: int = 0
    transposed: bool = False
    zeros_outside: bool = False

    @property
    def layer_shape(self) -> tuple[int, ...]:
        """The shape of the float layer's `weight`."""
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def is_bytes(self) -> bool:
        """Whether it is the common 8-bit case, which `kernels.byte_weights` reads."""
        return self.scheme == "linear" and self.onnx_type in BYTES and not self.block_size

    @property
    def channel_distance(self) -> int:
        return math.prod(self.shape[self.axis + 1 :])

    def describe(self) -> str:
        names = {"linear": TensorProto.DataType.Name(self.onnx_type).lower(), "nbits": f"uint{self.bits}"}
        return names.get(self.scheme, self.scheme) + (f" in blocks of {self.block_size}" if self.block_size else "")


def dequantized(
    format: WeightFormat,
    codes: Tensor | Packed,
    scale: Tensor,
    zero_point: Tensor | Packed | None,
    groups: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """The weight as a float layer holds it. `groups` is the `g_idx` of MatMulNBits."""
    if format.scheme == "linear":
        weight = dequantize_linear(
            codes, scale, zero_point, axis=format.axis, block_size=format.block_size, input_types=(format.onnx_type,)
        ).to(dtype)
    else:
        assert isinstance(codes, Tensor)
        assert not isinstance(zero_point, Packed)
        if format.scheme == "nbits":
            weight = nbits_rows(format, codes, scale, zero_point, groups, dtype)
        else:
            weight = _bnb4_weight(format, codes, scale).to(dtype)
    return weight.t() if format.transposed else weight


def nbits_matrices(
    rows: int, codes: Tensor, scale: Tensor, zero_point: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, scales and zero points of MatMulNBits, each with a row for each row of the weight.

    Older files store them flat. Float zero points become `dtype`.
    """
    if codes.dim() == 1:
        codes = codes.reshape(rows, -1)
    if scale.dim() != 2:
        scale = scale.reshape(rows, -1)
    if zero_point is not None and zero_point.dim() != 2:
        zero_point = zero_point.reshape(rows, -1)
    if zero_point is not None and zero_point.dtype is not torch.uint8:
        zero_point = zero_point.to(dtype)
    return codes, scale, zero_point


def nbits_rows(
    format: WeightFormat,
    codes: Tensor,
    scale: Tensor,
    zero_point: Tensor | None,
    groups: Tensor | None,
    dtype: torch.dtype,
    chosen: Tensor | None = None,
) -> Tensor:
    """Dequantise all rows of an "nbits" weight, or the `chosen` ones."""
    (rows, columns), block, bits = format.shape, format.block_size, format.bits
    stored = nbits_matrices(rows, codes, scale, zero_point, scale.dtype)
    if groups is not None:
        groups = groups.flatten()[:columns].int()
    return dequantize_rows(*stored, chosen, groups, columns, block, bits, False, 1 << (bits - 1), dtype)


def as_stored(tensor: Tensor, shape: tuple[int, ...], onnx_type: int) -> Tensor | Packed:
    """A module's quantised tensor as operators take it.

    A module holds 2-bit and 4-bit tensors as the flat bytes of the file, and those become `Packed`.
    """
    is_packed = SUB_BYTE_BITS.get(onnx_type) in (2, 4) and math.prod(shape) > 1
    return Packed(tensor, shape, onnx_type) if is_packed else tensor


def _byte_values(scheme: str, device: torch.device) -> Tensor:
    """The two weights that each byte stands for, the high half first."""
    levels = _NF4 if scheme == "nf4" else _FP4
    return torch.tensor([[high, low] for high in levels for low in levels], dtype=torch.float32, device=device)


_kept_byte_values = cache(_byte_values)


def _bnb4_weight(format: WeightFormat, codes: Tensor, absmax: Tensor) -> Tensor:
    table = (_byte_values if torch.compiler.is_compiling() else _kept_byte_values)(format.scheme, codes.device)
    levels = table.index_select(0, codes.flatten().int()).flatten()
    scales = absmax.reshape(-1, 1).expand(-1, format.block_size).flatten()
    size = math.prod(format.shape)
    return (levels[:size] * scales[:size]).reshape(format.shape)
