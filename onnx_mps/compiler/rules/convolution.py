"""Rules for convolutions over one or two axes, and for max pooling, whose windows are alike.

torch convolves through MPSGraph, whose call costs the host several times a shader's. So where there is little to sum,
a shader sums it. Otherwise torch convolves, and the shader that follows adds the bias.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onnx_mps.compiler.rules.normalization import per_channel
from onnx_mps.compiler.rules.products import multiply
from onnx_mps.compiler.symbols import Shape, Unsupported, example
from onnx_mps.compiler.tape import Backward
from onnx_mps.compiler.translation import Translation, is_formula, rule
from onnx_mps.compiler.values import Formula, Stored, Value, positions
from onnx_mps.compiler.views import Views
from onnx_mps.mps.workarounds.conv import convolve, needs_no_workaround
from onnx_mps.mps.workarounds.matmul import LONG_SUM
from onnx_mps.mps.workarounds.pool import max_pool
from onnx_mps.ops.helpers.quantized_products import Product, float_weight_and_bias, quantized_product
from onnx_mps.ops.standard.conv import conv

# The shader shares no loads between threads. It takes a convolution of so many products in all, at most so many to a
# thread. A depthwise one has little to share, and may have more.
_MOST_PRODUCTS, _MOST_DEPTHWISE_PRODUCTS, _LONGEST_SUM = 1 << 22, 1 << 25, 1024
# A program whose shaders sum stays in use for inputs up to this many times that large.
_SLACK = 4

Sizes = Sequence[int]


def _result_shape(
    t: Translation, x: Value, weight: Shape, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Shape:
    axes = len(x.shape) - 2
    if axes not in (1, 2) or len(weight) != len(x.shape) or {len(stride), len(padding), len(dilation)} != {axes}:
        raise Unsupported
    t.symbols.require(x.shape[1], weight[1] * groups)
    sizes = []
    for size, taps, step, pad, spacing in zip(x.shape[2:], weight[2:], stride, padding, dilation):
        room = size + 2 * pad - spacing * (taps - 1) - 1
        if weight[0] % groups or not t.symbols.holds(room, ">=", 0):
            raise Unsupported
        sizes.append(t.symbols.settle(t.symbols.divide_down(room, step) + 1))
    return x.shape[0], weight[0], *sizes


@rule(convolve)
def _convolve(
    t: Translation, x: Any, weight: Any, bias: Any, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Value:
    x, weight, geometry = t.floats(x), t.floats(weight), (stride, padding, dilation, groups)
    dtype, bias = t.autocast or x.dtype, t.optional(bias)
    if not t.autocast and {weight.dtype, (bias or x).dtype} != {dtype}:
        raise Unsupported
    shape = _result_shape(t, x, tuple(map(t.fixed, weight.shape)), *geometry)
    learns = t.needs_gradient(x, weight, bias)
    if learns and not needs_no_workaround(weight.shape, (*x.shape, *shape), lambda a, b: t.symbols.holds(a, "<=", b)):
        raise Unsupported
    offsets = bias and per_channel(t, bias, Value(shape, dtype))
    x, weight, forward = t.cast(x, dtype), t.cast(weight, dtype), t.forward
    operands = forward.dense(x), forward.dense(weight)
    t.work += 1
    is_light = not t.learns and _is_light(t, shape, weight.shape)
    is_one_pixel = groups == 1 and not any(padding) and math.prod((*x.shape[2:], *weight.shape[2:])) == 1
    if is_light:
        t.work += 1
        y = _of_one_pixel(forward, *operands) if is_one_pixel else _summed_by_shader(operands, shape, *geometry)
    elif is_one_pixel and t.fixed(weight.shape[1]) < LONG_SUM:  # a linear layer costs the host less
        y = t.reshape(multiply(t, [(t.reshape(x, x.shape[:2]), t.reshape(weight, weight.shape[:2]))]), shape)
    else:
        # Before anything but a shader, torch's kernel adds the bias for less.
        inner = t.cast(bias, dtype) if bias and not any(map(is_formula, t.node.users)) else None
        y = forward.call_dense(convolve, *operands, inner, *geometry, like=Value(shape, dtype))
        offsets = None if inner else offsets
        if t.needs_gradient(weight):
            t.keep(x)
        if learns:
            t.keep(weight)
        t.record([y], [x, weight, inner], partial(_pullback, t, x, weight, inner, geometry))
    return t.formula("a + b", dtype, a=y, b=offsets) if offsets else y


@rule(conv)
def _conv(
    t: Translation, x: Any, w: Any, b: Any = None, *, auto_pad: str = "NOTSET", dilations: Any = None, group: int = 1,
    kernel_shape: Any = None, pads: Any = None, strides: Any = None,
) -> Value:  # fmt: skip
    """The rule for a convolution that is no layer, such as one whose kernel is computed."""
    x, w = t.floats(x), t.floats(w)
    kernel = [t.fixed(size) for size in w.shape[2:]]
    rank, pads = len(kernel), pads or [0] * 2 * len(kernel)
    is_usual = auto_pad == "NOTSET" and list(kernel_shape or kernel) == kernel and len(pads) == 2 * rank
    if (
        not is_usual
        or min(pads, default=0) < 0
        or len(x.shape) != len(w.shape)
        or (t.autocast and t.node.keeps_precision)
    ):
        raise Unsupported
    # torch pads both ends alike, so the rest is added beforehand.
    common = tuple(map(min, pads[:rank], pads[rank:]))
    for axis, (before, after, both) in enumerate(zip(pads[:rank], pads[rank:], common), 2):
        x = t.pad(x, axis, before - both, after - both)
    return _convolve(t, x, w, b, tuple(strides or [1] * rank), common, tuple(dilations or [1] * rank), group)


def _is_light(t: Translation, shape: Shape, weight: Shape) -> bool:
    terms = math.prod(map(example, weight[1:]))
    products = math.prod(shape) * terms
    most = _MOST_DEPTHWISE_PRODUCTS if example(weight[1]) == 1 else _MOST_PRODUCTS
    return terms <= _LONGEST_SUM and example(products) <= most and t.symbols.holds(products, "<=", _SLACK * most)


def _of_one_pixel(views: Views, x: Stored, weight: Stored) -> Value:
    """A convolution of single pixels, as in squeeze-and-excitation. It has few sums, so several threads share each."""
    (batch, inputs, *pixel), channels = x.shape, weight.shape[0]
    rows, taps = x.viewed((batch, 1, inputs, *pixel[1:])), weight.viewed((channels, inputs, *pixel[1:]))
    return views.cast(views.reduce("row_sum", views.formula("a * b", torch.float32, a=rows, b=taps), [2]), x.dtype)


def _summed_by_shader(
    operands: Any, shape: Shape, stride: Sizes, padding: Sizes, dilation: Sizes, groups: int
) -> Value:
    def planar(sizes: Sequence[Any], filler: int = 1) -> Sequence[Any]:
        """Sizes or settings for two axes. A signal counts as an image of one row."""
        return (filler, *sizes)[-2:]

    x, weight = operands
    settings = [shape[1], *planar(shape[2:]), x.shape[1], *planar(x.shape[2:]), shape[1] // groups, weight.shape[1]]
    settings += [*planar(weight.shape[2:]), *planar(stride), *planar(padding, 0), *planar(dilation)]
    return Formula(shape, x.dtype, ("convolved_at", "index"), {"index": positions(shape)}, operands, settings)


def _pullback(
    t: Translation, x: Value, weight: Value, bias: Any, geometry: Any, backward: Backward, upstream: Value
) -> None:
    wanted = [t.needs_gradient(each) for each in (x, weight, bias)]
    operands = backward.dense(upstream), backward.dense(x) if wanted[1] else None, backward.dense(weight)
    backward.catch_up()
    targets = [each for each in (x, weight, bias) if t.needs_gradient(each)]
    gradients = [backward.new(each.shape, each.dtype) for each in targets]
    backward.call(_convolution_gradients, *operands, x.shape, *geometry, wanted, gives=gradients)
    for each, gradient in zip(targets, gradients):
        backward.send(each, gradient)


def _convolution_gradients(
    upstream: Tensor, x: Tensor | None, weight: Tensor, shape: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes,
    groups: int, wanted: list[bool],
) -> list[Tensor]:  # fmt: skip
    # Only the weight's gradient reads the input.
    x = upstream.new_empty(shape) if x is None else x
    geometry = stride, padding, dilation, False, [0] * len(stride), groups
    gradients = torch.ops.aten.convolution_backward.default(upstream, x, weight, weight.shape[:1], *geometry, wanted)
    return [gradient.contiguous() for gradient, is_wanted in zip(gradients, wanted) if is_wanted]


def max_pool_images(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes) -> Tensor:
    """What `nn.MaxPool2d` computes without dilation and ceil mode."""
    return max_pool(x, kernel, stride, padding, (1, 1))


@rule(max_pool_images)
def _max_pool(t: Translation, x: Any, kernel: Sizes, stride: Sizes, padding: Sizes) -> Value:
    """A pool's input is usually cheap to compute again, where autograd would save it."""
    x, forward, window = t.floats(x), t.forward, (kernel, stride, padding, (1, 1))
    if len(x.shape) != 4:
        raise Unsupported
    channels = t.fixed(x.shape[1])
    shape = _result_shape(t, x, (channels, 1, *kernel), *window[1:], channels)
    y = forward.new(shape, x.dtype)
    t.work += 1
    if not t.needs_gradient(x):
        return forward.call(max_pool, forward.dense(x), *window, gives=y)
    places = forward.new(shape, torch.int64)
    forward.call(max_pool, forward.dense(x), *window, return_indices=True, gives=[y, places])

    def pullback(backward: Backward, upstream: Value) -> None:
        arguments = backward.dense(upstream), backward.dense(x), *window, False, places
        gradient = backward.new(x.shape, x.dtype)
        backward.call(torch.ops.aten.max_pool2d_with_indices_backward.default, *arguments, gives=gradient)
        backward.send(x, gradient)

    t.keep(x)
    t.keep(places)
    t.record([y], [x], pullback)
    return y


@rule(quantized_product)
def _quantized_convolution(t: Translation, product: Product, x: Any, *stored: Any) -> Value:
    x, window, forward = t.floats(x), product.window, t.forward
    if window is None or window.output_padding is not None or t.autocast or t.any_needs_gradient((x, stored)):
        raise Unsupported
    shape = _result_shape(t, x, product.format.shape, *window[:4])
    if product.rounds_input:
        t.work += 1
        return forward.call_dense(quantized_product, product, x, *stored, like=Value(shape, x.dtype))
    has_bias = t.known(stored[3]) is not None
    results = [forward.new(sizes, x.dtype) for sizes in [product.format.shape, shape[1:2]][: 1 + has_bias]]
    forward.call(_float_operands, product, x.dtype, *stored, gives=results)
    return _convolve(t, x, results[0], results[1] if has_bias else None, *window[:4])


def _float_operands(product: Product, dtype: torch.dtype, codes: Tensor, *others: Any) -> list[Tensor]:
    found = float_weight_and_bias(product.format, codes.new_empty(0, dtype=dtype), codes, *others)
    return [each.contiguous() for each in found if each is not None]
