"""RoiAlign. A shader cannot raise, so it gives NaN for a region whose batch index is out of range."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, divided, normals, pixel_rows, widened
from onnx_mps.mps.kernels.library import Library

# As in the shader: the channels that one thread serves.
_CHANNELS = 8
# The most elements that the twin gathers at a time.
_GATHERED = 2**26


def _taps(start: Tensor, bin_size: Tensor, bins: int, count: int, length: int) -> tuple[Tensor, Tensor]:
    """Along one axis, the indices and weights of each bin's taps: `[regions, bins, 2 * count]`."""
    start, bin_size = start[:, None, None], bin_size[:, None, None]
    bin_index, sample = (torch.arange(n, device=start.device, dtype=start.dtype) for n in (bins, count))
    position = start + bin_index[:, None] * bin_size + divided((sample + 0.5) * bin_size, count)
    outside = ~((position >= -1) & (position <= length))
    position = position.masked_fill(outside, 0).clamp(0, length - 1)
    low = position.long()
    fraction = position - low
    weights = torch.cat([(1 - fraction).masked_fill(outside, 0), fraction], 2)
    return torch.cat([low, (low + 1).clamp(max=length - 1)], 2), weights


def _pool(
    pixels: Tensor,
    first_pixel: Tensor,
    width: int,
    rows: tuple[Tensor, Tensor],
    columns: tuple[Tensor, Tensor],
    maximum: bool,
) -> Tensor:
    """Pool each bin from the taps along both axes, as `[regions * bins, channels]`."""
    row_index = first_pixel[:, None, None] + rows[0] * width
    index = (row_index[:, :, None, :, None] + columns[0][:, None, :, None, :]).flatten(3).flatten(0, 2)
    weights = (rows[1][:, :, None, :, None] * columns[1][:, None, :, None, :]).reshape(index.shape)
    if not maximum:
        return F.embedding_bag(index, pixels, mode="sum", per_sample_weights=weights * (4 / index.shape[1]))
    # ONNX's test data and onnxruntime take the largest weighted corner, not the largest interpolated sample.
    step = max(_GATHERED // (index.shape[1] * pixels.shape[1]), 1)
    pieces = zip(index.split(step), weights.split(step))
    return torch.cat([(F.embedding(some, pixels) * factors[:, :, None]).amax(1) for some, factors in pieces])


def _twin(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    bins_high: int,
    bins_wide: int,
    ratio: int,
    scale: float,
    half_pixel: bool,
    maximum: bool,
) -> Tensor:
    if rois.shape[0] == 0:
        return x.flatten()[:0].reshape(0, x.shape[1], bins_high, bins_wide)
    _, channels, height, width = x.shape
    pixels = pixel_rows(widened(x))
    starts, ends = (rois.to(pixels.dtype) * scale - 0.5 * half_pixel).chunk(2, 1)
    extents = ends - starts if half_pixel else (ends - starts).clamp(min=1)
    bin_sizes = torch.stack([divided(extents[:, 0], bins_wide), divided(extents[:, 1], bins_high)], 1)

    def pool(regions: Tensor | slice, across: int, down: int) -> Tensor:
        start, bin_size = starts[regions], bin_sizes[regions]
        if across == 0 or down == 0:
            return pixels.new_zeros(start.shape[0], bins_high, bins_wide, channels)
        rows = _taps(start[:, 1], bin_size[:, 1], bins_high, down, height)
        columns = _taps(start[:, 0], bin_size[:, 0], bins_wide, across, width)
        pooled = _pool(pixels, batch_indices[regions] * (height * width), width, rows, columns, maximum)
        return pooled.reshape(-1, bins_high, bins_wide, channels)

    if ratio > 0:
        y = pool(slice(None), ratio, ratio)
    else:
        # Regions with the same numbers of samples go together.
        counts = bin_sizes.detach().nan_to_num(0, 0, 0).ceil().clamp(min=0).long()
        keys, order = ((counts[:, 0] << 32) + counts[:, 1]).sort()
        grids, members = (part.tolist() for part in keys.unique_consecutive(return_counts=True))
        y = torch.cat([pool(regions, *divmod(grid, 2**32)) for regions, grid in zip(order.split(members), grids)])
        y = y.index_select(0, order.argsort())
    return y.permute(0, 3, 1, 2).contiguous().to(x.dtype)


def _launch(
    library: Library, x: Tensor, rois: Tensor, batch_indices: Tensor, bins_high: int, bins_wide: int, *settings: Any
) -> Tensor:
    y = x.new_empty(rois.shape[0], x.shape[1], bins_high, bins_wide)
    threads = (rois.shape[0] * bins_high * bins_wide, (x.shape[1] + _CHANNELS - 1) // _CHANNELS)
    sizes = [*x.shape, bins_high, bins_wide]
    library.roi_align(y, x, rois.float(), batch_indices, sizes, *settings, threads=threads, group_size=(128, 1))
    return y


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    rois = torch.tensor([[1.3, 2.1, 12.4, 9.2], [-30.2, -3.3, 41.1, 20.6], [5.1, 4.2, 5.3, 3.9]], dtype=dtype)
    for ratio, half_pixel, maximum in ((2, False, False), (0, True, False), (0, False, True), (3, True, True)):
        (x,) = normals(dtype, generator, (2, _CHANNELS + 1, 6, 7))
        yield x, rois, torch.tensor([1, 0, 1]), 2, 3, ratio, 0.5, half_pixel, maximum


roi_align = built_in_kernel("roi_align", _launch, _twin, _probe)
