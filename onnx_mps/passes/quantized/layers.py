"""Brings the ways in which files spell a quantised layer to one node each, which takes and gives floats.

The nodes are QuantizedLinear, QuantizedConv and QuantizedEmbedding (see `ops.internal.quantized`). They read the
file's own tensors, so those stay packed, and are saved as they were.
"""

from __future__ import annotations

from collections.abc import Callable

from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.ir import INTERNAL, Graph, Node, Value
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.quantizers import DEQUANTIZE, EMBEDDING_TENSORS, QLINEAR
from onnx_mps.passes.editor import Editor, rewrite
from onnx_mps.passes.fuse.matching import number_in
from onnx_mps.passes.quantized.building import (
    CONV,
    LINEAR,
    Bias,
    add_conv,
    add_embedding,
    add_linear,
    bias_inputs,
    replace_by_layer,
)
from onnx_mps.passes.quantized.naming import name_after_float_model, place_rounding
from onnx_mps.passes.quantized.products import ordered_scales, scaled_product
from onnx_mps.passes.quantized.qlinear import open_qlinear_layer, open_qlinear_neighbours
from onnx_mps.passes.quantized.weights import (
    block_quantized_table,
    bnb4_weight,
    dequantized_weight,
    dequantizing_node,
    integer_weight,
    linear_weight,
    matmul_nbits_weight,
    produced_by,
    stored_size,
)
from onnx_mps.passes.unfuse import open_embeddings
from onnx_mps.passes.weights import learned_shape, lies_along, reshaped

_ROUND = f"{INTERNAL}.DynamicFakeQuantize"


def recognize_integer_products(graph: Graph) -> None:
    """Apart from the rest, because folding constants would merge two fixed scales into one."""
    rewrite(graph, _scaled_product)


def recognize_quantized_layers(graph: Graph) -> None:
    if not any(node.kind in QUANTIZED for node in graph.walk()):
        return
    rewrite(graph, _open_fused_embeddings)
    had_qlinear_layers = False

    def visit(node: Node, editor: Editor) -> None:
        nonlocal had_qlinear_layers
        if node.kind in QLINEAR:
            had_qlinear_layers |= open_qlinear_layer(node, editor)
        elif rule := _RULES.get(node.kind):
            rule(node, editor)

    rewrite(graph, visit)
    if had_qlinear_layers:
        open_qlinear_neighbours(graph)
    # Last, since the layers above add DequantizeLinear nodes of their own.
    rewrite(graph, _dequantized_rows)
    name_after_float_model(graph)
    place_rounding(graph)


# Weights in blocks.


def _matmul_nbits(node: Node, editor: Editor) -> None:
    if (weight := matmul_nbits_weight(node)) and (bias := bias_inputs(node.input(5), weight.format.shape[0])):
        replace_by_layer(editor, add_linear(editor, node.inputs[0], weight, bias))


def _matmul_bnb4(node: Node, editor: Editor) -> None:
    if weight := bnb4_weight(node):
        replace_by_layer(editor, add_linear(editor, node.inputs[0], weight))


def _gather_blocks(node: Node, editor: Editor) -> None:
    if table := block_quantized_table(node):
        replace_by_layer(editor, add_embedding(editor, node.present_inputs[1], table))


# Float operators whose weights come from a DequantizeLinear.


def _matmul(node: Node, editor: Editor) -> None:
    if weight := dequantized_weight(node.input(1)):
        replace_by_layer(editor, add_linear(editor, node.inputs[0], weight.flipped()))


def _gemm(node: Node, editor: Editor) -> None:
    weight, given, get = dequantized_weight(node.input(1)), node.input(2), node.attributes.get
    if weight is None or get("transA") or get("alpha", 1) != 1 or (given and get("beta", 1) != 1):
        return
    weight = weight if get("transB") else weight.flipped()
    if bias := bias_inputs(given, weight.format.layer_shape[0]):
        replace_by_layer(editor, add_linear(editor, node.inputs[0], weight, bias))
    elif product := add_linear(editor, node.inputs[0], weight):
        editor.become("Add", product, given)


def _conv(node: Node, editor: Editor) -> None:
    weight = dequantized_weight(node.input(1))
    if weight is None or len(shape := weight.format.shape) < 3:
        return
    features = shape[1] * node.attributes.get("group", 1) if node.op == "ConvTranspose" else shape[0]
    if bias := bias_inputs(node.input(2), features):
        replace_by_layer(editor, add_conv(editor, node, node.inputs[0], weight, bias))


def _gather(node: Node, editor: Editor) -> None:
    if node.attributes.get("axis", 0) in (0, -2) and (table := dequantized_weight(node.inputs[0])):
        replace_by_layer(editor, add_embedding(editor, node.present_inputs[1], table))


def _dequantized_rows(node: Node, editor: Editor) -> None:
    """With one scale for the whole table, the rows can be gathered first."""
    gather = produced_by(node.inputs[0], "Gather") if node.kind in DEQUANTIZE else None
    if gather is None or gather.attributes.get("axis", 0) not in (0, -2) or not dequantizing_node(node.output):
        return
    if stored_size(node.input(1)) == 1 and (table := linear_weight(gather.inputs[0], node.input(1), node.input(2))):
        replace_by_layer(editor, add_embedding(editor, gather.present_inputs[1], table), gather)


def _open_fused_embeddings(node: Node, editor: Editor) -> None:
    """QEmbedLayerNormalization holds three tables. They become Gather nodes behind DequantizeLinear nodes."""
    if node.kind == "com.microsoft.QEmbedLayerNormalization":
        stored = [[node.input(position) for position in positions] for positions in EMBEDDING_TENSORS]
        floats = [tensors[0] and editor.add("DequantizeLinear", *tensors) for tensors in stored]
        set_inputs(node, [*node.inputs[:2], *floats, node.input(7)])
        open_embeddings(node, editor)


# Dynamic quantisation.


def _rounded_input(codes: Value | None, scale: Value | None, zero_point: Value | None) -> Value | None:
    """The floats of which these are the three results of a DynamicQuantizeLinear."""
    node = produced_by(codes, "DynamicQuantizeLinear")
    return node.inputs[0] if node and node.outputs == [codes, scale, zero_point] else None


def _scaled_product(node: Node, editor: Editor) -> None:
    """`Cast(integer product) * (input's scale * weights' scale)`."""
    if node.kind != "Mul" or (found := scaled_product(node)) is None:
        return
    product, x_scale, scale, bias = found
    codes, weight_codes, zero_point, weight_zero_point = map(product.input, range(4))
    is_conv, x = product.op == "ConvInteger", _rounded_input(codes, x_scale, zero_point)
    if x and not is_conv and (other := _rounded_input(weight_codes, scale, weight_zero_point)):
        # Two activations, as in attention. That is no layer, but a float product serves it as well.
        node.scope, node.stack = product.scope, product.stack
        editor.become("MatMul", *(editor.add_like(each, _ROUND, each) for each in (x, other)))
        return
    if (weight := integer_weight(weight_codes, scale, weight_zero_point, 0 if is_conv else 1)) is None:
        return
    settings = {"dynamic": True, "floors_bias": bias is not None} if x else {"input_scale": number_in(x_scale)}
    if x is None:
        # Codes with a fixed scale, such as the rows of a quantised table.
        if bias or codes is None or not settings["input_scale"] or (zero_point and stored_size(zero_point) != 1):
            return
        x = editor.add("DequantizeLinear", *filter(None, (codes, x_scale, zero_point)))
    if is_conv:
        replace_by_layer(editor, add_conv(editor, product, x, weight, (bias, None, None), **settings), product)
    else:
        replace_by_layer(editor, add_linear(editor, x, weight.flipped(), **settings), product)


def _add_dynamic_linear(
    editor: Editor, x: Value | None, codes: Value | None, scale: Value | None, zero: Value | None, bias: Value | None
) -> Value | None:
    weight = integer_weight(codes, scale, zero, 1)
    if x is None or weight is None or not (inputs := bias_inputs(bias, weight.format.layer_shape[-1])):
        return None
    return add_linear(editor, x, weight.flipped(), inputs, dynamic=True)


def _dynamic_matmul(node: Node, editor: Editor) -> None:
    replace_by_layer(editor, _add_dynamic_linear(editor, *map(node.input, range(5))))


def _integer_matmul_to_float(node: Node, editor: Editor) -> None:
    a, b, _, _, a_zero_point, b_zero_point, bias = map(node.input, range(7))
    a_scale, b_scale = ordered_scales(a, b, *node.present_inputs[2:4])
    x = _rounded_input(a, a_scale, a_zero_point)
    replace_by_layer(editor, _add_dynamic_linear(editor, x, b, b_scale, b_zero_point, bias))


def _attention(node: Node, editor: Editor) -> None:
    codes, weight, bias, scale, weight_scale, mask, zero_point, weight_zero_point, past = map(node.input, range(9))
    x = _rounded_input(codes, scale, zero_point)
    if qkv := _add_dynamic_linear(editor, x, weight, weight_scale, weight_zero_point, bias):
        inputs = [qkv, mask, past]
        while inputs[-1] is None:
            inputs.pop()
        results = editor.add_many(f"{INTERNAL}.PackedAttention", inputs, len(node.outputs), **node.attributes)
        for old, new in zip(node.outputs, results):
            new.name = old.name
        editor.forward(*results)


def _bias(node: Node, editor: Editor) -> None:
    """An Add behind a layer that has no bias."""
    for product, given in (node.present_inputs, node.present_inputs[::-1]):
        layer = produced_by(product, LINEAR, CONV)
        if layer is None or layer.input(4) or product.only_user is not node:
            continue
        weight, shape = layer.attributes["format"].layer_shape, learned_shape(given)
        is_transposed = layer.kind == CONV and layer.attributes["window"].output_padding is not None
        features = weight[1] * layer.attributes["window"].groups if is_transposed else weight[0]
        bias: Bias | None = None
        if shape is not None and len(shape) <= (product.rank or 1) and lies_along(shape, features, len(weight) - 1):
            bias = reshaped(editor, given, (features,)), None, None
        elif layer.kind == LINEAR and given.data is None:
            bias = bias_inputs(given, features)
        if bias is None:
            continue
        node.scope, node.stack = layer.scope or node.scope, layer.stack or node.stack
        editor.become(layer.kind, *map(layer.input, range(4)), *bias, layer.input(7), **layer.attributes)
        return


_RULES: dict[str, Callable[[Node, Editor], None]] = {
    "Add": _bias,
    "Conv": _conv,
    "ConvTranspose": _conv,
    "Gather": _gather,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
    "com.microsoft.MatMulBnb4": _matmul_bnb4,
    "com.microsoft.MatMulIntegerToFloat": _integer_matmul_to_float,
    "com.microsoft.MatMulNBits": _matmul_nbits,
    "com.microsoft.QAttention": _attention,
}
