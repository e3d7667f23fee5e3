"""Facts about a node's outputs from those about its inputs, one node at a time."""

from __future__ import annotations

import math
from collections import Counter
from functools import lru_cache
from itertools import zip_longest
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper, numpy_helper

from onnx_mps.dtypes import HOST_ONLY
from onnx_mps.graph import symbols
from onnx_mps.graph.core import Node, Value
from onnx_mps.graph.data import Data
from onnx_mps.graph.facts import UNKNOWN, Facts, Shape, Symbol, either, unknown_sizes, unwrap
from onnx_mps.graph.protos import find_schema, node_proto, type_proto
from onnx_mps.graph.running import READ_ON_HOST, input_forms
from onnx_mps.ops.registry import CUSTOM

# dtype, sizes (ints, names of input symbols, None for unknown) and containers
Inferred = tuple[int | None, tuple[int | str | None, ...] | None, tuple[str, ...]]


def contents_of(value: Value) -> np.ndarray | None:
    return symbols.constant_contents(value) if value.data else value.facts.contents


def infer(node: Node) -> None:
    if node.subgraphs:
        found = _from_subgraphs(node)
    elif schema := find_schema(node.domain.removeprefix(CUSTOM), node.op, node.opset):
        found = _from_schema(node, schema)
    else:
        found = _from_rules(node)
    for value, facts in zip(node.outputs, found + [UNKNOWN] * len(node.outputs)):
        value.facts = facts
    if node.kind in ("Reshape", "Expand", "ConstantOfShape"):
        node.output.facts = node.output.facts._replace(shape=_requested_shape(node))
    elif node.kind in _SIZES_FROM_CONTENTS and (shape := _SIZES_FROM_CONTENTS[node.kind](node)):
        node.output.facts = node.output.facts._replace(shape=shape)
    for value, contents in zip(node.outputs, _contents(node) or ()):
        value.facts = Facts(value.dtype, contents.shape, contents=contents)


def _contents(node: Node) -> list[np.ndarray] | None:
    if node.kind == "Shape" and (source := node.input(0)) and source.shape is not None:
        return [symbols.objects(source.shape[node.attributes.get("start") : node.attributes.get("end")])]
    return symbols.evaluate(node, contents_of)


def _from_subgraphs(node: Node) -> list[Facts]:
    results = [[value.facts._replace(contents=None) for value in graph.outputs] for graph in node.subgraphs.values()]
    if node.kind == "If" and len(results) == 2:
        return [either(*pair) for pair in zip(*results)]
    return [facts._replace(shape=None) for facts in results[0][node.kind == "Loop" :]]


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
        operator = node.operator
        forms = input_forms(node, operator) if operator else []
        self.arrays = {
            f"x{index}": value.data.array
            for index, (value, form) in enumerate(zip(node.inputs, forms))
            if form in READ_ON_HOST and value and value.is_constant and value.data and value.data.size <= symbols.SMALL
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


def _requested_shape(node: Node) -> Shape | None:
    """onnx gives up on a shape input that is only partly constant."""
    request = node.input(node.op != "ConstantOfShape")
    if request is None or request.shape is None or len(request.shape) != 1:
        return None
    contents, length = contents_of(request), request.shape[0]
    if isinstance(length, Symbol) or length > symbols.SMALL:
        return None
    sizes = [Symbol() for _ in range(length)] if contents is None else list(contents)
    source = node.present_inputs[0].shape
    if node.op == "Reshape":
        return _reshaped(source, sizes, node.attributes.get("allowzero", 0))
    if node.op == "Expand":
        if source is None:
            return None
        pairs = list(zip_longest(source[::-1], sizes[::-1], fillvalue=1))[::-1]
        sizes = [
            b if a == 1 or a == b else a if b == 1 or isinstance(a, int) else b if isinstance(b, int) else Symbol()
            for a, b in pairs
        ]
    return tuple(Symbol() if isinstance(n, int) and n < 0 else n for n in sizes)


def _reshaped(source: Shape | None, sizes: list[Any], allow_zero: int) -> Shape:
    if not allow_zero:
        sizes = [n if n != 0 else source[i] if source and i < len(source) else Symbol() for i, n in enumerate(sizes)]
    rest: int | Symbol = Symbol()
    if source is not None and sizes.count(-1) == 1:
        have, given = (Counter(n for n in shape if isinstance(n, Symbol)) for shape in (source, sizes))
        total, part = (math.prod(n for n in shape if isinstance(n, int) and n >= 0) for shape in (source, sizes))
        left = list((have - given).elements())
        if not given - have and part and total % part == 0:
            rest = total // part if not left else left[0] if len(left) == 1 and total == part else rest
    return tuple(rest if isinstance(n, int) and n < 0 else n for n in sizes)


def _range_shape(node: Node) -> Shape | None:
    """Counting up to a size gives that size."""
    known = [contents_of(value) for value in node.present_inputs]
    numbers = [contents.item() for contents in known if contents is not None and contents.size == 1]
    return (numbers[1],) if numbers[::2] == [0, 1] and symbols.is_size(numbers[1]) else None


def _slice_shape(node: Node) -> Shape | None:
    """Where a bound is not constant, onnx also forgets the axes that are left whole."""
    source, bounds = node.present_inputs[0].shape, [contents_of(value) for value in node.present_inputs[1:3]]
    axes, steps = node.argument("axes", 3), node.argument("steps", 4)
    if not source or not isinstance(axes, list) or all(value.is_constant for value in node.present_inputs[1:]):
        return None
    sizes = list(source)
    for index, axis in enumerate(axes):
        if not isinstance(axis, int) or not -len(source) <= axis < len(source):
            return None
        size = source[axis]
        known = [each.flat[index] for each in bounds if each is not None and each.size == len(axes)]
        is_plain = len(known) == 2 and steps in (None, [1] * len(axes)) and all(isinstance(n, int) for n in known)
        sizes[axis] = len(range(size)[known[0] : known[1]]) if is_plain and isinstance(size, int) else Symbol()
    return tuple(sizes)


_SIZES_FROM_CONTENTS = {"Range": _range_shape, "Slice": _slice_shape}
