"""Stores each weight as its layers want it, so that they read the Parameter itself and not a view of it."""

from __future__ import annotations

from collections.abc import Iterator

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import prune, replace_uses
from onnx_mps.ir.facts import Facts
from onnx_mps.passes.weights import is_view, weight_view

_LAYERS = {
    "Linear", "ChannelPRelu", "Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization",
    "GroupNormalization", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization",
    "QuantizedLinear", "QuantizedConv",
}  # fmt: skip


def lay_out_weights(graph: Graph) -> None:
    for leaf in graph.leaves():
        if leaf.data is None or not leaf.is_learned:
            continue
        ends = list(_ends(leaf))
        views = [weight_view(value) for value in ends]
        view = views[0]
        if view and set(views) == {view} and ends != [leaf] and all(_only_layers_read(value) for value in ends):
            leaf.data = leaf.data.laid_out(view.shape, view.transposed)
            leaf.facts = Facts(leaf.dtype, view.shape)
            unchanged = ends
        else:
            unchanged = [value for value, view in zip(ends, views) if view == (leaf, False, leaf.shape)]
        for value in unchanged:
            if value is not leaf:
                replace_uses(value, leaf)
    prune(graph)


def _viewers(value: Value) -> list[Node]:
    return [user for user in value.readers if is_view(user) and user.inputs[0] is value]


def _ends(value: Value) -> Iterator[Value]:
    """The weight and the views of it that something other than a view reads."""
    pending = [value]
    while pending:
        value = pending.pop()
        viewers = _viewers(value)
        if len(viewers) < len(value.users):
            yield value
        pending += [node.output for node in viewers]


def _only_layers_read(value: Value) -> bool:
    return all(isinstance(user, Node) and user.op in _LAYERS and user.inputs[0] is not value for user in value.users)
