"""Outlining: the flat fx graph becomes one program for each module of the original.

`nodes` sorts the nodes, `calls` finds each call of each module, `extract` makes a graph of a call, and this file
repeats that until every module that is left has one program for all its calls.
"""

from __future__ import annotations

from collections import defaultdict

from torch import fx

from onnx_mps.importer.scopes import ExportedModules
from onnx_mps.lowering import program
from onnx_mps.lowering.builder import SOURCE, STACK
from onnx_mps.lowering.layer_specs import LayerSpec
from onnx_mps.lowering.outline.calls import Calls, ModuleCall, common_call
from onnx_mps.lowering.outline.extract import CycleError, Extractor, needs
from onnx_mps.lowering.outline.nodes import NodeFacts, may_repeat
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.tree import Tree
from onnx_mps.lowering.weightless import weightless_spec
from onnx_mps.ops import runtime

Callee = Program | LayerSpec


def outline(flat: Program, tree: Tree, exported: ExportedModules) -> dict[str, Callee]:
    """Split the flat program into blocks. Gives by path each block's program, and each weightless layer's spec."""
    facts = NodeFacts([flat.graph, *flat.bodies.values()])
    for node in (node for node in flat.own_nodes() if may_repeat(node, facts)):
        node.meta[program.REUSED] = True
    inlined: set[str] = set()
    while True:
        attempt = _Attempt(flat, tree, exported, facts, inlined)
        if not attempt.failed and not attempt.is_stale:
            return {path: callees[0] for path, callees in attempt.callees.items()}
        inlined |= attempt.failed


class _Attempt:
    """One try at outlining every scope that is not in `inlined`.

    failed: the scopes that turned out not to be functions.
    is_stale: the flat graph has changed under it.
    """

    def __init__(
        self, flat: Program, tree: Tree, exported: ExportedModules, facts: NodeFacts, inlined: set[str]
    ) -> None:
        self.flat, self.tree, self.exported, self.facts, self.inlined = flat, tree, exported, facts, inlined
        self.callees: dict[str, list[Callee]] = defaultdict(list)
        self.failed: set[str] = set()
        self.is_stale = False
        self.callees[""].append(self._program(self._graph(flat.graph, ""), ""))
        # One module has one program, whichever of its calls runs it.
        self.failed |= {path for path, (first, *others) in self.callees.items() if _differ(first, others)}

    def _graph(self, flat: fx.Graph, path: str) -> fx.Graph:
        calls = Calls(flat, path, self.tree, self.facts, self.exported, self.inlined)
        self.failed |= calls.ambiguous
        self.is_stale |= calls.is_stale
        _find_outputs(flat, calls, self.facts)
        *inner, root = calls.root.walk()
        for call in inner:
            extractor = self._extract(call, calls, None)
            if spec := self._layer(call):
                call.callee, call.inputs = spec, needs(call.steps[0])[:1]
                self._narrow_outside(call)
            else:
                call.callee = self._program(extractor.graph, call.path)
            self.callees[call.path].append(call.callee)
        return self._extract(root, calls, flat).graph

    def _extract(self, call: ModuleCall, calls: Calls, flat: fx.Graph | None) -> Extractor:
        while True:
            extractor = Extractor(call, calls, self.facts)
            try:
                if flat is None:
                    extractor.extract()
                else:
                    extractor.extract_root(flat)
            except CycleError as cycle:
                self.failed.add(cycle.call.path)
                at = call.steps.index(cycle.call)
                call.steps[at : at + 1] = cycle.call.steps
                continue
            for size in extractor.hidden_sizes:
                self._return_size(size, calls)
            return extractor

    def _return_size(self, size: fx.Node, calls: Calls) -> None:
        """Have a size read where its tensor is made, so that the next attempt makes it a result of that call."""
        (shape,) = size.all_input_nodes
        (tensor,) = shape.all_input_nodes
        tensor.append(shape)
        shape.append(size)
        size.meta[STACK] = calls.owner[tensor].stack()
        self.facts.pin(size)
        self.is_stale = True

    def _narrow_outside(self, call: ModuleCall) -> None:
        """Have the caller narrow a stock layer's float32 result in the next attempt, since the layer will not."""
        for step in call.steps:
            if call.parent and isinstance(step, fx.Node) and step.target in (runtime.narrow, runtime.narrow_mask):
                step.meta[STACK] = call.parent.stack()
                self.is_stale = True

    def _layer(self, call: ModuleCall) -> LayerSpec | None:
        """The spec of the stock layer that a call is, if it runs just one operator."""
        first = call.steps[0]
        if self.tree.find(call.path) or not isinstance(first, fx.Node) or SOURCE not in first.meta:
            return None
        source = first.meta[SOURCE]
        is_alone = all(isinstance(step, fx.Node) and step.meta.get(SOURCE) is source for step in call.steps)
        if not is_alone or len(call.outputs) != 1 or not first.args or first.args[0] not in call.inputs:
            return None
        return weightless_spec(source, self.exported.classes.get(call.path, ""))

    def _program(self, graph: fx.Graph, path: str) -> Program:
        result, pending = Program(graph, host=self.flat.host), [graph]
        while pending:
            for node in pending.pop().nodes:
                for number in node.meta.get(program.BODIES, ()):
                    result.bodies[number] = self._graph(self.flat.bodies[number], path)
                    pending.append(result.bodies[number])
                if node.op == "get_attr" and node.target in self.flat.constants:
                    result.constants[node.target] = self.flat.constants[node.target]
        return result


def _find_outputs(flat: fx.Graph, calls: Calls, facts: NodeFacts) -> None:
    """Set what each call returns: activations first, in the order in which they are read, so the main one leads."""
    for user in flat.nodes:
        for node in user.all_input_nodes if user in calls.owner else ():
            if node not in calls.owner:
                continue
            call, meeting = calls.owner[node], common_call(calls.owner[node], calls.owner[user])
            while call is not meeting and call.parent:
                call.outputs += [] if node in call.outputs else [node]
                call = call.parent
    for call in calls.root.walk():
        call.outputs.sort(key=lambda node: node not in facts.activations)


def _differ(first: Callee, others: list[Callee]) -> bool:
    return bool(others) and any(_fingerprint(other) != _fingerprint(first) for other in others)


def _fingerprint(callee: Callee) -> object:
    if not isinstance(callee, Program):
        return callee
    rows: dict[fx.Node, tuple[str, int]] = {node: ("row", row) for row, node in enumerate(callee.own_nodes())}
    return [
        (
            node.op,
            node.op == "placeholder" or node.target,
            *fx.node.map_arg((node.args, node.kwargs), lambda read: rows[read]),
        )
        for node in rows
    ]
