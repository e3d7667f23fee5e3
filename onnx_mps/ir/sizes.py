"""Arithmetic on sizes, which are ints or symbols. The same product, or the same broadcast, is always the same object.

So a batch that is merged with the heads and split off again is known to be the batch, and a size that has met a mask's
in one layer does not become a new one in the next.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable
from functools import reduce
from itertools import zip_longest
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from onnx import TensorProto

from onnx_mps.ir.facts import Shape, Symbol
from onnx_mps.ir.graph import Value
from onnx_mps.ir.search import reachable

Size = int | Symbol

SMALL = 64  # the most elements that count as shape arithmetic
SYMBOLIC_TYPES = frozenset({TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL})


class Derived(Symbol):
    """A size that follows from the sizes in `parts`, and is zero whenever one of them is."""

    __slots__ = ("__weakref__", "coefficient", "parts")

    def __init__(self, coefficient: int, parts: tuple[Symbol, ...]) -> None:
        super().__init__()
        self.coefficient, self.parts = coefficient, parts


class SizeProduct(Derived):
    """`coefficient` times all of `parts`, none of which is a product itself."""

    __slots__ = ()


class Broadcast(Derived):
    """What `parts` broadcast to: each is either that or 1."""

    __slots__ = ()


# Past this many parts a size is simply unknown, which keeps the work for a node bounded.
_MOST_PARTS = 16
_KNOWN: WeakValueDictionary[tuple[object, ...], Derived] = WeakValueDictionary()


def _derived(kind: type[Derived], coefficient: int, parts: Iterable[Symbol]) -> Symbol:
    ordered = tuple(sorted(parts, key=id))
    if len(ordered) > _MOST_PARTS or coefficient >= 2**63:
        return Symbol()
    key = (kind, coefficient, ordered)
    return _KNOWN.get(key) or _KNOWN.setdefault(key, kind(coefficient, ordered))


def _factors(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    if isinstance(size, SizeProduct):
        return size.coefficient, size.parts
    return (1, (size,)) if isinstance(size, Symbol) else (size, ())


def product(sizes: Iterable[Size]) -> Size:
    coefficient, parts = 1, list[Symbol]()
    for size in sizes:
        number, symbols = _factors(size)
        coefficient *= number
        parts.extend(symbols)
    if not parts or not coefficient:
        return coefficient
    return parts[0] if coefficient == len(parts) == 1 else _derived(SizeProduct, coefficient, parts)


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """One size divided by another, or None unless the division is known to be exact."""
    (above, have), (below, wanted) = _factors(dividend), _factors(divisor)
    if not below or above % below:
        return None
    if not wanted:
        return product([above // below, *have])
    left = Counter(have)
    left.subtract(wanted)
    return None if min(left.values()) < 0 else product([above // below, *left.elements()])


def broadcast(a: Size, b: Size) -> Size:
    """The size that two sizes broadcast to, supposing that they can."""
    if a == 1 or a == b:
        return b
    if b == 1 or not isinstance(a, Symbol):
        return a
    if not isinstance(b, Symbol):
        return b
    parts = {part for size in (a, b) for part in (size.parts if isinstance(size, Broadcast) else (size,))}
    return _derived(Broadcast, 1, parts)


def broadcast_shapes(*shapes: Shape) -> Shape:
    if all(shape == shapes[0] for shape in shapes):
        return shapes[0]
    columns = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
    return tuple(reduce(broadcast, column) for column in columns)[::-1]


def is_zero_whenever(size: Size, other: Size) -> bool:
    """Whether `other` being zero makes `size` zero."""
    return size == other or size == 0 or _roots(other) <= _roots(size)


def _roots(size: Size) -> set[Symbol]:
    """The sizes that are not derived themselves, and that this one is derived from."""
    found = reachable(size, lambda each: each.parts if isinstance(each, Derived) else ())
    return {each for each in found if isinstance(each, Symbol) and not isinstance(each, Derived)}


def is_size(item: Any) -> bool:
    """Whether the item is the size of an axis, and so not negative, as against a result of arithmetic."""
    return isinstance(item, Symbol) and item.operation in (None, operator.getitem)


def constant_contents(value: Value) -> np.ndarray | None:
    if value.is_constant and value.data and value.dtype in SYMBOLIC_TYPES and value.data.size <= SMALL:
        return value.data.array.astype(object)
    return None


def contents_of(value: Value) -> np.ndarray | None:
    """The ints and symbols that a value holds, if it is shape arithmetic."""
    return constant_contents(value) if value.data else value.facts.contents


def part_of(size: Size, parts: int) -> Size:
    """The size of one of so many equal parts, or a new symbol."""
    return quotient(size, parts) or Symbol()


def static_shape(value: Value) -> tuple[int, ...] | None:
    """The value's shape, if every size is a number."""
    sizes = tuple(n for n in value.shape or () if isinstance(n, int))
    return sizes if sizes == value.shape else None


def static_size(shape: Shape | None) -> int | None:
    """The number of elements, if it is known."""
    numbers = [size for size in shape or () if isinstance(size, int)]
    return math.prod(numbers) if shape is not None and len(numbers) == len(shape) else None
