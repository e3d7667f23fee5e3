"""QuantizeLinear to integers, in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from onnx_mps.mps.kernels.built_in import Cases, built_in_kernel
from onnx_mps.mps.kernels.granularity import PROBE_LAYOUTS, align, describe_granularity
from onnx_mps.mps.kernels.integers import (
    GROUP,
    describe,
    random_integers,
    random_packed,
    random_scales,
    runs,
    unpack_like,
)
from onnx_mps.mps.kernels.library import Library, aligned


def _limits(held: torch.dtype, bits: int) -> tuple[int, int]:
    return (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1) if held.is_signed else (0, 2**bits - 1)


def _twin(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    block: int,
    held: torch.dtype,
    bits: int,
    zero_bits: int,
    round_quotient: bool,
) -> Tensor:
    """`round(x / scale) + zero`, saturated to `bits` and stored as `held`.

    `scale` has the dtype of `x`. The quotient is rounded to it if `round_quotient`, and else to float32.
    If `zero_bits` is not 0, `zero` is flat bytes of packed elements.
    """
    precision = x.dtype if round_quotient else torch.float32
    parameters = [scale.to(precision)]
    if zero is not None:
        parameters.append(unpack_like(zero, scale.shape, zero_bits, held.is_signed).float())
    values, scales, *zeros = align(x.to(precision), parameters, axis, block)
    steps = (values / scales).float().round()
    if zeros:
        steps = steps + zeros[0]
    return steps.clamp(*_limits(held, bits)).to(held).reshape(x.shape)


def _launch(
    library: Library,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    block: int,
    held: torch.dtype,
    bits: int,
    zero_bits: int,
    round_quotient: bool,
) -> Tensor:
    out = torch.empty_like(x, dtype=held)
    lowest, highest = _limits(held, bits)
    library.quantize(
        out,
        aligned(x),
        scale,
        scale if zero is None else zero,
        x.numel(),
        describe_granularity(x.shape, scale, axis, block),
        describe(zero, zero_bits, held.is_signed),
        float(lowest),
        float(highest),
        round_quotient,
        threads=runs(x.numel()),
        group_size=GROUP,
    )
    return out


def _probe(dtype: torch.dtype, generator: torch.Generator) -> Cases:
    types = ((torch.int8, 8), (torch.uint8, 8), (torch.int16, 16), (torch.uint16, 16), (torch.int8, 4))
    for i, ((shape, scale_shape, axis, block), (held, bits)) in enumerate(zip(PROBE_LAYOUTS, types)):
        x = torch.randn(shape, generator=generator).to(dtype)
        scale = random_scales(scale_shape, 2.0 ** (2 - bits), dtype, generator)
        zero_bits = 4 if bits == 4 else 0
        zero = (
            random_packed(scale.numel(), 4, generator) if zero_bits else random_integers(scale_shape, held, generator)
        )
        yield x, scale, None if i == 2 else zero, axis, block, held, bits, zero_bits, i % 2 == 0
    ties = torch.tensor([0.5, 1.5, 2.5, -0.5, -1.5, -2.5, 300, -300, torch.inf, -torch.inf]) * 3
    yield ties.to(dtype), torch.tensor(3, dtype=dtype), torch.tensor(1, dtype=torch.int8), 0, 0, torch.int8, 8, 0, False


quantize = built_in_kernel("quantize", _launch, _twin, _probe, non_finite=())
