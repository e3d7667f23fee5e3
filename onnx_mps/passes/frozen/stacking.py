"""Several stored weights as one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch

from onnx_mps.ir import Data


def stacked(parts: Sequence[Data]) -> Data:
    """Joined along the first axis. Each binding says which rows are its tensor's."""
    bounds = [0, *accumulate(part.shape[0] for part in parts)]
    return replace(
        parts[0],
        shape=(bounds[-1], *parts[0].shape[1:]),
        read=lambda: torch.cat([part.read() for part in parts]),
        name="",
        bindings=tuple(
            binding._replace(rows=rows) for part, rows in zip(parts, pairwise(bounds)) for binding in part.bindings
        ),
        read_transposed=None,
        known_array=None,
        overwrites={site: array for part in parts for site, array in part.overwrites.items()},
    )
