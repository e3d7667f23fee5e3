"""DeformConv: sample the input into columns, then multiply them by the weights."""

from __future__ import annotations

import math
from collections.abc import Sequence

from torch import Tensor

from onnx_mps.mps.kernels.deform import MAX_RANK, deform_sample
from onnx_mps.mps.workarounds.empty import zeros_from
from onnx_mps.mps.workarounds.matmul import matmul
from onnx_mps.ops.registry import op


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
        sample = deform_sample if rank <= MAX_RANK else deform_sample.twin
        columns = sample(x, offset, mask, kernel, strides, pads[:rank], dilations)
        depth = w.shape[1] * taps
        y = matmul(w.reshape(group, features // group, depth), columns.reshape(batch, group, depth, -1))
        y = y.reshape(batch, features, *sizes)
    return y if b is None else y + b.to(y.dtype).reshape(-1, *[1] * rank)
