"""Operators that passes introduce, most of them to recover layers. No file contains them."""

from __future__ import annotations

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from onnx_mps.ir.facts import Shape, Shapes
from onnx_mps.ir.graph import Node
from onnx_mps.mps.workarounds.matmul import linear
from onnx_mps.mps.workarounds.pad import pad_constant
from onnx_mps.ops.helpers.shapes import first_shape, keeping
from onnx_mps.ops.helpers.windows import conv_pads
from onnx_mps.ops.registry import op

op(
    "Linear",
    domain="onnx_mps",
    ranks=lambda ranks, _: ranks[:1],
    shapes=lambda node, x, weight, *_: [(*x[:-1], weight[0])],
)(linear)


@op("ChannelPRelu", domain="onnx_mps", shapes=first_shape)
def channel_prelu(x: Tensor, slope: Tensor) -> Tensor:
    return x if x.numel() == 0 else F.prelu(x, slope.to(x.dtype))


@op("PadForConv", domain="onnx_mps", shapes=keeping(2), axes="batched")
def pad_for_conv(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
) -> Tensor:
    """Pad a convolution's input in the ways that `nn.Conv2d` and its kin cannot do themselves."""
    return pad_constant(x, *conv_pads(x.shape[2:], kernel_shape, strides, dilations, auto_pad, pads))


@op("Crop", domain="onnx_mps", shapes=keeping(2), axes="batched")
def crop(x: Tensor, *, begins: Sequence[int], ends: Sequence[int]) -> Tensor:
    return pad_constant(x, [-n for n in begins], [-n for n in ends])


@op("SplitHeads", domain="onnx_mps", outputs=None, view=True, ranks=lambda ranks, attributes: [4] * attributes["parts"])
def split_heads(x: Tensor, *, parts: int, heads: int) -> Sequence[Tensor]:
    """A packed projection, [batch, length, parts × heads × size], as its parts, each [batch, heads, length, size]."""
    batch, length, width = x.shape
    return x.view(batch, length, parts, heads, width // (parts * heads)).permute(2, 0, 3, 1, 4).unbind()


def _swap_axes_shapes(node: Node, x: Shape) -> Shapes:
    sizes, first, second = list(x), node.attributes["first"], node.attributes["second"]
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return [tuple(sizes)]


@op("SwapAxes", domain="onnx_mps", shapes=_swap_axes_shapes, view=True)
def swap_axes(x: Tensor, *, first: int, second: int) -> Tensor:
    return x.transpose(first, second)
