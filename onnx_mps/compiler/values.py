"""What the compiler has in the place of tensors.

A `Stored` value lies in memory. The others are *lazy*: they say how to compute a tensor, and cost nothing until
something needs it in memory. That is how operators come to share a launch, and how a backward pass computes a tensor
again in place of saving it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from onnx_mps.compiler.symbols import Shape, Size, example
from onnx_mps.mps.kernels.generated.expressions import Expression
from onnx_mps.mps.kernels.generated.lookups import LOOKUPS
from onnx_mps.mps.kernels.generated.shader import ROW_REDUCTIONS

#: The formula for a tensor of its own with the elements of `x`. A plain "x" would be taken for `x` itself.
COPY = "-(-x)"


@dataclass(eq=False)
class Opaque:
    """A variable of the generated code, of which nothing is known.

    slot, weight: where it comes from if the segment does not make it: the number of a node, or of a weight.
    """

    slot: int | None = None
    weight: int | None = None

    @property
    def is_given(self) -> bool:
        return self.slot is not None or self.weight is not None


@dataclass(eq=False)
class HostCall:
    """A small tensor on the host that follows from sizes alone, as the call that would make it."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: Mapping[str, Any]


@dataclass(eq=False)
class Buffer:
    """A tensor that a variable of the generated code holds.

    shape, strides: of that tensor. Values may be any view of it.
    source: where it comes from, if the segment does not make it.
    recipe: the lazy value that it holds, if it can be computed again.
    rows: if it is a matrix that has been filled up with rows of zeros or other finite numbers, the true shape.
    """

    dtype: torch.dtype
    shape: Shape
    strides: Shape | None = None
    source: Opaque | None = None
    recipe: Value | None = None
    rows: Shape | None = None

    def whole(self) -> Stored:
        return Stored(self.shape, self.dtype, self, self.strides or dense_strides(self.shape))

    @property
    def is_given(self) -> bool:
        return self.source is not None

    @property
    def is_weight(self) -> bool:
        return self.source is not None and self.source.weight is not None


@dataclass(eq=False)
class Value:
    """The compiler's stand-in for a tensor on the device."""

    shape: Shape
    dtype: torch.dtype

    @property
    def size(self) -> Size:
        return math.prod(self.shape)

    @property
    def example_size(self) -> int:
        return math.prod(map(example, self.shape))

    @property
    def operands(self) -> Sequence[Value]:
        """The values that this one is computed from."""
        return ()


@dataclass(eq=False)
class Stored(Value):
    """A view of a buffer. Without a buffer, each element is the number of its own position."""

    buffer: Buffer | None
    strides: Shape
    offset: Size = 0

    def viewed(self, shape: Sequence[Size], strides: Sequence[Size] | None = None, shift: Size = 0) -> Stored:
        """Another view of the same memory, by default a contiguous one."""
        strides = dense_strides(shape) if strides is None else strides
        return Stored(tuple(shape), self.dtype, self.buffer, tuple(strides), self.offset + shift)

    @property
    def is_part(self) -> bool:
        """Whether it has some of the elements of the tensor in its buffer, and not all."""
        buffer = self.buffer
        return buffer is not None and 0 < self.example_size < math.prod(map(example, buffer.rows or buffer.shape))

    @property
    def example_elements(self) -> int:
        """How many distinct elements of an activation it reads. Weights are in memory anyway, and count as none."""
        if self.buffer is None or self.buffer.is_weight:
            return 0
        return math.prod(example(size) for size, stride in zip(self.shape, self.strides) if stride != 0)


@dataclass(eq=False)
class Formula(Value):
    """An elementwise formula of values, which are broadcast, and of numbers.

    expression: a tree over the variables. It may also be a reduction of the variable `x` to this shape, or a lookup
        at the variable `index`, which then takes `tables` and `settings`.
    """

    expression: Expression
    variables: Mapping[str, Any] = field(default_factory=dict)
    tables: Sequence[Stored] = ()
    settings: Sequence[Size] = ()

    @property
    def operands(self) -> Sequence[Value]:
        return [meaning for meaning in self.variables.values() if isinstance(meaning, Value)]

    @property
    def function(self) -> str | None:
        """The name of the outermost operation."""
        return self.expression[0] if isinstance(self.expression, tuple) else None

    @property
    def reduces(self) -> bool:
        return self.function in ROW_REDUCTIONS

    @property
    def span(self) -> Shape:
        """The shape that a reduction goes over."""
        return self.variables["x"].shape

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        """The axes that a reduction goes over, counted from the end."""
        return tuple(axis for axis in range(-len(self.shape), 0) if self.shape[axis] == 1 != self.span[axis])

    @property
    def is_heavy(self) -> bool:
        """Whether an element takes a loop."""
        return self.reduces or (self.function in LOOKUPS and LOOKUPS[self.function].is_heavy)


@dataclass(eq=False)
class Joined(Value):
    """Values side by side along an axis. Each is written straight into its place in the result."""

    axis: int
    parts: Sequence[Value]

    @property
    def operands(self) -> Sequence[Value]:
        return self.parts


@dataclass(eq=False)
class Reshaped(Value):
    """A lazy value in a shape that its operands cannot be viewed in. It is written through a view of its place."""

    inner: Value

    @property
    def operands(self) -> Sequence[Value]:
        return (self.inner,)


@dataclass(eq=False)
class Called(Value):
    """The result of a call that is cheap to repeat, such as one that unpacks weights. `emit` adds it to a schedule."""

    emit: Callable[[Any], Stored]
    sources: Sequence[Value]

    @property
    def operands(self) -> Sequence[Value]:
        return self.sources


def dense_strides(shape: Sequence[Size]) -> Shape:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * shape[axis + 1]
    return tuple(strides)


def zeros(shape: Sequence[Size], dtype: torch.dtype) -> Formula:
    return Formula(tuple(shape), dtype, 0.0)


def is_zero(value: Value) -> bool:
    return isinstance(value, Formula) and value.expression == 0.0


def positions(shape: Sequence[Size], strides: Sequence[Size] | None = None, first: Size = 0) -> Stored:
    """The numbers from `first` on, laid out like a tensor with these strides."""
    return Stored((), torch.int64, None, (), first).viewed(shape, strides)
