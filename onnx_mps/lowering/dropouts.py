"""Adds to a lowered model the Dropouts that its original had. They are only in the code, never in a file."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from torch import fx

from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.program import Program
from onnx_mps.lowering.tree import is_under

_FUSED_ATTENTION = ("FusedAttention", "ReshapedAttention")


class DropoutCall(NamedTuple):
    """A call of the Dropout at the path `layer`. Its place is told by the module at `anchor`. Pickles store these.

    place: "after" the anchor, "before" it, on its own "input" where others read that value undropped, at the "end" of
        its code, or on the weights of the last "attention" that runs before it.
    number: which of the anchor's calls is meant.
    """

    layer: str
    place: Literal["after", "before", "input", "end", "attention"]
    anchor: str
    number: int = 0


class DropoutInserter:
    """Edits the programs of one model, which are given by path."""

    def __init__(self, programs: Mapping[str, Program]) -> None:
        self._programs = programs
        self._holders = {
            graph: path for path, each in programs.items() for graph in (each.graph, *each.bodies.values())
        }
        self._calls: dict[str, list[fx.Node]] = {}
        self._attention_before: dict[fx.Node, fx.Node | None] = {}
        attention = None
        for node in programs[""].nodes():
            if node.meta.get(program.OPERATOR, ("", ""))[1] in (*_FUSED_ATTENTION, "Softmax"):
                attention = node
            elif node.op == "call_module" and program.PATH in node.meta:
                self._calls.setdefault(node.meta[program.PATH], []).append(node)
                if program.CALLEE not in node.meta:
                    self._attention_before[node], attention = attention, None

    def insert(self, call: DropoutCall) -> set[str]:
        """Add the call wherever the code has its place. Returns the paths of the programs that have changed."""
        changed = set()
        for node, reader in list(self._values(call)):
            holder = self._holders.get(node.graph)
            is_inside_loop = LOOP in node.meta and LOOP in node.next.meta
            if holder is None or not is_under(call.layer, holder) or is_inside_loop:
                continue
            target = call.layer.removeprefix(f"{holder}.")
            if call.place == "attention" and node.meta[program.OPERATOR][1] in _FUSED_ATTENTION:
                with node.graph.inserting_before(node):
                    rate, training = (node.graph.create_node("get_attr", f"{target}.{x}") for x in ("p", "training"))
                node.kwargs = {**node.kwargs, "dropout": rate, "drops": training}
            else:
                _call_on(node, reader, target, call.layer)
            changed.add(holder)
        return changed

    def _values(self, call: DropoutCall) -> Iterator[tuple[fx.Node, fx.Node | None]]:
        """Each node whose result is dropped, with the reader that gets it so, if not all do."""
        if call.place == "end":
            output = self._programs[call.anchor].graph.output_node() if call.anchor in self._programs else None
            yield from ((result, output) for result in (output.all_input_nodes[:1] if output else ()))
            return
        calls = self._calls.get(call.anchor, [])
        # The branches of a merged decoder each have a call.
        for graph in dict.fromkeys(node.graph for node in calls):
            for node in [node for node in calls if node.graph is graph][call.number : call.number + 1]:
                if call.place == "attention":
                    yield from ((each, None) for each in [self._attention_before.get(node)] if each)
                elif call.place == "after":
                    parts = [user for user in node.users if user.target is operator.getitem]
                    yield from ((each, None) for each in parts or [node] if each is node or each.args[1] == 0)
                elif node.args and isinstance(first := node.args[0], fx.Node):
                    is_size = first.meta.get(program.PLACE) == "host"  # which is all that some blocks need of an input
                    yield from () if is_size else [(first, node if call.place == "input" else None)]


def _call_on(value: fx.Node, reader: fx.Node | None, target: str, path: str) -> None:
    """Pass a value through a Dropout. In a saved file the two are one value, so the result has the same name."""
    graph, readers = value.graph, [reader] if reader else list(value.users)
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if value.op == "placeholder" else value):
        dropped = graph.create_node("call_module", target, (value,), name="dropout")
    name = value.meta.get(program.VALUE, "")
    dropped.meta = {program.PATH: path, program.VALUE: name, program.READS: (name,), program.GIVES: (name,)}
    for user in readers:
        user.replace_input_with(value, dropped)
