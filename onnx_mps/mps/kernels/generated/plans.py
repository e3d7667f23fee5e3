"""What a launch needs is worked out once for each combination of shapes, strides and dtypes, and then looked up."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onnx_mps.mps.kernels.generated.chain import Chain, Types
from onnx_mps.mps.kernels.generated.source import ELEMENT_TYPES
from onnx_mps.mps.kernels.watching import is_autocasting, is_watched

# Threads in a threadgroup: a size that every Apple GPU takes, however many registers a shader needs.
GROUP = 256
# The elements that a thread loads at once, as in chain.h.
BATCH = 4
_MOST_PLANS = 512
_PLANS: dict[Hashable, dict[Hashable, Any]] = {}


def plans_for(template: str, chain: Chain) -> dict[Hashable, Any]:
    """The plans by signature. Repeated layers share them, so that a new shape is worked out once, not once a layer."""
    return _PLANS.setdefault((template, chain.structure), {})


def remember(plans: dict[Hashable, Any], key: Hashable, plan: Any) -> Any:
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def batched_threads(shape: Sequence[int], row_length: int) -> int:
    """How many threads it takes if each has a batch of one row's elements."""
    return math.prod(shape) // row_length * -(-row_length // BATCH)


def signature(tensors: Sequence[Tensor], types: Types) -> tuple[Any, ...] | None:
    """All that a plan depends on. None if only the twin will do: for a gradient, under autocast, or for a tracer."""
    if is_watched(tensors) or is_autocasting():
        return None
    learning = torch.is_grad_enabled()
    key: list[Any] = [tuple(types.values()) if isinstance(types, dict) else types]
    for x in tensors:
        if learning and x.requires_grad:
            return None
        key += x.shape, x.stride(), x.dtype, x.is_mps, type(x)
    return tuple(key)


def are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether a shader can read them."""
    return all(type(x) in (Tensor, nn.Parameter) and x.is_mps and x.dtype in ELEMENT_TYPES for x in tensors)


def slot_dtypes(chain: Chain, operands: Sequence[Tensor], types: Types) -> tuple[torch.dtype, ...] | None:
    """None unless every step gives floats or booleans that Metal has."""
    dtypes = chain.dtypes(operands, types)
    fits = (
        each in ELEMENT_TYPES and (each.is_floating_point or each == torch.bool) for each in dtypes[len(operands) :]
    )
    return dtypes if all(fits) else None
