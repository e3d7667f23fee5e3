"""Where the samples of a batch lie in a tensor."""

from __future__ import annotations

from typing import NamedTuple

from onnx_mps.ir import Value
from onnx_mps.ir.facts import Shape
from onnx_mps.ir.sizes import Size


class BatchLayout(NamedTuple):
    """Where a tensor holds the batch: along `axis`, which counts through `outer` things, the samples, and the rest.

    Images `[batch, C, H, W]` have axis 0, and so have heads `[batch * heads, T, D]`. Rows `[T * batch, C]` have axis 0
    and `outer` T. With no axis, the file has dropped it, and the opened tensor has one more in front: `STACKED`.
    """

    axis: int | None
    outer: Size = 1

    def at(self, axis: int) -> BatchLayout:
        return BatchLayout(axis, self.outer)


STACKED = BatchLayout(None)
LEADING = BatchLayout(0)


class LaidOutValue(NamedTuple):
    """A value, its shape in the file, and its layout. One that is the same for all samples has none.

    The ints of the shape hold for every call that the model takes.
    """

    value: Value
    shape: Shape
    layout: BatchLayout | None


class LostError(Exception):
    """The batch cannot be followed through a node. The message says why, as a clause about that node."""


class AcrossSamplesError(LostError):
    """The node shows that the model relates its samples to each other, so running them in turn would be wrong too."""


MIXES = "works across the samples"
UNKNOWN_SIZES = "has sizes that are not known before it runs"
