"""Joins projections of one input into one Linear: query, key and value as `qkv`, gate and up as `gate_up_proj`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import ELEMENTWISE, VIEWS
from onnx_mps.ir import Data, Graph, Node, Value, constant
from onnx_mps.ops.helpers.quantized_weights import WeightFormat
from onnx_mps.passes.weights import own_weights

_CODES, _BIAS, _GROUPS = 1, 4, 7  # positions among the inputs of a quantised layer

_LINEAR, _QUANTIZED_LINEAR = "onnx_mps.Linear", "onnx_mps.QuantizedLinear"
_ATTENTION = {
    "onnx_mps.FusedAttention", "Attention", "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention",
    "onnx_mps.ReshapedAttention",
}  # fmt: skip
_ON_THE_WAY = VIEWS | {
    "Add", "Concat", "Mul", "RMSNormalization", "RotaryEmbedding", "SimplifiedLayerNormalization",
    "com.microsoft.RotaryEmbedding", "onnx_mps.AddProduct",
}  # fmt: skip
_LONGEST_WAY = 8
_GATES = {"Mul", "SwiGLU", "GeGLU"}
_LONGEST_ACTIVATION = 2


def pack_projections(graph: Graph, choose: Callable[[Node, list[Node]], tuple[str, list[Node]]] | None = None) -> None:
    """Join the layers that read one input, wherever they belong together.

    choose: which of the layers that are like a given one are packed with it, and under what name.
    """
    # Nodes of other graphs may run at other times, or never.
    position = {node: index for index, node in enumerate(graph.nodes)}
    packed: dict[Node, Value] = {}

    def visit(node: Node, editor: Editor) -> None:
        if node not in packed and node in position and (form := _form(node)) is not None:
            x = node.present_inputs[0]
            readers = [user for user in x.readers if user in position and user not in packed]
            alike = sorted(
                (user for user in readers if user.inputs[0] is x and _form(user) == form), key=position.__getitem__
            )
            name, group = (choose or _group)(node, alike)
            if len(group) > 1:
                packed.update(zip(group, _pack(group, name, editor)))
        if node in packed:
            editor.forward(packed[node])

    rewrite(graph, visit)


def _form(node: Node) -> Hashable:
    """A key that is equal for layers that can be packed. None for any other node."""
    if node.kind == _QUANTIZED_LINEAR:
        return _quantized_form(node)
    if node.kind != _LINEAR or not own_weights(node):
        return None
    return tuple((value.dtype, (value.shape or ())[1:]) for value in node.present_inputs[1:])


def _group(node: Node, alike: list[Node]) -> tuple[str, list[Node]]:
    """The name and the members of the group that a layer is packed with.

    Other layers that share an input may be heads, which users replace.
    """
    if len(alike) < 2:
        return "", []
    if _feeds_attention(node.output):
        return "qkv", [each for each in alike if _feeds_attention(each.output)]
    gates = _gates_fed_by(node.output)
    return "gate_up_proj", [each for each in alike if gates & _gates_fed_by(each.output)]


def _feeds_attention(value: Value, steps: int = _LONGEST_WAY) -> bool:
    users = value.readers if steps else []
    return any(
        user.kind in _ATTENTION or (user.kind in _ON_THE_WAY and _feeds_attention(user.output, steps - 1))
        for user in users
    )


def _gates_fed_by(value: Value, steps: int = _LONGEST_ACTIVATION + 1) -> set[Node]:
    """The products that the value enters, at once or through an activation, on the way to another Linear."""
    users = [user for user in value.readers if user.kind in ELEMENTWISE] if steps else []
    gates = {user for user in users if user.kind in _GATES and _is_projected(user.output)}
    return gates.union(*(_gates_fed_by(user.output, steps - 1) for user in users))


def _is_projected(value: Value) -> bool:
    return any(user.kind in (_LINEAR, _QUANTIZED_LINEAR) for user in value.readers)


def _pack(group: list[Node], name: str, editor: Editor) -> list[Value]:
    first = group[0]
    if first.kind == _QUANTIZED_LINEAR:
        weights, attributes = _stack_quantized(group)
        sizes = [node.attributes["format"].layer_shape[0] for node in group]
    else:
        columns = zip(*([value.data for value in node.present_inputs[1:] if value.data] for node in group))
        weights, attributes = [Value("", data=_stacked(parts)) for parts in columns], {}
        sizes = [(node.present_inputs[1].shape or ())[0] for node in group]
    joint = editor.add(first.kind, first.inputs[0], *weights, **attributes)
    assert joint.producer
    joint.producer.scope = ".".join([*first.scope.split(".")[:-1], name])
    joint.producer.origins = [origin for node in group for origin in node.origins]
    parts = editor.add_many("Split", [joint, constant(sizes, np.int64)], len(group), axis=-1)
    for part, node in zip(parts, group):
        part.facts = node.output.facts
    return parts


def _quantized_form(node: Node) -> Hashable:
    """A key that is equal for quantised layers that can be stacked.

    None for one whose codes are shared, or do not part at its features.
    """
    format: WeightFormat = node.attributes["format"]
    feature_axis = int(format.transposed)
    has_rows = format.scheme == "nbits" or (
        format.is_bytes and (format.axis == feature_axis or _is_lone(node.inputs[2]))
    )
    own = [value for value in (node.input(_CODES), node.input(_BIAS)) if value]
    if not has_rows or node.input(_GROUPS) or any(value.users != {node: 1} or value.is_constant for value in own):
        return None
    if not all(value.data and (value.data.bindings or value.is_constant) for value in node.present_inputs[1:]):
        return None
    if any(value.is_constant and not _is_lone(value) for value in node.present_inputs[1:]):
        return None
    tensors = tuple(value and (value.dtype, value.is_constant, (value.shape or ())[1:]) for value in node.inputs[2:])
    settings = tuple(sorted((name, value) for name, value in node.attributes.items() if name != "format"))
    layout = format._replace(shape=format.layer_shape[1:], axis=0, transposed=False)
    return layout, node.present_inputs[_CODES].rank, tensors, settings


def _stack_quantized(group: list[Node]) -> tuple[list[Value | None], dict[str, Any]]:
    """The joint layer's inputs after the first, and its attributes."""
    formats: list[WeightFormat] = [node.attributes["format"] for node in group]
    features = [format.layer_shape[0] for format in formats]
    codes = [_by_rows(node.present_inputs[_CODES], format) for node, format in zip(group, formats)]
    others = [_joined(parts, features) for parts in zip(*(node.inputs[2:] for node in group))]
    joint = formats[0]._replace(shape=(sum(features), formats[0].layer_shape[1]), axis=0, transposed=False)
    return [Value("", data=_stacked(codes)), *others], group[0].attributes | {"format": joint}


def _is_lone(value: Value | None) -> bool:
    return bool(value and value.data and value.data.size == 1)


def _by_rows(codes: Value, format: WeightFormat) -> Data:
    assert codes.data
    return codes.data.laid_out(format.layer_shape, transposed=True) if format.transposed else codes.data


def _joined(parts: tuple[Value | None, ...], features: list[int]) -> Value | None:
    """The layers' scales, zero points or biases as one tensor.

    A lone scale or zero point is repeated for each of its layer's features.
    """
    data = [part.data for part in parts if part and part.data]
    if not data or not all(map(_is_lone, parts)):
        return Value("", data=_stacked(data)) if data else None
    return constant(np.concatenate([np.repeat(each.array.ravel(), count) for each, count in zip(data, features)]))


def _stacked(parts: Sequence[Data]) -> Data:
    """The weights joined along their first axis. Each binding says which rows are its tensor's."""
    bounds = [0, *accumulate(part.shape[0] for part in parts)]
    bindings = [binding._replace(rows=rows) for part, rows in zip(parts, pairwise(bounds)) for binding in part.bindings]
    return parts[0].derived(
        lambda: torch.cat([part.read() for part in parts]),
        shape=(bounds[-1], *parts[0].shape[1:]),
        name="",
        bindings=tuple(bindings),
        overwrites={site: array for part in parts for site, array in part.overwrites.items()},
    )
