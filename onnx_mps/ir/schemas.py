"""Nodes and facts as the protos that onnx's schemas, inference and function bodies work with."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import onnx
from onnx import AttributeProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from onnx_mps.ir.data import Data
from onnx_mps.ir.facts import Facts, Symbol
from onnx_mps.ir.graph import Node


@lru_cache(maxsize=4096)
def find_schema(domain: str, op: str, opset: int) -> onnx.defs.OpSchema | None:
    return onnx.defs.get_schema(op, opset, domain) if onnx.defs.has(op, opset, domain) else None


def node_proto(node: Node, schema: onnx.defs.OpSchema) -> NodeProto:
    """The node as a proto, with inputs named x0, x1, ... and outputs y0, y1, ..."""
    inputs = ["" if value is None else f"x{index}" for index, value in enumerate(node.inputs)]
    proto = helper.make_node(node.op, inputs, [f"y{index}" for index in range(len(node.outputs))], domain=schema.domain)
    proto.attribute.extend(attribute_proto(node, name, schema) for name in node.attributes)
    return proto


def attribute_proto(node: Node, name: str, schema: onnx.defs.OpSchema | None = None) -> AttributeProto:
    value, schema = node.attributes[name], schema or find_schema(node.domain, node.op, node.opset)
    declared: Any = schema.attributes if schema and value == () else {}
    # An empty list does not show its type.
    kind = int(declared[name].type) if name in declared else AttributeProto.INTS if value == () else None
    value = numpy_helper.from_array(value.array) if isinstance(value, Data) else value
    return helper.make_attribute(name, value, attr_type=kind)


def type_proto(facts: Facts, name_of: Callable[[Symbol], str | None] = lambda _: None) -> TypeProto:
    if "map" in facts.containers:
        proto = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    else:
        sizes = None if facts.shape is None else [name_of(n) if isinstance(n, Symbol) else n for n in facts.shape]
        proto = helper.make_tensor_type_proto(facts.dtype or 0, sizes)
    for container in reversed(facts.containers):
        if container != "map":
            proto = (helper.make_sequence_type_proto if container == "sequence" else helper.make_optional_type_proto)(
                proto
            )
    return proto
