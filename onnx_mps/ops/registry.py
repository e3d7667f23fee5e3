"""How operators are registered. An operator is a function whose signature is its spec.

Positional parameters are the node's inputs, in order; their annotations say in what form each arrives.
An attribute named like a positional parameter fills it, so `axes` arrives alike as attribute or as input.
Keyword-only parameters are attributes, except those in `CONTEXT`. A `Literal` lists the values that are handled.
Whatever a node has and the signature lacks is refused at load.
"""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from torch import Tensor

from onnx_mps.ir.dtypes import Packed
from onnx_mps.ir.operators import Form, Operator, add

# Read on the host: free for constants and shape arithmetic, one wait for a value computed on the device.
Ints = Annotated[Sequence[int], Form.LIST]
Floats = Annotated[Sequence[float], Form.LIST]
Int = Annotated[int, Form.NUMBER]
Float = Annotated[float, Form.NUMBER]
Number = Annotated[int | float, Form.NUMBER]
HostTensor = Annotated[Tensor, Form.HOST_TENSOR]
# A scalar that the host knows arrives as a number. Of a node's `Operand`s at least one is always a tensor.
Operand = Annotated[Tensor | int | float, Form.OPERAND]
TensorOrNumber = Annotated[Tensor | int | float, Form.TENSOR_OR_NUMBER]
# A stored 2-bit or 4-bit weight arrives packed; anything else arrives as a tensor.
MaybePacked = Annotated[Tensor | Packed, Form.PACKED]

Function = TypeVar("Function", bound=Callable[..., Any])


def op(name: str, **details: Any) -> Callable[[Function], Function]:
    """Register the decorated function; `details` are the fields of `Operator`."""

    def register(function: Function) -> Function:
        add(Operator(function, name, **details))
        return function

    return register


def row(name: str, function: Function, *, prefix: str = "", **details: Any) -> Function:
    """Register a generated function. Assign it to its snake-case name, where pickle looks for it."""
    identifier = prefix + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if keyword.iskeyword(identifier) or hasattr(builtins, identifier):
        identifier += "_"
    function.__name__ = function.__qualname__ = identifier
    return op(name, **details)(function)
