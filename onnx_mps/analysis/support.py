"""Finds, before anything is built, all that cannot be computed exactly."""

from __future__ import annotations

import keyword
from collections import defaultdict
from collections.abc import Iterator

from onnx import TensorProto, TypeProto
from torch import nn

from onnx_mps.errors import UnsupportedError
from onnx_mps.ir import INTERNAL, Graph, Node
from onnx_mps.ir.operators import CUSTOM, Operator
from onnx_mps.ir.schemas import find_schema, node_proto
from onnx_mps.ops.internal.reference import evaluator
from onnx_mps.text import first_few, printable

OLDEST_OPSET, REVIEWED_OPSET = 7, 29
CONTROL_FLOW = ("If", "Loop", "Scan")
# They never look at a tensor's elements, so strings pass through them.
_ANY_ELEMENTS = {
    "Shape", "Size", "Identity", "Optional", "OptionalGetElement", "OptionalHasElement", "SequenceAt",
    "SequenceConstruct", "SequenceEmpty", "SequenceErase", "SequenceInsert", "SequenceLength",
}  # fmt: skip
_SCHEMA_DEFINED = {"ImageDecoder", "TfIdfVectorizer"}
_NAMES_SHOWN = 3


def needs_reference(node: Node) -> bool:
    """Whether the node has no tensor meaning, and goes to `onnx.reference`."""
    if node.subgraphs or node.kind in _ANY_ELEMENTS or node.domain.startswith(CUSTOM):
        return False
    if node.operator is None and node.kind in _SCHEMA_DEFINED:
        return True
    return not node.domain and any(value.dtype == TensorProto.STRING for value in node.present_inputs + node.outputs)


def unsupported(graph: Graph) -> list[tuple[Node, str]]:
    return [(node, cause) for node in graph.walk() for cause in _causes(node)]


def converted_module(node: Node) -> nn.Module | None:
    """The module that an onnx2torch converter made for the node, if one did."""
    module = node.attributes.get("module")
    return module if isinstance(module, nn.Module) else None


def require_support(graph: Graph) -> None:
    by_cause: dict[str, list[str]] = defaultdict(list)
    for node, cause in unsupported(graph):
        by_cause[cause].append(str(node.origins[0]))
    if by_cause:
        raise UnsupportedError([f"{cause}: {first_few(nodes, most=_NAMES_SHOWN)}" for cause, nodes in by_cause.items()])


def _causes(node: Node) -> Iterator[str]:
    schema, operator = find_schema(node.domain, node.op, node.opset), node.operator
    name = printable(node.kind.removeprefix(CUSTOM).removeprefix("."))
    if converted_module(node) is not None:
        return
    if schema and not node.domain and node.opset < OLDEST_OPSET:
        current = find_schema("", node.op, OLDEST_OPSET)
        if current is None or current.since_version != schema.since_version:
            yield f"opset {node.opset} is older than {OLDEST_OPSET}; upgrade the file with onnx.version_converter"
            return
    if schema and not node.domain and schema.since_version > REVIEWED_OPSET:
        yield f"{name} changed in opset {schema.since_version}, which is newer than this release; upgrade onnx-mps"
    elif node.kind in CONTROL_FLOW:
        return  # the importer has checked its subgraphs
    elif schema and needs_reference(node):
        try:
            evaluator(node_proto(node, schema).SerializeToString(), node.opset)
        except (NotImplementedError, RuntimeError):
            yield f"{name} has no implementation in onnx.reference; supply one with onnx_mps.register_op"
    elif operator is None or node.domain == INTERNAL:
        domain = f"domain {node.domain!r}" if node.domain else f"opset {node.opset}"
        yield f"unknown operator {name} ({domain}); supply it with onnx_mps.register_op"
    else:
        yield from (f"{name} {cause}" for cause in _misfits(node, operator))


def _misfits(node: Node, operator: Operator) -> Iterator[str]:
    signature = operator.signature
    positional = {parameter.name: parameter for parameter in signature.inputs}
    for name, value in [*node.attributes.items(), *node.subgraphs.items()]:
        parameter = signature.attributes.get(name) or positional.get(name)
        # The name becomes a keyword argument in generated code.
        spellable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        if isinstance(value, TypeProto):
            continue
        if name in node.subgraphs or (parameter is None and not (signature.any_attribute and spellable)):
            yield f"has the unsupported attribute {name!r}"
        elif (
            parameter
            and parameter.choices
            and not set(value if isinstance(value, tuple) else [value]) <= set(parameter.choices)
        ):
            yield f"has the unsupported value {value!r} for {name!r} (supported: {list(parameter.choices)})"
    for name, parameter in signature.attributes.items():
        if parameter.required and name not in node.attributes:
            yield f"lacks the attribute {name!r}"
    for index, parameter in enumerate(signature.inputs):
        absent = node.input(index) is None and parameter.name not in node.attributes
        if absent and parameter.required and (index >= len(node.inputs) or not parameter.optional):
            yield f"lacks its input {parameter.name!r}"
    if node.inputs and node.formal(len(node.inputs) - 1) is None:
        yield f"has {len(node.inputs)} inputs, and only {len(signature.inputs)} are supported"
    if operator.outputs is not None and any(value.users for value in node.outputs[operator.outputs :]):
        yield f"has {len(node.outputs)} outputs, and only {operator.outputs} are supported"
    if operator.refuse and (cause := operator.refuse(node.attributes, node.input_types)):
        yield f"cannot be computed exactly ({printable(cause)})"
