"""Operators on block-quantised weights, which stay packed in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CODED_FLOATS, Packed
from onnx_mps.ir.facts import Shape, Shapes, Symbol
from onnx_mps.ir.graph import Node
from onnx_mps.ir.operators import Attributes
from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows
from onnx_mps.ops.helpers.quantized_products import Product, quantized_product
from onnx_mps.ops.helpers.quantized_weights import WeightFormat
from onnx_mps.ops.helpers.shapes import InputFacts
from onnx_mps.ops.registry import MaybePacked, contrib_op, op
from onnx_mps.ops.standard.quantize import dequantize_linear, stored_type, unpacked


def _refuse_block_size(attributes: Attributes, input_types: InputFacts) -> str | None:
    size = attributes.get("block_size", 128)
    if (size >= 16 and size.bit_count() == 1 and size < 2**31) or (size == 0 and input_types[0] in CODED_FLOATS):
        return None
    return f"block_size must be a power of two from 16, but is {size}"


def _shaped(name: str, tensor: Tensor, *shape: int) -> Tensor:
    """The tensor in the shape that the node needs. Older files store these tensors flat."""
    if tensor.shape == shape:
        return tensor
    if tensor.numel() != math.prod(shape):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but the node needs {list(shape)}")
    return tensor.reshape(shape)


@op(
    "MatMulNBits",
    domain="com.microsoft",
    weights=("bias",),
    shader="matmul_nbits",
    refuse=_refuse_block_size,
    shapes=lambda node, a, *_: [(*a[:-1], node.attributes["N"])],
    quantized=True,
    axes="rows",
)
def matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    g_idx: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Literal[0] = 0,
) -> Tensor:
    """A linear layer with block-quantised weights.

    `accuracy_level` only allows a runtime to round `a`; the product here is always at the full precision.
    """
    if a.dim() == 0 or a.shape[-1] != K:
        raise ValueError(f"the input has shape {list(a.shape)}, but the weights need a last axis of {K}")
    result_shape = (*a.shape[:-1], N)
    if bias is not None:
        bias = _shaped("bias", bias, N).to(a.dtype)
    if b.numel() == 0:  # how a file says that a projection is left out
        return a.new_zeros(result_shape) if bias is None else a.new_zeros(result_shape) + bias

    blocks = -(-K // block_size)
    if b.dtype != torch.uint8:
        raise ValueError(f"the weights must be packed in uint8, not {b.dtype}")
    codes = _shaped("B", b, N, blocks * block_size * bits // 8)
    scales = _shaped("scales", scales, N, blocks)
    zeros = zero_points
    if zeros is not None and zeros.dtype == torch.uint8:
        zeros = _shaped("zero_points", zeros, N, (blocks * bits + 7) // 8)
    elif zeros is not None:
        zeros = _shaped("zero_points", zeros, N, blocks)
    groups = None if g_idx is None else _shaped("g_idx", g_idx.flatten()[:K], K)

    product = Product(WeightFormat("nbits", (N, K), block_size, bits))
    return quantized_product(product, a, codes, scales, zeros, bias, groups=groups)


@contrib_op("MatMulBnb4", scales=("absmax",), axes="rows")
def matmul_bnb4(
    a: Tensor,
    b: Tensor,
    absmax: Tensor,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: int = 1,
) -> Tensor:
    """A linear layer with weights in the 4-bit floats of bitsandbytes, FP4 and NF4."""
    format = WeightFormat("nf4" if quant_type else "fp4", (N, K), block_size, 4, transposed=not transB)
    return quantized_product(Product(format), a, b, absmax)


def _gather_rows(
    codes: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | Packed | None,
    shape: Sequence[int],
    block: int,
    bits: int,
    onnx_type: int,
) -> Tensor:
    """Look up the rows of an embedding table, which is quantised along its last axis."""
    rows, columns, blocks = math.prod(shape[:-1]), shape[-1], scales.shape[-1]
    chosen = indices.long().flatten()
    if len(shape) > 2:
        rows_per_index = math.prod(shape[1:-1])
        starts = chosen.clamp(-shape[0] - 1, shape[0])[:, None] * rows_per_index
        chosen = (starts + torch.arange(rows_per_index, device=indices.device)).flatten()

    if zero_points is None:
        zeros = None
    elif onnx_type == TensorProto.UINT8:
        zeros = _shaped("zero_points", unpacked(zero_points), rows, (blocks * bits + 7) // 8)
    elif isinstance(zero_points, Packed) and bits == 4 and blocks % 2 == 0:
        zeros = _shaped("zero_points", zero_points.data, rows, blocks // 2)
    else:
        zeros = _shaped("zero_points", unpacked(zero_points), rows, blocks).to(scales.dtype)
    default_zero = 2 ** (bits - 1) if onnx_type == TensorProto.UINT8 else 0

    codes, scales = codes.reshape(rows, columns * bits // 8), scales.reshape(rows, blocks)
    signed = onnx_type == TensorProto.INT4
    y = dequantize_rows(codes, scales, zeros, chosen, None, columns, block, bits, signed, default_zero)
    return y.reshape(*indices.shape, *shape[1:])


def _gather_slices(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    axis: int,
    quantize_axis: int,
    block: int,
    onnx_type: int,
) -> Tensor:
    length = data.shape[axis]
    wanted = indices.long().flatten()
    picked = wanted.remainder(length)
    of_scales = picked
    if axis == quantize_axis:
        of_scales, block = picked // block, 1
    y = dequantize_linear(
        data.index_select(axis, picked),
        scales.index_select(axis, of_scales),
        None if zero_points is None else zero_points.index_select(axis, of_scales),
        axis=quantize_axis,
        block_size=block,
        input_types=(onnx_type,),
    )
    missing = ((wanted < -length) | (wanted >= length)).reshape(-1, *[1] * (data.dim() - axis - 1))
    return y.masked_fill(missing, 0).reshape([*data.shape[:axis], *indices.shape, *data.shape[axis + 1 :]])


def _gathered_rank(ranks: Sequence[int | None], attributes: Attributes) -> list[int | None]:
    return [None if ranks[0] is None or ranks[1] is None else ranks[0] + ranks[1] - 1]


def _gather_blocks_shapes(node: Node, data: Shape, indices: Shape, *_: Any) -> Shapes:
    """The shape of rows gathered from a quantised table. The last axis may hold several codes to a byte."""
    axis = range(len(data))[node.attributes.get("gather_axis", 0)]
    return [(*data[:axis], *indices, *data[axis + 1 : -1], Symbol())] if axis < len(data) - 1 else []


@op(
    "GatherBlockQuantized",
    domain="com.microsoft",
    shader="dequantize_rows",
    refuse=_refuse_block_size,
    types=lambda types, attributes: types[2:3],
    ranks=_gathered_rank,
    quantized=True,
    axes="gather",
    shapes=_gather_blocks_shapes,
)
def gather_block_quantized(
    data: MaybePacked,
    indices: Tensor,
    scales: Tensor,
    zero_points: MaybePacked | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    input_types: InputFacts = (),
) -> Tensor:
    """Gather from a block-quantised table.

    An index out of range gives zeros. uint8 data holds several elements a byte along its last axis.
    """
    onnx_type = stored_type(data, input_types, 0) or TensorProto.UINT8
    shape, rank = list(data.shape), len(data.shape)
    if not (-rank <= gather_axis < rank and -rank <= quantize_axis < rank and shape[gather_axis]):
        raise ValueError(f"data of shape {shape} does not fit {gather_axis=} and {quantize_axis=}")
    gather_axis, quantize_axis = gather_axis % rank, quantize_axis % rank
    by_rows = gather_axis == 0 < quantize_axis == rank - 1
    if onnx_type == TensorProto.UINT8:
        if not by_rows:
            raise ValueError("uint8 data must be gathered along its first axis and quantised along its last")
        shape[-1] *= 8 // bits

    block = block_size or shape[quantize_axis]
    fitting = [-(-size // block) if axis == quantize_axis else size for axis, size in enumerate(shape)]
    if onnx_type in CODED_FLOATS:
        scales = scales.expand(fitting)
    elif list(scales.shape) != fitting:
        raise ValueError(f"scales has shape {list(scales.shape)}, but the node needs {fitting}")
    elif by_rows and not isinstance(data, Packed):
        bits = bits if onnx_type == TensorProto.UINT8 else 8
        return _gather_rows(data, indices, scales, zero_points, shape, block, bits, onnx_type)
    elif by_rows and shape[-1] % 2 == 0:
        return _gather_rows(data.data, indices, scales, zero_points, shape, block, 4, onnx_type)
    zeros = None if zero_points is None else unpacked(zero_points)
    return _gather_slices(unpacked(data), indices, scales, zeros, gather_axis, quantize_axis, block, onnx_type)
