"""The calls of the original's modules, and the nodes that each of them runs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise, takewhile

from torch import fx

from onnx_mps.importer.scopes import ExportedModules, Stack
from onnx_mps.lowering import program
from onnx_mps.lowering.builder import SOURCE, STACK
from onnx_mps.lowering.layer_specs import LayerSpec
from onnx_mps.lowering.outline.nodes import NodeFacts, is_pure, measured_tensor
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.tree import Tree, is_under

_LONGEST_SHARED = 3  # steps from an activation that a block is given, to a result that its peers share


@dataclass(eq=False)
class ModuleCall:
    """One call of one module. `inputs` and `outputs` are nodes of the flat graph.

    steps: the nodes that it runs itself, and the calls that it makes.
    position: of its first node in the flat graph.
    """

    path: str
    parent: ModuleCall | None
    position: int = 0
    steps: list[fx.Node | ModuleCall] = field(default_factory=list)
    inputs: list[fx.Node] = field(default_factory=list)
    outputs: list[fx.Node] = field(default_factory=list)
    callee: Program | LayerSpec | None = None

    def chain(self) -> list[ModuleCall]:
        """The calls that are running while this one is, outermost first."""
        return [*self.parent.chain(), self] if self.parent else [self]

    def stack(self) -> Stack:
        return tuple(call.path for call in self.chain() if call.path)

    def walk(self) -> Iterator[ModuleCall]:
        """Yield this call and all calls inside it, the inner ones first."""
        for step in self.steps:
            if isinstance(step, ModuleCall):
                yield from step.walk()
        yield self


def common_call(first: ModuleCall, second: ModuleCall) -> ModuleCall:
    return first if first is second else [a for a, b in zip(first.chain(), second.chain()) if a is b][-1]


class Calls:
    """The tree of calls in one graph, which the module at `path` runs. The scopes in `inlined` get no call.

    owner: the call that runs each node, except for floating nodes and weights.
    ambiguous: scopes of which the file does not show how often they were called.
    is_stale: nodes were copied into scopes that have no call yet, so the calls must be found again.
    """

    def __init__(
        self, graph: fx.Graph, path: str, tree: Tree, facts: NodeFacts, exported: ExportedModules, inlined: set[str]
    ) -> None:
        self.root = ModuleCall(path, None)
        self.owner: dict[fx.Node, ModuleCall] = {}
        self.ambiguous: set[str] = set()
        self.is_stale = False
        self._tree, self._facts, self._exported = tree, facts, exported
        scoped = [node for node in graph.nodes if STACK in node.meta and node not in facts.floating]
        stacks = {
            stack: tuple(scope for scope in stack if is_under(scope, path) and scope not in inlined)
            for stack in {node.meta[STACK] for node in scoped}
        }
        self._stacks: dict[fx.Node, Stack] = {node: stacks[node.meta[STACK]] for node in scoped}
        self._order = {node: index for index, node in enumerate(n for n in scoped if n in facts.activations)}
        self._split(self.root, scoped, 0)
        for node in reversed(list(graph.nodes)):
            if node not in self.owner and node not in facts.floating and not program.is_weight(node):
                self.owner[node] = self._owner_of_helper(node)
            # A size is read where its tensor is, which another layer cannot see.
            if node in self.owner and STACK in node.meta and len(node.users) > 1 and not measured_tensor(node):
                self._undo_sharing(node)
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self._list_steps(graph)

    def _split(self, call: ModuleCall, nodes: list[fx.Node], depth: int) -> None:
        scopes: dict[str, list[fx.Node]] = defaultdict(list)
        for node in nodes:
            if len(self._stacks[node]) == depth:
                self.owner[node] = call
            else:
                scopes[self._stacks[node][depth]].append(node)
        for path, inside in scopes.items():
            for part in self._repetitions(path, inside, depth + 1):
                self._split(ModuleCall(path, call), part, depth + 1)

    def _repetitions(self, path: str, nodes: list[fx.Node], depth: int) -> list[list[fx.Node]]:
        """Split a scope's nodes into its calls.

        A module that was called several times shows the same work, on the same weights, that many times.
        """
        main = [node for node in nodes if node in self._facts.activations]
        period = _period([self._work(node) for node in main])
        firsts = main[::period]
        if len(firsts) < 2 or not self._was_called_again(path, main, period, depth):
            return [nodes]
        parts: list[list[fx.Node]] = [[] for _ in firsts]
        seen = 0
        for node in nodes:  # a mask or the like belongs to the call of the next activation
            parts[min(seen // period, len(parts) - 1)].append(node)
            seen += node in self._facts.activations
        return parts

    def _work(self, node: fx.Node) -> Hashable:
        weights = [source.target for source in node.all_input_nodes if program.is_weight(source)]
        return self._stacks[node], node.target, *weights

    def _was_called_again(self, path: str, main: list[fx.Node], period: int, depth: int) -> bool:
        """Whether repeated work in a scope comes from several calls, and not from a loop in one call."""
        own = [node for node in main if len(self._stacks[node]) == depth and program.PATH not in node.meta]
        if own and self._exported.numbers_calls:
            return len({node.meta[SOURCE].stack for node in own if SOURCE in node.meta}) > 1
        has_gaps = any(self._order[b] - self._order[a] > 1 for a, b in pairwise(main))
        if has_gaps or self._exported.classes.get(path, "").startswith("torch.nn."):
            return True
        members = {self._stacks[node][depth:][:1] or node.target for node in main}
        if not own and len(members) == 1:
            self.ambiguous.add(path)
        return any(program.PATH in source.meta for node in main[:period] for source in (node, *node.all_input_nodes))

    def _owner_of_helper(self, node: fx.Node) -> ModuleCall:
        """The call that runs a node which stands for none of the file's, such as a move to the device: its readers'."""
        readers = [self.owner[user] for user in node.users if user in self.owner]
        if node.op != "call_function" or not readers or any(s.op == "placeholder" for s in node.all_input_nodes):
            return self.root
        return reduce(common_call, readers)

    def _undo_sharing(self, node: fx.Node) -> None:
        """Give each layer its own copy of a node that the exporter computed once for all, and left in the first."""
        callers = self.owner[node].chain()
        chains = {user: self.owner[user].chain() for user in node.users if user in self.owner}
        others: dict[tuple[ModuleCall, ModuleCall], list[fx.Node]] = defaultdict(list)
        for user, chain in chains.items():
            left = [call for call in callers if call not in chain and any(call in each for each in chains.values())]
            pairs = ((own, twin) for own in reversed(left) for twin in reversed(chain) if twin not in callers)
            pair = next((pair for pair in pairs if self._are_alike(*pair)), None)
            if pair and is_pure(node) and self._follows_from_arguments(node, pair[0], _LONGEST_SHARED):
                others[pair].append(user)
        for (own, twin), users in others.items():
            node.meta[program.REUSED] = True
            with node.graph.inserting_before(min(users)):
                copy = node.graph.node_copy(node)
            inner = [twin.path + call.path.removeprefix(own.path) for call in callers[callers.index(own) + 1 :]]
            inner = list(takewhile(self._tree.can_be_block, inner))
            copy.meta[STACK] = (*twin.stack(), *inner)
            self.owner[copy] = twin
            self.is_stale |= bool(inner)
            self._facts.add_copy(node, copy)
            for user in users:
                user.replace_input_with(node, copy)

    def _are_alike(self, first: ModuleCall, second: ModuleCall) -> bool:
        """Whether two modules seem to be of one class: by their names, or by those of their children."""
        entries = [self._tree.find(call.path) for call in (first, second)]
        children = [set(entry.children) if entry else set() for entry in entries]
        # Older pickles may hold blocks that take the shared result as an argument.
        have_same_children = self._tree.format >= 3 and len(children[0]) > 1 and children[0] == children[1]
        return _kind_of(first) == _kind_of(second) or have_same_children

    def _follows_from_arguments(self, node: fx.Node, call: ModuleCall, steps: int) -> bool:
        """Whether none of the call's own weights go into the node, so that another call can compute it too."""
        if program.PATH in node.meta or program.BODIES in node.meta:
            return node in self.owner and call not in self.owner[node].chain()
        # A helper that comes earlier has no owner yet, so its inputs decide.
        if node not in self._facts.learned or (node in self.owner and call not in self.owner[node].chain()):
            return True
        return steps > 0 and all(self._follows_from_arguments(each, call, steps - 1) for each in node.all_input_nodes)

    def _list_steps(self, graph: fx.Graph) -> None:
        for node in graph.nodes:
            if node not in self.owner or node.op in ("placeholder", "output"):
                continue
            step: fx.Node | ModuleCall = node
            call: ModuleCall | None = self.owner[node]
            while call is not None:
                call.steps.append(step)
                if len(call.steps) > 1:
                    break
                call.position = self.position[node]
                step, call = call, call.parent


def _kind_of(call: ModuleCall) -> str:
    """The module's own name without its numbers, which repeated modules share."""
    return re.sub(r"[\d.]+$", "", call.path).rpartition(".")[2]


def _period(items: list[Hashable]) -> int:
    """The length of the shortest list of which this one is a whole number of copies."""
    count = len(items)
    return next((n for n in range(1, count) if count % n == 0 and items[n:] == items[:-n]), max(count, 1))
