"""Compiles a generated shader and tries it against its twin, once for each source."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onnx_mps.mps.kernels.generated.chain import Chain, Types, compared_in
from onnx_mps.mps.kernels.kernel import TOLERANCES, checked_or_warn
from onnx_mps.mps.kernels.library import Library

# A function of a compiled shader, called as those of `torch.mps.compile_shader` are.
Launch = Callable[..., None]

# A few roundings of float32.
_NUDGE = 2.0**-21
_SHADERS: dict[str, Launch | None] = {}
_LOCK = threading.Lock()


def checked_shader(source: str, name: str, dtype: torch.dtype, probe: Callable[[Launch], None]) -> Launch | None:
    """The function `name` of the source. None, after one warning, if it does not compile or `probe` raises."""

    def build() -> Launch:
        launch = getattr(Library(torch.mps.compile_shader(source)), name)
        with torch.no_grad():
            probe(launch)
        return launch

    with _LOCK:
        if source not in _SHADERS:
            _SHADERS[source] = checked_or_warn(build, name, dtype)
        return _SHADERS[source]


def random_operands(like: Sequence[Tensor], shapes: Sequence[Sequence[int]], *, positive: bool) -> list[Tensor]:
    """Operands on the CPU with the dtypes of `like`, which take the shapes in turn. Scalars stay scalars.

    Positive values reach the logarithms and roots that the others turn into NaN.
    """
    generator, operands = torch.Generator().manual_seed(0), []
    for index, x in enumerate(like):
        values = torch.randn(shapes[index % len(shapes)] if x.dim() else (), generator=generator) * 2
        values = values.abs() if positive or x.dtype == torch.uint8 else values
        operands.append(values > 1 if x.dtype == torch.bool else values.to(x.dtype))
    return operands


def as_strided_on(device: torch.device, x: Tensor) -> Tensor:
    """A copy on the device with its first two axes swapped in memory."""
    return x.transpose(0, 1).contiguous().to(device).transpose(0, 1) if x.dim() > 2 else x.to(device)


def check_chain(found: Tensor, chain: Chain, operands: Sequence[Tensor], types: Types) -> None:
    """Raise AssertionError unless `found` is the chain's result.

    A chain can be anything, such as the sine of a huge product. So an element is compared only if it survives a few
    roundings of every step.
    """
    limit = TOLERANCES.get(found.dtype, 0.0)
    generator = torch.Generator().manual_seed(0)
    expected, *nudged = (
        _in_float32(chain, operands, types, nudge, generator).to(found.dtype).float() for nudge in (0, *[_NUDGE] * 3)
    )
    stable = torch.ones_like(expected, dtype=torch.bool)
    for other in nudged:
        stable &= torch.isclose(other, expected, limit / 2, limit / 2, equal_nan=True)
    torch.testing.assert_close(found.cpu().float()[stable], expected[stable], rtol=limit, atol=limit, equal_nan=True)


def _in_float32(
    chain: Chain, operands: Sequence[Tensor], types: Types, nudge: float, generator: torch.Generator
) -> Tensor:
    """The twin at the shader's precision, with each step's result off by the share `nudge`, up or down at random."""
    values: list[Any] = [x.float() if x.is_floating_point() else x for x in operands]
    dtypes = chain.dtypes(operands, types)
    for slot, step in enumerate(chain.steps, chain.operands):
        half = compared_in(step, dtypes, slot)
        result = step.run([x.to(half) for x in values] if half else values, types)
        if result.is_floating_point():
            result = result.float() * (1 + nudge * torch.randn(result.shape, generator=generator).sign())
        values.append(result)
    return values[-1]
