"""Positions, causal masks and other tables that depend on sizes alone are kept until a size changes."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.overrides import handle_torch_function

from onnx_mps.lowering import program
from onnx_mps.lowering.builder import DEVICE, SHAPE_WORK
from onnx_mps.lowering.fusable import PURE
from onnx_mps.mps.kernels.watching import is_autocasting, is_recording, is_watched
from onnx_mps.nn.fusion.subgraphs import graph_of, inputs_of, replace_with_call
from onnx_mps.ops import runtime
from onnx_mps.ops.helpers.widening import widen

# A table stays in memory between calls, so a large one is made anew.
_MOST_BYTES = 4 << 20
_UPLOADS = (runtime.fill, runtime.place_small)
_HELPERS = (
    *_UPLOADS, operator.getitem, runtime.host_operand, runtime.narrow, runtime.narrow_mask, runtime.size_tensor,
    runtime.move, runtime.to_list, runtime.to_number, widen,
)  # fmt: skip
_ANCHORS = tuple(program.ANCHORS.values())
_CONTEXT = (getattr, runtime.current_types, runtime.wide_type, runtime.wide_types)


class _Call(NamedTuple):
    key: tuple[Any, ...]
    arguments: tuple[Any, ...]  # held so that no other tensor takes their ids
    results: tuple[Any, ...]
    tensors: list[Tensor]
    versions: list[int]


class Remembered:
    """A function that gives its last results again for as long as its arguments stay the same.

    code: runs a graph. Its first `constants` inputs are the module's own, and the next `tables` are results of other
        remembered functions. Both are compared by identity, and the rest, such as sizes, by value.
    on_host: how many of the constants are on the host. They come first.
    """

    def __init__(self, code: Any, on_host: int, constants: int, tables: int) -> None:
        self.code, self.on_host, self.constants, self.objects = code, on_host, constants, constants + tables
        self._last: _Call | None = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Remembered) and self.code.computes_as(other.code)

    def __hash__(self) -> int:
        return hash(self.code.source)

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if is_watched(arguments) or is_autocasting():
            return self.code.function(None, *arguments)
        if is_recording():
            # As one call, so that a replay also notices a buffer that has changed. The host's constants cannot.
            return handle_torch_function(partial(self, *arguments[: self.on_host]), (), *arguments[self.on_host :])
        learning = torch.is_grad_enabled()
        key, last = (learning, *map(id, arguments[: self.objects]), *arguments[self.objects :]), self._last
        # A table or a constant may have been changed in place, as by a hook.
        if last and last.key == key and last.versions == [x._version for x in last.tensors]:
            return last.results
        # Tensors of inference mode have no versions.
        with torch.inference_mode(False), torch.set_grad_enabled(learning):
            results = self.code.function(None, *arguments)
        tensors = [x for x in (*arguments[self.constants :], *results) if isinstance(x, Tensor)]
        watched = tensors + [x for x in arguments[: self.constants] if isinstance(x, Tensor) and not x.is_inference()]
        self._last = _Call(key, arguments, results, watched, [x._version for x in watched]) if _keeps(tensors) else None
        return results


def _keeps(tensors: list[Tensor]) -> bool:
    """Not on CUDA, where a table that was made while a graph is captured holds nothing yet."""
    if not all((x.is_mps or x.is_cpu) and not (x.requires_grad or x.is_inference()) for x in tensors):
        return False
    return sum(x.untyped_storage().nbytes() for x in tensors) <= _MOST_BYTES


def remember_tables(graph: fx.Graph, compile_graph: Callable[[fx.Graph], Any]) -> None:
    order, tables = {node: position for position, node in enumerate(graph.nodes)}, set[fx.Node]()
    groups = list(_groups(graph))
    grouped = {node for group, _ in groups for node in group}
    # The caller may change what a model returns, so no two calls may share it, nor what it may be a view of.
    returned = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in grouped and not returned.isdisjoint(node.users):
            returned.add(node)
    for group, first_reader in groups:
        members, inside = sorted(group, key=order.__getitem__), set(group)
        readers = {user for node in members for user in node.users} - inside
        is_worthwhile = any(map(_launches, members)) or not grouped.isdisjoint(readers)
        if is_worthwhile and returned.isdisjoint(members) and grouped.isdisjoint(inputs_of(members)):
            with graph.inserting_before(first_reader):
                tables |= _replace(graph, members, tables, compile_graph)


def _groups(graph: fx.Graph) -> Iterator[tuple[list[fx.Node], fx.Node]]:
    """The connected sets of calls that read only sizes, constants and such calls, each with its first other reader.

    A set ends there, since it must have run by then. Later calls that build on it make a new one.
    """
    given: set[fx.Node] = set()
    open_groups: dict[fx.Node, list[fx.Node]] = {}
    for node in graph.nodes:
        inputs = node.all_input_nodes
        read = list({id(open_groups[x]): open_groups[x] for x in inputs if x in open_groups}.values())
        if not _is_given(node, given) and _is_pure(node) and all(x in given or x in open_groups for x in inputs):
            largest, *others = sorted(read, key=len, reverse=True) or [[]]
            for member in [*(each for other in others for each in other), node]:
                largest.append(member)
                open_groups[member] = largest
            continue
        for group in read:
            yield group, node
            given.update(group)
            for member in group:
                del open_groups[member]
        if _is_given(node, given):
            given.add(node)


def _is_given(node: fx.Node, given: set[fx.Node]) -> bool:
    """A constant, a size, or the module's device and types."""
    if node.op == "get_attr":
        target = str(node.target)
        return target.startswith((program.CONSTANT_PREFIX, program.HOST_CONSTANTS)) or target in _ANCHORS
    if node.op != "call_function" or program.OPERATOR in node.meta or node.target is runtime.size_tensor:
        return False
    if node.target in _CONTEXT and all(x in given and x.target in _CONTEXT + _ANCHORS for x in node.all_input_nodes):
        return True
    return SHAPE_WORK.items() <= node.meta.items()


def _is_pure(node: fx.Node) -> bool:
    is_operator = PURE in node.meta and node.target is node.meta[PURE].function
    return node.op == "call_function" and (is_operator or node.target in _HELPERS)


def _launches(node: fx.Node) -> bool:
    is_work = PURE in node.meta and node.meta.get(program.PLACE) == DEVICE and not node.meta[PURE].view
    return is_work or node.target in _UPLOADS or node.meta.get(program.PLACE) == "write"


def _replace(
    graph: fx.Graph, members: list[fx.Node], tables: set[fx.Node], compile_graph: Callable[[fx.Graph], Any]
) -> set[fx.Node]:
    """Move the members into a graph of their own, and call that. Gives the nodes that now hold their results."""
    given = inputs_of(members)
    constants, earlier = [x for x in given if x.op == "get_attr"], [x for x in given if x in tables]
    on_host = [x for x in constants if str(x.target).startswith(program.HOST_CONSTANTS)]
    arguments = list(dict.fromkeys([*on_host, *constants, *earlier, *given]))
    function = Remembered(compile_graph(graph_of(members, arguments)), len(on_host), len(constants), len(earlier))
    call = graph.create_node("call_function", function, tuple(arguments), name="tables")
    origins = (origin for node in reversed(members) for origin in program.origins_of(node))
    call.meta[program.ORIGINS] = tuple(dict.fromkeys(origins))
    return set(replace_with_call(members, call))
