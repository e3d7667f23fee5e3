"""What outlining needs to know about each node of the flat fx graph."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable

from torch import fx

from onnx_mps.lowering import program
from onnx_mps.lowering.builder import HOST, INT_KEYS, IS_FLOAT, SIZE_KEYS, SOURCE
from onnx_mps.ops.runtime import fill, place_small


def measured_tensor(node: fx.Node) -> fx.Node | None:
    """The tensor `x` if the node is `x.shape[axis]`, and otherwise None."""
    shape = node.args[0] if node.target is operator.getitem else None
    return shape.args[0] if isinstance(shape, fx.Node) and _is_shape(shape) else None  # type: ignore[return-value]


def _is_shape(node: fx.Node) -> bool:
    return node.target is getattr and node.args[1:] == ("shape",)


class NodeFacts:
    """Sorts the nodes of the flat graph by what they depend on.

    floating: sizes, constants and what the host makes of them. Each block that needs one computes it itself.
    learned: what depends on the values of weights.
    activations: what depends on those, or on a float input.
    """

    def __init__(self, graphs: Iterable[fx.Graph]) -> None:
        self.floating: set[fx.Node] = set()
        self.learned: set[fx.Node] = set()
        self.activations: set[fx.Node] = set()
        self._equal_to: dict[Hashable, Hashable] = {}
        for graph in graphs:
            for node in graph.nodes:
                self._classify(node)
                for keys in (*node.meta.get(SIZE_KEYS, ()), node.meta.get(INT_KEYS, ())):
                    self._join(keys)

    def _classify(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        if node.op in ("placeholder", "output"):
            self.activations.update([node] if node.meta.get(IS_FLOAT) else [])
        elif _is_shape(node):
            self.floating.add(node)
        elif program.PATH in node.meta or program.BODIES in node.meta or not self.learned.isdisjoint(sources):
            self.learned.add(node)
            self.activations.add(node)
        elif self.floating.issuperset(sources) and _is_cheap(node):
            self.floating.add(node)
        elif not self.activations.isdisjoint(sources):
            self.activations.add(node)

    def add_copy(self, node: fx.Node, copy: fx.Node) -> None:
        for group in (self.learned, self.activations):
            group.update([copy] if node in group else [])

    def pin(self, size: fx.Node) -> None:
        """Have a floating node, and what is made of it, computed in one place and passed on."""
        pending = [size]
        while pending:
            node = pending.pop()
            self.floating.discard(node)
            pending += [user for user in node.users if user in self.floating]

    def _join(self, keys: tuple[Hashable, ...]) -> None:
        names = [self.size_key((key,)) for key in keys if not isinstance(key, int)]
        for name in names[1:]:
            if name != names[0]:
                self._equal_to[name] = names[0]

    def size_key(self, keys: tuple[Hashable, ...]) -> Hashable:
        """One key for all sizes that are known to be equal: the number itself, if that is known."""
        key = keys[0] if keys else None
        while key in self._equal_to:
            key = self._equal_to[key]
        return key

    def key_of_int(self, node: fx.Node) -> Hashable:
        """The key of the size that an int equals, or None if nothing is known of it."""
        if (tensor := measured_tensor(node)) is not None and (axes := tensor.meta.get(SIZE_KEYS)):
            return self.size_key(axes[node.args[1]])
        return self.size_key(node.meta.get(INT_KEYS, ()))


def _is_cheap(node: fx.Node) -> bool:
    return SOURCE not in node.meta or (node.meta.get(program.PLACE) == HOST and is_pure(node))


def is_pure(node: fx.Node) -> bool:
    """Whether the node gives the same result whenever it is given the same arguments."""
    source = node.meta.get(SOURCE)
    return source is None or (source.operator is not None and not source.operator.random)


def may_repeat(node: fx.Node, facts: NodeFacts) -> bool:
    """Whether another block may compute the same tensor without weights, as each layer does of a mask.

    A trace of both compares their arguments.
    """
    makes_tensor = node not in facts.floating or SOURCE in node.meta or node.target in (fill, place_small)
    return node.op == "call_function" and makes_tensor and node not in facts.learned and is_pure(node)
