"""Names the ONNX node behind an exception. It is read off the traceback, so a pass that succeeds pays nothing."""

from __future__ import annotations

from collections.abc import Sequence
from types import TracebackType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, fx

from onnx_mps.errors import ExecutionError, InputError, OnnxMpsError
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.program import CALLEE, PATH, origins_of
from onnx_mps.mps.workarounds import late_errors
from onnx_mps.nn.code import Code, call_in_turn
from onnx_mps.text import printable

if TYPE_CHECKING:
    from onnx_mps.nn.block import Block

_ORDINARY = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def explain(error: Exception, block: Block, given: Sequence[Any]) -> OnnxMpsError | None:
    """The error to raise in place of this one, which names the ONNX node.

    It is None for the errors that callers and torch catch by type, which get a note.
    """
    # A checkpoint ends its second run early with an exception of its own.
    if isinstance(error, OnnxMpsError) or type(error).__module__ == "torch.utils.checkpoint":
        return None
    if explained := late_errors.explained(error):  # the node that was running only happened to wait
        return explained
    expected = block.onnx_program.graph.find_nodes(op="placeholder")
    if len(given) != len(expected):
        return InputError(
            f"The block {block._onnx_path!r} takes {len(expected)} inputs, but got {len(given)}. "
            "A forward pre-hook on it shows what the model passes."
        )
    codes = [block._onnx_code, *block._onnx_bodies.values()]
    if (found := _failed_node(error.__traceback__, codes)) is None:
        return None
    node, arguments = found
    origins = [str(origin) for origin in origins_of(node)]
    where = origins[0] if origins else f"module {node.meta[PATH]!r}" if PATH in node.meta else f"step {node.name}"
    if origins[1:]:
        where += f", fused with {', '.join(origins[1:])},"
    inputs = ", ".join(_describe(argument) for argument in arguments if not callable(argument))
    message = f"Running {where} failed on inputs ({inputs})"
    if isinstance(error, torch.OutOfMemoryError) or not isinstance(error, _ORDINARY) or torch.compiler.is_compiling():
        error.add_note(message)
        return None
    return ExecutionError(f"{message}: {printable(str(error).strip())}")


def _failed_node(traceback: TracebackType | None, codes: list[Code]) -> tuple[fx.Node, Sequence[Any]] | None:
    """The innermost node that was running, and its arguments."""
    found: tuple[fx.Node, Sequence[Any]] | None = None
    in_turn: list[fx.Node] = []
    while traceback is not None:
        frame = traceback.tb_frame
        if code := next((code for code in codes if code.run.__code__ is frame.f_code), None):
            in_turn = code.lines[traceback.tb_lineno - 1]
            values = {node: frame.f_locals.get(code.variables[node]) for node in in_turn[0].all_input_nodes}
            found = in_turn[0], fx.node.map_arg(in_turn[0].args, values.get)
            in_turn = in_turn if LOOP in in_turn[0].meta else _calls_of_chain(in_turn[0])
        elif frame.f_code is call_in_turn.__code__ and frame.f_locals.get("index", len(in_turn)) < len(in_turn):
            node = in_turn[frame.f_locals["index"]]
            found, in_turn = (node, [frame.f_locals["x"]]), _calls_of_chain(node)
        traceback = traceback.tb_next
    return found


def _calls_of_chain(call: fx.Node) -> list[fx.Node]:
    return [node for node in call.meta[CALLEE].graph.nodes if node.op == "call_module"] if CALLEE in call.meta else []


def _describe(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_describe, value[:8]))}{', ...' * (len(value) > 8)}]"
    return repr(value)
