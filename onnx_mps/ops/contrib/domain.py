"""Registration in the com.microsoft domain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx_mps.ops.helpers.shapes import like
from onnx_mps.ops.registry import Function, op


def contrib_op(name: str, **details: Any) -> Callable[[Function], Function]:
    """Register an operator of onnxruntime's domain.

    Unless told otherwise, the first output has the type and rank of the first input.
    """
    return op(name, **{"domain": "com.microsoft", "ranks": like(0), **details})
