"""GridSample and AffineGrid."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import Ints, op

# Opset 16 spells the modes as torch does; opset 20 renamed them.
_TORCH_MODES = {"linear": "bilinear", "cubic": "bicubic"}
_CUBIC_SLOPE = -0.75


@op("GridSample", since=16, axes="resampled", operands=("x", "grid"))
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    rank, kind, aligned = x.dim() - 2, _TORCH_MODES.get(mode, mode), bool(align_corners)
    if grid.dim() != x.dim() or grid.shape[-1] != rank or grid.shape[0] != x.shape[0]:
        raise ValueError(f"the grid must have the input's rank and batch size, and {rank} coordinates per point")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if x.numel() == 0 or grid.numel() == 0:
        return zeros_from(shape, x, grid)

    # Half precision cannot tell the pixels of a large image apart.
    grid = widen(grid)
    if x.is_floating_point() or x.is_complex():
        values = x.to(torch.promote_types(x.dtype, grid.dtype))
        grid = grid.to(torch.promote_types(x.real.dtype, grid.dtype))
    else:
        values = x.long() if kind == "nearest" else x.to(grid.dtype)
    # torch reflects before it rounds, which settles ties the other way when the mirror lies between pixels.
    ties_differ = kind == "nearest" and padding_mode == "reflection" and not aligned
    if values.is_floating_point() and not ties_differ and (rank == 2 or (rank == 3 and kind != "bicubic")):
        return F.grid_sample(values, grid, kind, padding_mode, aligned).to(x.dtype)
    return _sample(values, grid, kind, padding_mode, aligned).reshape(shape).to(x.dtype)


def _sample(x: Tensor, grid: Tensor, kind: str, padding_mode: str, aligned: bool) -> Tensor:
    """GridSample over any number of axes, with one gather for each combination of the neighbours along them."""
    sizes = x.shape[2:]
    # The grid lists the innermost axis first.
    coordinates = grid.flatten(1, -2)[:, None].unbind(-1)[::-1]
    per_axis = []
    for axis, (size, coordinate) in enumerate(zip(sizes, coordinates)):
        position = (coordinate + 1) / 2 * (size - 1) if aligned else ((coordinate + 1) * size - 1) / 2
        step = math.prod(sizes[axis + 1 :])
        neighbours = []
        for pixel, weight in _neighbours(position, kind):
            index = _inside(pixel, size, padding_mode, aligned)
            neighbours.append((index * step, weight, pixel != index))
        per_axis.append(neighbours)

    pixels, terms = x.flatten(2), []
    for corner in itertools.product(*per_axis):
        offsets, weights, outside = zip(*corner)
        term = pixels.gather(2, sum(offsets[1:], offsets[0]).expand(-1, x.shape[1], -1))
        if padding_mode == "zeros":
            term = term.masked_fill(torch.stack(outside).any(0), 0)
        terms.append(term if kind == "nearest" else term * math.prod(weights[1:], start=weights[0]))
    return sum(terms[1:], terms[0])


def _neighbours(position: Tensor, kind: str) -> list[tuple[Tensor, Tensor | None]]:
    """The pixels that contribute along one axis, as whole floats, and their weights."""
    if kind == "nearest":
        return [(position.round(), None)]
    left = position.floor()
    t = position - left
    if kind == "bilinear":
        return [(left, 1 - t), (left + 1, t)]
    a = _CUBIC_SLOPE
    near = [((a + 2) * d - (a + 3)) * d * d + 1 for d in (t, 1 - t)]
    far = [a * (d - 1) * (d - 2) ** 2 for d in (1 + t, 2 - t)]
    return [(left - 1, far[0]), (left, near[0]), (left + 1, near[1]), (left + 2, far[1])]


def _inside(pixel: Tensor, size: int, padding_mode: str, aligned: bool) -> Tensor:
    """The index that stands in for a pixel. It is in range even where the grid is not finite."""
    if padding_mode == "reflection" and size > 1:
        period = 2 * (size - 1) if aligned else 2 * size
        pixel = pixel % period
        pixel = torch.minimum(pixel, (period if aligned else period - 1) - pixel)
    return pixel.clamp(0, size - 1).long().clamp(0, size - 1)


@op("AffineGrid", since=20, axes="affine_grid")
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    """AffineGrid, written as a sum.

    The gradient of torch's own has a long batched product, which some Macs get wrong.
    """
    sizes = size[2:]
    rank = len(sizes)
    if theta.shape[1:] != (rank, rank + 1):
        raise ValueError(f"theta must have shape [N, {rank}, {rank + 1}] for {rank} spatial axes")
    columns = widen(theta).reshape(theta.shape[0], *[1] * rank, rank, rank + 1).unbind(-1)
    grid = columns[rank]
    for axis, n in enumerate(sizes):
        steps = torch.arange(n, device=theta.device, dtype=grid.dtype)
        centres = (2 * steps - (n - 1)) / (max(n - 1, 1) if align_corners else n)
        grid = grid + centres.reshape(n, *[1] * (rank - axis)) * columns[rank - 1 - axis]
    return grid.to(theta.dtype)
