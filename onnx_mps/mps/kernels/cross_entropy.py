"""Cross-entropy and its gradient in one launch, without a copy of the logits in float32."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel, normals, widened
from onnx_mps.mps.kernels.library import Library

_LANES = 256


def _twin(logits: Tensor, labels: Tensor, in_place: bool = False) -> tuple[Tensor, Tensor]:
    """The loss of each row of a matrix, and its gradient. A row whose label is negative gives zeros.

    With `in_place` the shader writes the gradient over the logits.
    """
    logarithms, ignored, chosen = widened(logits).log_softmax(1), labels[:, None] < 0, labels.clamp_min(0)[:, None]
    gradients = logarithms.exp().scatter_add(1, chosen, logarithms.new_full(chosen.shape, -1))
    return -logarithms.gather(1, chosen).masked_fill(ignored, 0)[:, 0], gradients.masked_fill(ignored, 0).to(
        logits.dtype
    )


def _launch(library: Library, logits: Tensor, labels: Tensor, in_place: bool = False) -> tuple[Tensor, Tensor]:
    rows, classes = logits.shape
    losses, gradients = logits.new_empty(rows, dtype=torch.float32), logits if in_place else logits.clone()
    library.cross_entropy(losses, gradients, labels, classes, threads=rows * _LANES, group_size=_LANES)
    return losses, gradients


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    for classes in (5, 2500):
        yield *normals(dtype, generator, (4, classes)), torch.tensor([1, -100, classes - 1, 0])


cross_entropy = built_in_kernel("cross_entropy", _launch, _twin, _probe)
