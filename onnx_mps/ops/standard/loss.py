"""The two classification losses."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.registry import op
from onnx_mps.ops.standard.activations import log_softmax

Reduction = Literal["none", "sum", "mean"]


@op("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    if target.shape != (input.shape[0], *input.shape[2:]):
        raise ValueError("the target must have the input's shape without its class axis")
    ignored = torch.zeros_like(target, dtype=torch.bool) if ignore_index is None else target == ignore_index
    classes = target.long().masked_fill(ignored, 0)
    losses = -widen(input.gather(1, classes.unsqueeze(1)).squeeze(1)).masked_fill(ignored, 0)
    weights = (torch.ones_like(losses) if weight is None else widen(weight)[classes]).masked_fill(ignored, 0)
    losses = losses * weights
    if reduction != "none":
        losses = losses.sum() if reduction == "sum" else losses.sum() / weights.sum()
    return losses.to(input.dtype)


@op("SoftmaxCrossEntropyLoss", since=12, outputs=2)
def softmax_cross_entropy_loss(
    scores: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: Reduction = "mean",
) -> tuple[Tensor, Tensor]:
    log_prob = log_softmax(widen(scores), axis=1)
    loss = negative_log_likelihood_loss(log_prob, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.to(scores.dtype), log_prob.to(scores.dtype)
