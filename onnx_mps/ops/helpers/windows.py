"""The geometry of a window that slides over spatial axes, shared by convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

AutoPad = Literal["NOTSET", "SAME_UPPER", "SAME_LOWER", "VALID", ""]
# One value per spatial axis; None or empty stands for the default.
PerAxis = Sequence[int] | None

_SAME = ("SAME_UPPER", "SAME_LOWER")


def extents(kernel: Sequence[int], dilations: PerAxis) -> list[int]:
    """How far the dilated window reaches along each axis."""
    return [(k - 1) * d + 1 for k, d in zip(kernel, dilations or [1] * len(kernel), strict=True)]


def conv_pads(
    sizes: Sequence[int], kernel: Sequence[int], strides: PerAxis, dilations: PerAxis, auto_pad: str, pads: PerAxis
) -> tuple[list[int], list[int]]:
    """The padding before and after each spatial axis of the input."""
    if auto_pad not in _SAME:
        return _explicit(len(kernel), auto_pad, pads)
    axes = zip(sizes, extents(kernel, dilations), strides or [1] * len(kernel), strict=True)
    # The last window starts (n - 1) % s elements before the last element.
    totals = [extent - 1 if s == 1 else max(extent - 1 - (n - 1) % s, 0) for n, extent, s in axes]
    return _halve(totals, auto_pad)


def transposed_conv_pads(
    sizes: Sequence[int],
    kernel: Sequence[int],
    strides: PerAxis,
    dilations: PerAxis,
    auto_pad: str,
    pads: PerAxis,
    output_padding: PerAxis,
    output_shape: PerAxis,
) -> tuple[list[int], list[int]]:
    """What to crop from the unpadded transposed convolution, `output_padding` included. Negative amounts extend it."""
    rank = len(kernel)
    if not output_shape and auto_pad not in _SAME:
        return _explicit(rank, auto_pad, pads)
    strides = strides or [1] * rank
    axes = zip(extents(kernel, dilations), strides, output_padding or [0] * rank, strict=True)
    totals = [extent - s + extra for extent, s, extra in axes]
    if output_shape:
        # Some exporters list the batch and channel axes too.
        totals = [total + n * s - target for total, n, s, target in zip(totals, sizes, strides, output_shape[-rank:])]
    begins, _ = _halve([max(total, 0) for total in totals], auto_pad)
    return begins, [total - begin for total, begin in zip(totals, begins)]


def symmetric(begins: Sequence[int], ends: Sequence[int]) -> bool:
    """Whether both ends are padded alike. Symbolic amounts count as different, so tracing does not specialise."""
    return all(isinstance(begin, int) and begin == end for begin, end in zip(begins, ends))


def _explicit(rank: int, auto_pad: str, pads: PerAxis) -> tuple[list[int], list[int]]:
    if not pads or auto_pad == "VALID":
        return [0] * rank, [0] * rank
    if len(pads) != 2 * rank:
        raise ValueError(f"pads has {len(pads)} entries for {rank} spatial axes")
    return list(pads[:rank]), list(pads[rank:])


def _halve(totals: Sequence[int], auto_pad: str) -> tuple[list[int], list[int]]:
    less, more = [total // 2 for total in totals], [(total + 1) // 2 for total in totals]
    return (less, more) if auto_pad == "SAME_UPPER" else (more, less)
