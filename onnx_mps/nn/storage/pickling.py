"""A module's state for pickle and copy. torch.fx would trace the generated code again, which branches on shapes.

Stored modules must open in every later release, so the state is made of built-in types, tensors and layers. It names
operators by their registry key. These Python paths are all that it needs, and must stay: `module.empty_module`,
`pickling.Step`, and the names in `layers` and `runtime`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, fx, nn

from onnx_mps.errors import OnnxMpsError, UnsupportedError
from onnx_mps.ir import Origin
from onnx_mps.ir.arrays import from_numpy, to_numpy
from onnx_mps.ir.operators import find
from onnx_mps.lowering import program
from onnx_mps.nn.calling import Port
from onnx_mps.nn.kept import Source

if TYPE_CHECKING:
    from onnx_mps.nn.module import OnnxModule

FORMAT = 1

# Rebuilt from the rest of the state.
_DERIVED = {
    "onnx_inputs",
    "onnx_outputs",
    "onnx_source",
    "_onnx_code",
    "_onnx_bodies",
    "_onnx_host",
    "_onnx_translation",
    "_graph",
    "_code",
    "_lineno_map",
    "_prologue_start",
    "_compiled_call_impl",
}
_STORED_META = (program.ORIGINS, program.VALUE, program.OPERATOR, program.PLACE, program.REASON)


class Step(NamedTuple):
    """Stands for the result of an earlier row."""

    row: int


def state_of(module: OnnxModule) -> dict[str, Any]:
    code = module.onnx_program
    return {
        "format": FORMAT,
        "attributes": {name: value for name, value in vars(module).items() if name not in _DERIVED},
        "inputs": [tuple(port) for port in module.onnx_inputs],
        "outputs": [tuple(port) for port in module.onnx_outputs],
        "source": module.onnx_source.to_plain(),
        "graphs": [_table(graph) for graph in (code.graph, *code.bodies)],
        "edited": module.onnx_graph_edited,
        # As arrays, so that torch.load's map_location leaves them on the host.
        "host": {
            name: to_numpy(value) if isinstance(value, Tensor) else value for name, value in vars(code.host).items()
        },
    }


def restore(module: OnnxModule, state: dict[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise OnnxMpsError(
            f"This module was saved in format {state['format']} by a newer onnx-mps. Upgrade to open it."
        )
    nn.Module.__setstate__(module, state["attributes"])
    module.onnx_inputs = tuple(Port(*port) for port in state["inputs"])
    module.onnx_outputs = tuple(Port(*port) for port in state["outputs"])
    module.onnx_source = Source.from_plain(state["source"])
    graph, *bodies = map(_graph, state["graphs"])
    code = program.Program(graph, bodies)
    vars(code.host).update({name: from_numpy(value) for name, value in state["host"].items()})
    module.install(code, state["edited"])


def _table(graph: fx.Graph) -> list[tuple[Any, ...]]:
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


def _graph(table: list[tuple[Any, ...]]) -> fx.Graph:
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
