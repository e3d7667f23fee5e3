"""Where the modules of a loaded model stand in its file: for each call, the values that it reads and gives."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import fx

from onnx_mps.export.grafting import add_node, attach, detach, scopes_of
from onnx_mps.ir import Graph, Node, Origin, Value
from onnx_mps.ir.quantizers import DEQUANTIZE, QLINEAR
from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.program import Program
from onnx_mps.passes.quantized.products import scaled_product

_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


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


def is_qlinear_layer(node: Node) -> bool:
    return node.kind in QLINEAR and QLINEAR[node.kind].op in ("Conv", "MatMul", "Gemm")


def open_qlinear(graph: Graph, node: Node) -> tuple[Value, Value]:
    """Write a QLinear layer as a float one between dequantising and quantising, as QDQ files do. Gives its ends."""
    form, name = QLINEAR[node.kind], node.origins[0].name

    def add(op: str, *inputs: Value | None, **attributes: Any) -> Value:
        present = list(inputs)
        while present[-1] is None:
            present.pop()
        return add_node(graph, name if op == form.op else name and f"{name}_{op}", op, *present, **attributes)

    def along(axis: int) -> dict[str, int]:
        return {"axis": axis} if (node.present_inputs[4].shape or (1,)) != (1,) else {}

    is_transposed = form.op == "Conv" or bool(node.attributes.get("transB"))
    x = add("DequantizeLinear", *node.inputs[:3])
    weight = add("DequantizeLinear", *node.inputs[3:6], **along(0 if is_transposed else 1))
    bias = {"Conv": node.input(8), "Gemm": node.input(6)}.get(form.op)
    if bias is not None:
        bias = add("DequantizeLinear", bias, add("Mul", node.inputs[1], node.inputs[4]), **along(0))
    settings = {key: value for key, value in node.attributes.items() if key in (*_WINDOW, "transB")}
    y, codes = add(form.op, x, weight, bias, **settings), node.output
    detach(codes)
    rounding = node.inputs[form.result : form.result + 2]
    attach(graph, add("QuantizeLinear", y, *rounding) if any(rounding) else y, codes)
    return x, y


def dequantized_input(graph: Graph, result: Value) -> Value | None:
    """The floats that an integer product's codes stand for, given the layer's result."""
    last = result.producer
    candidates = [last, *(value.producer for value in last.present_inputs)] if last else []  # past a bias
    for node in candidates:
        if node and node.kind == "Mul" and (found := scaled_product(node)):
            inputs = filter(None, (found.node.input(0), found.first_scale, found.node.input(2)))
            return add_node(graph, "", "DequantizeLinear", *inputs)
    return None


def shares_its_codes(result: Value) -> bool:
    """Whether other nodes read the rows of a quantised table as integers, and so would miss a change of `result`."""
    node = result.producer
    return bool(node and node.kind in DEQUANTIZE and node.present_inputs[0].only_user is not node)
