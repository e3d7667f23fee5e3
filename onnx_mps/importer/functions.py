"""Function bodies: the model's own, within limits, and those that define standard operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, ModelProto, NodeProto

from onnx_mps.errors import ModelFileError
from onnx_mps.importer.protos import walk
from onnx_mps.importer.validation import malformed
from onnx_mps.ir import Value
from onnx_mps.ir.facts import UNKNOWN
from onnx_mps.ir.operators import find
from onnx_mps.ir.schemas import find_schema, type_proto
from onnx_mps.text import printable

MOST_NESTING = 64  # function calls and subgraphs inside each other
MOST_EXPANDED_NODES = 250_000  # nodes that function calls add

FunctionKey = tuple[str, str, str]


def function_key(function: FunctionProto) -> FunctionKey:
    return function.domain.removesuffix("ai.onnx"), function.name, function.overload


def too_large() -> ModelFileError:
    return ModelFileError(
        f"The model's functions and subgraphs pass the limit of {MOST_NESTING} levels of nesting, or expand to more "
        f"than the limit of {MOST_EXPANDED_NODES:,} nodes. Export it with its functions inlined."
    )


def check_expansion(model: ModelProto) -> None:
    """Refuse a model that inlining would blow up.

    A few functions that each call the next twice give billions of nodes.
    """
    functions = {function_key(function): function for function in model.functions}
    sizes: dict[FunctionKey, int] = {}

    def added_by(nodes: Iterable[NodeProto], callers: tuple[FunctionKey, ...]) -> int:
        total = 0
        for node in walk(nodes):
            key = (node.domain, node.op_type, node.overload)
            if key in callers:
                raise ModelFileError(f"Function {node.op_type!r} is recursive (it calls itself), which ONNX forbids.")
            if key in functions and key not in sizes:
                if len(callers) >= MOST_NESTING:
                    raise too_large()
                sizes[key] = added_by(functions[key].node, (*callers, key))
            total += sizes.get(key, 0) + bool(callers)
        return total

    if functions and added_by(model.graph.node, ()) > MOST_EXPANDED_NODES:
        raise too_large()


def standard_body(
    domain: str, node: NodeProto, opset: int, attributes: Mapping[str, AttributeProto], inputs: Sequence[Value | None]
) -> FunctionProto | None:
    """The definition of a standard operator that has no function of ours."""
    schema: Any = None if find(domain, node.op_type, opset) else find_schema(domain, node.op_type, opset)
    if schema is None or not set(attributes) <= set(schema.attributes):
        return None
    body = FunctionProto()
    if schema.has_function:
        versions = schema.function_opset_versions
        body.ParseFromString(schema.get_function_with_opset_version(_nearest(versions, opset)))
    elif schema.has_context_dependent_function:
        resolved = NodeProto(op_type=node.op_type, domain=domain, input=node.input, output=node.output)
        for name, attribute in attributes.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        given = [*inputs, *[None] * (len(node.input) - len(inputs))]
        types = [type_proto(value.facts if value else UNKNOWN).SerializeToString() for value in given]
        version = _nearest(schema.context_dependent_function_opset_versions, opset)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, resolved.SerializeToString(), types
            )
        except ValueError as error:  # onnx's way to say that the node does not fit its operator
            raise malformed(node, printable(str(error)).rstrip(".")) from None
        body.ParseFromString(text)
    body.attribute_proto.extend(
        formal.default_value for formal in schema.attributes.values() if formal.default_value.name
    )
    return body if body.node else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))
