"""Operators that make a tensor on the device from a description on the host."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS, TORCH_TYPES
from onnx_mps.ops.helpers.shapes import range_shape, requested_shape
from onnx_mps.ops.registry import Ints, Number, op
from onnx_mps.ops.standard.binary import where
from onnx_mps.ops.standard.gather import from_the_front

_FLOAT_TYPE_OF = {TORCH_TYPES[code]: code for code in (*CONVERTIBLE_FLOATS, TensorProto.DOUBLE)}


@op("Range", grows=True, shapes=range_shape)
def range_(
    start: Number,
    limit: Number,
    delta: Number,
    *,
    stash_type: int = TensorProto.FLOAT,
    device: torch.device,
    input_types: tuple[int | None, ...],
    torch_types: Mapping[int, torch.dtype],
) -> Tensor:
    if delta == 0:
        raise ValueError("delta is zero")
    untyped = TensorProto.FLOAT if isinstance(delta, float) else TensorProto.INT64
    dtype = torch_types[next((code for code in input_types if code), untyped)]
    if not dtype.is_floating_point:
        # torch refuses a limit on the wrong side of the start.
        end: Any = max(limit, start) if delta > 0 else min(limit, start)
        return torch.arange(start, end, delta, dtype=dtype, device=device)
    count = max(math.ceil((limit - start) / delta), 0)
    steps = torch.arange(count, dtype=torch.promote_types(dtype, torch.float32), device=device)
    return (steps * delta + start).to(dtype)


@op("ConstantOfShape", grows=True, shapes=requested_shape)
def constant_of_shape(
    shape: Ints, *, value: Tensor | None = None, device: torch.device, torch_types: Mapping[int, torch.dtype]
) -> Tensor:
    if value is None:
        return torch.zeros(shape, dtype=torch_types[TensorProto.FLOAT], device=device)
    dtype = torch_types[_FLOAT_TYPE_OF[value.dtype]] if value.dtype in _FLOAT_TYPE_OF else value.dtype
    if dtype != value.dtype:
        # A finite mask value must stay finite after `.half()`.
        largest = min(torch.finfo(dtype).max, torch.finfo(value.dtype).max)
        value = torch.where(value.isinf(), value, value.clamp(-largest, largest))
    return torch.empty(shape, dtype=dtype, device=device).fill_(value.reshape(()))


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0, torch_types: Mapping[int, torch.dtype]) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (columns - rows[:, None] == k).to(torch_types[dtype] if dtype else x.dtype)


@op("OneHot", axes="one_hot")
def one_hot(indices: Tensor, depth: Number, values: Tensor, *, axis: int = -1, opset: int) -> Tensor:
    depth = int(depth) if isinstance(depth, float) else depth
    indices = indices.long().unsqueeze(axis)
    classes = torch.arange(depth, device=indices.device)
    classes = classes[(..., *[None] * (indices.dim() - 1 - axis % indices.dim()))]
    # Negative indices count from the back only since opset 11.
    hits = classes == (from_the_front(indices, depth) if opset >= 11 else indices)
    return where(hits, values[1], values[0])
