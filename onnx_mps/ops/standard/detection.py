"""The operators of object detectors: box suppression and region pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from onnx_mps.mps.kernels import MetalKernel
from onnx_mps.mps.kernels.nms import nms
from onnx_mps.mps.kernels.roi_align import roi_align
from onnx_mps.mps.kernels.roi_pool import roi_pool
from onnx_mps.ops.registry import Float, Int, op


def _traceable(kernel: MetalKernel) -> Callable[..., Tensor]:
    """The kernel, or under a tracer its registered operator.

    These twins loop as the data asks, so a trace has to record the whole operator, on every device.
    """
    return getattr(torch.ops.onnx_mps, kernel.name) if torch.compiler.is_compiling() else kernel


@op("NonMaxSuppression", since=10, shader="nms", waits="the number of kept boxes depends on the data")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_output_boxes_per_class: Int = 0,
    iou_threshold: Float = 0.0,
    score_threshold: Float | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not fit scores of shape {list(scores.shape)}")
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"iou_threshold must be between 0 and 1, but is {iou_threshold}")
    if max_output_boxes_per_class <= 0 or scores.numel() == 0:
        return boxes.new_empty(0, 3, dtype=torch.int64)
    ranked = scores.detach().float().sort(descending=True, stable=True)
    limit = min(max_output_boxes_per_class, scores.shape[2])
    settings = limit, bool(center_point_box), float(iou_threshold), score_threshold
    selected = _traceable(nms)(boxes.detach().float(), *ranked, *settings)
    batch, category, slot = (selected >= 0).nonzero().unbind(1)
    return torch.stack([batch, category, selected[batch, category, slot]], 1)


def _check_regions(x: Tensor, rois: Tensor, columns: int) -> None:
    if x.ndim != 4 or rois.ndim != 2 or rois.shape[1] != columns:
        shapes = f"{list(x.shape)} and {list(rois.shape)}"
        raise ValueError(f"X must have 4 axes and rois the shape [regions, {columns}], but their shapes are {shapes}")


@op("RoiAlign", since=10, shader="roi_align")
def align_regions(
    x: Tensor,
    rois: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] | None = None,
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int = 16,
) -> Tensor:
    _check_regions(x, rois, 4)
    if batch_indices.shape != rois.shape[:1]:
        raise ValueError(f"{rois.shape[0]} regions have batch_indices of shape {list(batch_indices.shape)}")
    if x.numel() == 0:
        return x.new_zeros(rois.shape[0], x.shape[1], output_height, output_width)
    half_pixel = opset >= 16 and coordinate_transformation_mode != "output_half_pixel"
    settings = output_height, output_width, sampling_ratio, float(spatial_scale), half_pixel, mode == "max"
    return _traceable(roi_align)(x, rois, batch_indices.long(), *settings)


@op("MaxRoiPool", shader="roi_pool")
def max_roi_pool(x: Tensor, rois: Tensor, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Tensor:
    _check_regions(x, rois, 5)
    if x.numel() == 0:
        return x.new_zeros(rois.shape[0], x.shape[1], *pooled_shape)
    return _traceable(roi_pool)(x, rois, *pooled_shape, float(spatial_scale))
