"""Opens QLinear operators, which go from codes to codes, into DequantizeLinear, a float operator and QuantizeLinear.

A layer then gives floats, to which an adapter can add before they are rounded. An operator whose codes the graph
returns stays closed, and computes them in exact integer arithmetic.
"""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.quantizers import BYTES, QLINEAR
from onnx_mps.passes.editor import Editor, rewrite
from onnx_mps.passes.fuse.matching import number_in
from onnx_mps.passes.quantized.building import add_conv, add_linear, replace_by_layer
from onnx_mps.passes.quantized.weights import integer_weight, stored_size

_NEIGHBOURS = ("Add", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")


def _has_one_scale(node: Node, position: int) -> bool:
    """Whether the scale at `position`, and the zero point behind it, serve a whole tensor of bytes."""
    scale, zero_point = node.input(position), node.input(position + 1)
    if scale is None or zero_point is None or scale.constant is None or not zero_point.is_constant:
        return False
    is_plain = scale.dtype == TensorProto.FLOAT and zero_point.dtype in BYTES
    return is_plain and stored_size(scale) == stored_size(zero_point) == 1 and scale.constant.item() > 0


def _can_open(node: Node) -> bool:
    is_returned = any(isinstance(user, Graph) for user in node.output.users)
    return not is_returned and not node.attributes.get("channels_last")


def _dequantized(editor: Editor, node: Node, position: int) -> Value:
    return editor.add("DequantizeLinear", *node.inputs[position : position + 3])


def open_qlinear_layer(node: Node, editor: Editor) -> bool:
    """Whether the node was a layer with stored weights."""
    form, get = QLINEAR[node.kind], node.attributes.get
    gives_floats = form.op == "Gemm" and node.input(form.result) is None and node.input(form.result + 1) is None
    if (
        form.op not in ("Conv", "MatMul", "Gemm")
        or not _has_one_scale(node, 1)
        or get("transA")
        or get("alpha", 1) != 1
    ):
        return False
    if not gives_floats and not (_can_open(node) and _has_one_scale(node, form.result)):
        return False
    has_rows_of_features = form.op == "Conv" or get("transB")
    weight = integer_weight(node.input(3), node.input(4), node.input(5), 0 if has_rows_of_features else 1)
    if weight is None:
        return False
    weight = weight if has_rows_of_features else weight.flipped()
    bias = {"Conv": node.input(8), "Gemm": node.input(6)}.get(form.op)
    if bias is not None and (
        bias.data is None or bias.dtype != TensorProto.INT32 or bias.shape != weight.format.layer_shape[:1]
    ):
        return False

    x, settings = _dequantized(editor, node, 0), {"input_scale": number_in(node.input(1))}
    if not gives_floats:
        settings["result_scale"] = number_in(node.input(form.result))
    if form.op == "Conv":
        layer = add_conv(editor, node, x, weight, (bias, None, None), **settings)
    else:
        layer = add_linear(editor, x, weight, (bias, None, None), **settings)
    if gives_floats:
        replace_by_layer(editor, layer)
    elif layer is not None:
        editor.become("QuantizeLinear", layer, *node.inputs[form.result : form.result + 2])
    return layer is not None


def open_qlinear_neighbours(graph: Graph) -> None:
    """Opens the operators between the layers, so that the conversions to codes and back meet and can be folded."""

    def visit(node: Node, editor: Editor) -> None:
        form = QLINEAR.get(node.kind)
        if form is None or form.op not in _NEIGHBOURS or not _can_open(node):
            return
        operands = range(len(node.inputs))[form.operands]
        # With a stored operand many results are exact ties, which the closed operator rounds as onnxruntime does.
        if any(value is None or value.data for value in node.inputs[form.operands]):
            return
        if _has_one_scale(node, form.result) and all(_has_one_scale(node, position + 1) for position in operands):
            settings = {name: value for name, value in node.attributes.items() if name != "channels_last"}
            result = editor.add(form.op, *(_dequantized(editor, node, position) for position in operands), **settings)
            editor.become("QuantizeLinear", result, *node.inputs[form.result : form.result + 2])

    rewrite(graph, visit)
