"""Greedy non-maximum suppression of all batches and classes together."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.library import Library

# As in the shader.
_GROUP_SIZE = 256
# The twin takes as many candidates at a time as keep its tables near this many pairs.
_PAIRS = 2**22


def _corners(boxes: Tensor, centered: bool) -> Tensor:
    first, second = boxes.chunk(2, -1)
    if centered:
        return torch.cat([first - second / 2, first + second / 2], -1)
    return torch.cat([first.minimum(second), first.maximum(second)], -1)


def _overlaps(a: Tensor, b: Tensor, threshold: float) -> Tensor:
    """Which boxes overlap too much, as `[groups, m, n]`, from the corners of `[groups, m]` and `[groups, n]` boxes."""
    ours, theirs = a[:, :, None].unbind(-1), b[:, None].unbind(-1)
    width, height = ((ours[i + 2].minimum(theirs[i + 2]) - ours[i].maximum(theirs[i])).clamp(min=0) for i in (0, 1))
    our_area, their_area = ((box[2] - box[0]) * (box[3] - box[1]) for box in (ours, theirs))
    common = width * height
    return common / (our_area + their_area - common) > threshold


def _settle(alive: Tensor, suppresses: Tensor) -> Tensor:
    """Find the boxes that stay.

    A box stays unless an earlier one that stays suppresses it. Each round makes at least one more box final.
    """
    chosen = alive
    while True:
        previous, chosen = chosen, alive & ~(suppresses & chosen[:, :, None]).any(1)
        if torch.equal(previous, chosen):
            return chosen


def _twin(
    boxes: Tensor,
    sorted_scores: Tensor,
    order: Tensor,
    limit: int,
    centered: bool,
    iou_threshold: float,
    score_threshold: float | None,
) -> Tensor:
    """`[batches, classes, limit]` indices of the kept boxes, best first, then -1. The scores come sorted by `order`."""
    batches, classes, count = order.shape
    groups = batches * classes
    scores, order = sorted_scores.reshape(groups, count), order.reshape(groups, count)
    eligible = torch.ones_like(order, dtype=torch.bool) if score_threshold is None else scores > score_threshold
    # NaN sorts first and passes no threshold.
    needed = int((eligible | scores.isnan()).sum(1).max())
    corners = _corners(boxes, centered)

    def boxes_at(indices: Tensor) -> Tensor:
        return corners.gather(1, indices.reshape(batches, -1, 1).expand(-1, -1, 4)).reshape(groups, -1, 4)

    # The extra last slot takes whatever is not kept.
    selected, kept = order.new_full((groups, limit + 1), -1), order.new_zeros(groups, 1)
    block, most = min(max(int((_PAIRS / groups) ** 0.5), 32), 1024), 0
    for first in range(0, needed, block):
        ranks = slice(first, min(first + block, needed))
        candidates, alive = boxes_at(order[:, ranks]), eligible[:, ranks]
        for earlier in selected[:, :most].split(block, 1) if most else ():
            hits = _overlaps(boxes_at(earlier.clamp(min=0)), candidates, iou_threshold) & (earlier >= 0)[:, :, None]
            alive = alive & ~hits.any(1)
        chosen = _settle(alive, _overlaps(candidates, candidates, iou_threshold).triu(1))
        totals = kept + chosen.cumsum(1)
        selected = selected.scatter(1, (totals - 1).masked_fill(~chosen, limit).clamp(max=limit), order[:, ranks])
        kept = totals[:, -1:].clamp(max=limit)
        fewest, most = torch.stack([kept.min(), kept.max()]).tolist()
        if fewest == limit:
            break
    return selected[:, :limit].reshape(batches, classes, limit)


def _launch(
    library: Library,
    boxes: Tensor,
    sorted_scores: Tensor,
    order: Tensor,
    limit: int,
    centered: bool,
    iou_threshold: float,
    score_threshold: float | None,
) -> Tensor:
    batches, classes, count = order.shape
    selected = order.new_empty(batches, classes, limit)
    settings = centered, iou_threshold, score_threshold is not None, score_threshold or 0.0
    threads = batches * classes * _GROUP_SIZE
    sizes = [classes, count, limit]
    library.nms(selected, boxes, sorted_scores, order, sizes, *settings, threads=threads, group_size=_GROUP_SIZE)
    return selected


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for shape, limit, centered, score_threshold in (((2, 2, 40), 9, False, 0.5), ((1, 1, 600), 500, True, None)):
        # Whole numbers, so that no overlap is near the threshold by rounding.
        boxes = torch.randint(1, 12, (shape[0], shape[2], 4), generator=generator).to(dtype)
        scores, order = torch.rand(shape, generator=generator).to(dtype).sort(descending=True)
        yield boxes, scores, order, limit, centered, 0.7071, score_threshold


nms = built_in_kernel("nms", _launch, _twin, _probe, dtypes=[torch.float32])
