"""The contents of a value that is known at load: a tensor of the file, or a folded result."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from onnx_mps.ir.arrays import onnx_type_of, to_array, to_tensor


class Role(enum.Enum):
    CONSTANT = enum.auto()  # part of the program: may be folded, and stays out of the state_dict
    LEARNED = enum.auto()  # a Parameter
    FROZEN = enum.auto()  # a persistent buffer: running statistics, quantised weights


class Provenance(enum.Enum):
    """What the exporter shows about where a tensor came from."""

    UNKNOWN = enum.auto()
    PARAMETER = enum.auto()
    NO_PARAMETER = enum.auto()
    MODULE_STATE = enum.auto()  # a parameter or a buffer, or folded from one
    LITERAL = enum.auto()  # written in the model's code

    @property
    def is_module_state(self) -> bool:
        return self in (Provenance.PARAMETER, Provenance.MODULE_STATE)


class Binding(NamedTuple):
    """Where a weight belongs in the file: stored tensor number `site` is `weight[rows]`, transposed, reshaped.

    blocks: for a weight that is only part of the stored tensor, such as one direction's gates of an LSTM. The weight
        is that many blocks of equal size, and these are their positions among all such blocks of the tensor.
    offset: what the stored tensor has added to the weight.
    """

    site: int
    shape: tuple[int, ...]
    transposed: bool = False
    rows: tuple[int, int] | None = None
    blocks: tuple[int, ...] | None = None
    offset: int = 0


@dataclass(eq=False)
class Data:
    """A tensor that is known at load, with a way to read it.

    Weights are read only when their layer is built, and never kept here, so each is in memory once.

    name: the best name that the exporter left.
    read, read_transposed: give a new CPU tensor on each call.
    read_packed: the file's bytes, for a type that has several elements to a byte.
    overwrites: by site, what a saved file holds in place of the tensors that were folded into this one.
    """

    onnx_type: int
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    name: str = ""
    bindings: tuple[Binding, ...] = ()
    role: Role = Role.CONSTANT
    read_transposed: Callable[[], Tensor] | None = None
    read_packed: Callable[[], Tensor] | None = None
    provenance: Provenance = Provenance.UNKNOWN
    overwrites: dict[int, np.ndarray] = field(default_factory=dict)
    known_array: np.ndarray | None = field(default=None, repr=False)

    @classmethod
    def of(cls, array: np.ndarray) -> Data:
        return cls(onnx_type_of(array), array.shape, lambda: to_tensor(array), known_array=array)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def array(self) -> np.ndarray:
        return to_array(self.read(), self.onnx_type) if self.known_array is None else self.known_array

    def derived(self, read: Callable[[], Tensor], **changes: Any) -> Data:
        """A tensor with this one's name, role and bindings, whose contents `read` gives."""
        return replace(self, read=read, read_transposed=None, read_packed=None, known_array=None, **changes)

    def laid_out(self, shape: tuple[int, ...], transposed: bool) -> Data:
        """The same weight, transposed (a matrix only) and then reshaped."""

        def read() -> Tensor:
            if not transposed:
                return self.read().reshape(shape)
            return (self.read_transposed() if self.read_transposed else self.read().T.contiguous()).reshape(shape)

        bindings = tuple(binding._replace(transposed=binding.transposed != transposed) for binding in self.bindings)
        return self.derived(read, shape=shape, bindings=bindings)
