"""A Linear or a convolution of 8-bit inputs and weights, with the result that integer arithmetic gives.

Torch's float product does the work, on the codes themselves. Float32 sums whole numbers exactly up to 2**24, which
real layers stay far below. Multiplying dequantised operands would save a launch, but its last bits flip roundings in
the next layer, and those spread: a dynamic MiniLM then often ends 5 to 10% away from onnxruntime's result.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import INFINITIES, Cases, built_in_kernel, divided, normals
from onnx_mps.mps.kernels.byte_weights import centered_bytes, describe_bytes, random_bytes, readable_scale
from onnx_mps.mps.kernels.dynamic_quantize import dynamic_codes, find_ranges
from onnx_mps.mps.kernels.integers import GROUP, random_integers, runs, spread_threads
from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.kernels.library import Library
from onnx_mps.mps.workarounds.conv import convolve
from onnx_mps.mps.workarounds.matmul import matmul

# As in the shader.
_NO_BIAS, _FLOAT_BIAS, _FLOORED_BIAS, _INTEGER_BIAS = range(4)


def _sums(x: Tensor, weight: Tensor, transposed: bool, window: list[int]) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return _sums(x, weight, transposed, window)
    if not window:
        return matmul(x, weight if transposed else weight.t())
    rank = weight.dim() - 2
    return convolve(x, weight, None, window[:rank], window[rank : 2 * rank], window[2 * rank : -1], window[-1])


def _rounded(x: Tensor) -> Tensor:
    return x.detach().round() + (x - x.detach()) if wants_gradient(x) else x.round()


def _twin(
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    window: list[int],
    input_scale: float,
    result_scale: float,
    floors_bias: bool,
) -> Tensor:
    """The layer's result, in the dtype of `x`. The weights (see `byte_weights`) have one scale, or one a feature.

    bias: of the dtype of `x`, or int32 in steps of the product. With `floors_bias`, floats are rounded down to those.
    transposed: a matrix has a column for each feature, and not a row.
    window: a convolution's strides, paddings and dilations, and then its groups. Empty for a matrix product.
    input_scale: `x` is rounded to multiples of it. With 0 it is quantised dynamically.
    result_scale: if not 0, the result rounds to the very multiples of it that a QLinear operator computes.
    """
    if input_scale:
        steps, x_scale = _rounded(divided(x.float(), input_scale)), scale.new_full((), input_scale, dtype=torch.float32)
    else:
        x_codes, x_scale, x_zero = dynamic_codes(x)
        steps = x_codes - x_zero + (x - x.detach()) / x_scale if wants_gradient(x) else x_codes - x_zero
    weight = centered_bytes(codes, zero, 1 if transposed else codes.numel() // codes.shape[0])
    sums = _sums(steps, weight, transposed, window)
    sums = _rounded(sums) if window else sums  # a convolution may be Winograd's, which rounds

    per_feature = (-1, *[1] * (codes.dim() - 2))
    step = x_scale * scale.float().reshape(per_feature)
    bias = None if bias is None else bias.reshape(per_feature)
    if bias is not None and not bias.is_floating_point():
        sums, bias = sums + bias.float(), None
    elif bias is not None and floors_bias:
        sums, bias = sums + (bias.detach() / step).floor(), bias - bias.detach()
    y = sums * step
    if result_scale:
        exact = (sums.detach() * divided(step, result_scale)).round()
        y = y + torch.where(divided(y, result_scale).round() == exact, 0, exact * result_scale - y).detach()
    return (y if bias is None else y + bias).to(x.dtype)


def _launch(
    library: Library,
    x: Tensor,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    bias: Tensor | None,
    transposed: bool,
    window: list[int],
    input_scale: float,
    result_scale: float,
    floors_bias: bool,
) -> Tensor:
    shape, features = x.shape, codes.shape[1 if transposed else 0]
    if input_scale:
        ranges = x.new_empty(2 * GROUP + 1, dtype=torch.float32)
        sizes = x.numel(), 0, spread_threads(x.numel() + 1)
    else:
        ranges, sizes = find_ranges(library, x)
    scale = readable_scale(scale, x.dtype)
    steps = ranges.new_empty(shape if window else (sizes[0] // shape[-1], shape[-1]))
    weight, layout = (
        ranges.new_empty(codes.shape),
        describe_bytes(codes, scale, zero, 1 if transposed else codes.numel() // features),
    )
    library.integer_layer(
        steps,
        weight,
        ranges,
        x,
        codes,
        codes if zero is None else zero,
        sizes,
        layout,
        input_scale,
        threads=sizes[2] + runs(layout[0]),
        group_size=GROUP,
    )

    sums = _sums(steps, weight, transposed, window)
    sums = sums.contiguous() if window else sums.view(*shape[:-1], features)
    del steps, weight
    out = sums if x.dtype is torch.float32 else x.new_empty(sums.shape)
    if bias is None:
        bias_kind = _NO_BIAS
    else:
        bias_kind = _INTEGER_BIAS if bias.dtype is torch.int32 else _FLOORED_BIAS if floors_bias else _FLOAT_BIAS
    library.scale_sums(
        out,
        sums,
        ranges,
        scale,
        scale if bias is None else bias,
        (features, math.prod(sums.shape[2:]) if window else 1, layout[1], layout[5], bias_kind, sums.numel()),
        result_scale,
        threads=spread_threads(sums.numel()),
        group_size=GROUP,
    )
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    filters, columns, rows = (weight[:3] for weight in random_bytes(dtype, generator))
    signals, many, few, bias = normals(dtype, generator, (2, 3, 9), (2, 300, 7), (16,), (5,))
    whole_bias = random_integers((5,), torch.int16, generator).int()
    yield many, *columns, bias, True, [], 0.0, 0.0, False
    yield few, *rows, None, False, [], 0.0, 0.0, False
    yield signals, *filters, bias, False, [2, 1, 1, 1], 0.0, 0.0, True
    yield signals, *filters, whole_bias, False, [1, 0, 2, 1], 0.03125, 0.3, False


integer_layer = built_in_kernel("integer_layer", _launch, _twin, _probe, non_finite=INFINITIES)
