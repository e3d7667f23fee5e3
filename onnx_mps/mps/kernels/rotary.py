"""Rotary embedding by position in one launch, for graphs that rotate ahead of their attention node."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, normals
from onnx_mps.mps.kernels.library import Library


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: int = 0, width: int = 0) -> Tensor:
    """Turn pairs among the first `width` (0: all) elements of the last axis; `cos` and `sin` hold one value a pair."""
    width = width or x.shape[-1]
    half = width // 2
    if cos.shape[-1] != half or sin.shape[-1] != half:
        raise ValueError(
            f"rotating {width} elements takes {half} cosines and sines, not {cos.shape[-1]} and {sin.shape[-1]}"
        )
    first, second = (x[..., 0:width:2], x[..., 1:width:2]) if interleaved else (x[..., :half], x[..., half:width])
    parts = [torch.addcmul(first * cos, second, sin, value=-1), torch.addcmul(second * cos, first, sin)]
    if interleaved:
        parts = [torch.stack(parts, -1).flatten(-2)]
    if width < x.shape[-1]:
        parts.append(x[..., width:])
    return (torch.cat(parts, -1) if len(parts) > 1 else parts[0]).to(x.dtype)


def _twin(
    x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, pairs: int, interleaved: bool, heads_first: bool
) -> Tensor:
    """Rotate `x`, which is [batch, tokens, heads, size] or has its heads first.

    `positions` is int64, [batch or 1, tokens].
    """
    turn = [F.embedding(positions, table)[..., :pairs].float().unsqueeze(2 - heads_first) for table in (cos, sin)]
    return rotate(x.float(), turn[0], turn[1], interleaved, 2 * pairs).to(x.dtype)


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


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for shape, entries, pairs, flag in ((2, 3, 5, 8), 2, 4, False), ((2, 5, 3, 10), 1, 3, True):
        positions = torch.randint(7, (entries, 3), generator=generator)
        yield *normals(dtype, generator, shape, (7, 4), (7, 4)), positions, pairs, flag, flag


rotary = built_in_kernel("rotary", _launch, _twin, _probe)
