"""Cuts a model's graph into segments: runs of calls whose work follows from the shapes of their inputs alone."""

from __future__ import annotations

import operator
from collections.abc import Callable
from itertools import groupby
from typing import Any

from torch import fx

from onnx_mps.lowering import program
from onnx_mps.lowering.builder import DEVICE
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.fusable import FUSED, PURE
from onnx_mps.nn.fusion.subgraphs import graph_of, inputs_of, replace_with_call
from onnx_mps.nn.replay.replayer import Replayer
from onnx_mps.ops import runtime

# With less work than this, checking the guard costs as much as a replay saves.
_FEWEST_CALLS = 4


def is_replayable(node: fx.Node) -> bool:
    """Whether a call can be part of a segment. For a module, the guard decides that once it sees what stands there."""
    if node.op != "call_function":
        return node.op != "call_method"
    if program.OPERATOR in node.meta:
        found = node.meta.get(PURE)
        return found is not None and node.target is found.function and not (found.waits or found.reuses_memory)
    if program.BODIES in node.meta or node.target is runtime.apart_from:
        return False
    # Any other function was put there by a user, and may do anything.
    source = getattr(node.target, "__module__", None) or ""
    return node.target is getattr or source == "_operator" or source.startswith("onnx_mps.")


def cut_into_segments(graph: fx.Graph, compile_graph: Callable[[fx.Graph], Any]) -> list[Replayer]:
    """Most models are one segment. A decoder has one between each two of its attention calls."""
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output", "get_attr")]
    runs = [_trimmed(list(run)) for replayable, run in groupby(calls, is_replayable) if replayable]
    return [_replace(graph, run, compile_graph) for run in runs if _is_worthwhile(run)]


def _trimmed(run: list[fx.Node]) -> list[fx.Node]:
    """Without the steps at its ends that only serve its neighbours, such as those that handle a growing cache."""
    first = next((index for index, node in enumerate(run) if node.target is not operator.getitem), len(run))
    last = max((index for index, node in enumerate(run) if _does_work(node)), default=-1)
    return run[first : last + 1]


def _does_work(node: fx.Node) -> bool:
    return node.op == "call_module" or FUSED in node.meta or node.meta.get(program.PLACE) == DEVICE


def _is_worthwhile(run: list[fx.Node]) -> bool:
    return sum(map(_does_work, run)) >= _FEWEST_CALLS or any(program.CALLEE in node.meta for node in run)


def _replace(graph: fx.Graph, members: list[fx.Node], compile_graph: Callable[[fx.Graph], Any]) -> Replayer:
    """Move the members into a graph of their own, and call that. It reads the module's attributes itself."""
    given = inputs_of(members)
    arguments = [x for x in given if x.op != "get_attr"]
    inner = graph_of(members, arguments)
    paths = [node.meta.get(LOOP, node.target) for node in inner.nodes if node.op in ("get_attr", "call_module")]
    replayer = Replayer(compile_graph(inner), tuple(dict.fromkeys(paths)))
    with graph.inserting_before(members[-1]):
        module = graph.create_node("get_attr", program.ITSELF, name="module")
        call = graph.create_node("call_function", replayer, (module, *arguments), name="segment")
        call.meta[program.ORIGINS] = program.origins_of(members[0])
        replace_with_call(members, call)
    for node in given:
        if node.op == "get_attr" and not node.users:
            graph.erase_node(node)
    return replayer
