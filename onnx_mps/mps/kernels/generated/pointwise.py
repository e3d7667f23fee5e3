"""A chain of elementwise operators in one launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from onnx_mps.mps.kernels.generated.chain import Chain, Types
from onnx_mps.mps.kernels.generated.checking import Launch, as_strided_on, check_chain, checked_shader, random_operands
from onnx_mps.mps.kernels.generated.layout import broadcast_shape, describe_layout
from onnx_mps.mps.kernels.generated.plans import (
    GROUP,
    are_plain,
    batched_threads,
    plans_for,
    remember,
    signature,
    slot_dtypes,
)
from onnx_mps.mps.kernels.generated.source import generate

_PROBE_SHAPES = ((3, 5, 37), (5, 1), (3, 1, 37), (37,))


class _Plan(NamedTuple):
    launch: Launch
    shape: tuple[int, ...]
    dtype: torch.dtype
    layout: list[int]
    threads: int
    model: int | None  # an operand that is laid out like the result, from which that is allocated faster


def fuse_pointwise(chain: Chain) -> Callable[..., Tensor]:
    """A function of the chain's operands: one launch on mps, and the twin elsewhere."""
    plans, numbers, twin = plans_for("pointwise", chain), chain.numbers, chain.twin
    is_worthwhile = len(chain.steps) > 1

    def pointwise(*operands: Tensor, types: Types = None) -> Tensor:
        if is_worthwhile and operands[0].is_mps and (key := signature(operands, types)):
            plan = plans.get(key)
            if plan is None:
                plan = remember(plans, key, _prepare(chain, operands, types) or False)
            if plan:
                return _run(plan, numbers, operands)
        return twin(*operands, types=types)

    return pointwise


def _run(plan: _Plan, numbers: list[float], operands: Sequence[Tensor]) -> Tensor:
    launch, shape, dtype, layout, threads, model = plan
    result = operands[0].new_empty(shape, dtype=dtype) if model is None else torch.empty_like(operands[model])
    launch(result, layout, numbers, *operands, threads=threads, group_size=GROUP)
    return result


def _prepare(chain: Chain, operands: Sequence[Tensor], types: Types) -> _Plan | None:
    if not are_plain(operands) or not (dtypes := slot_dtypes(chain, operands, types)):
        return None

    def probe(launch: Launch) -> None:
        for positive in (False, True):
            samples = random_operands(operands, _PROBE_SHAPES, positive=positive)
            placed = [as_strided_on(operands[0].device, x) for x in samples]
            plan = _plan(launch, placed, dtypes[-1])
            assert plan
            check_chain(_run(plan, chain.numbers, placed), chain, samples, types)

    launch = checked_shader(generate("pointwise", chain, dtypes), "strided_pointwise", dtypes[-1], probe)
    return _plan(launch, operands, dtypes[-1]) if launch else None


def _plan(launch: Launch, operands: Sequence[Tensor], dtype: torch.dtype) -> _Plan | None:
    shape = broadcast_shape([x.shape for x in operands])
    if shape is None or (layout := describe_layout(shape, operands)) is None:
        return None
    models = (i for i, x in enumerate(operands) if x.shape == shape and x.dtype == dtype and x.is_contiguous())
    return _Plan(launch, shape, dtype, layout, batched_threads(shape, layout[0]), next(models, None))
