"""How operators are registered. An operator is a function whose signature is its spec.

Positional parameters are the node's inputs, in order; their annotations say in what form each arrives.
An attribute named like a positional parameter fills it, so `axes` arrives alike as attribute or as input.
Keyword-only parameters are attributes, except those in `CONTEXT`. A `Literal` lists the values that are handled.
Whatever a node has and the signature lacks is refused at load.
Operators that share attributes declare them once, on the function that reads them: see `with_attributes_of`.
"""

from __future__ import annotations

import builtins
import inspect
import keyword
import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

from torch import Tensor

from onnx_mps.ir.dtypes import Packed
from onnx_mps.ir.operators import CUSTOM, Form, Operator, add
from onnx_mps.ops.helpers.shapes import like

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
    """Register the decorated function; `details` are the fields of `Operator`.

    Unless `scales` lists them, those of an operator that is `quantized` or `rounds` are the inputs named like a scale.
    """

    def register(function: Function) -> Function:
        inputs = inspect.getfullargspec(function).args if details.get("quantized") or details.get("rounds") else []
        add(Operator(function, name, **{"scales": tuple(each for each in inputs if "scale" in each), **details}))
        return function

    return register


def contrib_op(name: str, **details: Any) -> Callable[[Function], Function]:
    """Register an operator of onnxruntime's domain.

    Unless told otherwise, the first output has the type and rank of the first input.
    """
    return op(name, **{"domain": "com.microsoft", "ranks": like(0), **details})


def with_attributes_of(other: Callable[..., Any], *, without: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Declare that a function's `**attributes` are the keyword-only parameters of `other`, to which it passes them."""

    def declare(function: Function) -> Function:
        signature = inspect.signature(function, eval_str=True)
        *own, _ = signature.parameters.values()
        shared = [
            parameter
            for name, parameter in inspect.signature(other, eval_str=True).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name not in (*signature.parameters, *without)
        ]
        function.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
        return function

    return declare


def row(name: str, function: Function, *, prefix: str = "", **details: Any) -> Function:
    """Register a generated function. Assign it to its snake-case name, where pickle looks for it."""
    identifier = prefix + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if keyword.iskeyword(identifier) or hasattr(builtins, identifier):
        identifier += "_"
    function.__name__ = function.__qualname__ = identifier
    return op(name, **details)(function)


def register_op(name: str, domain: str = "", **details: Any) -> Callable[[Function], Function]:
    """Serve the operator `name` of `domain` with a plain function, for models loaded from now on.

    Positional parameters are the node's inputs and keyword-only ones its attributes. It returns a tensor, or a tuple
    for several outputs. `details` are the fields of `onnx_mps.ops.registry.Operator`, such as `since` and `weights`.
    """

    def register(function: Function) -> Function:
        # torch.fx needs a named function; the user's may be a lambda, a partial or any other callable.
        def custom_operator(*inputs: Any, **attributes: Any) -> tuple[Any, ...]:
            results = function(*inputs, **attributes)
            return tuple(results) if isinstance(results, tuple | list) and details.get("outputs") != 1 else (results,)

        custom_operator.__signature__ = inspect.signature(function, eval_str=True)  # type: ignore[attr-defined]
        # Nothing shows that it is pure, so unless told, two calls are never merged.
        settings = {"random": True, **details, "outputs": None}
        op(name, domain=CUSTOM + domain.removesuffix("ai.onnx"), **settings)(custom_operator)
        return function

    return register
