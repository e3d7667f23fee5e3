"""A chain of elementwise operators and the LayerNorm or RMSNorm that follows it, in one launch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onnx_mps.mps.kernels.generated.chain import Chain, Layer, Types
from onnx_mps.mps.kernels.generated.checking import Launch, as_strided_on, check_chain, checked_shader, random_operands
from onnx_mps.mps.kernels.generated.layout import broadcast_shape, describe_layout
from onnx_mps.mps.kernels.generated.plans import BATCH, GROUP, are_plain, plans_for, remember, signature, slot_dtypes
from onnx_mps.mps.kernels.generated.pointwise import fuse_pointwise
from onnx_mps.mps.kernels.generated.source import generate
from onnx_mps.mps.kernels.kernel import TOLERANCES

# A thread holds at most 16 elements of a row. It is given one batch where the threadgroup can still grow.
_LONGEST_ROW = 16 * GROUP
_SIMD_WIDTH = 32
_PROBE_EPSILON = 1e-3


class _Plan(NamedTuple):
    launch: Launch
    shape: tuple[int, ...]
    layout: list[int]
    settings: list[int]
    threads: int
    model: int | None  # an operand that is laid out like the result, from which that is allocated faster


def fuse_norm(chain: Chain, norm: Layer, keeps_result: bool) -> Callable[..., Any]:
    """A function of a norm layer and the chain's operands. With `keeps_result` it also gives the chain's result."""
    kind, weights_of, call = norm
    centers = kind is nn.LayerNorm
    plans, numbers, pointwise = plans_for(f"norm {centers} {keeps_result}", chain), chain.numbers, fuse_pointwise(chain)

    def pointwise_and_norm(layer: Any, *operands: Tensor, types: Types = None) -> Any:
        weights = weights_of(layer, operands[0]) if operands[0].is_mps else None
        if weights and layer.eps is not None and (key := signature((*weights, *operands), types)):
            plan = plans.get(key)
            if plan is None:
                plan = remember(plans, key, _prepare(chain, weights, operands, types, centers, keeps_result) or False)
            if plan:
                return _run(plan, numbers, float(layer.eps), weights, operands)
        result = pointwise(*operands, types=types)
        return (call(layer, result), result) if keeps_result else call(layer, result)

    return pointwise_and_norm


def _run(plan: _Plan, numbers: list[float], eps: float, weights: Sequence[Tensor], operands: Sequence[Tensor]) -> Any:
    launch, shape, layout, settings, threads, model = plan
    lanes, _, _, keeps_result = settings
    y = weights[0].new_empty(shape) if model is None else torch.empty_like(operands[model])
    result = torch.empty_like(y) if keeps_result else y
    launch(
        y, result, weights[0], weights[-1], settings, eps, layout, numbers, *operands, threads=threads, group_size=lanes
    )
    return (y, result) if keeps_result else y


def _prepare(
    chain: Chain, weights: Sequence[Tensor], operands: Sequence[Tensor], types: Types, centers: bool, keeps_result: bool
) -> _Plan | None:
    if not are_plain([*weights, *operands]) or not (dtypes := slot_dtypes(chain, operands, types)):
        return None
    if not all(weight.dtype == dtypes[-1] and weight.dim() == 1 and weight.is_contiguous() for weight in weights):
        return None
    if not any(x.dim() for x in operands):
        return None
    probe = partial(_probe, chain, weights[0], operands, types)
    launch = checked_shader(generate("normalization", chain, dtypes), "strided_norm", dtypes[-1], probe)
    return _plan(launch, weights, operands, centers, keeps_result) if launch else None


def _plan(
    launch: Launch, weights: Sequence[Tensor], operands: Sequence[Tensor], centers: bool, keeps_result: bool
) -> _Plan | None:
    shape = broadcast_shape([x.shape for x in operands])
    if not shape or shape[-1] > _LONGEST_ROW or any(weight.shape != shape[-1:] for weight in weights):
        return None
    if (layout := describe_layout(shape, operands, row_axes=1)) is None:
        return None
    lanes = min(-(-shape[-1] // (BATCH * _SIMD_WIDTH)) * _SIMD_WIDTH, GROUP)
    threads = math.prod(shape[:-1]) * lanes
    settings = [lanes, int(centers), len(weights) - 1, int(keeps_result)]
    dtype = weights[0].dtype
    models = (i for i, x in enumerate(operands) if x.shape == shape and x.dtype == dtype and x.is_contiguous())
    return _Plan(launch, shape, layout, settings, threads, next(models, None)) if threads < 2**32 else None


def _probe(chain: Chain, like: Tensor, operands: Sequence[Tensor], types: Types, launch: Launch) -> None:
    """Both norms, on rows that take one SIMD group and several."""
    for centers, length in ((True, 300), (False, 37)):
        samples = random_operands(operands, [(2, 3, length), (length,), (2, 1, length)], positive=not centers)
        weights = random_operands([like] * (1 + centers), [(length,)], positive=False)
        placed = [as_strided_on(like.device, x) for x in samples]
        placed_weights = [weight.to(like.device) for weight in weights]
        plan = _plan(launch, placed_weights, placed, centers, True)
        assert plan
        y, result = _run(plan, chain.numbers, _PROBE_EPSILON, placed_weights, placed)
        check_chain(result, chain, samples, types)
        norm: Callable[..., Tensor] = F.layer_norm if centers else F.rms_norm
        expected = norm(result.cpu().float(), (length,), *[weight.float() for weight in weights], eps=_PROBE_EPSILON)
        # A row whose squares overflow comes out as NaN or as zeros, depending on the order of the sums.
        rows = result.cpu().float().square().sum(-1).isfinite()
        limit = TOLERANCES[y.dtype]
        torch.testing.assert_close(y.cpu().float()[rows], expected[rows], rtol=limit, atol=limit)
