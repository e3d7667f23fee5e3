"""Makes a graph of one call: it finds the call's arguments, and reads sizes from them."""

from __future__ import annotations

import heapq
import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator

from torch import fx

from onnx_mps.lowering import program
from onnx_mps.lowering.builder import SIZE_KEYS
from onnx_mps.lowering.outline.calls import Calls, ModuleCall
from onnx_mps.lowering.outline.nodes import NodeFacts, measured_tensor
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.tree import is_under

NodeOrCall = fx.Node | ModuleCall


class CycleError(Exception):
    """Raised where a path leaves `call` and comes back, so that no single call can do its work."""

    def __init__(self, call: ModuleCall) -> None:
        self.call = call


def needs(step: NodeOrCall) -> list[fx.Node]:
    return step.inputs if isinstance(step, ModuleCall) else step.all_input_nodes


def gives(step: NodeOrCall) -> list[fx.Node]:
    return step.outputs if isinstance(step, ModuleCall) else [step]


class Extractor:
    """Builds `graph` for a call whose inner calls are built.

    hidden_sizes: reads of the size of a tensor that stays inside an inner call, which must then return the size.
    """

    def __init__(self, call: ModuleCall, calls: Calls, facts: NodeFacts) -> None:
        self.call, self.graph = call, fx.Graph()
        self.hidden_sizes: set[fx.Node] = set()
        self._calls, self._facts = calls, facts
        self._local: dict[fx.Node, fx.node.Argument] = {}
        self._parameters: dict[fx.Node, fx.Node] = {}
        self._sizes: dict[Hashable, tuple[fx.Node, int]] = {}
        self._once: dict[Hashable, fx.Node] = {}

    def extract_root(self, flat: fx.Graph) -> None:
        """Build the graph of the outermost call, whose arguments and results are the flat graph's."""
        for node in flat.find_nodes(op="placeholder"):
            self._define(node, self.graph.node_copy(node))
        self._add_steps()
        self._copy(flat.output_node())

    def extract(self) -> None:
        """Build the graph of an inner call, and set the call's `inputs`."""
        inside = {node for step in self.call.steps for node in gives(step)}
        for node in (node for step in self.call.steps for node in needs(step)):
            if node not in inside and node not in self._facts.floating:
                self._get(node)
        self._add_steps()
        results = [self._get(node) for node in self.call.outputs]
        self.graph.output(results[0] if len(results) == 1 else tuple(results))
        self.call.inputs = sorted(self._parameters, key=self._precedence)
        for node in reversed(self.call.inputs):
            first = next(iter(self.graph.nodes))
            if first is not self._parameters[node]:
                first.prepend(self._parameters[node])

    def _precedence(self, node: fx.Node) -> tuple[bool, ...]:
        """The sort key of an argument: activations, with feature maps before vectors, then masks, weights and sizes."""
        is_vector = len(node.meta.get(SIZE_KEYS, "any")) < 3
        return node in self._facts.floating, program.is_weight(node), node not in self._facts.activations, is_vector

    def _add_steps(self) -> None:
        for step in self._in_order():
            if isinstance(step, ModuleCall):
                self._add_call(step)
            else:
                self._define(step, self._copy(step))

    def _in_order(self) -> list[NodeOrCall]:
        """The call's steps in the file's order, except that an inner call waits for all its arguments."""
        steps = self.call.steps
        index_of = {node: index for index, step in enumerate(steps) for node in gives(step)}
        awaited = [{index_of[node] for node in self._tensors_read(step) if node in index_of} for step in steps]
        followers = defaultdict(list)
        for index, sources in enumerate(awaited):
            for source in sources:
                followers[source].append(index)
        ready, order = [index for index, sources in enumerate(awaited) if not sources], []
        while ready:
            order.append(heapq.heappop(ready))
            for follower in followers[order[-1]]:
                awaited[follower].remove(order[-1])
                if not awaited[follower]:
                    heapq.heappush(ready, follower)
        if len(order) < len(steps):
            raise CycleError(_call_on_cycle(steps, awaited))
        return [steps[index] for index in order]

    def _tensors_read(self, step: NodeOrCall) -> Iterator[fx.Node]:
        """The arguments of a step, and the tensors whose sizes it reads."""
        pending, seen = list(needs(step)), set()
        while pending:
            node = pending.pop()
            if node not in self._facts.floating:
                yield node
            elif node not in seen:
                seen.add(node)
                pending += node.all_input_nodes

    def _add_call(self, call: ModuleCall) -> None:
        arguments = tuple(self._get(node) for node in call.inputs)
        node = self.graph.create_node("call_module", self._relative(call.path), arguments, name="block")
        if isinstance(call.callee, Program):
            node.meta[program.CALLEE] = call.callee
        else:  # a layer, which stands for its one node
            assert isinstance(call.steps[0], fx.Node)
            node.meta.update(call.steps[0].meta | call.outputs[0].meta)
        node.meta[program.PATH] = call.path
        node.meta[program.READS] = tuple(each.meta.get(program.VALUE, "") for each in call.inputs)
        node.meta[program.GIVES] = tuple(each.meta.get(program.VALUE, "") for each in call.outputs)
        for index, output in enumerate(call.outputs):
            is_one = len(call.outputs) == 1
            self._define(output, node if is_one else self.graph.call_function(operator.getitem, (node, index)))

    def _define(self, node: fx.Node, local: fx.Node) -> fx.Node:
        self._local[node] = local
        for axis, keys in enumerate(node.meta.get(SIZE_KEYS, ())):
            self._sizes[self._facts.size_key(keys)] = local, axis
        return local

    def _get(self, node: fx.Node) -> fx.node.Argument:
        # Not by recursion, since a chain of arithmetic on sizes may be long.
        pending = [node]
        while pending:
            wanted = pending.pop()
            if wanted not in self._local and (missing := self._resolve(wanted)):
                pending += [wanted, *missing]
        return self._local[node]

    def _resolve(self, node: fx.Node) -> list[fx.Node]:
        """Give the node a meaning in this graph, or return the nodes that need one first."""
        if self._holds(node):
            self._define(node, self._copy(node))
        elif node not in self._facts.floating:
            self._define(node, self._parameter(node))
        elif (size := self._size(node)) is not None:
            self._local[node] = size
        elif missing := [source for source in node.all_input_nodes if source not in self._local]:
            return missing
        else:
            self._local[node] = self._copy(node)
        return []

    def _size(self, node: fx.Node) -> fx.node.Argument:
        """Read an int from a tensor at hand that has it as a size. None if it must be computed as in the flat graph."""
        tensor, key = measured_tensor(node), self._facts.key_of_int(node)
        if tensor is not None and (tensor in self._local or tensor in self._facts.floating or self._holds(tensor)):
            return None
        if isinstance(key, int):
            return key if tensor is not None else None
        if key in self._sizes:
            return self._read_size(*self._sizes[key], like=node)
        if tensor is None:
            return None
        if tensor in self._calls.owner and self.call in self._calls.owner[tensor].chain():
            self.hidden_sizes.add(node)
        return self._parameter(node)

    def _holds(self, weight: fx.Node) -> bool:
        return program.is_weight(weight) and is_under(weight.meta[program.PATH], self.call.path)

    def _read_size(self, tensor: fx.Node, axis: int, like: fx.Node) -> fx.Node:
        if tensor not in self._once:
            self._once[tensor] = self.graph.call_function(getattr, (tensor, "shape"))
        if (tensor, axis) not in self._once:
            self._once[tensor, axis] = self.graph.call_function(operator.getitem, (self._once[tensor], axis))
            self._once[tensor, axis].meta.update(like.meta)
        return self._once[tensor, axis]

    def _parameter(self, node: fx.Node) -> fx.Node:
        self._parameters[node] = self.graph.placeholder(f"input_{len(self._parameters)}")
        return self._parameters[node]

    def _copy(self, node: fx.Node) -> fx.Node:
        arguments, keywords = fx.node.map_arg((node.args, node.kwargs), self._get)
        target = self._relative(node.meta[program.PATH]) if program.PATH in node.meta else node.target
        copy = self.graph.create_node(node.op, target, arguments, keywords, node.name.rstrip("_0123456789") or None)
        copy.meta = dict(node.meta)
        return copy

    def _relative(self, path: str) -> str:
        if path == self.call.path:
            return program.OWN_LAYER
        return path[len(self.call.path) + 1 :] if self.call.path else path


def _call_on_cycle(steps: list[NodeOrCall], awaited: list[set[int]]) -> ModuleCall:
    index = next(index for index, sources in enumerate(awaited) if sources)
    visited: dict[int, int] = {}
    while index not in visited:
        visited[index] = len(visited)
        index = min(awaited[index])
    cycle = sorted(each for each, order in visited.items() if order >= visited[index])
    return next(step for each in cycle if isinstance(step := steps[each], ModuleCall))
