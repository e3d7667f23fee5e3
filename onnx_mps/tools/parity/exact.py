"""Rewrites a model so that onnxruntime computes its quantised products exactly, on every processor.

On x86 without VNNI, onnxruntime multiplies unsigned by signed bytes with an instruction that saturates at 16 bits.
Its product of two unsigned bytes is exact everywhere, and adding 128 to a signed operand and to its zero point does
not change their difference.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from onnx_mps.importer.protos import all_nodes, subgraphs


class _Positions(NamedTuple):
    """The positions of a quantised tensor and of its zero point among a node's inputs."""

    codes: int
    zero_point: int


# For each integer product: its left operand, or None if it quantises that itself, and its right operands.
_PRODUCTS: dict[str, tuple[_Positions | None, list[_Positions]]] = {
    "ConvInteger": (_Positions(0, 2), [_Positions(1, 3)]),
    "MatMulInteger": (_Positions(0, 2), [_Positions(1, 3)]),
    "MatMulIntegerToFloat": (_Positions(0, 4), [_Positions(1, 5)]),
    "QAttention": (_Positions(0, 6), [_Positions(1, 7)]),
    "QGemm": (_Positions(0, 2), [_Positions(3, 5)]),
    "QLinearConv": (_Positions(0, 2), [_Positions(3, 5)]),
    "QLinearMatMul": (_Positions(0, 2), [_Positions(3, 5)]),
    "DynamicQuantizeMatMul": (None, [_Positions(1, 3)]),
    "DynamicQuantizeLSTM": (None, [_Positions(1, 9), _Positions(2, 11)]),
}


def make_products_exact(model: ModelProto) -> bool:
    """Edit the model in place, and say whether it changed. Its values keep their names and meanings."""
    # Above level 1, onnxruntime rounds the activations of a 4-bit product to int8.
    levels = [each for node in all_nodes(model) for each in node.attribute if each.name == "accuracy_level"]
    for level in levels:
        level.i = 1
    if not any(node.op_type in _PRODUCTS for node in all_nodes(model)):
        return bool(levels)
    _make_unsigned(model.graph, onnx.shape_inference.infer_shapes(model).graph, set())
    return True


def _make_unsigned(graph: GraphProto, typed: GraphProto, outer_signed: set[str]) -> None:
    """Have a graph's quantised products read their int8 operands as uint8.

    `typed` is the same graph with the types of its values, and `outer_signed` names the int8 values around it.
    """
    declared = [*typed.input, *typed.value_info, *typed.output]
    signed = outer_signed | {tensor.name for tensor in typed.initializer if tensor.data_type == TensorProto.INT8}
    signed |= {value.name for value in declared if value.type.tensor_type.elem_type == TensorProto.INT8}

    def is_signed(node: NodeProto, operand: _Positions) -> bool:
        return any(node.input[position] in signed for position in operand if position < len(node.input))

    nodes: list[NodeProto] = []
    for node, typed_node in zip(graph.node, typed.node):
        for subgraph, typed_subgraph in zip(subgraphs(node), subgraphs(typed_node)):
            _make_unsigned(subgraph, typed_subgraph, signed)
        left, rights = _PRODUCTS.get(node.op_type, (None, []))
        for right in rights:
            if is_signed(node, right) and not (left and is_signed(node, left)):
                nodes += _add_128(node, right.codes) + _add_128(node, right.zero_point)
        nodes.append(node)
    edited = GraphProto(node=nodes)
    graph.ClearField("node")
    graph.node.extend(edited.node)


def _add_128(reader: NodeProto, position: int) -> list[NodeProto]:
    """Have a node read an int8 input as uint8, and give the nodes that compute that. An omitted input is zero."""
    reader.input.extend([""] * (position + 1 - len(reader.input)))
    signed, unsigned = reader.input[position], f"{next(filter(None, reader.output))}/unsigned_{position}"
    reader.input[position] = unsigned
    if not signed:
        return [helper.make_node("Constant", [], [unsigned], value=numpy_helper.from_array(np.array(128, np.uint8)))]
    wide, offset, shifted = (f"{unsigned}/{name}" for name in ("wide", "offset", "shifted"))
    return [
        helper.make_node("Cast", [signed], [wide], to=TensorProto.INT32),
        helper.make_node("Constant", [], [offset], value=numpy_helper.from_array(np.array(128, np.int32))),
        helper.make_node("Add", [wide, offset], [shifted]),
        helper.make_node("Cast", [shifted], [unsigned], to=TensorProto.UINT8),
    ]
