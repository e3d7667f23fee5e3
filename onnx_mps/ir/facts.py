"""What inference knows about a value.

Types and ranks are relied on. Sizes are only evidence for recognising patterns: they follow from weights and
constants, never from what the file declares, and the translated code reads every size at run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto


class Symbol:
    """An integer known only at run time: `operation(*operands)`, or with no operation, simply unknown.

    Two sizes are known to be equal when they are the same object.
    """

    __slots__ = ("operands", "operation")

    def __init__(self, operation: Any = None, *operands: Any) -> None:
        self.operation, self.operands = operation, operands

    def __repr__(self) -> str:
        return f"s{id(self) >> 4 & 0xFFF:03x}"


class Declared(Symbol):
    """The size of an input's axis for which the file declares a number. Callers may pass another.

    is_vouched: whether the user says that none of the graph's constants came from this size.
    """

    __slots__ = ("is_vouched", "number")

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number, self.is_vouched = number, False


Shape = tuple[int | Symbol, ...]
Shapes = Sequence[Shape | None]


class Facts(NamedTuple):
    """The type and the sizes of a value, as far as they are known.

    containers: the wrappers around the tensor, outermost first, such as ("optional", "sequence"), or ("map",).
    contents: for shape arithmetic, an object array of ints and symbols.
    """

    dtype: int | None = None
    shape: Shape | None = None
    containers: tuple[str, ...] = ()
    contents: np.ndarray | None = None


UNKNOWN = Facts()


def unknown_sizes(rank: int | None) -> Shape | None:
    return None if rank is None else tuple(Symbol() for _ in range(rank))


def unwrap(proto: TypeProto) -> tuple[tuple[str, ...], Any]:
    """The containers of a type, and the tensor type inside them, if there is one."""
    containers: list[str] = []
    while (field := proto.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append(field.removesuffix("_type"))
        proto = getattr(proto, field).elem_type
    if field == "map_type":
        return (*containers, "map"), None
    return tuple(containers), getattr(proto, field) if field in ("tensor_type", "sparse_tensor_type") else None


def declared_facts(proto: TypeProto) -> Facts:
    containers, tensor = unwrap(proto)
    if tensor is None:
        return Facts(containers=containers)
    shape = tuple(Declared(axis.dim_value) if axis.dim_value > 0 else Symbol() for axis in tensor.shape.dim)
    return Facts(tensor.elem_type or None, shape if tensor.HasField("shape") and not containers else None, containers)


def either(first: Facts, second: Facts) -> Facts:
    """The facts that hold for a value that may have either of these."""
    shape = None
    if first.shape is not None and second.shape is not None and len(first.shape) == len(second.shape):
        shape = tuple(a if a == b else Symbol() for a, b in zip(first.shape, second.shape))
    return Facts(first.dtype or second.dtype, shape, max(first.containers, second.containers, key=len))
