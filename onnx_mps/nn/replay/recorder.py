"""Notes the torch calls and launches of one call as an fx graph, in which every question is already answered."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from onnx_mps.mps.kernels.kernel import wants_gradient
from onnx_mps.mps.kernels.watching import Recording
from onnx_mps.nn.replay.spares import Spares
from onnx_mps.nn.replay.views import IS_LAUNCH, IS_VIEW, LAYOUT, Layout, drop_unused_views, shorten_views
from onnx_mps.nn.running import tensors_among

# What these tell follows from the layouts of the inputs and weights, which a replay has in common with its recording.
_QUESTIONS = {
    "__get__", "__len__", "data_ptr", "dim", "element_size", "is_complex", "is_contiguous", "is_floating_point",
    "is_inference", "numel", "result_type", "size", "storage_offset", "stride", "sym_max", "sym_min",
}  # fmt: skip
# These hand back their argument only if there is nothing to do.
_CONVERSIONS = {"contiguous", "dropout", "flatten", "float", "long", "reshape", "to", "type_as"}
# Calls that fill this many elements on average keep any GPU busy. A replay would gain nothing, and its guard would
# hold back the first launch.
_BUSY_ELEMENTS = 1 << 21


class _CannotReplay(Exception):
    pass


class Recorder(Recording):
    """The call runs as usual meanwhile. The recorder gives up on anything that a replay might get wrong.

    inputs, weights: the graph takes the first, and then those of the second that it reads, which are `read`.
    """

    def __init__(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.read, self._has_given_up = fx.Graph(), list[Tensor](), False
        # Weakly, so that each activation is freed when it would be without us.
        self._nodes = WeakIdKeyDictionary()
        self._filled, self._spares = list[int](), Spares()
        for x in inputs:
            self._name(x, self.graph.placeholder("input"))
        self._weights, self._autograd_state = set(map(id, weights)), _autograd_state()
        # Autograd follows every view, and would follow a spare back to the call that made it.
        self._learns = wants_gradient(*inputs, *weights)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        if not self._has_given_up:
            try:
                self._note(function, arguments, keywords or {}, result)
            except _CannotReplay:
                self._has_given_up = True
        return result

    def finish(self, results: Any) -> fx.Graph | None:
        """The graph that gives these results, or None if the call cannot be replayed or would gain nothing."""
        if self._has_given_up or sum(self._filled) > _BUSY_ELEMENTS * len(self._filled):
            return None
        try:
            self.graph.output(self._as_nodes(results))
        except _CannotReplay:
            return None
        if not self._learns:
            shorten_views(self.graph)
        drop_unused_views(self.graph)
        return self.graph

    def _note(self, function: Callable[..., Any], arguments: Any, keywords: dict[str, Any], result: Any) -> None:
        name = getattr(function, "__name__", "")
        made, given = tensors_among(result), tensors_among([arguments, list(keywords.values())])
        if name in _QUESTIONS and not made:
            return
        if name in _CONVERSIONS and arguments and result is arguments[0]:
            return
        # A value that reaches Python may steer it, and one on the host may do so unseen, as an index or a size.
        reads_values = not made and not (result is None and given)
        if reads_values or not all(x.is_mps for x in (made if name == "to" else made + given)):
            raise _CannotReplay
        # A custom autograd function or a checkpoint is running, which a replay would leave out.
        if _autograd_state() != self._autograd_state:
            raise _CannotReplay
        is_view = bool(made and given) and all(_is_view(x, given[0]) for x in made)
        if made and not is_view:
            self._filled.append(made[0].numel())
        if not self._learns and (spare := self._spares.take(name, result)):
            node = self._call(Tensor.as_strided, (spare, tuple(result.shape), result.stride()), {}, is_view=True)
        else:
            node = self._call(function, arguments, keywords, is_view=is_view)
        self._spares.add(name, result, node)
        self._name(result, node)

    def _call(self, function: Any, arguments: Any, keywords: dict[str, Any], *, is_view: bool) -> fx.Node:
        inputs = self._as_nodes(arguments), self._as_nodes(keywords)
        node = self.graph.create_node("call_function", function, *inputs, "call")
        node.meta[IS_VIEW], node.meta[IS_LAUNCH] = is_view, "threads" in keywords
        return node

    def _name(self, result: Any, node: fx.Node) -> None:
        if isinstance(result, Tensor):
            self._nodes[result], node.meta[LAYOUT] = node, Layout.of(result)
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                self._name(item, self._call(operator.getitem, (node, index), {}, is_view=True))

    def _as_nodes(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._node_of(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._as_nodes, value))
        if type(value) is dict:
            return {key: self._as_nodes(item) for key, item in value.items()}
        if tensors_among(value):
            raise _CannotReplay
        return value

    def _node_of(self, x: Tensor) -> fx.Node:
        if x not in self._nodes:
            # Any other tensor was kept from earlier work, which may have read other inputs.
            if id(x) not in self._weights:
                raise _CannotReplay
            self._name(x, self.graph.placeholder("weight"))
            self.read.append(x)
        return self._nodes[x]


def _autograd_state() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(True)


def _is_view(x: Tensor, base: Tensor) -> bool:
    return x is not base and x.untyped_storage() is base.untyped_storage()
