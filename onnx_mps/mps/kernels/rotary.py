"""Rotary embedding by position in one launch, for graphs that rotate ahead of their attention node."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.kernel import Arguments, MetalKernel
from onnx_mps.mps.kernels.library import Library
from onnx_mps.mps.kernels.tensors import normals, with_non_finite


def rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Turn as many pairs of the last axis as there are cosines: neighbours, or one element from each half."""
    width, axis = 2 * cos.shape[-1], -1 if interleaved else -2
    first, second = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2), x[..., width:]], -1)


def _twin(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, pairs: int, interleaved: bool, heads_first: bool
) -> Tensor:
    """Rotate `x`, which is [batch, tokens, heads, size] or has its heads first.

    `positions` is int64, [batch or 1, tokens].
    """
    turn = [F.embedding(positions, table)[..., :pairs].float().unsqueeze(2 - heads_first) for table in (cos, sin)]
    return rotated(x.float(), turn[0], turn[1], interleaved).to(x.dtype)


def _launch(
    library: Library,
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    pairs: int,
    interleaved: bool,
    heads_first: bool,
) -> Tensor:
    (batch, outer, inner, size), (entries, tokens), out = x.shape, positions.shape, x.new_empty(x.shape)
    sizes = (outer, inner, size, pairs, int(interleaved), int(heads_first), tokens if entries > 1 else 0, *cos.shape)
    library.rotary(out, x, cos, sin, positions, sizes, threads=(size, inner, batch * outer))
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Iterator[Arguments]:
    for shape, entries, pairs, flag in ((2, 3, 5, 8), 2, 4, False), ((2, 5, 3, 10), 1, 3, True):
        positions = torch.randint(7, (entries, 3), generator=generator)
        yield *normals(dtype, generator, shape, (7, 4), (7, 4)), positions, pairs, flag, flag


rotary = MetalKernel(
    "rotary", source=Path(__file__).with_suffix(".metal"), launcher=_launch, twin=_twin, probe=with_non_finite(_probe)
)
