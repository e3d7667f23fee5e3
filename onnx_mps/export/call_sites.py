"""Where the modules of a loaded model stand in its file: for each call, the values that it reads and gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import fx, nn

from onnx_mps.export.float_ends import dequantized_input, is_qlinear_layer, open_qlinear, shares_its_codes
from onnx_mps.export.grafting import scopes_of
from onnx_mps.ir import Graph, Node, Origin, Value
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.program import Program
from onnx_mps.nn.kept import KeptGraph


class LoadedFrom(NamedTuple):
    """The place at which a model, a block or a quantised layer was loaded. It keeps it when it is copied or moved."""

    kept: KeptGraph
    path: str


def loaded_from(module: nn.Module) -> LoadedFrom | None:
    state = vars(module)
    return LoadedFrom(state["_onnx_kept"], state["_onnx_path"]) if "_onnx_kept" in state else None


def chain_loaded_from(module: nn.Module) -> LoadedFrom | None:
    """Where a Sequential was loaded. Users edit those freely, so it says nothing about its children now."""
    place = vars(module).get("_onnx_loaded_at")
    return place and LoadedFrom(*place)


Branch = tuple[Origin, str]


class CallSite(NamedTuple):
    """One call of the module at `path`. Values go by their names in the file, which are empty where it has none.

    origin: for a layer, the file's node that gives its result.
    callee: for a block or a chain, its program with the names of this very call.
    in_list: the caller runs the list that holds the module, however long that is.
    branch: the If that holds the call, and which of its subgraphs. A merged decoder has the same names in both.
    """

    path: str
    reads: tuple[str, ...]
    gives: tuple[str, ...]
    origin: Origin | None
    callee: Program | None
    in_list: bool
    branch: Branch | None = None

    @property
    def has_own_results(self) -> bool:
        """False where a result exists only in the lowered code, and for an Identity that stands for a dropped layer."""
        return bool(self.gives) and all(name and name not in self.reads for name in self.gives)


def call_sites_in(code: Program, outer: Branch | None = None) -> Iterator[CallSite]:
    """In running order, each block before the modules that it calls."""
    branches = {
        code.bodies[number]: (origin, name)
        for node in code.own_nodes()
        if len(node.meta.get(program.BODIES, ())) == 2
        for origin in program.origins_of(node)[:1]
        for number, name in zip(node.meta[program.BODIES], ("then_branch", "else_branch"))
        if number in code.bodies
    }
    for node in code.own_nodes():
        branch = branches.get(node.graph, outer)
        if node.op == "call_module" and program.PATH in node.meta:
            yield _site(node)._replace(branch=branch)
        if program.CALLEE in node.meta:
            yield from call_sites_in(node.meta[program.CALLEE], branch)


def _site(node: fx.Node) -> CallSite:
    get = node.meta.get
    origin = next(iter(program.origins_of(node)), None)
    return CallSite(
        get(program.PATH, ""),
        get(program.READS, ()),
        get(program.GIVES, ()),
        origin,
        get(program.CALLEE),
        LOOP in node.meta,
    )


class Boundary(NamedTuple):
    """A site in a graph. An argument is None where the file has no such value."""

    graph: Graph
    visible: Mapping[str, Value]
    arguments: list[Value | None]
    results: list[Value]


class Boundaries:
    """Finds values by the names that they had before any edit."""

    def __init__(self, graph: Graph) -> None:
        self._scopes = list(scopes_of(graph))
        self._nodes: dict[Origin, list[tuple[Graph, Node]]] = defaultdict(list)
        for holder, _ in self._scopes:
            for node in (node for node in holder.nodes if node.origins):
                self._nodes[node.origins[0]].append((holder, node))

    def node(self, site: CallSite) -> tuple[Graph, Node] | None:
        """The node that gives a layer's result, with its graph. None if it is inside a function."""
        found = self._nodes.get(site.origin, []) if site.origin else []
        if len(found) > 1:
            found = [(graph, node) for graph, node in found if self._is_branch_of(site, graph)]
        return found[0] if len(found) == 1 else None

    def _is_branch_of(self, site: CallSite, graph: Graph) -> bool:
        switches = self._nodes.get(site.branch[0], []) if site.branch else []
        return bool(site.branch and len(switches) == 1 and switches[0][1].subgraphs.get(site.branch[1]) is graph)

    def find(self, site: CallSite) -> Boundary | None:
        """None if a result is not in the file, or only inside a function, or cannot be told from its namesakes.

        Where a quantised layer has no floats at its ends, this adds them to the graph.
        """
        if not site.callee and (found := self.node(site)) and is_qlinear_layer(found[1]):
            x, y = open_qlinear(*found)
            return Boundary(found[0], {}, [x], [y])
        holders = [(graph, names) for graph, names in self._scopes if all(name in names.maps[0] for name in site.gives)]
        if len(holders) > 1:
            holders = [(graph, names) for graph, names in holders if self._is_branch_of(site, graph)]
        if len(holders) != 1 or not site.has_own_results:
            return None
        ((graph, visible),) = holders
        arguments, results = [visible.get(name) for name in site.reads], [visible[name] for name in site.gives]
        if not site.callee and shares_its_codes(results[0]):
            return None
        if not site.callee and arguments == [None]:
            arguments = [dequantized_input(graph, results[0])]
        return Boundary(graph, visible, arguments, results)
