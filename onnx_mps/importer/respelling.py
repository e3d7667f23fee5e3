"""Spells a node under another opset, as far as the schemas say how."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper
from onnx.defs import OpSchema, onnx_opset_version

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir.editing import constant
from onnx_mps.ir.graph import Value
from onnx_mps.ir.schemas import find_schema

_INPUT_OF_ATTRIBUTE = {"value": "constant_value", "k": "K"}


class NoSuchForm(Exception):
    """The node cannot be written under the opset that is being tried."""


class Respelling(Editor):
    """Builds the nodes that compute the node that it serves under another opset. The last gives the results."""

    def add(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        """Add a node that is spelt as in the newest opset."""
        return self.respell(kind, list(inputs), attributes, onnx_opset_version())

    def respell(self, op: str, inputs: list[Value | None], attributes: dict[str, Any], opset: int) -> Value:
        """Add a node that is spelt as in `opset`."""
        old, new = find_schema("", op, opset), find_schema("", op, self.opset)
        if old is None or new is None or new.deprecated:
            raise NoSuchForm
        inputs, attributes = _arguments(old, new, inputs, attributes)
        # Axes count from the end only since opset 11.
        if self.opset < 11 <= opset and min([attributes.get("axis", 0), *attributes.get("axes", ())]) < 0:
            raise NoSuchForm
        return self.add_many(op, inputs, len(self.current.outputs) if op == self.current.op else 1, **attributes)[0]


def _arguments(
    old: OpSchema, new: OpSchema, inputs: list[Value | None], attributes: dict[str, Any]
) -> tuple[list[Value | None], dict[str, Any]]:
    """The inputs and attributes that say to the `new` schema what these said to the `old`."""
    old_names, new_names = ([formal.name for formal in schema.inputs] for schema in (old, new))
    given, kept = list(inputs), {}
    for name, value in attributes.items():
        slot = _INPUT_OF_ATTRIBUTE.get(name, name)
        if name in new.attributes:
            kept[name] = value
        elif slot in new_names:
            given += [None] * (new_names.index(slot) + 1 - len(given))
            given[new_names.index(slot)] = _as_input(slot, value, inputs[0])
        elif not _is_default(old, name, value):
            raise NoSuchForm
    attribute_of_input = {slot: name for name, slot in _INPUT_OF_ATTRIBUTE.items()}
    for slot, value in list(zip(old_names, inputs))[len(new_names) :]:
        name = attribute_of_input.get(slot, slot)
        if value is not None and value.constant is not None and name in new.attributes:
            is_list = new.attributes[name].type == OpSchema.AttrType.INTS
            kept[name] = tuple(value.constant.ravel().tolist()) if is_list else _number(value, new, name)
        elif value is not None and not (slot == "steps" and value.constant is not None and (value.constant == 1).all()):
            raise NoSuchForm
    if len(new_names) < len(old_names):
        del given[len(new_names) :]
    _check_types(new, given)
    return given, {name: value for name, value in kept.items() if value != () or name != "axes"}


def _number(value: Value, schema: OpSchema, name: str) -> float | int:
    assert value.constant is not None
    return (float if schema.attributes[name].type == OpSchema.AttrType.FLOAT else int)(value.constant.item())


def _as_input(slot: str, contents: Any, first: Value | None) -> Value:
    if slot in ("min", "max", "constant_value"):
        dtype = helper.tensor_dtype_to_np_dtype((first and first.dtype) or TensorProto.FLOAT)
        with np.errstate(over="ignore"):
            return constant(np.float32(contents).astype(dtype))
    return constant(contents, np.float32) if slot in ("ratio", "scales") else constant(np.ravel(contents), np.int64)


def _is_default(schema: OpSchema, name: str, value: Any) -> bool:
    """Whether the attribute says what was the case before it existed."""
    if name == "allowzero":  # it only matters to an empty tensor
        return True
    if name == "dilations":
        return set(value) <= {1}
    default = schema.attributes[name].default_value if name in schema.attributes else None
    expected = helper.get_attribute_value(default) if default is not None and default.name else None
    return value == (expected.decode() if isinstance(expected, bytes) else expected)


def _check_types(schema: OpSchema, inputs: list[Value | None]) -> None:
    bound: dict[str, int] = {}
    for index, value in enumerate(inputs):
        formal = schema.inputs[min(index, len(schema.inputs) - 1)]
        if value is None and formal.option == OpSchema.FormalParameterOption.Single:
            raise NoSuchForm
        if value is None or not value.dtype or value.facts.containers:
            continue
        if f"tensor({TensorProto.DataType.Name(value.dtype).lower()})" not in formal.types:
            raise NoSuchForm
        if formal.is_homogeneous and bound.setdefault(formal.type_str, value.dtype) != value.dtype:
            raise NoSuchForm
    if len(inputs) < schema.min_input:
        raise NoSuchForm
