"""Facts about a node's outputs from those about its inputs, one node at a time."""

from __future__ import annotations

from functools import lru_cache
from itertools import zip_longest
from operator import mul
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper, numpy_helper

from onnx_mps.analysis import symbols
from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.ir.data import Data
from onnx_mps.ir.dtypes import HOST_ONLY
from onnx_mps.ir.facts import UNKNOWN, Facts, Shape, Shapes, Symbol, either, unknown_sizes, unwrap
from onnx_mps.ir.graph import Node, Value
from onnx_mps.ir.operators import CUSTOM, READ_ON_HOST
from onnx_mps.ir.schemas import find_schema, node_proto, type_proto
from onnx_mps.ir.sizes import SMALL, broadcast_shapes, contents_of, is_size, product, quotient
from onnx_mps.ops.helpers.shapes import matrix_product
from onnx_mps.ops.runtime import divide_toward_zero

# dtype, sizes (ints, names of input symbols, None for unknown) and containers
Inferred = tuple[int | None, tuple[int | str | None, ...] | None, tuple[str, ...]]

# Elementwise, but their other inputs are settings.
_SHAPED_LIKE_FIRST = frozenset({"CastLike", "Clip", "Dropout", "PRelu"})


def infer(node: Node) -> None:
    if node.subgraphs:
        found = _from_subgraphs(node)
    elif schema := find_schema(node.domain.removeprefix(CUSTOM), node.op, node.opset):
        found = _from_schema(node, schema)
    else:
        found = _from_rules(node)
    for value, facts in zip(node.outputs, found + [UNKNOWN] * len(node.outputs)):
        value.facts = facts
    for value, shape in zip(node.outputs, _shapes(node)):
        if shape is not None or not node.domain:
            value.facts = value.facts._replace(shape=shape)
    for value, contents in zip(node.outputs, _contents(node) or ()):
        value.facts = Facts(value.dtype, contents.shape, contents=contents)


def _contents(node: Node) -> list[np.ndarray] | None:
    if node.kind == "Shape" and (source := node.input(0)) and source.shape is not None:
        return [symbols.objects(source.shape[node.attributes.get("start") : node.attributes.get("end")])]
    if node.kind == "ConstantOfShape" and node.output.dtype == TensorProto.INT64:  # as in an exported `expand`
        sizes = node.present_inputs[0].constant
        if sizes is not None and sizes.shape == (1,) and 0 <= sizes[0] <= SMALL:
            return [np.full(sizes, node.attributes["value"].array.item(), object)]
    results = symbols.evaluate(node, contents_of)
    if results and node.op in ("Mul", "Div"):
        return [symbols.objects([_as_size(item) for item in results[0].flat], results[0].shape)]
    return results


def _as_size(item: Any) -> Any:
    """A product of sizes, or an exact part of one, as the symbol that a shape would hold for it."""
    if not isinstance(item, Symbol) or item.operation not in (mul, divide_toward_zero):
        return item
    if not all(is_size(n) if isinstance(n, Symbol) else n > 0 for n in item.operands):
        return item
    return product(item.operands) if item.operation is mul else quotient(*item.operands) or item


def _shapes(node: Node) -> Shapes:
    """The shapes of the leading outputs, as far as the operator's own rule or its treatment of axes tells them."""
    operator = node.operator
    rule = operator and operator.shapes
    if not rule and node.kind in ELEMENTWISE:
        # onnx forgets both of two unknown sizes that meet. Before opset 7, an attribute said how to align them.
        rule = None if "axis" in node.attributes or node.op in _SHAPED_LIKE_FIRST else _broadcast_shapes
    elif not rule and operator and node.domain:
        rule = {"broadcast": _broadcast_shapes, "matmul": _product_shapes}.get(operator.axes or "")
    try:
        return rule(node, *[value and value.shape for value in node.inputs]) if rule else ()
    except (LookupError, TypeError, ValueError):
        return ()  # a rank may be unknown, and inputs that do not fit fail when the node runs, under its own name


def _broadcast_shapes(node: Node, *shapes: Shape) -> Shapes:
    operands = [shapes[position] for position in node.operand_positions]
    return [] if None in operands else [broadcast_shapes(*operands)]


def _product_shapes(node: Node, *shapes: Shape) -> Shapes:
    get, (a, b) = node.attributes.get, (shapes[position] for position in node.operand_positions[:2])
    if get("transBatchA") or get("transBatchB"):
        return []
    a, b = ((*x[:-2], *x[-2:][::-1]) if get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    return [matrix_product(a, b)]


def _from_subgraphs(node: Node) -> list[Facts]:
    results = [[value.facts._replace(contents=None) for value in graph.outputs] for graph in node.subgraphs.values()]
    if node.kind == "If" and len(results) == 2:
        return [either(*pair) for pair in zip(*results)]
    carried = carried_values(node)
    stacked = [facts._replace(shape=None) for facts in results[0][(node.kind == "Loop") + len(carried) :]]
    if node.kind == "Loop":
        for index, facts in enumerate(results[0][1 + len(carried) :]):
            # With no step to stack, the result's rank comes from the file.
            declared = node.subgraphs["body"].declared_shapes[1 + len(carried) + index]
            if facts.shape is not None and len(declared) in (0, len(facts.shape)):
                stacked[index] = facts._replace(shape=unknown_sizes(len(facts.shape) + 1))
    finals = [either(formal.facts, result.facts) for formal, result in carried]
    return [
        facts._replace(shape=None) if node.opset < 9 and node.kind == "Scan" else facts for facts in finals
    ] + stacked


def carried_values(node: Node) -> list[tuple[Value, Value]]:
    """The values that a Loop or Scan carries: each input of its body, with the result that replaces it."""
    body = node.subgraphs.get("body")
    if body is None:
        return []
    if node.kind == "Loop":
        return list(zip(body.inputs[2:], body.outputs[1:]))
    return list(zip(body.inputs[: len(body.inputs) - node.attributes.get("num_scan_inputs", 0)], body.outputs))


def settle_carried_ranks(node: Node) -> None:
    """Forget the ranks inside a loop's body if one of its carried values changes its rank."""
    if all(formal.rank in (None, result.rank) for formal, result in carried_values(node)):
        return
    inside = list(node.subgraphs["body"].walk())
    for holder in (node, *inside):
        for subgraph in holder.subgraphs.values():
            for formal in subgraph.inputs[2 * (holder.kind == "Loop") :]:
                formal.facts = formal.facts._replace(shape=None)
    for inner in inside:
        infer(inner)


def _from_rules(node: Node) -> list[Facts]:
    operator, count = node.operator, len(node.outputs)
    types = node.input_types
    # A user's operator may give any type, but what it makes of float64 must stay on the host.
    usual = [code for code in types if code in HOST_ONLY] if node.domain.startswith(CUSTOM) else types
    dtypes = operator.types(types, node.attributes) if operator and operator.types else usual[:1] * count
    ranks = (
        operator.ranks([v.rank if v else None for v in node.inputs], node.attributes)
        if operator and operator.ranks
        else []
    )
    return [Facts(dtype, unknown_sizes(rank)) for dtype, rank in zip_longest(dtypes, ranks)]


class _Question:
    """A node as a cache key: repeated layers ask onnx the same question."""

    def __init__(self, node: Node, schema: onnx.defs.OpSchema) -> None:
        self.node: Any = node
        self.schema = schema
        self.names: dict[Symbol, str] = {}
        self.arrays = {
            f"x{index}": value.data.array
            for index, (value, form) in enumerate(zip(node.inputs, node.input_forms))
            if form in READ_ON_HOST and value and value.is_constant and value.data and value.data.size <= SMALL
        }
        self.key = (
            (node.domain, node.op, node.opset, len(node.outputs)),
            tuple((name, _hashable(value)) for name, value in node.attributes.items()),
            tuple(value and (value.dtype, self._named(value.shape), value.facts.containers) for value in node.inputs),
            tuple((name, array.tobytes()) for name, array in self.arrays.items()),
        )

    def _named(self, shape: Shape | None) -> tuple[int | str, ...] | None:
        if shape is None:
            return None
        return tuple(self.names.setdefault(n, f"s{len(self.names)}") if isinstance(n, Symbol) else n for n in shape)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Question) and self.key == other.key


def _hashable(attribute: Any) -> Any:
    if isinstance(attribute, Data):
        return attribute.onnx_type, attribute.shape
    return attribute.SerializeToString() if isinstance(attribute, TypeProto) else attribute


def _from_schema(node: Node, schema: onnx.defs.OpSchema) -> list[Facts]:
    if not schema.has_type_and_shape_inference_function:  # as GreaterOrEqual before opset 16
        schema = onnx.defs.get_schema(schema.name, schema.domain)
    question = _Question(node, schema)
    known = {name: symbol for symbol, name in question.names.items()}

    def size(answer: int | str | None) -> int | Symbol:
        return answer if isinstance(answer, int) else known.get(answer or "") or Symbol()

    return [
        Facts(dtype, None if sizes is None else tuple(map(size, sizes)), containers)
        for dtype, sizes, containers in _ask_onnx(question)
    ]


@lru_cache(maxsize=2048)
def _ask_onnx(question: _Question) -> list[Inferred]:
    node, question.node = question.node, None  # the cache must not keep a model alive
    types = {f"x{i}": type_proto(value.facts, question.names.get) for i, value in enumerate(node.inputs) if value}
    tensors = {name: numpy_helper.from_array(array) for name, array in question.arrays.items()}
    try:
        results = onnx.shape_inference.infer_node_outputs(
            question.schema,
            node_proto(node, question.schema),
            types,
            tensors,
            opset_imports=[helper.make_opsetid(question.schema.domain, node.opset)],
        )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError, TypeError, ValueError):
        results = {}  # onnxruntime accepts more than the schemas do, and an untaken branch may be ill-formed
    answers = [_read_type(results.get(f"y{index}", TypeProto())) for index in range(len(node.outputs))]
    return [
        (dtype or _constrained_type(node, question.schema, index), sizes, containers)
        for index, (dtype, sizes, containers) in enumerate(answers)
    ]


def _read_type(proto: TypeProto) -> Inferred:
    containers, tensor = unwrap(proto)
    if tensor is None or containers or not tensor.HasField("shape"):
        return (tensor and tensor.elem_type) or None, None, containers
    sizes = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return tensor.elem_type or None, sizes, containers


def _constrained_type(node: Node, schema: onnx.defs.OpSchema, index: int) -> int | None:
    """An output's type from the schema's constraints alone."""
    if node.op == "Cast":
        return node.attributes.get("to")
    formal = schema.outputs[min(index, len(schema.outputs) - 1)]
    if len(formal.types) == 1:
        name = next(iter(formal.types)).removeprefix("tensor(").removesuffix(")").upper()
        return dict(TensorProto.DataType.items()).get(name)
    peers = (
        value.dtype for value, peer in zip(node.inputs, schema.inputs) if value and peer.type_str == formal.type_str
    )
    return next(filter(None, peers), None)
