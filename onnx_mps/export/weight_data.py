"""A module's tensor as the contents of a leaf. It is converted only when it is written."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from onnx_mps.export.refusal import refusal
from onnx_mps.ir import Binding, Data, Role
from onnx_mps.ir.dtypes import SUB_BYTE_BITS, TORCH_TYPES, type_name


def weight_data(path: str, weight: Tensor, binding: Binding, onnx_type: int) -> Data:
    """The weight as the file stores it."""
    is_packed = SUB_BYTE_BITS.get(onnx_type) in (2, 4)
    read = partial(_stored_form, path, weight, binding, onnx_type, is_packed)
    return Data(onnx_type, binding.shape, read, role=Role.LEARNED, read_packed=read if is_packed else None)


def _stored_form(path: str, weight: Tensor, binding: Binding, onnx_type: int, is_packed: bool) -> Tensor:
    part = weight.detach() if binding.rows is None else weight.detach()[binding.rows[0] : binding.rows[1]]
    part = _converted(path, part.cpu(), torch.uint8 if is_packed else TORCH_TYPES[onnx_type], onnx_type)
    if is_packed:
        return part
    return part.reshape(binding.shape[::-1]).T if binding.transposed else part.reshape(binding.shape)


def _converted(path: str, weight: Tensor, dtype: torch.dtype, onnx_type: int) -> Tensor:
    if weight.dtype == dtype:
        return weight
    if not (weight.is_floating_point() and dtype.is_floating_point):
        raise refusal(f"the weight {path!r} is {weight.dtype}, but the file has {type_name(onnx_type)}")
    result = weight.to(dtype)
    if torch.finfo(dtype).max < torch.finfo(weight.dtype).max and (result.isinf() & weight.isfinite()).any():
        raise refusal(f"the weight {path!r} has values that overflow the file's {type_name(onnx_type)}")
    return result
