"""Matches the call stacks that a file records with the paths of the module tree."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from onnx_mps.importer.scopes import ExportedModules, Stack
from onnx_mps.ir import Graph, Node
from onnx_mps.lowering.tree import Tree, is_under

_LATER_CALL = re.compile(r"(.+)_\d+")


class Scopes:
    """The stack of each node as paths of the tree, down to the block that runs the node.

    classes: by path, the name of the original's class, where the file has it.
    """

    def __init__(self, graph: Graph, tree: Tree, exported: ExportedModules) -> None:
        self._tree = tree
        self._layers = {path: entry.layer for path, entry in tree.root.walk() if entry.layer}
        self._full_paths: dict[str, list[str]] = {}
        self._placed: dict[str, str] = {}
        nodes = [node for node in graph.walk() if node.stack]
        if exported.numbers_calls:
            for node in nodes:
                self._learn_full_paths(node)
            self._join_later_calls(nodes)
        self.classes = {self.path(scope): kind for scope, kind in exported.classes.items()}
        self._emptied = {path for node in nodes if node in tree.calls for path in self._without_its_layer(node)}
        self._stacks = {stack: self._blocks_of(stack) for stack in {node.stack for node in nodes}} | {(): ()}
        beside_layers = {self._stacks[node.stack] for node in nodes if node not in tree.calls and _is_work(node)}
        self._blocks = {path for stack in self._stacks.values() for path in stack if path not in self._layers}
        self._blocks |= {path for stack in beside_layers for path in stack}
        self._stacks = {raw: tuple(p for p in stack if p in self._blocks) for raw, stack in self._stacks.items()}

    def path(self, scope: str) -> str:
        if scope not in self._placed:
            self._placed[scope] = self._tree.place(self._full_path(scope))
        return self._placed[scope]

    def stack(self, node: Node) -> Stack:
        stack = self._stacks[node.stack]
        if node not in self._tree.calls:
            return stack
        layer = self._tree.calls[node][0]
        # The innermost scope may be that of a BatchNorm which was folded into the layer.
        if all(is_under(layer, path) for path in self._blocks_of(node.stack[:-1])):
            # A rewrite of the file may have lost the inner scopes, which the layer's path still shows.
            return tuple(path for path in (*ancestors(layer), layer) if path in self._blocks)
        # A layer that lives elsewhere, such as a shared embedding, is called from where both can be reached.
        return stack_holding(stack, [layer])

    def _blocks_of(self, stack: Stack) -> Stack:
        """The paths in a stack that may be blocks. Of the layers only a norm may, since timm's do more than normalise.

        That is because an adapter adds a product of its own to such a layer's, from the same input.
        """
        paths: list[str] = []
        for path in map(self.path, stack):
            layers = filter(None, map(self._layers.get, (*ancestors(path), path)))
            may_be_block = all(self._tree.format > 1 and "Norm" in layer.kind.__name__ for layer in layers)
            if path in self._emptied or not may_be_block:
                break
            if path and (not paths or is_under(path, paths[-1])):
                paths.append(path)
        return tuple(paths)

    def _without_its_layer(self, node: Node) -> list[str]:
        """The scopes around a layer that hold no weights, since those are named otherwise. They would be mere parts."""
        return [path for path in map(self.path, node.stack[:-1]) if self._tree.find(path) is None]

    def _full_path(self, scope: str) -> list[str]:
        steps = self._tree.steps(scope)
        for depth in range(len(steps), 0, -1):
            if (known := self._full_paths.get(".".join(steps[:depth]))) is not None:
                return known + steps[depth:]
        return steps

    def _learn_full_paths(self, node: Node) -> None:
        """Complete the scopes of a node from its weights' names, which also have the modules that were never called."""
        if node in self._tree.calls:
            owners = [self._tree.calls[node][0]]
        else:
            owners = [self._tree.paths[v].rpartition(".")[0] for v in node.present_inputs if v in self._tree.paths]
        steps = self._tree.steps(node.stack[-1])
        for owner in owners:
            full = owner.split(".")
            for depth, position in enumerate(_positions(steps, full)):
                self._full_paths.setdefault(".".join(steps[: depth + 1]), full[: position + 1])

    def _join_later_calls(self, nodes: list[Node]) -> None:
        """Take a scope like `relu_1` for the second call of `relu`, if it has no weights and does no other work."""
        kinds: dict[str, set[str]] = defaultdict(set)
        for node in nodes:
            kinds[node.stack[-1]].update([node.kind] if node.output.facts.contents is None else [])
        parents = {scope for node in nodes for scope in node.stack[:-1]}
        for scope in kinds:
            first = (match := _LATER_CALL.fullmatch(scope)) and match[1]
            if not first or first not in kinds or scope in parents or self._tree.find(self.path(scope)):
                continue
            if kinds[scope] <= kinds[first]:
                self._placed[scope] = self.path(first)


def _is_work(node: Node) -> bool:
    """Whether the node computes on more than sizes and stored tensors. Exporters spell plain norms with the others."""
    if node.kind in ("Cast", "Reshape"):
        return False
    return node.output.facts.contents is None and any(value.data is None for value in node.present_inputs)


def _positions(steps: list[str], full: list[str]) -> list[int]:
    """Where each of `steps` stands in `full`, if they all do, in order, and both end alike."""
    positions, end = [], len(full)
    for step in reversed(steps if steps[-1:] == full[-1:] else []):
        end = next((index for index in range(end - 1, -1, -1) if full[index] == step), -1)
        if end < 0:
            return []
        positions.append(end)
    return positions[::-1]


def ancestors(path: str) -> list[str]:
    """The paths of the modules around a path, outermost first and without the root."""
    steps = path.split(".")
    return [".".join(steps[:depth]) for depth in range(1, len(steps))]


def stack_holding(stack: Stack, paths: Iterable[str]) -> Stack:
    """The part of a stack whose modules contain all the paths."""
    paths = list(paths)
    return tuple(scope for scope in stack if all(is_under(path, scope) for path in paths))
