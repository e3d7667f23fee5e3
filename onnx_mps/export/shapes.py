"""Sizes after an edit: what follows from the declared inputs, and what the file must now declare."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from onnx import ModelProto, TensorShapeProto, ValueInfoProto, helper, shape_inference

from onnx_mps.analysis.inference import infer
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.editing import reads
from onnx_mps.ir.facts import Shape, Symbol, unknown_sizes
from onnx_mps.ir.schemas import find_schema
from onnx_mps.ir.sources import GraphSource

ShapeTable = Mapping[Value, Shape | None]
Size = int | str | None


def shapes_in(graph: Graph) -> dict[Value, Shape | None]:
    values = [*graph.inputs, *graph.leaves(), *(value for node in graph.walk() for value in node.outputs)]
    return {value: value.shape for value in values}


def dimensions(info: ValueInfoProto | None) -> Sequence[TensorShapeProto.Dimension]:
    return info.type.tensor_type.shape.dim if info else ()


def fixed_sizes(value: Value) -> dict[int, int]:
    """By axis, the sizes that the file declares as numbers."""
    return {axis: each.dim_value for axis, each in enumerate(dimensions(value.declared)) if each.dim_value > 0}


def infer_as_declared(graph: Graph) -> dict[Symbol, str]:
    """Infer every size again, from the sizes that the inputs declare. Gives the names of their open axes."""
    symbols: dict[str, Symbol] = {}
    for value in graph.inputs:
        if sizes := dimensions(value.declared):
            named = [symbols.setdefault(each.dim_param, Symbol()) if each.dim_param else Symbol() for each in sizes]
            shape = tuple(each.dim_value if each.dim_value > 0 else symbol for each, symbol in zip(sizes, named))
            value.facts = value.facts._replace(shape=shape)
    for node in graph.walk():
        if node.outputs and not node.removed:
            infer_node(node)
    return {symbol: name for name, symbol in symbols.items()}


def infer_node(node: Node) -> None:
    if node.operator or node.subgraphs or find_schema(node.domain, node.op, node.opset):
        infer(node)
    else:  # a function's call
        for value in node.outputs:
            value.facts = value.facts._replace(shape=unknown_sizes(value.rank), contents=None)


def downstream(graph: Graph, changed: Iterable[Value]) -> set[Value]:
    """The `changed` values, and every value that is computed from one of them."""
    found = set(changed)

    def spread(graph: Graph) -> None:
        for node in graph.nodes:
            for body in node.subgraphs.values():
                spread(body)
                if not found.isdisjoint(reads(node)):
                    found.update(body.inputs)
                    spread(body)
            if not found.isdisjoint(reads(node)):
                found.update(node.outputs)

    spread(graph)
    return found


def numbers(shape: Shape | None) -> tuple[int | None, ...] | None:
    return None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)


def open_axes_of(value: Value | None, example: Sequence[int]) -> list[int]:
    """The axes on which the value is not known to have the example's size."""
    known = value.shape if value and value.rank == len(example) else None
    return [axis for axis, size in enumerate(example) if known is None or known[axis] != size]


def declare(name: str, dtype: int | None, sizes: Sequence[Size] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype or 0, sizes)


def inferred_sizes(value: Value, names: Mapping[Symbol, str], rank: int | None) -> list[Size] | None:
    """The sizes to declare for a value. `rank` is an example's, for a value whose rank cannot be inferred."""
    if value.shape is None:
        return None if rank is None else [None] * rank
    return [size if isinstance(size, int) else names.get(size) for size in value.shape]


def declare_again(graph: Graph, affected: Collection[Value], ranks: Sequence[int | None] = ()) -> None:
    """Bring the declared types of the `affected` values up to date. Open axes keep their names.

    ranks: those of the outputs on an example.
    """
    names = infer_as_declared(graph)
    for value in affected:
        if value.producer:
            value.declared = None
    for body in (body for node in graph.walk() for body in node.subgraphs.values()):
        for value in body.inputs:
            if value in affected and value.declared:
                value.declared = _redeclared(value.declared, value, [None] * len(dimensions(value.declared)) or None)
        _declare_outputs(body, affected, names, ())
    _declare_outputs(graph, affected, names, ranks)


def _declare_outputs(
    graph: Graph, affected: Collection[Value], names: Mapping[Symbol, str], ranks: Sequence[int | None]
) -> None:
    ports = (graph.source or GraphSource()).outputs
    for index, (port, value) in enumerate(zip(ports, graph.outputs)):
        if value in affected and port.type.HasField("tensor_type"):
            rank = ranks[index] if ranks else len(dimensions(port)) or None
            ports[index] = _redeclared(port, value, inferred_sizes(value, names, rank))


def _redeclared(port: ValueInfoProto, value: Value, sizes: list[Size] | None) -> ValueInfoProto:
    old = dimensions(port)
    if sizes is not None and len(sizes) == len(old):
        # Exporters name axes that they know nothing of, so a name that was there stays unless another is inferred.
        sizes = [
            before.dim_param if before.dim_param and not isinstance(size, str) else size
            for before, size in zip(old, sizes)
        ]
    info = copy.deepcopy(port)
    if port.type.HasField("tensor_type"):
        info.type.CopyFrom(declare("", value.dtype or port.type.tensor_type.elem_type, sizes).type)
    return info


def fix_size(value: Value, axis: int, size: int) -> None:
    """Declare another size for an input's fixed axis."""
    value.declared = copy.deepcopy(value.declared)
    dimensions(value.declared)[axis].dim_value = size


def needed_sizes(node: Node) -> Iterator[tuple[Value, int, int]]:
    """The operand, the axis and the size that a node's weight calls for. onnx's inference checks few of these."""
    weight, get = node.input(1), node.attributes.get
    shape = weight.data.shape if weight and weight.data else ()
    if node.op in ("Conv", "FusedConv") and len(shape) > 2:
        yield node.present_inputs[0], 1, shape[1] * get("group", 1)
    elif node.op in ("ConvTranspose", "BatchNormalization", "InstanceNormalization") and shape:
        yield node.present_inputs[0], 1, shape[0]
    elif node.op in ("Gemm", "FusedGemm") and len(shape) == 2:
        yield node.present_inputs[0], 0 if get("transA") else 1, shape[1 if get("transB") else 0]
    elif node.op == "MatMul" and weight and weight.rank == 2 and isinstance(size := (weight.shape or ())[0], int):
        yield node.present_inputs[0], -1, size
    elif node.op == "GroupQueryAttention" and isinstance(width := size_at(node.output.shape, 2), int):
        yield from ((cache, 3, width // node.attributes["num_heads"]) for cache in node.inputs[3:5] if cache)


def size_at(shape: Shape | None, axis: int) -> int | Symbol | None:
    return shape[axis] if shape and -len(shape) <= axis < len(shape) else None


def conflict_in(model: ModelProto) -> str:
    try:
        shape_inference.infer_shapes(model, strict_mode=True)
    except shape_inference.InferenceError as error:
        return repr(str(error).strip().splitlines()[0])
    return ""
