"""Registration of operators that a table row describes."""

from __future__ import annotations

import builtins
import keyword
import re
from typing import Any

from onnx_mps.ops.registry import Function, op


def row(name: str, function: Function, *, prefix: str = "", **details: Any) -> Function:
    """Register a generated function. Assign it to its snake-case name, where pickle looks for it."""
    identifier = prefix + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if keyword.iskeyword(identifier) or hasattr(builtins, identifier):
        identifier += "_"
    function.__name__ = function.__qualname__ = identifier
    return op(name, **details)(function)
