"""A BatchNorm in eval mode is elementwise, so it becomes the first step of the chain that follows it."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor, nn

from onnx_mps.lowering.fusable import BATCH_NORMS
from onnx_mps.mps.kernels.generated.chain import Chain, Slot, Step
from onnx_mps.mps.kernels.generated.pointwise import fuse_pointwise
from onnx_mps.mps.kernels.watching import is_plain_inference
from onnx_mps.nn.layers.dispatch import call_layer, is_watched
from onnx_mps.ops.standard.normalization import normalize_with

# The operands that it adds to a chain.
BATCH_NORM_OPERANDS = 4


def fuse_batch_norm(chain: Chain) -> Callable[..., Tensor]:
    """A function of a BatchNorm, its input, and the chain's operands after the first."""
    plain = fuse_pointwise(chain)

    @lru_cache(maxsize=8)
    def normalizing(eps: float) -> Callable[..., Tensor]:
        return fuse_pointwise(chain.after(_normalization(eps)))

    def batch_norm_and_chain(layer: Any, x: Tensor, *operands: Tensor, types: Any = None) -> Tensor:
        is_ours = is_plain_inference(x) and type(layer) in BATCH_NORMS and not (layer.training or is_watched(layer))
        if is_ours and (vectors := _per_channel(layer, x)):
            return normalizing(float(layer.eps))(x, *operands, *vectors, types=types)
        return plain(call_layer(layer, x), *operands, types=types)

    return batch_norm_and_chain


def _per_channel(layer: nn.Module, x: Tensor) -> list[Tensor] | None:
    """The weights and statistics, shaped to broadcast. None for anything unusual, which is left to the layer."""
    statistics, weights = layer._buffers.get, layer._parameters.get
    vectors: list[Any] = [weights("weight"), weights("bias"), statistics("running_mean"), statistics("running_var")]
    channels = x.shape[1:2]
    if not channels or not all(type(each) in (Tensor, nn.Parameter) and each.shape == channels for each in vectors):
        return None
    shape = (*channels, *[1] * (x.dim() - 2))
    return [each.view(shape) for each in vectors] if vectors[1].dtype is x.dtype else None


def _normalization(eps: float) -> Chain:
    slots = [Slot(index) for index in range(1 + BATCH_NORM_OPERANDS)]
    variables: dict[str, Slot | float] = dict(zip(("x", "weight", "bias", "mean", "variance"), slots))
    expression = "(x - mean) * (weight * rsqrt(variance + eps)) + bias"
    return Chain(len(slots), [Step(normalize_with, (*slots, eps), {}, expression, variables | {"eps": eps})])
