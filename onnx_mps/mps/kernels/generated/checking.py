"""Compiles a generated shader and tries it against its twin, once for each description."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from onnx_mps.mps.kernels.generated.expressions import in_torch
from onnx_mps.mps.kernels.generated.lookups import LOOKUPS
from onnx_mps.mps.kernels.generated.shader import GROUP, INTEGERS, Access, Geometry, Shader, ShaderPart, Term, layout_of
from onnx_mps.mps.kernels.generated.source import name_of, source_of
from onnx_mps.mps.kernels.kernel import TOLERANCES, checked_or_warn

# Some tens of roundings of float32. A sum over a row may be off by that much.
_NUDGE = 2.0**-18
_FUNCTIONS: dict[Shader, Callable[..., None] | None] = {}
_LOCK = threading.Lock()


def checked_function(shader: Shader, numbers: Sequence[float], device: torch.device) -> Callable[..., None] | None:
    """A generated shader's function, compiled and probed once.

    It is None, after one warning, if the shader does not compile or disagrees with its twin.
    """
    with _LOCK:
        if shader not in _FUNCTIONS:
            build = partial(compile_and_probe, shader, numbers, device)
            _FUNCTIONS[shader] = checked_or_warn(build, name_of(shader), shader.buffers[-1])
        return _FUNCTIONS[shader]


def compile_and_probe(shader: Shader, numbers: Sequence[float], device: torch.device) -> Callable[..., None]:
    """Compile a generated shader, compare it with its twin, and give its function. Raises whatever went wrong."""
    function = getattr(torch.mps.compile_shader(source_of(shader)), name_of(shader))
    # Positive values reach the logarithms and roots that the others turn into NaN.
    for seed, is_positive in enumerate((False, True)):
        _Probe(shader, numbers, torch.Generator().manual_seed(seed), is_positive).check(function, device)
    if planted := _non_finite_values(shader):
        _Probe(shader, numbers, torch.Generator().manual_seed(2), False).check(function, device, planted)
    return function


def _non_finite_values(shader: Shader) -> tuple[float, ...]:
    """The values to plant in a probe, so that it catches fast math: those for which the results are defined."""
    for part in shader.parts:
        integer_reads = [index for term in part.terms if term.is_integer for _, index in term.operands]
        integer_reads += [store.term for store in part.stores if shader.buffers[store.access.buffer or 0] in INTEGERS]
        if not all(part.terms[index].is_integer for index in integer_reads):
            return ()  # no integer stands for a NaN
    # At infinity, torch's own GELU and power depend on the processor.
    formulas = repr([term.expression for part in shader.parts for term in part.terms])
    return (math.nan,) if "gelu" in formulas or "power" in formulas else (math.nan, math.inf, -math.inf)


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


class _Probe:
    """Small random operands for a shader. Each access gets a stretch of its buffer to itself."""

    def __init__(self, shader: Shader, numbers: Sequence[float], generator: torch.Generator, is_positive: bool) -> None:
        self.shader, self.numbers, self.generator, self.is_positive = shader, numbers, generator, is_positive
        self.buffers = [torch.zeros(0, dtype=dtype) for dtype in shader.buffers]
        self.geometries = [self._geometry(part) for part in shader.parts]
        # An access without an offset needs the start of its buffer.
        for part, geometry in zip(shader.parts, self.geometries):
            accesses = [(term.access, False) for term in part.terms] + [store[1:] for store in part.stores]
            for access, is_summed in accesses:
                if access and not access.has_offset:
                    self._place(part, access, geometry, [], is_summed)

    def _geometry(self, part: ShaderPart) -> Geometry:
        length = 2 * part.lanes * part.batch + 7 if part.loops else part.lanes * part.batch - 5 if part.lanes else 37
        outer = [2] * (part.column_axes - 1)
        shape = [*[3, 2, 3, 1, 2, 1, 1, 1][: part.axes], *outer, _divide_up(length, math.prod(outer))]
        strides = []
        for column_stride in part.column_strides:
            step = 2 if column_stride is None else column_stride
            padded = [*(size + 1 for size in shape[:-1]), shape[-1] * step + 1]
            walk = [*(math.prod(padded[axis + 1 :]) for axis in range(len(shape) - 1)), step]
            strides.append([stride if step or axis < part.axes else 0 for axis, stride in enumerate(walk)])
        return Geometry(shape, strides, [], _divide_up(math.prod(shape[: part.axes]), 2))

    def check(self, function: Callable[..., None], device: torch.device, planted: Sequence[float] = ()) -> None:
        work = [self._prepare(part, geometry) for part, geometry in zip(self.shader.parts, self.geometries)]
        for part, (sources, _) in zip(self.shader.parts, work) if planted else ():
            self._plant(part, sources, planted)
        layout, threads = layout_of(self.shader, self.geometries, _divide_up)
        placed = [buffer.to(device, copy=True) for buffer in self.buffers]
        function(layout, list(self.numbers), *placed, threads=threads, group_size=GROUP)
        found = [buffer.cpu() for buffer in placed]
        numbers = iter(self.numbers)
        for part, geometry, (sources, places) in zip(self.shader.parts, self.geometries, work):
            scalars = (index for index, term in enumerate(part.terms) if term.kind == "scalar" and not term.is_integer)
            sources |= {index: torch.tensor(next(numbers)) for index in scalars}
            attempts = [self._twin(part, geometry, sources, nudge) for nudge in (0.0, _NUDGE, -_NUDGE, None, None)]
            for store, place, (expected, *nudged) in zip(part.stores, places, zip(*attempts)):
                _compare(found[store.access.buffer or 0][place], expected, nudged)

    def _plant(self, part: ShaderPart, sources: dict[int, Tensor], values: Sequence[float]) -> None:
        """Put each value at a random place of each float operand that is read along the rows."""
        for index, term in enumerate(part.terms):
            if term.access and term.access.buffer is not None and part.column_strides[term.access.walk] != 0:
                buffer, places = self.buffers[term.access.buffer], sources[index].flatten()
                if buffer.is_floating_point():
                    chosen = places[torch.randperm(len(places), generator=self.generator)[: len(values)]]
                    buffer[chosen] = buffer.new_tensor(values)

    def _prepare(self, part: ShaderPart, geometry: Geometry) -> tuple[dict[int, Tensor], list[Tensor]]:
        """The values of the terms that come from outside, and where each result will lie. Fills in the integers."""
        sources: dict[int, Tensor] = {}
        integers = geometry.integers
        assert isinstance(integers, list)
        for index, term in enumerate(part.terms):
            if term.access:
                sources[index] = self._place(part, term.access, geometry, integers)
            elif term.kind == "scalar" and term.is_integer:
                integers.append(geometry.shape[-1] // 2)
                sources[index] = torch.tensor(integers[-1])
            elif term.kind == "lookup":
                sources[index] = self._lookup(term, sources[term.operands[0][1]], integers)
        places = [self._place(part, store.access, geometry, integers, store.is_summed) for store in part.stores]
        return sources, places

    def _place(
        self, part: ShaderPart, access: Access, geometry: Geometry, integers: list[int], is_summed: bool = False
    ) -> Tensor:
        """The position of each element in the access's buffer, which grows to hold them."""
        taken = 0 if access.buffer is None else len(self.buffers[access.buffer])
        offset = taken + 1 if access.has_offset else 0
        integers += [offset] * access.has_offset
        if is_summed:
            places = torch.arange(geometry.blocks * geometry.shape[-1])
        else:
            indices = torch.meshgrid(*map(torch.arange, geometry.shape), indexing="ij")
            places = sum(
                (i * stride for i, stride in zip(indices, geometry.strides[access.walk])), torch.tensor(offset)
            ).flatten(part.axes)
        if access.buffer is not None:
            self._grow(access.buffer, int(places.max()) + 1)
        return places

    def _grow(self, index: int, length: int) -> None:
        buffer = self.buffers[index]
        values = torch.randn(max(length - len(buffer), 0), generator=self.generator) * 2
        values = values.abs() if self.is_positive or buffer.dtype == torch.uint8 else values
        self.buffers[index] = torch.cat([buffer, values > 1 if buffer.dtype == torch.bool else values.to(buffer.dtype)])

    def _lookup(self, term: Term, index: Tensor, integers: list[int]) -> Tensor:
        dtype = self.shader.buffers[term.tables[0]]
        example = LOOKUPS[term.expression].example(int(index.max()) + 1, dtype, self.generator)
        for buffer, table in zip(term.tables, example.tables):
            self.buffers[buffer] = table.flatten()
        integers += example.settings
        return example.elements[index]

    def _twin(
        self, part: ShaderPart, geometry: Geometry, sources: dict[int, Tensor], nudge: float | None
    ) -> Iterator[Tensor]:
        """The part's results in torch, with each term off by the share `nudge`. None means up or down at random."""
        values: list[Tensor] = []
        shape = *geometry.shape[: part.axes], math.prod(geometry.shape[part.axes :])
        for index, term in enumerate(part.terms):
            operands = {name: values[operand] for name, operand in term.operands}
            if term.kind == "formula":
                value = in_torch(term.expression, operands)
            elif term.kind == "reduction":
                reduce = torch.sum if term.expression == "row_sum" else torch.amax
                value = reduce(operands["x"].expand(shape), -1, keepdim=True)
            elif term.access and term.access.buffer is not None:
                value = self.buffers[term.access.buffer][sources[index]]
            else:
                value = sources[index]
            is_inexact = value.is_floating_point() and term.kind in ("formula", "reduction")
            value = value.long() if term.is_integer else value.float()
            if is_inexact and not term.is_integer:
                signs = torch.randn(value.shape, generator=self.generator).sign()
                value = value * (1 + (signs * _NUDGE if nudge is None else nudge))
            values.append(value)
        height = _divide_up(math.prod(shape[:-1]), geometry.blocks)
        for store in part.stores:
            result = values[store.term].expand(shape)
            if store.is_summed:
                result = torch.cat([block.sum(0) for block in result.reshape(-1, shape[-1]).split(height)])
            elif part.column_strides[store.access.walk] == 0:
                result = result[..., :1].expand(shape)
            yield result.to(self.shader.buffers[store.access.buffer or 0])


def _compare(found: Tensor, expected: Tensor, nudged: Sequence[Tensor]) -> None:
    """Raise unless a shader's result is close to its twin's.

    A formula can be anything, such as the sine of a huge product, so only the elements that survive nudging count.
    """
    limit = TOLERANCES.get(found.dtype, 0.0)
    found, expected = found.double(), expected.double()
    stable = torch.ones_like(expected, dtype=torch.bool)
    for other in nudged:
        stable &= torch.isclose(other.double(), expected, limit / 2, limit / 2, equal_nan=True)
    torch.testing.assert_close(found[stable], expected[stable], rtol=limit, atol=limit, equal_nan=True)
