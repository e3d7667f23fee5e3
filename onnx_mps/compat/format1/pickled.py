"""What a pickle of format 1 holds, and what that shows about how its module was loaded."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from onnx import TensorProto
from torch import Tensor, nn

from onnx_mps.compat.format1.names import inventory_of
from onnx_mps.compat.format1.replay import replayed
from onnx_mps.compat.inventory import Inventory, file_of, grouped, weight_at
from onnx_mps.errors import UnsupportedError
from onnx_mps.importer.converters import CONVERTED
from onnx_mps.importer.files import ModelFile
from onnx_mps.ir import Binding, Graph, Node, Value
from onnx_mps.ir.arrays import from_numpy
from onnx_mps.ir.operators import CUSTOM, find
from onnx_mps.lowering import program
from onnx_mps.lowering.options import Options
from onnx_mps.lowering.program import Constant, Program
from onnx_mps.nn.kept import KeptGraph
from onnx_mps.nn.pickling import graph_of

_OPTIMIZED = {"FusedAttention", "SwapAxes"}  # operators that only `optimize=True` made


class Row(NamedTuple):
    """A node of a pickled fx graph."""

    op: str
    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    meta: dict[str, Any]


class Pickled:
    """The state of a pickled module of format 1.

    root: a plain module with the old one's children, tensors, hooks and other attributes.
    tables: the fx graph, and then its subgraphs.
    """

    def __init__(self, state: dict[str, Any]) -> None:
        self.state, self.is_edited = state, state["edited"]
        self.root = nn.Module()
        self.root.__setstate__(state["attributes"])
        self.tables = [[Row(*row) for row in table] for table in state["graphs"]]
        self.rows = [row for table in self.tables for row in table]
        self.operators = {row.meta[program.OPERATOR] for row in self.rows if program.OPERATOR in row.meta}
        for domain, op, since in self.operators:
            if domain.startswith(CUSTOM) and find(domain, op, since) is None:
                domain = domain.removeprefix(CUSTOM)
                raise UnsupportedError([f"operator {op!r} of domain {domain!r}; register it before unpickling"])

        source = state["source"]
        bindings = grouped((path, Binding(*binding)) for path, binding in source["ledger"])
        self.inventory = Inventory(bindings, {path: layer[0] for path, layer in source["layers"].items()})
        for path in [path for path in self.inventory.layers if path.startswith(CONVERTED)]:
            del self.inventory.layers[path]
        for row in (row for row in self.rows if row.op == "call_module"):
            self.inventory.origins[row.target].update(output for _, _, output in row.meta[program.ORIGINS])

    @property
    def has_values(self) -> bool:
        """Whether the tensors have their values yet.

        torch's oldest file format fills tensors after unpickling. Until then they can be moved, but not packed.
        """
        tensors = (x for x in (*self.root.parameters(), *self.root.buffers()) if x.layout == torch.strided)
        return not any(getattr(x.untyped_storage(), "_torch_load_uninitialized", False) for x in tensors)

    def at(self, path: str, start: nn.Module | None = None) -> Any:
        """The module or tensor at a path, or None if the user has removed it."""
        found: Any = self.root if start is None else start
        for step in path.split(".") if path else ():
            found = getattr(found, step, None)
        return found

    def file(self) -> ModelFile:
        source = self.state["source"]
        return file_of(source["skeleton"], source["kept"], self.inventory, partial(weight_at, self.root))

    def was_learned(self, path: str) -> bool:
        owner, _, name = path.rpartition(".")
        if owner in self.inventory.layers:
            return not name.startswith("running_")
        return isinstance(self.at(path), nn.Parameter) or self.at(f"{path}_orig") is not None

    def options(self) -> Options:
        """Guess the options of `load`, which were not stored: those that give the same weights and fused operators."""
        parameters = list(self.root.parameters())
        looks_frozen = bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
        fused = {op for _, op, _ in self.operators} & _OPTIMIZED
        guesses = [(not looks_frozen, True), (looks_frozen, True), (not looks_frozen, False)]
        for trainable, optimize in guesses:
            graph = replayed(self.file(), Options(trainable, optimize), self.converted)
            float64 = "narrow" if self._was_narrowed(graph) else "exact"
            if float64 == "narrow":
                graph = replayed(self.file(), Options(trainable, optimize, float64), self.converted)
            holds_the_same = _parts(inventory_of(graph)) == _parts(self.inventory)
            if holds_the_same and (fused or not any(node.op in _OPTIMIZED for node in graph.walk())):
                return Options(trainable, optimize, float64)
        is_packed = any(rows for _, rows in _parts(self.inventory))
        return Options(not (looks_frozen or is_packed), True, float64)

    def _was_narrowed(self, exact: Graph) -> bool:
        """Whether the graph computes in float64, and the stored code shows no trace of that."""
        if not any(value.dtype == TensorProto.DOUBLE for node in exact.walk() for value in node.outputs):
            return False
        traces = [
            *(torch.float64 in row.args or row.kwargs.get("to") == TensorProto.DOUBLE for row in self.rows),
            *("float64" in row.meta.get(program.REASON, "") for row in self.rows),
            *self.root._onnx_host_weights,  # type: ignore[misc]
        ]
        return not any(traces)

    @cached_property
    def converted(self) -> dict[str, list[int | None]]:
        """For each node that an onnx2torch converter served, which of its inputs the converter's module takes."""
        calls = {
            row.meta[program.ORIGINS][0][2]: [None if step is None else table[step.row] for step in row.args]
            for table in self.tables
            for row in table
            if row.op == "call_module" and row.target.startswith(f"{CONVERTED}.") and row.meta[program.ORIGINS]
        }
        nodes = KeptGraph(Options(format=1), {}, {}).graph(self.file()).walk() if calls else ()
        served = [node for node in nodes if node.origins[0].output in calls]
        return {node.origins[0].output: self._positions(node, calls[node.origins[0].output]) for node in served}

    def _positions(self, node: Node, arguments: list[Row | None]) -> list[int | None]:
        inputs = {position: value for position, value in enumerate(node.inputs) if value}
        known = [
            next((at for at, value in inputs.items() if row and self._gives(row, value)), None) for row in arguments
        ]
        # A value whose name a rewrite has dropped is taken to be in the file's order.
        others = (at for at in sorted(inputs, key=lambda at: inputs[at].data is not None) if at not in known)
        return [next(others, None) if row and at is None else at for row, at in zip(arguments, known)]

    def _gives(self, row: Row, value: Value) -> bool:
        if row.op != "get_attr" or value.data is None:
            return row.meta.get(program.VALUE) == value.name
        if row.target in self.inventory.bindings:
            return tuple(self.inventory.bindings[row.target]) == value.data.bindings
        constant = self.at(row.target)
        if not isinstance(constant, Tensor) or constant.is_meta:
            return False
        return torch.equal(constant.cpu(), value.data.read().to(constant.dtype))

    def program(self) -> Program:
        tables = [[self._as_today(row) for row in table] for table in self.tables]
        graph, *bodies = map(graph_of, tables)  # type: ignore[arg-type]
        stored = {name: x for name, x in self.root._buffers.items() if name.startswith(program.CONSTANT_PREFIX)}
        constants = {name: Constant(x.cpu()) for name, x in stored.items() if x is not None}
        code = Program(graph, dict(enumerate(bodies)), constants)
        vars(code.host).update({name: from_numpy(value) for name, value in self.state["host"].items()})
        return code

    def _as_today(self, row: Row) -> Row:
        if row.op == "get_attr" and row.target == "run_subgraph":
            return row._replace(target=program.RUN_SUBGRAPH)
        has_path = row.op == "call_module" or (row.op == "get_attr" and row.target in self.inventory.bindings)
        return row._replace(meta=row.meta | {program.PATH: row.target}) if has_path else row


def _parts(inventory: Inventory) -> set[tuple[int, Any]]:
    return {(binding.site, binding.rows) for bindings in inventory.bindings.values() for binding in bindings}
