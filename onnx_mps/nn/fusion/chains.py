"""Finds the runs of elementwise calls, and puts a fused call in the place of each."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import fx, nn

from onnx_mps.lowering import program
from onnx_mps.lowering.containers import LOOP
from onnx_mps.lowering.fusable import FUSED, LAYER_CLASS
from onnx_mps.mps.kernels.generated.chain import Chain, Layer
from onnx_mps.mps.kernels.generated.convolution import fuse_convolution
from onnx_mps.mps.kernels.generated.normalization import fuse_norm
from onnx_mps.mps.kernels.generated.pointwise import fuse_pointwise
from onnx_mps.nn.fusion.biases import after_linear, with_bias
from onnx_mps.nn.fusion.steps import CONVERSIONS, build_chain, operands_of, read_formula, types_of
from onnx_mps.nn.layers.dispatch import call_layer, is_watched

# A launch binds at most 31 buffers, and its layout grows with each.
_MOST_OPERANDS, _MOST_STEPS = 8, 32
# The calls of a chain are wrapped as one, so they must agree in these marks.
_WRAPPERS = (program.REUSED, program.NO_AUTOCAST)
# Equal chains get one function, by which `reuse` and the comparison of code know them.
_FUNCTIONS: WeakValueDictionary[tuple[Any, ...], Callable[..., Any]] = WeakValueDictionary()


def fuse_chains(graph: fx.Graph) -> None:
    """A convolution or a Linear before a chain joins it, and so does a norm after it.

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
        if last not in self.formulas:
            if _is_convolution(last):
                self._with_convolution(last, [], [last])
            return
        calls = self._grow(last)
        operands = operands_of(calls, self.formulas)
        takes_layers = not any(last.meta.get(key) for key in _WRAPPERS)
        feeding = [x for x in operands if takes_layers and _layer_class(x) and all(user in calls for user in x.users)]
        norm = next(filter(_is_norm, last.users), None) if takes_layers else None
        convolution, linear = (
            max(filter(is_kind, feeding), key=self.order.__getitem__, default=None)
            for is_kind in (_is_convolution, _is_linear)
        )
        if convolution and not norm:
            self._with_convolution(convolution, calls, operands)
        elif (
            norm
            or (linear and calls[0].target not in CONVERSIONS)
            or sum(call.target not in CONVERSIONS for call in calls) > 1
        ):
            self._between(linear, calls, operands, norm)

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

    def _with_convolution(self, layer: fx.Node, calls: list[fx.Node], operands: list[fx.Node]) -> None:
        others, members = [x for x in operands if x is not layer], [layer, *calls]
        chain = build_chain([layer, *others], calls, self.formulas)
        function = _function(fuse_convolution, chain, layer.meta[LAYER_CLASS])
        with self.graph.inserting_before(members[-1]):
            fused = self._call(function, [self._layer(layer), layer.args[0], *others], members)
        self._replace(members, {members[-1]: fused})

    def _between(
        self, linear: fx.Node | None, calls: list[fx.Node], operands: list[fx.Node], norm: fx.Node | None
    ) -> None:
        """A chain, with or without a Linear before it and a norm after it."""
        last, others = calls[-1], [x for x in operands if x is not linear]
        before, after = [linear] if linear else [], [norm] if norm else []
        keeps_result = norm is not None and len(last.users) > 1
        chain = build_chain(before + others, calls, self.formulas)
        fuse, settings = (fuse_norm, (norm.meta[LAYER_CLASS], keeps_result)) if norm else (fuse_pointwise, ())
        function = _function(fuse, chain, *settings)
        if linear:
            biased = _function(fuse, with_bias(chain), *settings)
            function = _FUNCTIONS.setdefault((function, biased), after_linear(function, biased, norm is not None))
        with self.graph.inserting_before(last):
            leading = [self._layer(linear), linear.args[0]] if linear else []
            fused = self._call(function, [*leading, *map(self._layer, after), *others], before + calls[::-1] + after)
            parts = [self.graph.call_function(operator.getitem, (fused, i)) for i in range(2 * keeps_result)]
        self._replace(before + calls + after, dict(zip([*after, last], parts or [fused])))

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

    def _replace(self, members: Sequence[fx.Node], results: Mapping[fx.Node, fx.Node]) -> None:
        for old, new in results.items():
            old.replace_all_uses_with(new)
        for member in reversed(members):
            self.graph.erase_node(member)
            del self.order[member]
            self.formulas.pop(member, None)


def _layer_class(call: fx.Node) -> type[nn.Module] | None:
    is_plain_call = call.op == "call_module" and len(call.args) == 1 and not call.kwargs and LOOP not in call.meta
    return call.meta.get(LAYER_CLASS) if is_plain_call else None


def _is_convolution(call: fx.Node) -> bool:
    return _layer_class(call) in (nn.Conv1d, nn.Conv2d)


def _is_linear(call: fx.Node) -> bool:
    return _layer_class(call) is nn.Linear


def _is_norm(call: fx.Node) -> bool:
    return _layer_class(call) in (nn.LayerNorm, nn.RMSNorm)


def _function(fuse: Callable[..., Any], chain: Chain, kind: type[nn.Module] | None = None, *more: bool) -> Any:
    key = fuse, repr([(step.arguments, step.keywords) for step in chain.steps]), chain.structure, kind, more
    layer = [Layer(kind, is_watched, call_layer)] if kind else []
    return _FUNCTIONS.get(key) or _FUNCTIONS.setdefault(key, fuse(chain, *layer, *more))
