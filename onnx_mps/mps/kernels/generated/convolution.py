"""A convolution and the chain of elementwise operators that follows it.

torch runs convolutions through MPSGraph, whose call costs the host several times a shader's. So where there is little
to sum, the shader sums it, and the whole is one launch. Otherwise torch convolves, and the shader adds the bias and
applies the chain in place.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.generated.chain import Chain, Layer, Types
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
from onnx_mps.mps.kernels.generated.pointwise import fuse_pointwise
from onnx_mps.mps.kernels.generated.source import generate
from onnx_mps.mps.kernels.kernel import TOO_MANY_ELEMENTS
from onnx_mps.mps.workarounds.conv import convolve

# The shader shares no loads between threads. It takes a convolution of so many products in all, at most so many to a
# thread, and a depthwise one of any size, since that has little to share.
_MOST_PRODUCTS, _LONGEST_SUM, _LARGEST_DEPTHWISE_KERNEL = 1 << 22, 1024, 25

# Stride, padding, dilation and groups, as a layer holds them.
Geometry = tuple[Sequence[int], Sequence[int], Sequence[int], int]


class _Plan(NamedTuple):
    launch: Launch
    shape: tuple[int, ...]
    settings: list[int]  # see `Setting` in the shader; the first tells whether torch does the sums
    layout: list[int]
    threads: int


def fuse_convolution(chain: Chain, convolution: Layer) -> Callable[..., Tensor]:
    """A function of an `nn.Conv1d` or `nn.Conv2d`, its input, and the chain's operands after the first."""
    kind, weights_of, call = convolution
    plans, numbers, pointwise = plans_for("convolution", chain), chain.numbers, fuse_pointwise(chain)

    def convolution_and_pointwise(layer: Any, x: Tensor, *operands: Tensor, types: Types = None) -> Tensor:
        is_ours = x.is_mps and isinstance(layer, kind) and has_plain_geometry(layer)
        if not (is_ours and (chain.steps or not _is_surely_heavy(layer, x)) and (weights := weights_of(layer, x))):
            return pointwise(call(layer, x), *operands, types=types) if chain.steps else call(layer, x)
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        if tensors := signature((x, *weights, *operands), types):
            plan = plans.get(key := (tensors, geometry))
            if plan is None:
                plan = remember(plans, key, _prepare(chain, x, weights, geometry, operands, types) or False)
            if plan:
                return _run(plan, numbers, x, weights, geometry, operands)
        bias = weights[1] if len(weights) > 1 else None
        return pointwise(convolve(x, weights[0], bias, *geometry), *operands, types=types)

    return convolution_and_pointwise


def has_plain_geometry(layer: Any) -> bool:
    """As a convolution is built. A user may since have assigned a number, a list, "same" or another kind of padding."""
    return type(layer.stride) is type(layer.padding) is type(layer.dilation) is tuple and layer.padding_mode == "zeros"


def _is_surely_heavy(layer: Any, x: Tensor) -> bool:
    """A quick estimate, which spares a large convolution with no chain the search for a plan."""
    if layer.groups > 1 or torch.compiler.is_compiling():
        return False
    products = x.numel() * layer.out_channels * math.prod(layer.kernel_size) // math.prod(layer.stride)
    return type(products) is int and products > 2 * _MOST_PRODUCTS  # a tracer's sizes are no ints


def _run(
    plan: _Plan,
    numbers: list[float],
    x: Tensor,
    weights: Sequence[Tensor],
    geometry: Geometry,
    operands: Sequence[Tensor],
) -> Tensor:
    launch, shape, settings, layout, threads = plan
    result = convolve(x, weights[0], None, *geometry).contiguous() if settings[0] else x.new_empty(shape)
    launch(result, x, weights[0], weights[-1], settings, layout, numbers, *operands, threads=threads, group_size=GROUP)
    return result


def _prepare(
    chain: Chain, x: Tensor, weights: Sequence[Tensor], geometry: Geometry, operands: Sequence[Tensor], types: Types
) -> _Plan | None:
    if not are_plain([x, *weights, *operands]) or not (dtypes := slot_dtypes(chain, [x, *operands], types)):
        return None
    if not x.is_floating_point() or {dtypes[-1], *(weight.dtype for weight in weights)} != {x.dtype}:
        return None
    shape = _result_shape(x, weights, geometry)
    if shape is None or broadcast_shape([shape, *(each.shape for each in operands)]) != shape:
        return None
    sums_itself = x.is_contiguous() and weights[0].is_contiguous() and _is_light(shape, weights[0])
    if not (sums_itself or chain.steps):
        return None
    probe = partial(_probe, chain, x, operands, types)
    source = generate("convolution", chain, dtypes, computes_first=True)
    launch = checked_shader(source, "strided_convolution", x.dtype, probe)
    return _plan(launch, x, weights, geometry, operands, sums_itself) if launch else None


def _result_shape(x: Tensor, weights: Sequence[Tensor], geometry: Geometry) -> tuple[int, ...] | None:
    """None for anything unusual or faulty, which is left to the layer."""
    (weight, *bias), (stride, padding, dilation, groups) = weights, geometry
    if x.dim() != weight.dim() or not 0 < x.numel() < TOO_MANY_ELEMENTS or x.shape[1] != weight.shape[1] * groups:
        return None
    if not all(len(each) == x.dim() - 2 for each in (stride, padding, dilation)):
        return None
    if weight.shape[0] % groups or not all(each.shape == weight.shape[:1] and each.is_contiguous() for each in bias):
        return None
    axes = zip(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    sizes = [(n + 2 * pad - spacing * (taps - 1) - 1) // step + 1 for n, taps, step, pad, spacing in axes]
    return (x.shape[0], weight.shape[0], *sizes) if min(sizes) > 0 else None


def _is_light(shape: Sequence[int], weight: Tensor) -> bool:
    terms = math.prod(weight.shape[1:])
    if weight.shape[1] == 1 and terms <= _LARGEST_DEPTHWISE_KERNEL:
        return True
    return terms <= _LONGEST_SUM and terms * math.prod(shape) <= _MOST_PRODUCTS


def _plan(
    launch: Launch, x: Tensor, weights: Sequence[Tensor], geometry: Geometry, operands: Sequence[Tensor], sums: bool
) -> _Plan | None:
    shape, weight, (stride, padding, dilation, groups) = _result_shape(x, weights, geometry), weights[0], geometry
    if shape is None or (layout := describe_layout(shape, operands, row_axes=x.dim() - 2)) is None:
        return None

    def planar(sizes: Sequence[int], filler: int = 1) -> Sequence[int]:
        """A signal is an image of one row."""
        return (filler, *sizes)[-2:]

    settings = [int(not sums), len(weights) - 1, shape[1], *planar(shape[2:]), x.shape[1], *planar(x.shape[2:])]
    settings += [shape[1] // groups, weight.shape[1], *planar(weight.shape[2:])]
    settings += [*planar(stride), *planar(padding, 0), *planar(dilation)]
    return _Plan(launch, shape, settings, layout, math.prod(shape) if sums else batched_threads(shape, layout[0]))


def _probe(chain: Chain, like: Tensor, operands: Sequence[Tensor], types: Types, launch: Launch) -> None:
    """Small whole numbers, so that the sums are exact in every dtype and only the chain rounds."""
    generator, device = torch.Generator().manual_seed(0), like.device
    for groups, has_bias, sums in ((2, True, True), (6, False, True), (2, True, False)):
        geometry = (2, 1), (1, 2), (1, 2), groups
        x, *weights = (
            (torch.randint(-2, 3, shape, generator=generator) / 2).to(like.dtype)
            for shape in ((2, 6, 7, 5), (12, 6 // groups, 3, 2), (12,))[: 2 + has_bias]
        )
        convolved = F.conv2d(x.float(), weights[0].float(), weights[1].float() if has_bias else None, *geometry)
        samples = random_operands(operands, [convolved.shape, (12, 1, 1)], positive=not has_bias)
        x, *weights = (each.to(device) for each in (x, *weights))
        placed = [as_strided_on(device, each) for each in samples]
        plan = _plan(launch, x, weights, geometry, placed, sums)
        assert plan
        check_chain(_run(plan, chain.numbers, x, weights, geometry, placed), chain, [convolved, *samples], types)
