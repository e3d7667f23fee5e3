"""Operators that cut, join and rearrange tensors by fixed patterns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.mps.workarounds import faults
from onnx_mps.mps.workarounds.empty import unless_empty, zeros_from
from onnx_mps.mps.workarounds.unsigned import on_bits
from onnx_mps.ops.helpers.shapes import concat_shape, slice_shape, tile_shape
from onnx_mps.ops.registry import Int, Ints, op

BlockOrder = Literal["DCR", "CRD"]

_WHOLE = slice(None)
# Beyond every length. Exporters write the limits of int64 for "all the way", and those overflow in torch.
_FAR = 2**40


@op("Concat", moves=("inputs",), axes="concat", shapes=concat_shape)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    if torch.is_grad_enabled() and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        # Backward hands out views, which torch keeps as `.grad`. Two weights that meet in a sum, as a class token and
        # its position do, would share that memory, and each would then accumulate the other's gradients too.
        inputs = tuple(x * 1 if isinstance(x, torch.nn.Parameter) and x.requires_grad else x for x in inputs)
    try:
        return torch.cat(inputs, axis)
    except RuntimeError:
        # Models rely on onnxruntime ignoring the other sizes of an input that adds nothing, such as a first cache.
        return torch.cat([x for x in inputs if x.shape[axis] != 0] or inputs[:1], axis)


@op("Split", outputs=None, view=True, axes="split")
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int | None = None, wanted: tuple[bool, ...]
) -> Sequence[Tensor]:
    if not split:
        parts, length = num_outputs or len(wanted), x.shape[axis]
        size = (length + parts - 1) // parts
        return x.tensor_split([size * i for i in range(1, parts)], axis)
    return x.split_with_sizes(split, axis)


@op("Slice", view=True, axes="slice", shapes=slice_shape)
def slice_(data: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Tensor:
    index = [_WHOLE] * data.dim()
    for i, axis in enumerate(axes or range(len(starts))):
        start, end, step = starts[i], ends[i], steps[i] if steps else 1
        if step < 0:
            data = _backwards(data, axis, start, end)
            start, end, step = 0, data.shape[axis], -step
        if step > _FAR:
            step = data.shape[axis] + 1
        index[axis] = slice(max(start, -_FAR), max(end, -_FAR), step)
    return data[tuple(index)]


def _backwards(data: Tensor, axis: int, start: int, end: int) -> Tensor:
    length = data.shape[axis]
    first = min(max(start + length if start < 0 else start, 0), length - 1)
    last = min(max(end + length if end < 0 else end, -1), length - 1) + 1
    return flip(data.narrow(axis, last, max(first + 1 - last, 0)), axis)


@on_bits
def flip(x: Tensor, axis: int) -> Tensor:
    return unless_empty(torch.flip, x, (axis,))


@op("Tile", moves=("x",), grows=True, axes="tile", shapes=tile_shape)
@on_bits
def tile(x: Tensor, repeats: Ints) -> Tensor:
    if len(repeats) != x.dim():
        raise ValueError(f"{len(repeats)} repeats were given for {x.dim()} axes")
    if faults.EMPTY_TENSOR.present and x.is_mps and (x.numel() == 0 or 0 in repeats):
        return zeros_from([size * count for size, count in zip(x.shape, repeats)], x)
    return x.repeat(repeats)


@op("DepthToSpace", moves=("x",), axes="windows")
def depth_to_space(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@op("SpaceToDepth", moves=("x",), axes="windows")
def space_to_depth(x: Tensor, *, blocksize: int, mode: BlockOrder = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).reshape(batch, channels * blocksize**2, rows, columns)


@op("Trilu", moves=("x",), axes="matrices")
@on_bits
def trilu(x: Tensor, k: Int | None = None, *, upper: int = 1) -> Tensor:
    return unless_empty(torch.triu if upper else torch.tril, x, 0 if k is None else k)


@op("ReverseSequence", moves=("x",))
@on_bits
def reverse_sequence(x: Tensor, sequence_lens: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    steps = torch.arange(x.shape[time_axis], device=x.device).unsqueeze(batch_axis)
    lengths = sequence_lens.unsqueeze(time_axis)
    sources = steps + (steps < lengths) * (lengths - 1 - 2 * steps)
    return unless_empty(torch.gather, x, time_axis, sources[(..., *[None] * (x.dim() - 2))].expand_as(x))


@op("CenterCropPad")
def center_crop_pad(x: Tensor, shape: Ints, *, axes: list[int] | None = None) -> Tensor:
    for axis, size in zip(axes or range(x.dim()), shape, strict=True):
        excess = x.shape[axis] - size
        if excess >= 0:
            x = x.narrow(axis, excess // 2, size)
        else:
            before = -excess // 2
            x = torch.cat([filled_like(x, axis, before), x, filled_like(x, axis, -excess - before)], axis)
    return x


def filled_like(x: Tensor, axis: int, length: int, value: int = 0) -> Tensor:
    """A constant piece to join to `x` along `axis`."""
    shape = list(x.shape)
    shape[axis] = length
    return x.new_full(shape, value)
