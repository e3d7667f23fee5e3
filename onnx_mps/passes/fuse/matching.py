"""Patterns written as formulas, such as `x * op("Sigmoid", x)`, and the rules that rewrite what they match.

A name stands for one thing throughout a pattern. All else is matched by structure, so a subexpression that is written
twice matches one node or two equal ones.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import ELEMENTWISE, FLOATS
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.graph import COMPUTED

_COMMUTATIVE = frozenset({"Add", "Mul", "Max", "And", "Or"})


class Match(NamedTuple):
    """A pattern's match: the values that its names stand for, and the nodes that it covers."""

    names: dict[str, Any]
    nodes: tuple[Node, ...] = ()

    def bind(self, name: str, meaning: Any) -> Iterator[Match]:
        if name not in self.names:
            yield Match({**self.names, name: meaning}, self.nodes)
        elif self.names[name] == meaning:
            yield self

    def is_private(self) -> bool:
        """Whether nothing else reads the values inside the pattern, so that a rewrite saves their work."""
        return all(user in self.nodes for node in self.nodes[1:] for user in node.output.users)

    def is_in_one_module(self) -> bool:
        """Whether a rewrite would leave every block its own inputs and outputs."""
        return all(node.stack == self.nodes[0].stack for node in self.nodes)

    def keeps_rank(self, x: Value) -> bool:
        """Whether no constant adds axes to `x` by broadcasting."""
        operands = [value for node in self.nodes if node.op in ELEMENTWISE for value in node.present_inputs]
        return all((value.rank or 0) <= (x.rank or 0) for value in operands if value.is_constant)


@dataclass(frozen=True)
class Pattern:
    """A formula that a part of a graph may match.

    matches: every way to extend a match to a value. kinds: the operators that can give such a value.
    """

    matches: Callable[[Value, Match], Iterable[Match]]
    kinds: frozenset[str] = frozenset()

    def __or__(self, other: Pattern) -> Pattern:
        def matches(value: Value, match: Match) -> Iterator[Match]:
            yield from self.matches(value, match)
            yield from other.matches(value, match)

        return Pattern(matches, self.kinds | other.kinds)

    def __add__(self, other: Pattern | float) -> Pattern:
        return op("Add", self, other)

    def __sub__(self, other: Pattern | float) -> Pattern:
        return op("Sub", self, other)

    def __mul__(self, other: Pattern | float) -> Pattern:
        return op("Mul", self, other)

    def __truediv__(self, other: Pattern | float) -> Pattern:
        return op("Div", self, other)

    def where(self, holds: Callable[[Value], object]) -> Pattern:
        return Pattern(lambda value, match: self.matches(value, match) if holds(value) else (), self.kinds)

    def whose_node(self, holds: Callable[[Node], object]) -> Pattern:
        return self.where(lambda value: value.producer and holds(value.producer))

    def binding(self, name: str, read: Callable[[Node], Any]) -> Pattern:
        """The same pattern, with a name for what `read` finds in the matched node. None is no match."""

        def matches(value: Value, match: Match) -> Iterator[Match]:
            for found in self.matches(value, match):
                if value.producer and (meaning := read(value.producer)) is not None:
                    yield from found.bind(name, meaning)

        return Pattern(matches, self.kinds)

    def first(self, value: Value) -> Match | None:
        return next(iter(self.matches(value, Match({}))), None)


def anything(name: str) -> Pattern:
    return Pattern(lambda value, match: match.bind(name, value))


def scalar(name: str) -> Pattern:
    """The pattern of a constant of one element. The name stands for the number."""
    return Pattern(lambda value, match: () if (found := number_in(value)) is None else match.bind(name, found))


def number(expected: float) -> Pattern:
    return Pattern(lambda value, match: (match,) if is_number(value, expected) else ())


def op(kind: str, *operands: Pattern | float) -> Pattern:
    """The pattern of the first output of a node whose first inputs match `operands`."""
    patterns = [operand if isinstance(operand, Pattern) else number(operand) for operand in operands]

    def matches(value: Value, match: Match) -> Iterator[Match]:
        node = value.producer
        if node is None or node.kind != kind or value is not node.output or len(node.inputs) < len(patterns):
            return
        match = Match(match.names, (*match.nodes, node))
        if kind not in _COMMUTATIVE:
            yield from _match_all(patterns, node.inputs, match)
        elif len(node.inputs) == 2:
            yield from _match_all(patterns, node.inputs, match)
            yield from _match_all(patterns, node.inputs[::-1], match)

    return Pattern(matches, frozenset({kind}))


def _match_all(patterns: Sequence[Pattern], values: Sequence[Value | None], match: Match) -> Iterator[Match]:
    if not patterns:
        yield match
    elif values[0] is not None:
        for found in patterns[0].matches(values[0], match):
            yield from _match_all(patterns[1:], values[1:], found)


def product(a: Pattern, b: Pattern, c: Pattern) -> Pattern:
    return (a * b) * c | (a * c) * b | (b * c) * a


def scaled(pattern: Pattern, factor: float) -> Pattern:
    return pattern * factor | pattern / (1 / factor)


def maybe_cast(pattern: Pattern) -> Pattern:
    return pattern | op("Cast", pattern)


def reduction(kind: str, of: Pattern) -> Pattern:
    """The pattern of a reduction that keeps its axes. All in one pattern have the same, named "axes"."""
    return op(kind, of).binding("axes", _reduced_axes)


def _reduced_axes(node: Node) -> tuple[int, ...] | None:
    """The axes that the node reduces, counted from the end."""
    rank, axes = node.present_inputs[0].rank, node.argument("axes", 1)
    if node.op == "GlobalAveragePool":
        axes = tuple(range(2, rank or 0))
    axes = [axes] if isinstance(axes, int) else axes
    if axes is COMPUTED or not axes or not node.attributes.get("keepdims", 1):
        return None
    if rank is None:
        return (-1,) if list(axes) == [-1] else None
    return tuple(sorted({axis % rank - rank for axis in axes})) if all(-rank <= a < rank for a in axes) else None


def number_in(value: Value | None) -> Any:
    return value.data.array.item() if value and value.data and value.is_constant and value.data.size == 1 else None


def is_number(value: Value | None, expected: float) -> bool:
    """Whether the value is a constant that holds the expected number.

    A number that no float holds exactly, such as a root, may be off by a rounding step.
    """
    found = number_in(value)
    if value is None or found is None or value.dtype not in FLOATS or math.isinf(expected) or expected % 0.5 == 0:
        return bool(found == expected)
    return math.isclose(found, expected, rel_tol=torch.finfo(TORCH_TYPES[value.dtype]).eps)


def is_float(value: Value) -> bool:
    return value.dtype in FLOATS


class Rule(NamedTuple):
    """A pattern, and the rewrite of what it matches.

    `apply` edits the node that gives the matched value, or declines by leaving it alone and returning False.

    crosses_modules: it may swallow a small module of the original, as attention does an `nn.Softmax`.
    """

    pattern: Pattern
    apply: Callable[[Match, Editor], bool]
    crosses_modules: bool = False


def rule(pattern: Pattern, crosses_modules: bool = False) -> Callable[[Callable[[Match, Editor], bool]], Rule]:
    return lambda apply: Rule(pattern, apply, crosses_modules)


def apply_rules(graph: Graph, rules: Iterable[Rule]) -> None:
    """Visit the nodes in order, and at each apply the first rule that accepts."""
    by_kind: dict[str, list[Rule]] = defaultdict(list)
    for each in rules:
        for kind in each.pattern.kinds:
            by_kind[kind].append(each)

    def visit(node: Node, editor: Editor) -> bool:
        return any(
            apply(match, editor)
            for pattern, apply, crosses_modules in by_kind.get(node.kind, ())
            for match in pattern.matches(node.output, Match({}))
            if crosses_modules or match.is_in_one_module()
        )

    rewrite(graph, visit)
