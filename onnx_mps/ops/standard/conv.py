"""Convolutions over any number of spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from onnx_mps.mps.kernels.deform_sample import MAX_SAMPLED_RANK, deform_sample
from onnx_mps.mps.workarounds.conv import add_bias, convolve, convolve_transposed
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.matmul import matmul
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.shapes import window_shape
from onnx_mps.ops.helpers.widening import widen
from onnx_mps.ops.helpers.windows import AutoPad, PerAxis, conv_pads, extents, symmetric, transposed_conv_pads
from onnx_mps.ops.registry import Ints, op

# torch has kernels up to this many spatial axes.
_MAX_RANK = 3


@op("Conv", weights=("w", "b"), axes="windows", shapes=window_shape)
def conv(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    kernel = _kernel(w, kernel_shape)
    rank = len(kernel)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    begins, ends = conv_pads(x.shape[2:], kernel, strides, dilations, auto_pad, pads)
    if rank <= _MAX_RANK and symmetric(begins, ends):
        return convolve(x, w, b, strides, begins, dilations, group)
    return _unpadded_conv(pad_constant(x, begins, ends), w, b, strides, dilations, group)


@op("ConvTranspose", weights=("w", "b"), axes="windows")
def conv_transpose(
    x: Tensor,
    w: Tensor,
    b: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: PerAxis = None,
    group: int = 1,
    kernel_shape: PerAxis = None,
    output_padding: PerAxis = None,
    output_shape: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    kernel = _kernel(w, kernel_shape)
    rank = len(kernel)
    strides, dilations, extras = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    begins, ends = transposed_conv_pads(x.shape[2:], kernel, strides, dilations, auto_pad, pads, extras, output_shape)
    if rank <= _MAX_RANK and symmetric(begins, ends) and all(extra < s for extra, s in zip(extras, strides)):
        return convolve_transposed(x, w, b, strides, begins, extras, group, dilations)
    full = _uncropped_conv_transpose(x, w, strides, dilations, group)
    return add_bias(pad_constant(full, [-n for n in begins], [extra - n for extra, n in zip(extras, ends)]), b)


@op(
    "CausalConvWithState",
    since=27,
    outputs=2,
    weights=("weight", "bias"),
    axes="batched",
    operands=("input", "past_state"),
)
def causal_conv_with_state(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: int = 1,
) -> tuple[Tensor, Tensor]:
    batch, channels, length = input.shape
    history = (weight.shape[2] - 1) * dilation
    if past_state is None:
        samples = pad_constant(input, [history], [0])
    elif past_state.shape == (batch, channels, history):
        samples = torch.cat([past_state, input], 2)
    else:
        raise ValueError(f"past_state must have shape {[batch, channels, history]}")
    output = input
    if input.numel() > 0:
        output = convolve(samples, weight, bias, [1], [0], [dilation], channels)
        if activation != "none":
            output = F.silu(output)
    return output, samples[:, :, length:]


@op(
    "DeformConv", since=19, weights=("w", "b"), shader="deform_sample", axes="windows", operands=("x", "offset", "mask")
)
def deform_conv(
    x: Tensor,
    w: Tensor,
    offset: Tensor,
    b: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    """A deformable convolution: sample the input into columns, then multiply them by the weights."""
    (batch, channels, *lengths), (features, _, *kernel) = x.shape, w.shape
    rank, taps = len(lengths), math.prod(kernel)
    strides, dilations, pads = list(strides or [1] * rank), list(dilations or [1] * rank), list(pads or [0, 0] * rank)
    if (len(kernel), len(strides), len(dilations), len(pads)) != (rank, rank, rank, 2 * rank):
        raise ValueError(f"W, strides, dilations and pads must all describe {rank} spatial axes")
    if channels != w.shape[1] * group or channels % offset_group:
        raise ValueError(f"{channels} channels do not fit W of shape {list(w.shape)} and the numbers of groups")
    sizes = [
        (lengths[i] + pads[i] + pads[rank + i] - dilations[i] * (kernel[i] - 1) - 1) // strides[i] + 1
        for i in range(rank)
    ]
    for name, tensor, count in (("offset", offset, offset_group * taps * rank), ("mask", mask, offset_group * taps)):
        if tensor is not None and tensor.shape != (batch, count, *sizes):
            raise ValueError(f"{name} must have shape {[batch, count, *sizes]}, but has {list(tensor.shape)}")

    if offset.numel() == 0:
        y = zeros_from((batch, features, *sizes), x, w, offset)
    elif x.numel() == 0:
        y = x.new_zeros(batch, features, *sizes)
    else:
        sample = deform_sample if rank <= MAX_SAMPLED_RANK else deform_sample.twin
        columns = sample(x, offset, mask, kernel, strides, pads[:rank], dilations)
        depth = w.shape[1] * taps
        y = matmul(w.reshape(group, features // group, depth), columns.reshape(batch, group, depth, -1))
        y = y.reshape(batch, features, *sizes)
    return add_bias(y, b)


@op("Col2Im", since=18, axes="batched")
def col2im(
    input: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: PerAxis = None,
    pads: PerAxis = None,
    strides: PerAxis = None,
) -> Tensor:
    rank = len(image_shape)
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    begins, ends = conv_pads(image_shape, block_shape, strides, dilations, "NOTSET", pads)
    canvas = [n + begin + end for n, begin, end in zip(image_shape, begins, ends)]
    batch, channels = input.shape[0], input.shape[1] // math.prod(block_shape)
    if input.numel() == 0:
        return zeros_from((batch, channels, *image_shape), input)
    blocks = widen(input) if input.is_floating_point() or input.is_complex() else input.long()
    if rank == 2 and blocks.is_floating_point():
        image = F.fold(blocks.contiguous(), tuple(canvas), tuple(block_shape), tuple(dilations), 0, tuple(strides))
    else:
        counts = [(n - extent) // s + 1 for n, extent, s in zip(canvas, extents(block_shape, dilations), strides)]
        within, corners = (
            _offsets(canvas, *grid, input.device) for grid in ((block_shape, dilations), (counts, strides))
        )
        if input.shape[2] != corners.shape[0]:
            raise ValueError(f"the image holds {corners.shape[0]} blocks, but the input has {input.shape[2]}")
        image = blocks.new_zeros(batch, channels, math.prod(canvas))
        image = image.index_add(2, (within[:, None] + corners).flatten(), blocks.reshape(batch, channels, -1))
    image = image.reshape(batch, channels, *canvas)
    return pad_constant(image, [-n for n in begins], [-n for n in ends]).to(input.dtype)


def _offsets(shape: Sequence[int], counts: Sequence[int], steps: Sequence[int], device: torch.device) -> Tensor:
    """The flat positions in `shape` of a regular grid of points."""
    offsets = torch.zeros((), dtype=torch.int64, device=device)
    for size, count, step in zip(shape, counts, steps):
        offsets = offsets[..., None] * size + torch.arange(0, count * step, step, device=device)
    return offsets.flatten()


def _kernel(w: Tensor, kernel_shape: PerAxis) -> Sequence[int]:
    kernel = w.shape[2:]
    if kernel_shape and kernel != tuple(kernel_shape):
        raise ValueError(f"kernel_shape is {list(kernel_shape)} but the weight's kernel is {list(kernel)}")
    return kernel


def _unpadded_conv(
    x: Tensor, w: Tensor, b: Tensor | None, strides: Sequence[int], dilations: Sequence[int], group: int
) -> Tensor:
    """A convolution without padding, over any number of axes.

    Beyond torch's kernels, the first spatial axis joins the batch, once for each tap of the kernel along it.
    """
    if len(strides) <= _MAX_RANK:
        return convolve(x, w, b, strides, [0] * len(strides), dilations, group)
    span = x.shape[2] - (w.shape[2] - 1) * dilations[0]
    terms = []
    for tap in range(w.shape[2]):
        rows = x.narrow(2, tap * dilations[0], span)[:, :, :: strides[0]].transpose(1, 2)
        term = _unpadded_conv(rows.flatten(0, 1), w[:, :, tap], None, strides[1:], dilations[1:], group)
        terms.append(term.unflatten(0, rows.shape[:2]))
    return add_bias(sum(terms[1:], terms[0]).transpose(1, 2), b)


def _uncropped_conv_transpose(
    x: Tensor, w: Tensor, strides: Sequence[int], dilations: Sequence[int], group: int
) -> Tensor:
    if len(strides) <= _MAX_RANK:
        zeros = [0] * len(strides)
        return convolve_transposed(x, w, None, strides, zeros, zeros, group, dilations)
    batch, length, taps = x.shape[0], x.shape[2], w.shape[2]
    rows = x.transpose(1, 2).flatten(0, 1)
    terms = [_uncropped_conv_transpose(rows, w[:, :, tap], strides[1:], dilations[1:], group) for tap in range(taps)]
    stacked = torch.cat([term.unflatten(0, (batch, length)) for term in terms], 1)
    starts = torch.arange(taps, device=x.device)[:, None] * dilations[0]
    targets = starts + torch.arange(length, device=x.device) * strides[0]
    full = stacked.new_zeros(batch, (length - 1) * strides[0] + (taps - 1) * dilations[0] + 1, *stacked.shape[2:])
    return full.index_add(1, targets.flatten(), stacked).transpose(1, 2)
