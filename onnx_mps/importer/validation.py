"""Refuses a file that breaks ONNX's rules, before a later stage relies on them.

onnx's own checker cannot do this: it reads every weight, and rejects files that onnxruntime runs, such as those with
unsorted nodes or with onnxruntime's own operators. What depends on the inputs' sizes is left to the run, since a branch
that is never taken may be ill-formed.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from onnx import AttributeProto, NodeProto, TensorProto
from onnx.defs import OpSchema

from onnx_mps.errors import ModelFileError
from onnx_mps.importer.files import DAMAGED
from onnx_mps.importer.protos import origin_of
from onnx_mps.ir import Value
from onnx_mps.ir.dtypes import type_name
from onnx_mps.ir.operators import CUSTOM, Form, Operator, find
from onnx_mps.ir.schemas import find_schema

_A = AttributeProto
_FIELDS = {
    _A.FLOAT: "f", _A.INT: "i", _A.STRING: "s", _A.TENSOR: "t", _A.GRAPH: "g", _A.SPARSE_TENSOR: "sparse_tensor",
    _A.TYPE_PROTO: "tp", _A.FLOATS: "floats", _A.INTS: "ints", _A.STRINGS: "strings", _A.TENSORS: "tensors",
    _A.GRAPHS: "graphs", _A.SPARSE_TENSORS: "sparse_tensors", _A.TYPE_PROTOS: "type_protos",
}  # fmt: skip
_VALUE_FIELDS = frozenset(_FIELDS.values())
_SCALARS = {float: _A.FLOAT, int: _A.INT, str: _A.STRING}
_LISTS = {float: _A.FLOATS, int: _A.INTS, str: _A.STRINGS}
# An integer does for a float.
_ALSO: dict[int, int] = {_A.FLOAT: _A.INT, _A.FLOATS: _A.INTS}
_ELEMENT_TYPES = frozenset(TensorProto.DataType.values())
# Entries for each spatial axis, and the least value.
_WINDOW = {"kernel_shape": (1, 1), "strides": (1, 1), "dilations": (1, 1), "pads": (2, None), "output_padding": (1, 0)}
_KERNEL_POSITIONS = {"Conv": 1, "ConvTranspose": 1, "ConvInteger": 1, "DeformConv": 1, "FusedConv": 1, "QLinearConv": 3}
_POSITIVE = ("group", "num_groups", "num_outputs", "num_scan_inputs", "blocksize")


def malformed(proto: NodeProto, complaint: str) -> ModelFileError:
    return ModelFileError(f"In the graph, {origin_of(proto)} is malformed: {complaint}. {DAMAGED}")


def check_node(proto: NodeProto, attributes: Mapping[str, AttributeProto], domain: str, opset: int) -> None:
    """Refuse a node whose attributes, or whose number of inputs and outputs, do not fit its operator.

    `attributes` are the node's own, with those that refer to a function's filled in.
    """
    rules = _rules(find_schema(domain, proto.op_type, opset), find(domain, proto.op_type, opset))
    for complaint in _complaints(proto, attributes, rules):
        raise malformed(proto, complaint)


def check_inputs(
    proto: NodeProto, attributes: Mapping[str, AttributeProto], inputs: Sequence[Value | None], domain: str, opset: int
) -> None:
    """Refuse a node whose inputs have types that its operator does not take.

    Only what is stored, or holds strings, is judged: onnxruntime takes more types of numbers than the schemas do.
    """
    schema, operator = find_schema(domain, proto.op_type, opset), find(domain, proto.op_type, opset)
    if domain.startswith(CUSTOM) or not (schema or operator):
        return
    if schema and len(inputs) > schema.max_input and not (operator and operator.signature.input_at(len(inputs) - 1)):
        raise malformed(proto, f"it has {len(inputs)} inputs, and its operator takes at most {schema.max_input}")
    for position, value in enumerate(inputs):
        if value is None or (value.data is None and value.dtype != TensorProto.STRING):
            continue
        allowed = _allowed_kinds(schema, position) if schema else {"integers", "other numbers"}
        if (kind := _kind(type_name(value.dtype))) not in allowed and (kind == "strings" or allowed == {"integers"}):
            raise malformed(proto, f"its input {value.name!r} holds {type_name(value.dtype)}")
        formal = operator and operator.signature.input_at(position)
        if formal and formal.name == "axes" and (value.rank or 0) > 1:
            raise malformed(proto, f"its axes, {value.name!r}, have rank {value.rank}")
        if formal and formal.form is Form.NUMBER and formal.required and value.data and value.data.size == 0:
            raise malformed(proto, f"its input {value.name!r} is empty, where it needs one number")
        if position == _KERNEL_POSITIONS.get(proto.op_type) and value.shape is not None:
            axes = len(value.shape) - 2
            lengths = [(len(attributes[name].ints), each) for name, (each, _) in _WINDOW.items() if name in attributes]
            if axes < 1 or any(length not in (0, each * axes) for length, each in lengths):
                raise malformed(proto, f"its attributes do not fit a kernel of shape {list(value.shape)}")


@cache
def _allowed_kinds(schema: OpSchema, position: int) -> set[str]:
    formals = schema.inputs[min(position, len(schema.inputs) - 1) :]
    return {_kind(name) for name in formals[0].types} if formals else set()


def _kind(type_text: str) -> str:
    return "strings" if "string" in type_text else "integers" if "int" in type_text else "other numbers"


class _Rules(NamedTuple):
    """What an operator allows of its nodes. `is_known` is false for one that is the user's, or nobody's."""

    is_known: bool
    attribute_types: dict[str, set[int]]
    required_attributes: list[str]
    required_inputs: list[str | None]
    variadic_from: int | None


@cache
def _rules(schema: OpSchema | None, operator: Operator | None) -> _Rules:
    """Read an operator's rules from onnx's schema, and what that lacks from the annotations of our function."""
    types: dict[str, set[int]] = {}
    if operator and operator.domain.startswith(CUSTOM):
        operator = None
    if operator:
        formals = inspect.signature(operator.function, eval_str=True).parameters
        types = {name: found for name, formal in formals.items() if (found := _attribute_types(formal.annotation))}
    if schema is None:
        signature = operator and operator.signature
        attributes = [name for name, formal in signature.attributes.items() if formal.required] if signature else []
        inputs = [p.name if p.required and not p.optional else None for p in signature.inputs] if signature else []
        return _Rules(operator is not None, types, attributes, inputs, None)
    declared: Mapping[str, Any] = schema.attributes
    types |= {name: {int(formal.type)} for name, formal in declared.items()}
    attributes = [name for name, formal in schema.attributes.items() if formal.required]
    options = OpSchema.FormalParameterOption
    inputs = [None if formal.option == options.Optional else formal.name for formal in schema.inputs]
    is_variadic = any(formal.option == options.Variadic for formal in schema.inputs)
    return _Rules(True, types, attributes, inputs[: schema.min_input], len(inputs) - 1 if is_variadic else None)


def _attribute_types(hint: Any) -> set[int]:
    if get_origin(hint) is Literal:
        return _attribute_types(type(get_args(hint)[0]))
    if get_origin(hint) is Sequence:
        return {_LISTS[kind] for kind, code in _SCALARS.items() if code in _attribute_types(get_args(hint)[0])}
    if isinstance(hint, type) and hint in _SCALARS:
        return {_SCALARS[hint]}
    return {code for part in get_args(hint) for code in _attribute_types(part)}


def _complaints(proto: NodeProto, attributes: Mapping[str, AttributeProto], rules: _Rules) -> Iterator[str]:
    if not proto.op_type:
        yield "it names no operator"
    for name, attribute in attributes.items():
        filled = _VALUE_FIELDS.intersection(field.name for field, _ in attribute.ListFields())
        if attribute.type not in _FIELDS or filled - {_FIELDS[attribute.type]}:
            yield f"the attribute {name!r} does not hold a value of its type, {_type_name(attribute.type)}"
        expected = rules.attribute_types.get(name)
        is_empty_list = not filled and attribute.type in _LISTS.values()
        given = set(_LISTS.values()) if is_empty_list else {attribute.type}
        if expected and given.isdisjoint([*expected, *map(_ALSO.get, expected)]):
            yield f"the attribute {name!r} is of type {_type_name(attribute.type)}, not {_type_name(min(expected))}"
        if rules.is_known and not expected and attribute.type not in (*_SCALARS.values(), *_LISTS.values(), _A.TENSOR):
            yield f"its operator has no attribute {name!r} of type {_type_name(attribute.type)}"
    if not rules.is_known:
        return
    yield from (f"it lacks the attribute {name!r}" for name in rules.required_attributes if name not in attributes)
    for position, formal in enumerate(rules.required_inputs):
        if formal and formal not in attributes and not any(proto.input[position : position + 1]):
            yield f"it lacks its input {formal!r}"
    if rules.variadic_from is not None and not all(proto.input[rules.variadic_from :]):
        yield "one of its inputs has no name"
    if not proto.output:
        yield "it has no output"
    yield from _impossible_values(attributes)
    yield from _misfitting_subgraphs(proto, attributes)


def _impossible_values(attributes: Mapping[str, AttributeProto]) -> Iterator[str]:
    ranks = set()
    for name, attribute in attributes.items():
        number, numbers = attribute.i, attribute.ints
        if name in _WINDOW and numbers:
            entries, least = _WINDOW[name]
            ranks.add(len(numbers) / entries)
            if least is not None and min(numbers) < least:
                yield f"{name} is {list(numbers)}"
        elif name == "perm" and sorted(numbers) != list(range(len(numbers))):
            yield f"perm is {list(numbers)}, which is no permutation"
        elif name in _POSITIVE and number < 1:
            yield f"{name} is {number}"
        elif name in ("to", "dtype", "output_dtype") and (number not in _ELEMENT_TYPES or (name, number) == ("to", 0)):
            yield f"{name} is {number}, which is no element type"
    if len(ranks) > 1 or any(rank % 1 for rank in ranks):
        yield "its kernel_shape, strides, dilations and pads are for different numbers of axes"


def _misfitting_subgraphs(proto: NodeProto, attributes: Mapping[str, AttributeProto]) -> Iterator[str]:
    """Say why a node's subgraphs do not fit it. Their inputs and outputs are matched with the node's by position."""
    for name, attribute in attributes.items():
        if attribute.type != _A.GRAPH or proto.op_type not in ("If", "Loop", "Scan"):
            continue
        graph, is_loop = attribute.g, proto.op_type == "Loop"
        stored = {tensor.name for tensor in graph.initializer}
        taken, given = sum(value.name not in stored for value in graph.input), len(graph.output) - is_loop
        if proto.op_type == "If":
            passed = {0}
        elif is_loop:
            passed = {max(len(proto.input), 2)}
        else:  # before opset 9 the first input is the rows' lengths
            passed = {len(proto.input), len(proto.input) - 1}
        scanned = attributes["num_scan_inputs"].i if proto.op_type == "Scan" else 0
        carried = taken - 2 * is_loop - scanned
        if taken not in passed or given < len(proto.output) or not 0 <= carried <= given:
            yield f"its {name} takes {taken} values and gives {len(graph.output)}, which does not fit the node"


def _type_name(code: int) -> str:
    return _A.AttributeType.Name(code)
