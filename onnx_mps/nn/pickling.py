"""The state of a block for pickle and copy: the kept graph, the block's place in it, its tensors and its children.

It holds no generated code, except for an fx graph that a user has edited, which is stored as a table of plain data.
torch.fx would pickle the graph's code and trace that again, which fails where the code branches on shapes.

Pickles name classes and functions by path. When one of those moves, list its old path in `onnx_mps.compat`.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from onnx_mps.errors import OnnxMpsError, UnsupportedError
from onnx_mps.ir import Origin
from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.ir.operators import find
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.options import FORMAT
from onnx_mps.lowering.program import CONSTANT_PREFIX, Constant, Program
from onnx_mps.nn.ties import hook_untrainable

if TYPE_CHECKING:
    from onnx_mps.nn.block import Block

_STORED_META = (
    program.VALUE, program.OPERATOR, program.PLACE, program.REASON, program.PATH, program.READS, program.GIVES,
    program.USED, program.REUSED, program.NO_AUTOCAST, LOOP,
)  # fmt: skip

# Made again from the rest of the state.
_DERIVED = {
    "onnx_inputs", "onnx_outputs", "_onnx_program", "_onnx_code", "_onnx_unedited", "_onnx_bodies", "_onnx_host",
    "_graph", "_compiled_call_impl", "_onnx_compiled",
}  # fmt: skip


class _Constants(dict[str, Any]):
    """A block's constant buffers. A pickle leaves them out, since it makes them again, but a deep copy gets its own.

    Code that averages one model's buffers into another's must not find the same tensor in both.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        with torch.inference_mode(False):
            return {name: copy.deepcopy(tensor, memo) for name, tensor in self.items()}


def state_of(block: Block) -> dict[str, Any]:
    attributes = {name: value for name, value in vars(block).items() if name not in _DERIVED}
    attributes["_buffers"] = {name: x for name, x in block._buffers.items() if not name.startswith(CONSTANT_PREFIX)}
    edited = _plain(block.onnx_program) if block.onnx_graph_edited else None
    constants = _Constants({name: x for name, x in block._buffers.items() if name.startswith(CONSTANT_PREFIX)})
    return {"format": FORMAT, "attributes": attributes, "edited": edited, "constants": constants}


def restore(block: Block, state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise OnnxMpsError(
            f"This module was saved in format {state['format']} by a newer onnx-mps. Upgrade to open it."
        )
    nn.Module.__setstate__(block, state["attributes"])
    if state["edited"]:
        block._onnx_install(_program(state["edited"]), edited=True)
    else:
        block._onnx_install(block._onnx_kept.lowered.programs[block._onnx_path])
    block._buffers.update(state.get("constants", {}))
    hook_untrainable(block)


def _plain(code: Program) -> dict[str, Any]:
    return {
        "graph": table_of(code.graph),
        "bodies": {number: table_of(body) for number, body in code.bodies.items()},
        # As arrays, so that torch.load's map_location leaves them on the host.
        "constants": {name: (to_numpy(each.tensor), each.wide) for name, each in code.constants.items()},
        "host": {name: to_numpy(x) if isinstance(x, Tensor) else x for name, x in vars(code.host).items()},
    }


def _program(plain: dict[str, Any]) -> Program:
    code = Program(
        graph_of(plain["graph"]),
        {number: graph_of(table) for number, table in plain["bodies"].items()},
        {name: Constant(from_numpy(array), wide) for name, (array, wide) in plain["constants"].items()},
    )
    vars(code.host).update({name: from_numpy(value) for name, value in plain["host"].items()})
    return code


class ResultOf(NamedTuple):
    """An argument in a graph's table that stands for the result of an earlier row."""

    row: int


def table_of(graph: fx.Graph) -> list[tuple[Any, ...]]:
    """An fx graph as one row of plain data for each node."""
    rows = {node: ResultOf(row) for row, node in enumerate(graph.nodes)}

    def plain(argument: Any) -> Any:
        if isinstance(argument, dict):
            return {name: plain(item) for name, item in argument.items()}
        if isinstance(argument, list | tuple):
            return (list if isinstance(argument, list) else tuple)(map(plain, argument))
        return rows[argument] if isinstance(argument, fx.Node) else argument

    table = []
    for node in graph.nodes:
        meta = {key: node.meta[key] for key in _STORED_META if key in node.meta}
        meta[program.ORIGINS] = [tuple(origin) for origin in program.origins_of(node)]
        operator = find(*meta[program.OPERATOR]) if program.OPERATOR in meta else None
        target = None if operator and operator.function is node.target else node.target
        table.append((node.op, node.name, target, plain(node.args), plain(node.kwargs), meta))
    return table


def graph_of(table: list[tuple[Any, ...]]) -> fx.Graph:
    graph = fx.Graph()
    nodes: list[fx.Node] = []

    def linked(argument: Any) -> Any:
        if isinstance(argument, ResultOf):
            return nodes[argument.row]
        if isinstance(argument, dict):
            return {name: linked(item) for name, item in argument.items()}
        return type(argument)(map(linked, argument)) if isinstance(argument, list | tuple) else argument

    for kind, name, target, arguments, keywords, meta in table:
        if target is None:
            domain, op, since = meta[program.OPERATOR]
            if (operator := find(domain, op, since)) is None:
                raise UnsupportedError([f"operator {op!r} of domain {domain!r}; register it before unpickling"])
            target = operator.function
        nodes.append(graph.create_node(kind, target, linked(arguments), linked(keywords), name))
        nodes[-1].meta = meta | {program.ORIGINS: tuple(Origin(*origin) for origin in meta[program.ORIGINS])}
    return graph
