"""MaxRoiPool. A shader cannot raise, so it gives NaN for a region whose batch index is out of range."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, divided, normals, pixel_rows, widened
from onnx_mps.mps.kernels.library import Library


def _windows(start: Tensor, end: Tensor, bins: int, length: int) -> tuple[Tensor, Tensor]:
    """Along one axis, each bin's indices as `[regions, bins, longest]`, its last repeated, and whether it is empty."""
    edges = torch.arange(bins + 1, device=start.device) * divided((end - start + 1).clamp(min=1), bins)[:, None]
    first, stop = (
        (edge + start[:, None]).clamp(0, length).long() for edge in (edges[:, :-1].floor(), edges[:, 1:].ceil())
    )
    steps = torch.arange(max(int((stop - first).max()), 1), device=start.device)
    return (first[:, :, None] + steps).minimum(stop[:, :, None] - 1).clamp(min=0), stop <= first


def _twin(x: Tensor, rois: Tensor, bins_high: int, bins_wide: int, scale: float) -> Tensor:
    if rois.shape[0] == 0:
        return x.flatten()[:0].reshape(0, x.shape[1], bins_high, bins_wide)
    height, width = x.shape[2:]
    scaled = widened(rois.detach())[:, 1:] * scale
    # Halves round away from zero.
    left, top, right, bottom = (scaled.trunc() + (2 * scaled.frac()).trunc()).unbind(1)
    rows, no_rows = _windows(top, bottom, bins_high, height)
    columns, no_columns = _windows(left, right, bins_wide, width)
    row_starts = (rois[:, 0, None, None].long() * height + rows) * width
    pixels = pixel_rows(x)
    y = None
    for row_start in row_starts.unbind(2):
        largest = F.embedding(row_start[:, :, None, None] + columns[:, None], pixels).max(3).values
        y = largest if y is None else y.maximum(largest)
    assert y is not None
    return y.masked_fill((no_rows[:, :, None] | no_columns[:, None])[..., None], 0).permute(0, 3, 1, 2).contiguous()


def _launch(library: Library, x: Tensor, rois: Tensor, bins_high: int, bins_wide: int, scale: float) -> Tensor:
    y = x.new_empty(rois.shape[0], x.shape[1], bins_high, bins_wide)
    threads = (rois.shape[0] * bins_high * bins_wide, x.shape[1])
    library.roi_pool(y, x, rois.float(), [*x.shape, bins_high, bins_wide], scale, threads=threads, group_size=(128, 1))
    return y


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    rois = torch.tensor([[1, 1, 2, 13, 9], [0, -9, -3, 30, 20], [1, 5, 4, 5, 2]], dtype=dtype)
    yield *normals(dtype, generator, (2, 3, 6, 7)), rois, 2, 4, 0.5


roi_pool = built_in_kernel("roi_pool", _launch, _twin, _probe)
