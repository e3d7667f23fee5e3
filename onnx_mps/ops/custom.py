"""Users' own operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from onnx_mps.ir.operators import CUSTOM
from onnx_mps.ops.registry import Function, op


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
