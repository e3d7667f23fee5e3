"""The weights of quantised layers as lazy values, so that they are unpacked for one product and then dropped."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.schedule import Call, Schedule
from onnx_mps.compiler.symbols import Size, Unsupported
from onnx_mps.compiler.translation import Translation, rule
from onnx_mps.compiler.values import Called, Formula, Stored, Value, positions
from onnx_mps.mps.kernels import matmul_nbits
from onnx_mps.mps.kernels.library import aligned
from onnx_mps.ops.helpers.quantized_products import FEW_ROWS, Product, float_weight, quantized_product
from onnx_mps.ops.helpers.quantized_weights import WeightFormat
from onnx_mps.ops.internal.quantized import quantized_rows


def quantized_weight(t: Translation, product: Product, weights: Sequence[Any], dtype: torch.dtype) -> Value:
    """The float weight that a layer's stored tensors stand for."""
    codes, scale, zero_point, _, _, _, groups = stored = [t.optional(each) for each in weights]
    if t.needs_gradient(*stored[:3], *stored[4:]) or (t.autocast and product.rounds_input):
        raise Unsupported
    if _is_in_plain_blocks(t, product.format, stored):
        return _unpacked_blocks(t, product.format, codes, scale, zero_point, dtype)

    def emit(schedule: Schedule) -> Stored:
        result = schedule.new(shape, dtype)
        if product.format.is_bytes and product.format.transposed:
            result.buffer.strides = 1, shape[0]  # type: ignore[union-attr]
            result = result.buffer.whole()  # type: ignore[union-attr]
        return schedule.call(_float_weight, product.format, dtype, codes, scale, zero_point, groups, gives=result)

    shape = product.format.layer_shape
    return Called(shape, dtype, emit, [each for each in (codes, scale, zero_point, groups) if each])


def _float_weight(format: WeightFormat, dtype: torch.dtype, codes: Tensor, *others: Any) -> Tensor:
    weight = float_weight(format, codes.new_empty(0, dtype=dtype), codes, *others)
    return weight if format.is_bytes else weight.contiguous()


def _is_in_plain_blocks(t: Translation, format: WeightFormat, stored: Sequence[Any]) -> bool:
    """Whether the tensors are just as MatMulNBits lays them out, which a shader does not check."""
    codes, scale, zero_point, _, _, _, groups = stored
    if format.scheme != "nbits" or groups or not all(t.forward.is_dense(each) for each in stored[:3] if each):
        return False
    (rows, columns), bits = format.shape, format.bits
    blocks = -(-columns // format.block_size)
    if (
        codes.dtype != torch.uint8
        or scale.size != rows * blocks
        or codes.size != scale.size * format.block_size * bits // 8
    ):
        return False
    is_packed = zero_point is not None and zero_point.dtype == torch.uint8
    return zero_point is None or zero_point.size == rows * (-(-blocks * bits // 8) if is_packed else blocks)


def _unpacked_blocks(
    t: Translation, format: WeightFormat, codes: Any, scale: Any, zero_point: Any, dtype: torch.dtype
) -> Value:
    shape, block, bits = format.shape, format.block_size, format.bits

    def look_up(table: Stored, shift: int, is_packed: bool) -> Value:
        """A table as a value of the weight's shape, in which each of its entries stands for 2 ** shift columns."""
        entries = table.size // shape[0] * (8 // bits if is_packed else 1)
        settings = [shift, bits, (8 // bits).bit_length() - 1] if is_packed else [shift]
        index = {"index": positions(shape, [entries << shift, 1])}
        return Formula(
            shape, torch.float32, ("packed_at" if is_packed else "shared_at", "index"), index, [table], settings
        )

    shift = block.bit_length() - 1
    zero = look_up(zero_point, shift, zero_point.dtype == torch.uint8) if zero_point else float(1 << (bits - 1))
    return t.forward.formula(
        "(code - zero) * step", dtype, code=look_up(codes, 0, True), zero=zero, step=look_up(scale, shift, False)
    )


def reads_packed(t: Translation, x: Value, layers: Sequence[Any]) -> bool:
    """Whether the product is best made straight from the packed weights, as it is in decoding."""
    kinds = set()
    for layer in layers:
        stored: list[Any] = [t.optional(each) for each in layer.weights]
        if not layer.product or not _is_in_plain_blocks(t, layer.product.format, stored):
            return False
        _codes, scale, zero_point = stored[:3]
        if t.example(layer.weights[0]).storage_offset() % 16 or scale.dtype not in (x.dtype, torch.float32):
            return False
        format = layer.product.format
        kinds.add((format.block_size, format.bits, scale.dtype, zero_point and zero_point.dtype))
    are_alike = len(kinds) == 1 and kinds.pop()[-1] in (None, torch.uint8, x.dtype)
    if not are_alike or t.fixed(x.shape[-1]) % matmul_nbits.CHUNK:
        return False
    is_usable = matmul_nbits.matmul_nbits.library(x.dtype, torch.empty(0, device=t.device)) is not None
    return is_usable and t.symbols.holds(math.prod(x.shape[:-1]), "<=", FEW_ROWS)


def product_of_packed(t: Translation, x: Value, layers: Sequence[Any], bias: Value | None) -> Stored:
    """`x` times the weights of up to three layers, side by side, in one launch."""
    format, forward = layers[0].product.format, t.forward
    matrices = [[t.optional(each) for each in layer.weights[:3]] for layer in layers]
    rows, features = forward.matrix(x, padded=False), [layer.product.format.shape[0] for layer in layers]
    if rows.offset != 0 or (rows.buffer and rows.buffer.is_given):  # the shader loads four elements at once
        rows = forward.call(aligned, rows, gives=forward.new(rows.shape, rows.dtype))
    result = forward.new((*x.shape[:-1], sum(features)), x.dtype)
    rows = rows.buffer.whole()  # type: ignore[union-attr]  # a shader sees only where a tensor starts
    given = result, rows, bias and forward.dense(bias), matrices, features
    arguments, keywords = matmul_nbits.launch_arguments(
        *given, math.prod(x.shape[:-1]), format.shape[1], format.block_size, format.bits
    )
    library = matmul_nbits.matmul_nbits.library(x.dtype, torch.empty(0, device=t.device))
    assert library and result.buffer
    forward.steps.append(Call(library.pipeline("matmul_nbits"), arguments, keywords, None, [result.buffer]))
    return result


def rounding_product(t: Translation, x: Value, product: Any, weights: Sequence[Any], features: Size) -> Stored:
    """The result of a layer that rounds its input. Its gradient passes straight through that."""
    return t.forward.call_dense(quantized_product, product, x, *weights, like=Value((*x.shape[:-1], features), x.dtype))


@rule(quantized_rows)
def _rows(t: Translation, format: WeightFormat, indices: Any, *arguments: Any) -> Value:
    """The rule for a quantised embedding. It only tells the result's shape, so that the segment can go on."""
    indices, dtype = t.tensor(indices), arguments[-1]
    if t.any_needs_gradient(arguments):
        raise Unsupported
    result = Value((*indices.shape, format.shape[1]), dtype)
    return t.forward.call_dense(quantized_rows, format, indices, *arguments, like=result)
