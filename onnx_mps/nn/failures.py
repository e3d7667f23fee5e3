"""Names the ONNX node behind an exception. It is read off the traceback, so a pass that succeeds pays nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from onnx_mps.errors import ExecutionError, OnnxMpsError
from onnx_mps.lowering.program import Code, origins_of
from onnx_mps.text import printable

_ORDINARY = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def explain(error: Exception, codes: Sequence[Code]) -> ExecutionError | None:
    """The error to raise in its place; None for those that callers and torch catch by type, which get a note."""
    found, traceback = None, error.__traceback__
    while traceback is not None:
        found = next(filter(None, (code.failed_node(traceback) for code in codes)), found)
        traceback = traceback.tb_next
    if found is None or isinstance(error, OnnxMpsError):
        return None
    node, values = found
    origins = [str(origin) for origin in origins_of(node)]
    where = origins[0] if origins else f"step {node.name}"
    if origins[1:]:
        where += f", fused with {', '.join(origins[1:])},"
    arguments = fx.node.map_arg(node.args, lambda argument: values.get(argument.name))
    inputs = ", ".join(_describe(argument) for argument in arguments if not callable(argument))
    message = f"Running {where} failed on inputs ({inputs})"
    if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, _ORDINARY) or torch.compiler.is_compiling():
        error.add_note(message)
        return None
    return ExecutionError(f"{message}: {printable(str(error).strip())}")


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value[:8]))}{', ...' * (len(value) > 8)}]"
    return repr(value)
