"""Puts the graphs of new modules into a loaded model's graph, in place of the nodes of those that they replaced."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor, nn

from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.export.calls import Axis, CallArguments, evaluating, record_calls, tensors_in
from onnx_mps.export.editing.call_sites import Boundaries, Boundary, CallSite
from onnx_mps.export.editing.snapshot import Snapshot
from onnx_mps.export.grafting import attach, cone, converted, detach, measure_instead
from onnx_mps.export.naming import node_name, stack_to
from onnx_mps.export.pieces import Build, Grafter, GraphPiece, Request, Slot
from onnx_mps.export.ports import fixed_axes
from onnx_mps.export.refusal import ask_for_example, brief, label, refusal
from onnx_mps.export.shapes import fix_size, infer_as_declared, numbers, open_axes_of
from onnx_mps.export.unwrapping import loaded_from, unwrapped
from onnx_mps.importer.scopes import Stack, exported_modules
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import sort_nodes
from onnx_mps.ir.graph import Model
from onnx_mps.lowering.tree import is_under, join

_SHARING_MEMORY = VIEWS | {"Dropout", "Identity", "Slice"}


class _Substitution(NamedTuple):
    """One change of what runs at a call site.

    The module at `path` runs at `site`, or with `follows`, on its result. With no module the site is skipped.
    """

    site: CallSite
    path: str
    module: nn.Module | None
    follows: bool = False


class Splicer:
    """Puts the graph of each new module in its place.

    ranks: those of the results on the example, if one was run.
    """

    def __init__(
        self, request: Request, model: Model, snapshot: Snapshot, boundaries: Boundaries, build: Build
    ) -> None:
        self.request, self.model, self.snapshot, self.boundaries = request, model, snapshot, boundaries
        self.build, self.grafter = build, Grafter(model)
        self.ranks: list[int | None] = []

    def run(self) -> list[Value]:
        """Splice in all new modules. Gives their results, where those may differ in type or size from the old."""
        steps = list(self._steps())
        calls, counts, results = self._example_calls(steps), Counter[str](), []
        for step, call in zip(steps, calls):
            if (boundary := self.boundaries.find(step.site)) is None:
                raise refusal(
                    f"{self._reason(step)}, and its result is no value of the file's graph, since it lies inside a "
                    "function or a fused operator. Replace a block around it instead"
                )
            sort_nodes(self.model.graph)
            infer_as_declared(self.model.graph)
            results += self._splice(step, boundary, call, counts[step.path])
            counts[step.path] += 1
        if steps:
            sort_nodes(self.model.graph)
            infer_as_declared(self.model.graph)
        return [new for old, new in results if (old.dtype, old.shape) != (new.dtype, new.shape) or new.shape is None]

    def _steps(self) -> Iterator[_Substitution]:
        """The changes, in running order."""
        snapshot, waiting = self.snapshot, list[_Substitution]()
        for site in snapshot.sites:
            if site.callee is None and site.path in snapshot.kept.lowered.programs:
                continue  # a norm that does more than normalise is a block, and this is only the normalising in it
            if waiting and not is_under(site.path, waiting[0].site.path):
                yield from waiting
                waiting = []
            parent, _, name = site.path.rpartition(".")
            length = snapshot.lengths.get(parent) if site.in_list else None
            if site.path in snapshot.replaced:
                yield _Substitution(site, site.path, snapshot.in_tree[site.path])
            elif length is not None and int(name) >= length:
                yield _Substitution(site, site.path, None)
            if length is not None and int(name) == snapshot.members(parent) - 1:
                added = (join(parent, str(number)) for number in range(int(name) + 1, length))
                waiting = [_Substitution(site, path, snapshot.in_tree[path], follows=True) for path in added]
        yield from waiting

    def _reason(self, step: _Substitution) -> str:
        return self.snapshot.replaced[step.path] if step.module is not None else f"{step.path!r} was removed"

    def _example_calls(self, steps: list[_Substitution]) -> list[CallArguments | None]:
        new = [(step, step.module) for step in steps if step.module is not None]
        example, path = self.request.example, self.request.path
        if example is None or not new:
            if own := [self._reason(step) for step, module in new if not loaded_from(unwrapped(module, step.path))]:
                raise ask_for_example(*dict.fromkeys(own))
            return [None] * len(steps)
        part = self.snapshot.modules[self.snapshot.loaded_at.path]
        example = example.moved_to(part)
        expected = Counter(module for _, module in new)
        try:
            if not self.request.slot:
                example = _at_declared_sizes(part, example, self.model.graph, path)
            calls, result = record_calls(part, example, list(expected))
        except Exception as error:
            raise refusal(f"{label(path)} fails on the example inputs: {brief(error)}") from error
        self.ranks = [tensor.dim() for tensor in tensors_in(result)]
        for step, module in new:
            made, wanted = len(calls[module]), expected[module]
            if not made or (wanted > 1 and made != wanted):  # a loop may run one call many times
                raise refusal(f"the example inputs make {made} calls of {step.path!r}, of the {wanted} in the graph")
        return [None if step.module is None else calls[step.module].pop(0) for step in steps]

    def _splice(
        self, step: _Substitution, boundary: Boundary, call: CallArguments | None, number: int
    ) -> list[tuple[Value, Value]]:
        """Carry out one change. Gives each old result with the new."""
        graph, _, arguments, results = boundary
        arguments = [results[0], *arguments[1:]] if step.follows else arguments
        piece = None if step.module is None else self._piece(step, step.module, call, arguments, results)
        old_nodes = {} if step.follows else cone(results, arguments)
        _measure_elsewhere(old_nodes, boundary)
        old = list(map(detach, results))
        arguments = [old[0], *arguments[1:]] if step.follows else arguments
        new = arguments[:1] if piece is None else self._insert(step, piece, boundary, arguments, call, number)
        new = [new[position] for position in step.site.used if position < len(new)] or new
        if len(new) != len(results) or None in new:
            raise refusal(f"{step.path!r} must give {len(results)} of the file's tensors, as its caller expects")
        for position in piece.mutated if piece else ():
            inside = {*old_nodes, *piece.model.graph.walk()}  # type: ignore[union-attr]
            _check_not_read_again(step.path, graph, _tensor_arguments(arguments, call)[position], inside)
        name = node_name(self._stack(step.path, number), "Cast")
        fitted = [converted(graph, y, result.dtype, name) for y, result in zip(filter(None, new), results)]
        for source, result in zip(fitted, results):
            attach(graph, source, result)
        return list(zip(old, fitted))

    def _piece(
        self,
        step: _Substitution,
        module: nn.Module,
        call: CallArguments | None,
        arguments: list[Value | None],
        results: list[Value],
    ) -> GraphPiece:
        open_axes = set()
        given = zip(call.tensors if call else (), _tensor_arguments(arguments, call))
        for position, (tensor, value) in enumerate(given):
            sizes = numbers(value.shape) if value else None
            if sizes is not None and not self.request.slot and not _can_be(sizes, tensor):
                raise refusal(
                    f"{step.path!r} is given shape {list(tensor.shape)}, since the module has a batch axis where the "
                    "file has none. Save it with dynamic_batch=True"
                )
            open_axes |= {(position, axis) for axis in open_axes_of(value, tensor.shape)}
        if call is None and arguments[0] and not isinstance((arguments[0].shape or (None,))[0], int):
            open_axes.add((0, 0))
        types = frozenset(value.dtype for value in (*arguments, *results) if value)
        slot = Slot(self.snapshot.kept, step.site, frozenset(open_axes), types, self.model.opsets[""])
        path = join(self.request.path, self._relative(step.path))
        return self.build(replace(self.request, module=module, example=call, path=path, slot=slot))

    def _insert(
        self,
        step: _Substitution,
        piece: GraphPiece,
        boundary: Boundary,
        arguments: list[Value | None],
        call: CallArguments | None,
        number: int,
    ) -> list[Value | None]:
        assert step.module is not None
        inner, stack = piece.model.graph, self._stack(step.path, number)
        given = arguments if loaded_from(unwrapped(step.module, step.path)) else _tensor_arguments(arguments, call)
        given = [*given, *[None] * len(piece.arguments)][: len(piece.arguments)]
        given += [boundary.visible.get(name) for name in piece.captured.values()]
        if any(value is None and formal.users for value, formal in zip(given, inner.inputs)):
            raise refusal(f"{self._reason(step)}, and it reads an argument that is no value of the file's graph")
        return list(self.grafter.graft(boundary.graph, piece, step.module, stack, given, node_name(stack, "Cast")))

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.snapshot.loaded_at.path}.") if self.snapshot.loaded_at.path else path

    def _stack(self, path: str, number: int) -> Stack:
        """The call stack of the module at `path`, counted from the whole model as those of the nodes around it are."""
        loaded_at = self.snapshot.loaded_at.path
        stack = [join(loaded_at, each) for each in stack_to(self.snapshot.modules[loaded_at], self._relative(path))]
        has_weights = any(True for _ in self.snapshot.in_tree[path].parameters()) if number else False
        if number and not has_weights and exported_modules(self.model.header).numbers_calls:
            stack[-1] += f"_{number}"
        return (loaded_at, *stack) if loaded_at else tuple(stack)


def _can_be(sizes: tuple[int | None, ...], tensor: Tensor) -> bool:
    return len(sizes) == tensor.dim() and all(size in (None, found) for size, found in zip(sizes, tensor.shape))


def _tensor_arguments(arguments: list[Value | None], call: CallArguments | None) -> list[Value | None]:
    given = call.args if call else ()
    if call and len(given) < len(arguments) == len(call.tensors):  # an LSTM takes its two states as a pair
        return arguments
    return [value if isinstance(x, Tensor) else None for value, x in zip(arguments, given) for _ in tensors_in(x)]


def _measure_elsewhere(old_nodes: dict[Node, None], boundary: Boundary) -> None:
    """Make the nodes that read a size from inside the old module read it from its boundary."""
    ends = [value for value in (*boundary.arguments, *boundary.results) if value]
    for value in [value for node in old_nodes for value in node.outputs if value not in boundary.results]:
        for user in [user for user in value.users if isinstance(user, Node) and user.kind == "Shape"]:
            measure_instead(boundary.graph, user, ends)


def _at_declared_sizes(part: nn.Module, example: CallArguments, graph: Graph, path: str) -> CallArguments:
    """The example at the sizes that the graph fixes. If the module no longer takes one, the graph's is changed."""
    others: dict[tuple[int, int, int], list[tuple[Axis, Value]]] = defaultdict(list)
    for (position, axis), formal, declared in fixed_axes(part, example, graph, path):
        if (size := example.tensors[position].shape[axis]) != declared:
            others[axis, size, declared].append(((position, axis), formal))
    # Height and width may only be able to change together, so all are tried at once first.
    for keys in [list(others), *([key] for key in others)] if others else []:
        resized = example
        for key in (key for key in keys if key in others):
            resized = resized.resized([axis for axis, _ in others[key]], key[2])
        if resized is not example and _runs(part, resized):
            example = resized
            others = {key: places for key, places in others.items() if key not in keys}
    for (axis, size, _), places in others.items():
        for _, formal in places:
            fix_size(formal, axis, size)
    return example


def _runs(part: nn.Module, call: CallArguments) -> bool:
    try:
        with evaluating(part):
            call.run(part)
    except Exception:  # a user's layer may refuse a size with any error
        return False
    return True


def check_layers_in_place(snapshot: Snapshot, boundaries: Boundaries) -> None:
    """Refuse an activation that now works in place, if that changes what other nodes read."""
    for site in snapshot.sites:
        layer = snapshot.modules.get(site.path)
        if getattr(layer, "inplace", False) and not isinstance(layer, nn.Dropout) and (found := boundaries.find(site)):
            _check_not_read_again(site.path, found.graph, found.arguments[0], cone(found.results, found.arguments))


def _check_not_read_again(path: str, graph: Graph, changed: Value | None, inside: Collection[Node]) -> None:
    """Refuse if a node after the `inside` ones reads the tensor that they change, or a view of the same memory."""
    while changed and changed.producer and changed.producer.kind in _SHARING_MEMORY:
        changed = changed.producer.inputs[0]
    earlier = set(takewhile(lambda node: node not in inside, graph.nodes))
    aliases = [changed] if changed else []
    while aliases:
        for user in (user for user in aliases.pop().users if user not in inside):
            if isinstance(user, Node) and user.kind in _SHARING_MEMORY:
                aliases.append(user.output)
            elif user not in earlier and not (isinstance(user, Node) and user.kind in ("Shape", "Size")):
                raise refusal(f"{path!r} changes its input in place, and the graph reads that tensor again")
