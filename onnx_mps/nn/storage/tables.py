"""An fx graph as rows of plain data. Only a graph that a user has edited is stored so; any other is lowered again.

torch.fx would pickle its generated code and trace that again, which fails where the code branches on shapes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import fx

from onnx_mps.errors import UnsupportedError
from onnx_mps.ir import Origin
from onnx_mps.ir.operators import find
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP

_STORED_META = (
    program.VALUE, program.OPERATOR, program.PLACE, program.REASON, program.PATH, program.READS, program.GIVES,
    program.REUSED, program.NO_AUTOCAST, LOOP,
)  # fmt: skip


class Step(NamedTuple):
    """Stands for the result of an earlier row."""

    row: int


def table_of(graph: fx.Graph) -> list[tuple[Any, ...]]:
    rows = {node: Step(row) for row, node in enumerate(graph.nodes)}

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
        if isinstance(argument, Step):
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
