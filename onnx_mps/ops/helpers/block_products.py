"""The shortest way to a product with block-quantised weights on mps, which is half of a decoding step's launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.kernels.dequantize_rows import dequantize_rows
from onnx_mps.mps.kernels.generated.plans import are_plain, remember, signature
from onnx_mps.mps.kernels.matmul_nbits import matmul_nbits
from onnx_mps.mps.kernels.relaunch import relauncher
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.ops.helpers.quantized_products import FEW_ROWS
from onnx_mps.ops.helpers.quantized_weights import WeightFormat, nbits_matrices

# Whether the launch only dequantises, and the launch. False where `quantized_product` must do the work.
_PLANS: dict[Hashable, Any] = {}


def block_product(
    format: WeightFormat, x: Tensor, codes: Tensor, scale: Tensor, zero_point: Tensor | None, bias: Tensor | None
) -> Tensor | None:
    """What `quantized_product` gives for "nbits" weights without `g_idx`. None if the call is in any way unusual."""
    tensors: tuple[Tensor, ...] = (x, codes, scale) if zero_point is None else (x, codes, scale, zero_point)
    if bias is not None:
        tensors += (bias,)
    if (kinds := signature(tensors, None)) is None:
        return None
    key = kinds, format, bias is None, x.storage_offset(), codes.storage_offset()
    plan = _PLANS.get(key)
    if plan is None:
        plan = remember(_PLANS, key, _prepare(format, tensors, zero_point, bias) or False)
    if not plan:
        return None
    dequantizes, relaunch = plan
    return linear(x, relaunch(*tensors[1:]), bias) if dequantizes else relaunch(*tensors)


def _prepare(
    format: WeightFormat, tensors: tuple[Tensor, ...], zero_point: Tensor | None, bias: Tensor | None
) -> tuple[bool, Callable[..., Tensor]] | None:
    (x, codes, scale, *_), (rows, columns), block, bits = tensors, format.shape, format.block_size, format.bits
    if not (are_plain(tensors) and x.is_floating_point() and x.shape[-1:] == (columns,)):
        return None
    if (bias is not None and bias.dtype != x.dtype) or (zero_point is not None and zero_point.dtype != torch.uint8):
        return None
    stored = nbits_matrices(rows, codes, scale, zero_point, x.dtype)
    if dequantizes := x.numel() > FEW_ROWS * columns:
        arguments = *stored, None, None, columns, block, bits, False, 1 << (bits - 1), x.dtype
        relaunch = relauncher(dequantize_rows, arguments, tensors[1:])
    else:
        relaunch = relauncher(matmul_nbits, (x, *stored, bias, block, bits), tensors)
    return (dequantizes, relaunch) if relaunch else None
