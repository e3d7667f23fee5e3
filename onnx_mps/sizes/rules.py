"""Which sizes a model takes. `open_batch` finds this out at load, and each call is checked against it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

# How the samples' results are put together: along an axis, in a new first axis, or not at all, as they are the same.
Join = int | Literal["stack", "same"]


class BakedSize(NamedTuple):
    """An axis of input number `input` that must have the exported `size`, because `node` has a constant tied to it.

    obstacle: if the axis looks like a batch, why it could not be opened.
    period: if not 0, the axis also takes the sizes that differ from `size` by a multiple of this.
    """

    input: int
    axis: int
    size: int
    node: str
    obstacle: str | None = None
    period: int = 0


@dataclass(frozen=True)
class Batch:
    """The batch of a file that was exported for `size` samples.

    axes: for each input that has one, by number, its batch axis.
    joins: for each output, how its samples are joined.
    obstacle: why the model runs sample by sample, or None if the graph takes a whole batch.
    apart: if the obstacle only stands when certain inputs differ between the samples, those inputs.
    must_agree: whether the graph takes its inputs to hold the same number of samples.
    is_paired: whether the inputs hold two batches of any sizes, and results may have an axis for each.
    """

    size: int
    axes: dict[int, int]
    joins: tuple[Join, ...]
    obstacle: str | None = None
    apart: tuple[int, ...] | None = None
    must_agree: bool = True
    is_paired: bool = False


@dataclass(frozen=True)
class SizeRules:
    """The sizes that a model takes: any but those in `baked`. Without `batch`, the graph runs as the file has it."""

    baked: tuple[BakedSize, ...] = ()
    batch: Batch | None = None
