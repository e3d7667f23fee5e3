"""Gives a quantised layer a float input and result in the file, where its nodes take or give only integer codes.

The module's layer always takes and gives floats, and that is where an adapter or a new layer joins.
"""

from __future__ import annotations

from typing import Any

from onnx_mps.export.grafting import add_node, attach, detach
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.quantizers import DEQUANTIZE, QLINEAR
from onnx_mps.passes.quantized.products import scaled_product

_WINDOW = ("auto_pad", "dilations", "group", "kernel_shape", "pads", "strides")


def is_qlinear_layer(node: Node) -> bool:
    return node.kind in QLINEAR and QLINEAR[node.kind].op in ("Conv", "MatMul", "Gemm")


def open_qlinear(graph: Graph, node: Node) -> tuple[Value, Value]:
    """Write a QLinear layer as a float one between dequantising and quantising, as QDQ files do. Gives its ends."""
    form, name = QLINEAR[node.kind], node.origins[0].name

    def add(op: str, *inputs: Value | None, **attributes: Any) -> Value:
        present = list(inputs)
        while present[-1] is None:
            present.pop()
        return add_node(graph, name if op == form.op else name and f"{name}_{op}", op, *present, **attributes)

    def along(axis: int) -> dict[str, int]:
        return {"axis": axis} if (node.present_inputs[4].shape or (1,)) != (1,) else {}

    is_transposed = form.op == "Conv" or bool(node.attributes.get("transB"))
    x = add("DequantizeLinear", *node.inputs[:3])
    weight = add("DequantizeLinear", *node.inputs[3:6], **along(0 if is_transposed else 1))
    bias = {"Conv": node.input(8), "Gemm": node.input(6)}.get(form.op)
    if bias is not None:
        bias = add("DequantizeLinear", bias, add("Mul", node.inputs[1], node.inputs[4]), **along(0))
    settings = {key: value for key, value in node.attributes.items() if key in (*_WINDOW, "transB")}
    y, codes = add(form.op, x, weight, bias, **settings), node.output
    detach(codes)
    rounding = node.inputs[form.result : form.result + 2]
    attach(graph, add("QuantizeLinear", y, *rounding) if any(rounding) else y, codes)
    return x, y


def dequantized_input(graph: Graph, result: Value) -> Value | None:
    """The floats that an integer product's codes stand for, given the layer's result."""
    last = result.producer
    candidates = [last, *(value.producer for value in last.present_inputs)] if last else []  # past a bias
    for node in candidates:
        if node and node.kind == "Mul" and (found := scaled_product(node)):
            inputs = filter(None, (found.node.input(0), found.first_scale, found.node.input(2)))
            return add_node(graph, "", "DequantizeLinear", *inputs)
    return None


def shares_its_codes(result: Value) -> bool:
    """Whether other nodes read the rows of a quantised table as integers, and so would miss a change of `result`."""
    node = result.producer
    return bool(node and node.kind in DEQUANTIZE and node.present_inputs[0].only_user is not node)
