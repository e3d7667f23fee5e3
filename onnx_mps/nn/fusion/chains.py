"""Finds the runs of elementwise calls, and puts a fused call in the place of each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx, nn

from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.fusable import BATCH_NORMS, CONVOLUTIONS, FUSED, LAYER_CLASS, NORMS
from onnx_mps.nn.fusion.activations import Activation, finish_activation, read_activation
from onnx_mps.nn.fusion.batch_norms import BATCH_NORM_OPERANDS
from onnx_mps.nn.fusion.runs import Run, fused_function
from onnx_mps.nn.fusion.steps import build_chain, operands_of, read_formula, types_of

# A launch binds at most 31 buffers, and its layout grows with each.
_MOST_OPERANDS, _MOST_STEPS = 8, 32
# The calls of a chain are wrapped as one, so they must agree in these marks.
_WRAPPERS = (program.REUSED, program.NO_AUTOCAST)


def fuse_chains(graph: fx.Graph) -> None:
    """A convolution, BatchNorm or Linear before a chain joins it, and so does a norm or an activation layer after it.

    The fused call is given that layer, and simply calls it if a hook, a wrapper or anything else has touched it.
    """
    fuser = _Fuser(graph)
    # From the end, so that each chain grows backwards from its result.
    for call in reversed(list(graph.nodes)):
        if call in fuser.order:
            fuser.fuse_from(call)


class _Fuser:
    """order: the position of each node that has not been fused yet."""

    def __init__(self, graph: fx.Graph) -> None:
        self.graph = graph
        self.order = {call: position for position, call in enumerate(graph.nodes)}
        self.formulas = {call: formula for call in graph.nodes if (formula := read_formula(call))}

    def fuse_from(self, last: fx.Node) -> None:
        if last in self.formulas:
            run = self._run_of(self._grow(last))
        elif _layer_class(last) in (*CONVOLUTIONS, *BATCH_NORMS):
            run = Run(last, [], [], activation=self._activation_after(last))
        else:
            return
        if run.is_worthwhile:
            self._replace(run)

    def _run_of(self, calls: list[fx.Node]) -> Run:
        """The calls with the layers that can join them."""
        last, operands = calls[-1], operands_of(calls, self.formulas)
        if any(last.meta.get(key) for key in _WRAPPERS):
            return Run(None, calls, operands)
        norm = next((user for user in last.users if _layer_class(user) in NORMS), None)
        feeding = [x for x in operands if _layer_class(x) and all(user in calls for user in x.users)]
        feeding.sort(key=self.order.__getitem__, reverse=True)
        # Each template takes one layer's weights, and a Linear only hands over its bias.
        choices = [] if norm else [x for x in feeding if _layer_class(x) in CONVOLUTIONS]
        choices += [] if norm else [x for x in feeding if self._batch_norm_fits(x, last, operands)]
        choices += [x for x in feeding if _layer_class(x) is nn.Linear]
        first = choices[0] if choices else None
        others = [x for x in operands if x is not first]
        return Run(first, calls, others, norm, None if norm else self._activation_after(last))

    def _batch_norm_fits(self, layer: fx.Node, last: fx.Node, operands: list[fx.Node]) -> bool:
        """It must not change places with another module, since hooks would then fire in another order."""
        if _layer_class(layer) not in BATCH_NORMS or len(operands) + BATCH_NORM_OPERANDS > _MOST_OPERANDS:
            return False
        between = layer.next
        while between is not last and between.op != "call_module":
            between = between.next
        return between is last

    def _activation_after(self, last: fx.Node) -> Activation | None:
        if len(last.users) != 1:
            return None
        (user,) = last.users
        is_plain = _is_plain_call(user) and not any(user.meta.get(key) for key in _WRAPPERS)
        return read_activation(user) if is_plain else None

    def _grow(self, last: fx.Node) -> list[fx.Node]:
        """The calls, in order, whose results only lead to `last`."""
        calls, refused = [last], set[fx.Node]()
        while len(calls) < _MOST_STEPS:
            waiting = [x for x in operands_of(calls, self.formulas) if x in self.formulas and x not in refused]
            if not waiting:
                break
            # The latest first, so that all readers of a call have been decided before it is.
            call = max(waiting, key=self.order.__getitem__)
            if self._can_join(call, calls):
                calls.insert(0, call)
            else:
                refused.add(call)
        return calls

    def _can_join(self, call: fx.Node, calls: list[fx.Node]) -> bool:
        return (
            all(user in calls for user in call.users)
            and all(call.meta.get(key) == calls[-1].meta.get(key) for key in _WRAPPERS)
            and len(operands_of([call, *calls], self.formulas)) <= _MOST_OPERANDS
            and len(types_of([call, *calls])) <= 1
        )

    def _replace(self, run: Run) -> None:
        first, calls, operands, norm, activation = run
        last = calls[-1] if calls else first
        members = [each for each in (first, *calls, norm, activation.call if activation else None) if each]
        assert last
        function = fused_function(run, build_chain([first, *operands] if first else operands, calls, self.formulas))
        with self.graph.inserting_before(last):
            arguments: list[Any] = [self._layer(activation.call)] if activation else []
            arguments += [self._layer(first), first.args[0]] if first else []
            arguments += [self._layer(norm)] if norm else []
            fused = self._call(function, [*arguments, *operands], members)
            parts = [self.graph.call_function(operator.getitem, (fused, i)) for i in range(2 * run.keeps_result)]
        if activation:
            call = activation.call
            with self.graph.inserting_before(call):
                results = {call: self._call(finish_activation, [self._layer(call), fused], [call])}
        elif norm:
            results = dict(zip([norm, last], parts or [fused]))
        else:
            results = {last: fused}
        for old, new in results.items():
            old.replace_all_uses_with(new)
        for member in reversed(members):
            self.graph.erase_node(member)
            del self.order[member]
            self.formulas.pop(member, None)

    def _layer(self, call: fx.Node) -> fx.Node:
        return self.graph.create_node("get_attr", call.target, name="layer")

    def _call(self, function: Callable[..., Any], arguments: Sequence[Any], members: Sequence[fx.Node]) -> fx.Node:
        """An error names the members in this order."""
        keywords = {"types": tables[0]} if (tables := types_of(members)) else {}
        fused = self.graph.call_function(function, tuple(arguments), keywords)
        fused.meta.update({key: members[0].meta[key] for key in _WRAPPERS if key in members[0].meta})
        fused.meta[FUSED] = True
        fused.meta[program.ORIGINS] = tuple(
            dict.fromkeys(each for call in members for each in program.origins_of(call))
        )
        return fused


def _is_plain_call(call: fx.Node) -> bool:
    return call.op == "call_module" and len(call.args) == 1 and not call.kwargs and LOOP not in call.meta


def _layer_class(call: fx.Node) -> type[nn.Module] | None:
    return call.meta.get(LAYER_CLASS) if _is_plain_call(call) else None
