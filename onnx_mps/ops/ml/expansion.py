"""The expansion of ai.onnx.ml nodes, which hold a whole model in their attributes, into simpler nodes at load.

An operator that takes the keyword `graph` gets values instead of tensors, and returns the values that replace its
outputs. Its tables thereby become constants, which move to the device with the module.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
from onnx import TensorProto

from onnx_mps.errors import ModelFileError
from onnx_mps.ir import INTERNAL, Value, constant
from onnx_mps.ops.registry import op

ml_op = partial(op, domain="ai.onnx.ml", axes="table")
# A step that several of the domain's operators expand into.
step = partial(op, domain=INTERNAL)

# The most elements that a step holds for all its rows at once. A larger batch is computed in parts.
MOST_ELEMENTS = 1 << 24


class NodeAdder(Protocol):
    def add(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Insert a node, and give its output."""


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise ModelFileError(complaint)


def floats(values: Any) -> Value:
    return constant(values, np.float32)


def integers(values: Any) -> Value:
    return constant(values, np.int64)


def matrix(values: Sequence[float], rows: int, name: str) -> np.ndarray:
    require(rows > 0 and values and len(values) % rows == 0, f"its {len(values)} {name} do not make {rows} equal rows")
    return np.array(values, np.float32).reshape(rows, -1)


def cast(graph: NodeAdder, x: Value, to: int = TensorProto.FLOAT) -> Value:
    return x if x.dtype == to else graph.add("Cast", x, to=to)


def as_rows(graph: NodeAdder, x: Value) -> Value:
    """A matrix with a row for each sample. A vector is one sample."""
    return x if x.rank == 2 else graph.add("Flatten", x, axis=-1)
