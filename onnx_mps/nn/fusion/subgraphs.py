"""Moves some nodes of an fx graph into a graph of their own, and calls that in their place."""

from __future__ import annotations

import operator
from collections.abc import Sequence

from torch import fx


def inputs_of(members: Sequence[fx.Node]) -> list[fx.Node]:
    """The other nodes that the members read."""
    inside = set(members)
    return list(dict.fromkeys(x for node in members for x in node.all_input_nodes if x not in inside))


def graph_of(members: Sequence[fx.Node], arguments: Sequence[fx.Node]) -> fx.Graph:
    """It takes `arguments`, has its own copy of any other input, and gives a tuple of what is read outside."""
    inner = fx.Graph()
    copies = {x: inner.placeholder(f"input_{index}") for index, x in enumerate(arguments)}
    copied = [x for x in inputs_of(members) if x not in copies]
    for node in sorted([*copied, *members]):  # in the graph's order
        copies[node] = inner.node_copy(node, copies.__getitem__)
    inner.output(tuple(copies[node] for node in _results_of(members)))
    return inner


def replace_with_call(members: Sequence[fx.Node], call: fx.Node) -> list[fx.Node]:
    """`call` runs the members' graph. Gives the nodes that now hold their results, made at the insertion point."""
    results = _results_of(members)
    parts = [call.graph.call_function(operator.getitem, (call, index)) for index in range(len(results))]
    for node, part in zip(results, parts):
        node.replace_all_uses_with(part)
    for node in reversed(members):
        call.graph.erase_node(node)
    return parts


def _results_of(members: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(members)
    return [node for node in members if not inside.issuperset(node.users)]
