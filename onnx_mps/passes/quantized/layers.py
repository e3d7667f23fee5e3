"""Brings the ways in which files spell a quantised layer to one node each, which takes and gives floats.

The nodes are QuantizedLinear, QuantizedConv and QuantizedEmbedding (see `ops.internal.quantized`). They read the
file's own tensors, so those stay packed, and are saved as they were.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.ir import INTERNAL, Graph, Node, Value, produced_by
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.quantizers import BYTES, DEQUANTIZE, QLINEAR
from onnx_mps.passes.fuse.matching import number_in
from onnx_mps.passes.quantized.building import (
    CONV,
    LINEAR,
    Bias,
    add_conv,
    add_embedding,
    add_linear,
    bias_inputs,
    name_after_float_model,
    place_rounding,
    replace_by_layer,
)
from onnx_mps.passes.quantized.forms import ATTENTION, PRODUCTS, Codes, FloatForm, float_form
from onnx_mps.passes.quantized.weights import (
    QuantizedWeight,
    dequantized_weight,
    dequantizing_node,
    integer_weight,
    linear_weight,
    stored_size,
)
from onnx_mps.passes.unfuse import open_embeddings
from onnx_mps.passes.weights import learned_shape, lies_along, reshaped

_ROUND = f"{INTERNAL}.DynamicFakeQuantize"
_QLINEAR_NEIGHBOURS = ("Add", "Concat", "GlobalAveragePool", "LeakyRelu", "Mul", "Sigmoid")


def recognize_integer_products(graph: Graph) -> None:
    """Find the layers that are spelt around a MatMulInteger or a ConvInteger.

    It runs before constants are folded, which would merge two fixed scales into one.
    """
    rewrite(graph, _scaled_product)


def recognize_quantized_layers(graph: Graph) -> None:
    """Find all other quantised layers."""
    if not any(node.kind in QUANTIZED for node in graph.walk()):
        return
    rewrite(graph, _open_fused_embeddings)
    had_qlinear_layers = False

    def visit(node: Node, editor: Editor) -> None:
        nonlocal had_qlinear_layers
        if rule := _FLOAT_RULES.get(node.kind):
            rule(node, editor)
        elif node.kind in QLINEAR:
            had_qlinear_layers |= _open_qlinear_layer(node, editor)
        elif node.kind != "Mul" and (form := float_form(node)):
            _fused_layer(form, editor)

    rewrite(graph, visit)
    if had_qlinear_layers:
        rewrite(graph, _open_qlinear_neighbour)
    # Last, since the layers above add DequantizeLinear nodes of their own.
    rewrite(graph, _dequantized_rows)
    name_after_float_model(graph)
    place_rounding(graph)


# Quantised operators.


def _add_product(form: FloatForm, editor: Editor, fixed_input: bool = False, **settings: Any) -> Value | None:
    """Add the layer for a product with stored weights. With `fixed_input`, its input may be codes of a fixed scale."""
    x, weight = form.inputs[:2]
    if isinstance(weight, Codes):
        weight = integer_weight(*weight[:4])
        if floats := x if isinstance(x, Value) else x.before_dynamic_rounding:
            x, settings = floats, settings | {"dynamic": True, "floors_bias": form.floors_bias}
        elif fixed_input and not form.floors_bias and (scale := _fixed_scale(x)):
            x, settings = x.dequantized(editor.add), settings | {"input_scale": scale}
        else:
            return None
    if weight is None or len(weight.format.shape) < 2:
        return None
    is_conv = form.kind in ("Conv", "ConvTranspose")
    if not is_conv and not form.attributes.get("transB"):
        weight = weight.flipped()
    shape = weight.format.layer_shape
    features = shape[1] * form.attributes.get("group", 1) if form.kind == "ConvTranspose" else shape[0]
    counts_steps = (
        form.bias and form.bias.data and (form.bias.dtype, form.bias.shape) == (TensorProto.INT32, (features,))
    )
    if (bias := (form.bias, None, None) if counts_steps else bias_inputs(form.bias, features)) is None:
        return None
    if is_conv:
        return add_conv(editor, form.node, x, weight, bias, **settings)
    return add_linear(editor, x, weight, bias, **settings)


def _fixed_scale(x: Codes) -> float | None:
    return number_in(x.scale) if x.zero_point is None or stored_size(x.zero_point) == 1 else None


def _scaled_product(node: Node, editor: Editor) -> None:
    if node.kind != "Mul" or (form := float_form(node)) is None:
        return
    activations = [operand.before_dynamic_rounding for operand in form.inputs]
    if form.kind == "MatMul" and all(activations):
        # As in attention. That is no layer, but a float product serves it as well.
        node.scope, node.stack = form.node.scope, form.node.stack
        editor.become("MatMul", *(editor.add_like(each, _ROUND, each) for each in activations))
    else:
        replace_by_layer(editor, _add_product(form, editor, fixed_input=True), form.node)


def _fused_layer(form: FloatForm, editor: Editor) -> None:
    """Recognise the layer that one of onnxruntime's own operators holds."""
    if form.kind == "MatMul":
        replace_by_layer(editor, _add_product(form, editor))
    elif form.kind == "Gather" and isinstance(table := form.inputs[0], QuantizedWeight):
        replace_by_layer(editor, add_embedding(editor, form.inputs[1], table))
    elif form.kind == ATTENTION and (qkv := _add_product(form, editor)):
        kind, inputs = f"{INTERNAL}.PackedAttention", [qkv, *form.inputs[2:]]
        editor.forward(*editor.add_many(kind, inputs, len(form.node.outputs), **form.attributes))


def _open_fused_embeddings(node: Node, editor: Editor) -> None:
    """Make the three tables of QEmbedLayerNormalization Gather nodes behind DequantizeLinear nodes."""
    if node.op == "QEmbedLayerNormalization" and (form := float_form(node)):
        set_inputs(node, [each.dequantized(editor.add) if isinstance(each, Codes) else each for each in form.inputs])
        open_embeddings(node, editor)


# QLinear operators go from codes to codes. Opened into a float operator between conversions, a layer gives floats, to
# which an adapter can add before they are rounded.


def _open_qlinear_layer(node: Node, editor: Editor) -> bool:
    """Open a QLinear operator that is a layer with stored weights. Gives whether it was one."""
    form, get = float_form(node), node.attributes.get
    if form is None or form.kind not in PRODUCTS or get("transA") or get("alpha", 1) != 1:
        return False
    if not _serves_whole_tensor(*form.inputs[0][1:3]):
        return False
    layer = None
    if form.kind == "Gemm" and not (form.result_scale or form.result_zero_point):
        replace_by_layer(editor, layer := _add_product(form, editor, fixed_input=True))
    elif _can_open(form) and (layer := _add_product(form, editor, True, result_scale=number_in(form.result_scale))):
        editor.become("QuantizeLinear", layer, form.result_scale, form.result_zero_point)
    return layer is not None


def _open_qlinear_neighbour(node: Node, editor: Editor) -> None:
    """Open an operator between the layers, so that the conversions to codes and back meet and can be folded."""
    form = float_form(node) if node.kind in QLINEAR else None
    if form is None or form.kind not in _QLINEAR_NEIGHBOURS or not _can_open(form):
        return
    # With a stored operand many results are exact ties, which the closed operator rounds as onnxruntime does.
    if all(not each.codes.data and _serves_whole_tensor(each.scale, each.zero_point) for each in form.inputs):
        result = editor.add(form.kind, *(each.dequantized(editor.add) for each in form.inputs), **form.attributes)
        editor.become("QuantizeLinear", result, form.result_scale, form.result_zero_point)


def _can_open(form: FloatForm) -> bool:
    """Whether a QLinear operator may be computed in floats.

    An operator whose codes the graph returns stays closed, and computes them in exact integer arithmetic.
    """
    is_returned = any(isinstance(user, Graph) for user in form.node.output.users)
    return not is_returned and _serves_whole_tensor(form.result_scale, form.result_zero_point)


def _serves_whole_tensor(scale: Value | None, zero_point: Value | None) -> bool:
    """Whether these are one constant scale and zero point, for codes of one byte."""
    if scale is None or zero_point is None or scale.constant is None or not zero_point.is_constant:
        return False
    is_plain = scale.dtype == TensorProto.FLOAT and zero_point.dtype in BYTES
    return is_plain and stored_size(scale) == stored_size(zero_point) == 1 and scale.constant.item() > 0


# Float operators whose weights come from a DequantizeLinear.


def _product(node: Node, editor: Editor) -> None:
    weight, get = dequantized_weight(node.input(1)), node.attributes.get
    if weight is None or get("transA") or get("alpha", 1) != 1 or (node.input(2) and get("beta", 1) != 1):
        return
    form = FloatForm(node, node.op, [node.inputs[0], weight], node.attributes, node.input(2))
    if layer := _add_product(form, editor):
        replace_by_layer(editor, layer)
    elif node.op == "Gemm" and (product := _add_product(form._replace(bias=None), editor)):
        editor.become("Add", product, form.bias)


def _gather(node: Node, editor: Editor) -> None:
    if node.attributes.get("axis", 0) in (0, -2) and (table := dequantized_weight(node.inputs[0])):
        replace_by_layer(editor, add_embedding(editor, node.present_inputs[1], table))


def _dequantized_rows(node: Node, editor: Editor) -> None:
    """Recognise an Embedding whose rows are gathered as codes, and then dequantised with one scale."""
    gather = produced_by(node.inputs[0], "Gather") if node.kind in DEQUANTIZE else None
    if gather is None or gather.attributes.get("axis", 0) not in (0, -2) or not dequantizing_node(node.output):
        return
    if stored_size(node.input(1)) == 1 and (table := linear_weight(gather.inputs[0], node.input(1), node.input(2))):
        replace_by_layer(editor, add_embedding(editor, gather.present_inputs[1], table), gather)


def _bias(node: Node, editor: Editor) -> None:
    """Move an Add into the layer before it, if that has no bias."""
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


_FLOAT_RULES: dict[str, Callable[[Node, Editor], None]] = {
    **dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _product),
    "Add": _bias,
    "Gather": _gather,
}
