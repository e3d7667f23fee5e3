"""Distances between two sets of points, which skl2onnx writes for nearest neighbours and Gaussian processes."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from onnx_mps.ops.helpers.shapes import always
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import contrib_op

# The most differences that are held at once.
_MOST_ELEMENTS = 1 << 24


@contrib_op("CDist", ranks=always(2), axes="rows", shapes=lambda node, a, b: [(a[0], b[0])])
def distances(a: Tensor, b: Tensor, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean") -> Tensor:
    """The distance of every pair of points, computed from their differences.

    A matrix product would lose the distances of near points to cancellation.
    """
    if a.shape[1:] != b.shape[1:]:
        raise ValueError(f"points of shapes {list(a.shape)} and {list(b.shape)} cannot be compared")
    parts = widen(a).split(max(_MOST_ELEMENTS // max(b.numel(), 1), 1))
    squares = torch.cat([(part[:, None] - b).square().sum(2) for part in parts])
    return (squares if metric == "sqeuclidean" else squares.sqrt()).to(a.dtype)
