"""The tensors of several quantised Linear layers as those of one, whose features are theirs in turn."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from onnx_mps.ir import Data, Node, Value, constant
from onnx_mps.ops.helpers.quantized_weights import WeightFormat
from onnx_mps.passes.frozen.stacking import stacked

_CODES, _BIAS, _GROUPS = 1, 4, 7


def quantized_form(node: Node) -> Hashable:
    """Layers of equal forms can be stacked. None for one whose codes are shared, or do not part at its features."""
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


def stack_quantized(group: list[Node]) -> tuple[list[Value | None], dict[str, Any]]:
    """The joint layer's inputs after the first, and its attributes."""
    formats: list[WeightFormat] = [node.attributes["format"] for node in group]
    features = [format.layer_shape[0] for format in formats]
    codes = [_by_rows(node.present_inputs[_CODES], format) for node, format in zip(group, formats)]
    others = [_joined(parts, features) for parts in zip(*(node.inputs[2:] for node in group))]
    joint = formats[0]._replace(shape=(sum(features), formats[0].layer_shape[1]), axis=0, transposed=False)
    return [Value("", data=stacked(codes)), *others], group[0].attributes | {"format": joint}


def _is_lone(value: Value | None) -> bool:
    return bool(value and value.data and value.data.size == 1)


def _by_rows(codes: Value, format: WeightFormat) -> Data:
    assert codes.data
    return codes.data.laid_out(format.layer_shape, transposed=True) if format.transposed else codes.data


def _joined(parts: tuple[Value | None, ...], features: list[int]) -> Value | None:
    """A lone scale or zero point is repeated for each of its layer's features."""
    data = [part.data for part in parts if part and part.data]
    if not data or not all(map(_is_lone, parts)):
        return Value("", data=stacked(data)) if data else None
    return constant(np.concatenate([np.repeat(each.array.ravel(), count) for each, count in zip(data, features)]))
