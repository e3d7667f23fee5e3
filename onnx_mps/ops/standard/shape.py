"""Operators that read or change a shape; nearly all give views."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onnx_mps.ops.helpers.shapes import flatten_shape, requested_shape, squeezed_shape
from onnx_mps.ops.registry import Ints, op


@op("Shape", axes="measure")
def shape_of(data: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(data.shape[start:end], dtype=torch.int64, device="cpu")


@op("Size", axes="measure")
def size_of(data: Tensor) -> Tensor:
    return torch.tensor(data.numel(), dtype=torch.int64, device="cpu")


@op("Reshape", since=5, view=True, axes="reshape", shapes=requested_shape)
def reshape(data: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    if not allowzero and 0 in shape:
        shape = [data.shape[axis] if size == 0 else size for axis, size in enumerate(shape)]
    try:
        return torch.reshape(data, shape)  # the method is slower to parse a list
    except RuntimeError:
        if data.numel() != 0:
            raise
    # torch finds a -1 beside a 0 ambiguous. The sizes that are not zero settle it, as they do in onnxruntime.
    inferred = math.prod(filter(None, data.shape)) // math.prod(size for size in shape if size > 0)
    return data.reshape([inferred if size == -1 else size for size in shape])


@op("Flatten", view=True, axes="flatten", shapes=flatten_shape)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", view=True, axes="squeeze", shapes=squeezed_shape)
def squeeze(data: Tensor, axes: Ints | None = None) -> Tensor:
    if not axes:  # the specification is silent on an empty list, which onnxruntime reads as none
        return data.squeeze()
    for axis in axes:
        if data.shape[axis] != 1:
            raise ValueError(f"axis {axis} has size {data.shape[axis]}, not 1")
    return data.squeeze(tuple(axes))


@op("Unsqueeze", view=True, axes="unsqueeze")
def unsqueeze(data: Tensor, axes: Ints) -> Tensor:
    if len(axes) == 1:
        return data.unsqueeze(axes[0])
    for axis in sorted_axes(axes, data.dim() + len(axes)):
        data = data.unsqueeze(axis)
    return data


@op("Transpose", view=True, axes="transpose")
def transpose(data: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return torch.permute(data, perm or list(reversed(range(data.dim()))))


@op("Expand", view=True, grows=True, axes="expand", shapes=requested_shape)
def expand(x: Tensor, shape: Ints) -> Tensor:
    # Unlike torch's, this broadcast goes both ways: a 1 in `shape` keeps the size that `x` has.
    added = len(shape) - x.dim()
    sizes = [-1 if axis >= added and size == 1 else size for axis, size in enumerate(shape)]
    return x.expand([-1] * -added + sizes)


def sorted_axes(axes: Ints, rank: int) -> list[int]:
    """The distinct axes, counted from the front."""
    if not all(-rank <= axis < rank for axis in axes):
        raise ValueError(f"the axes {list(axes)} do not all exist at rank {rank}")
    return sorted({axis % rank for axis in axes})
