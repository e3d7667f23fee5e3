"""Where the modules of a loaded model stand in its file: for each call, the values that it reads and gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import fx

from onnx_mps.export.grafting import add_node, attach, detach, scopes_of
from onnx_mps.ir import Graph, Node, Origin, Value
from onnx_mps.ir.quantizers import DEQUANTIZE, QLINEAR
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.program import Program
from onnx_mps.passes.quantized.forms import PRODUCTS, Codes, FloatForm, float_form

BranchKey = tuple[Origin, str]


class CallSite(NamedTuple):
    """One call of the module at `path`. Values go by their names in the file, which are empty where it has none.

    origin: for a layer, the file's node that gives its result.
    callee: for a block or a chain, its program with the names of this very call.
    in_list: the caller runs the list that holds the module, however long that is.
    branch: the If that holds the call, and which of its subgraphs. A merged decoder has the same names in both.
    used: where `gives` are only some of the module's results, their positions among all.
    """

    path: str
    reads: tuple[str, ...]
    gives: tuple[str, ...]
    origin: Origin | None
    callee: Program | None
    in_list: bool
    branch: BranchKey | None = None
    used: tuple[int, ...] = ()

    @property
    def has_own_results(self) -> bool:
        """Whether the call's results are values of the file, other than its arguments.

        Some exist only in the lowered code, and an Identity that stands for a dropped layer has none.
        """
        return bool(self.gives) and all(name and name not in self.reads for name in self.gives)


def call_sites_in(code: Program, outer: BranchKey | None = None) -> Iterator[CallSite]:
    """Every call of a module in the program, in running order, each block before the modules in it."""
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
        used=get(program.USED, ()),
    )


class Boundary(NamedTuple):
    """The values that a call reads and gives in a graph. An argument is None where the file has no such value."""

    graph: Graph
    visible: Mapping[str, Value]
    arguments: list[Value | None]
    results: list[Value]


class Boundaries:
    """Finds the boundary of each call in a graph, by the names that its values had before any edit."""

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
        """The values that a call reads and gives.

        None if a result is not in the file, or only inside a function, or cannot be told from its namesakes.

        Where a quantised layer has no floats at its ends, this adds them to the graph.
        """
        found = None if site.callee else self.node(site)
        form = float_form(found[1]) if found and found[1].kind in QLINEAR else None
        if found and form and form.kind in PRODUCTS:
            x, y = _open_qlinear(found[0], form)
            return Boundary(found[0], {}, [x], [y])
        holders = [(graph, names) for graph, names in self._scopes if all(name in names.maps[0] for name in site.gives)]
        if len(holders) > 1:
            holders = [(graph, names) for graph, names in holders if self._is_branch_of(site, graph)]
        if len(holders) != 1 or not site.has_own_results:
            return None
        ((graph, visible),) = holders
        arguments, results = [visible.get(name) for name in site.reads], [visible[name] for name in site.gives]
        if not site.callee and _shares_its_codes(results[0]):
            return None
        if not site.callee and arguments == [None]:
            arguments = [_dequantized_input(graph, results[0])]
        return Boundary(graph, visible, arguments, results)


def _open_qlinear(graph: Graph, form: FloatForm) -> tuple[Value, Value]:
    """Write a QLinear layer as a float one between conversions, as QDQ files do. Gives its input and its result."""
    name, codes = form.node.origins[0].name, form.node.output

    def add(op: str, *inputs: Value | None, **attributes: Any) -> Value:
        return add_node(graph, name if op == form.kind else name and f"{name}_{op}", op, *inputs, **attributes)

    x, weight = (operand.dequantized(add) for operand in form.inputs)
    bias = form.bias and Codes(form.bias, add("Mul", *(each.scale for each in form.inputs)), None, 0).dequantized(add)
    y = add(form.kind, x, weight, bias, **form.attributes)
    detach(codes)
    attach(
        graph, add("QuantizeLinear", y, form.result_scale, form.result_zero_point) if form.result_scale else y, codes
    )
    return x, y


def _dequantized_input(graph: Graph, result: Value) -> Value | None:
    """The floats that an integer product's codes stand for, given the layer's result."""
    last = result.producer
    candidates = [last, *(value.producer for value in last.present_inputs)] if last else []  # past a bias
    for node in candidates:
        if node and node.kind == "Mul" and (form := float_form(node)):
            return form.inputs[0].dequantized(partial(add_node, graph, ""))
    return None


def _shares_its_codes(result: Value) -> bool:
    """Whether other nodes read the rows of a quantised table as integers, and so would miss a change of `result`."""
    node = result.producer
    return bool(node and node.kind in DEQUANTIZE and node.present_inputs[0].only_user is not node)
