"""Completes the module paths that the TorchScript exporter writes into node names.

A node's name lists only the modules that were called, each by the end of its path. If a wrapper calls
`self.model.decoder(x)`, the nodes are named `/decoder/...`, while the weights say `model.decoder`.
The weights that kept their names show what is missing, and it is filled in for the layers around them.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache

from onnx_mps.ir import Graph, Node
from onnx_mps.ir.names import is_generated

Steps = tuple[str, ...]  # `/layer1/layer1.0/conv1/Conv` has the steps ("layer1", "layer1.0", "conv1")
# The modules that are left out before a step. None where the step repeats the one before, as in an `nn.Sequential`.
Gap = tuple[str, ...] | None

_DEEPEST = 32
_LATER_CALL = re.compile(r"_\d+$")


def complete_module_paths(graph: Graph) -> None:
    """Set the scope and the stack of each node whose name leaves a module out."""
    steps = {node: _steps(node) for node in graph.walk() if node.origins[0].name.startswith("/")}
    gaps: dict[Steps, Gap] = {}
    # The outer modules first, since a weight of their own says exactly where they are.
    for node, own in sorted(steps.items(), key=lambda item: len(item[1])):
        for owner in _owners(node):
            gaps.update((own[:depth], gap) for depth, gap in enumerate(_align(own, owner, gaps), 1))
    siblings: dict[Steps, dict[str, None]] = defaultdict(dict)
    for own in dict.fromkeys(steps.values()):
        for depth, step in enumerate(own):
            siblings[own[:depth]][step] = None
    for caller, called in siblings.items():
        gaps |= _guess_gaps(caller, list(called), gaps)

    stacks = {own: _stack(own, gaps) for own in set(steps.values())}
    for node, own in steps.items():
        if stacks[own] != _stack(own, {}):
            node.scope, node.stack = stacks[own][-1], stacks[own]


def _steps(node: Node) -> Steps:
    return tuple(filter(None, node.origins[0].name.split("/")[:-1]))[:_DEEPEST]


def _owners(node: Node) -> Iterator[str]:
    """The paths of the modules whose named weights the node reads."""
    for value in node.present_inputs:
        if value.producer and value.producer.kind in ("Transpose", "DequantizeLinear"):
            value = value.producer.present_inputs[0]
        if value.data and not is_generated(value.data.name) and "/" not in value.data.name:
            yield value.data.name.rpartition(".")[0]


def _align(steps: Steps, owner: str, known: dict[Steps, Gap]) -> list[Gap]:
    """The gap before each step in the owner's path, or nothing if the steps do not lead to that module."""

    @cache
    def rest(depth: int, reached: int) -> tuple[Gap, ...] | None:
        """The gaps of the steps from `depth` on, if the earlier steps cover `reached` names."""
        if depth == len(steps):
            return () if reached == len(names) else None
        own = _first_call(steps[depth]).split(".")
        options: list[tuple[Gap, int]] = [
            (tuple(names[reached:start]), start + len(own))
            for start in range(reached, len(names))
            if names[start : start + len(own)] in (own, steps[depth].split("."))
        ]
        if depth and _repeats(steps[depth - 1], steps[depth]):
            added = steps[depth].removeprefix(steps[depth - 1]).count(".")
            if names[reached : reached + added] == own[-added:]:
                options.append((None, reached + added))
        options = [(gap, end) for gap, end in options if known.get(steps[: depth + 1], gap) == gap]
        return next(((gap, *later) for gap, end in options if (later := rest(depth + 1, end)) is not None), None)

    names = owner.split(".", 2 * _DEEPEST)
    return list(rest(0, 0) or ())


def _first_call(step: str) -> str:
    return _LATER_CALL.sub("", step)


def _repeats(step: str, following: str) -> bool:
    return following.startswith(f"{step}.")


def _guess_gaps(caller: Steps, called: list[str], gaps: dict[Steps, Gap]) -> dict[Steps, Gap]:
    """Guess the gaps of the modules without a named weight, from the others that the same module calls."""
    known = {step: gaps[*caller, step] for step in called if (*caller, step) in gaps}
    by_list = {_first_call(step).partition(".")[0]: gap for step, gap in known.items()}
    # Several modules behind one gap: the caller has run another module's method, such as `forward_features`.
    shared = set(by_list.values()) if len(by_list) > 1 else set()
    guesses = {}
    for step in called:
        name = _first_call(step).partition(".")[0]
        if step not in known and (name in by_list or (len(shared) == 1 and None not in shared)):
            guesses[*caller, step] = by_list[name] if name in by_list else next(iter(shared))
    return guesses


def _stack(steps: Steps, gaps: dict[Steps, Gap]) -> tuple[str, ...]:
    paths: list[str] = []
    for depth, step in enumerate(steps):
        is_member = depth > 0 and _repeats(steps[depth - 1], step)
        gap = gaps.get(steps[: depth + 1], None if is_member else ())
        if gap is None and is_member:
            paths.append(paths[-1] + step.removeprefix(steps[depth - 1]))
        else:
            paths.append(".".join([*paths[-1:], *(gap or ()), step]))
    return tuple(paths)
