"""Each quantised operator as the float operator that it stands for. A node that fits no rule is left as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx import TensorProto, helper
from torch import Tensor

from onnx_mps.analysis.binding import run_on_host
from onnx_mps.ir import Node, Role, Value, constant
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.facts import Facts
from onnx_mps.ir.quantizers import DEQUANTIZE, EMBEDDING_TENSORS, QLINEAR, QUANTIZE, float_name, float_node_name
from onnx_mps.ops.contrib.mixtures import quantized_experts
from onnx_mps.ops.standard.integer_codes import real_values
from onnx_mps.passes.dequantize.activations import restore_activation
from onnx_mps.passes.dequantize.values import FloatValues, contents
from onnx_mps.passes.editor import Editor
from onnx_mps.passes.quantized.products import ordered_scales, scaled_product
from onnx_mps.passes.quantized.weights import (
    block_quantized_table,
    bnb4_weight,
    matmul_nbits_weight,
    produced_by,
)
from onnx_mps.passes.weights import static_shape

# The float operators of the QLinear family are spelt as in this version, where ReduceMean has its axes as an attribute.
_QLINEAR_OPSET = 13


def _become(editor: Editor, kind: str, *inputs: Value | None, named_as: Node | None = None, **attributes: Any) -> None:
    node = editor.current
    origin = (named_as or node).origins[0]
    editor.become(kind, *inputs, **attributes)
    node.origins.insert(0, origin._replace(name=float_node_name(origin.name)))


def _become_linear(editor: Editor, x: Value | None, weight: Value, bias: Value | None) -> None:
    if bias is None:
        _become(editor, "MatMul", x, weight)
        return
    product, origin = editor.add("MatMul", x, weight), editor.current.origins[0]
    assert product.producer
    product.producer.origins = [origin._replace(name=float_node_name(origin.name))]
    _become(editor, "Add", product, bias)


def _quantize(floats: FloatValues, node: Node, editor: Editor) -> None:
    restore_activation(node, editor)


def _dequantize(floats: FloatValues, node: Node, editor: Editor) -> None:
    (codes, scale, *zero_point), get = node.present_inputs, node.attributes.get
    y = floats.of(editor, codes, scale, next(iter(zero_point), None), get("axis", 1), get("block_size", 0))
    if y.producer is not None and y.producer.op == "DequantizeLinear" and y.producer.inputs[0] is codes:
        return
    editor.forward(y if node.output.dtype in (None, y.dtype) else editor.add("Cast", y, to=node.output.dtype))


def _dequantize_packed(floats: FloatValues, node: Node, editor: Editor) -> None:
    codes = node.present_inputs[0]
    if codes.data is not None:
        facts = Facts(node.attributes.get("output_dtype", TensorProto.FLOAT), tuple(node.attributes["shape"]))
        editor.forward(floats.leaf(codes, facts, lambda: run_on_host(node, [contents(codes)])[0]))


def _qlinear(floats: FloatValues, node: Node, editor: Editor) -> None:
    """The result is quantised again. Its readers look behind that, so the QuantizeLinear stays only for an output."""
    form, attributes = QLINEAR[node.kind], dict(node.attributes)
    if attributes.pop("channels_last", 0):
        return
    opset, inputs = attributes.pop("opset", _QLINEAR_OPSET), node.inputs[: form.op == "Where"]
    # Per channel, the first operand has a scale for each row and the second for each feature.
    feature_axis = 0 if form.op == "Conv" or attributes.get("transB") else -1
    for position in range(len(node.inputs))[form.operands]:
        codes, scale, zero_point = map(node.input, range(position, position + 3))
        assert codes and scale
        inputs.append(floats.of(editor, codes, scale, zero_point, feature_axis if inputs else -2))
    if bias := {"Conv": node.input(8), "Gemm": node.input(6)}.get(form.op):
        scales = node.present_inputs[1], node.inputs[4] or node.present_inputs[1]
        if not all(value.data for value in (bias, *scales)):
            return
        read = partial(_integer_bias, bias, *scales)
        inputs.append(floats.leaf(bias, Facts(TensorProto.FLOAT, bias.shape), read))
        attributes |= {"beta": attributes["alpha"]} if "alpha" in attributes else {}

    result_scale, result_zero_point = node.input(form.result), node.input(form.result + 1)
    if result_scale is None:
        _become(editor, form.op, *inputs, **attributes)
        return
    y, origin = editor.add(form.op, *inputs, **attributes), node.origins[0]
    assert y.producer
    y.name, y.facts = float_name(node.output.name), Facts(result_scale.dtype, node.output.shape)
    y.producer.opset, y.producer.origins = opset, [origin._replace(name=float_node_name(origin.name))]
    if result_zero_point is None:
        result_zero_point = constant(0, helper.tensor_dtype_to_np_dtype(node.output.dtype or TensorProto.UINT8))
    editor.become("QuantizeLinear", y, result_scale, result_zero_point)
    restore_activation(node, editor)


def _integer_bias(bias: Value, input_scale: Value, weight_scale: Value) -> Tensor:
    return real_values(contents(bias), contents(input_scale).flatten() * contents(weight_scale), None)


def _operands(floats: FloatValues, editor: Editor, node: Node, scales: Sequence[Value], zeros: slice) -> list[Value]:
    """The first two inputs of an integer product. `zeros` is where their zero points are."""
    codes, zero_points = node.present_inputs[:2], [*node.inputs[zeros], None, None]
    ordered = ordered_scales(codes[0], codes[1], scales[0], scales[1])
    return [floats.of(editor, *operand) for operand in zip(codes, ordered, zero_points, (-2, -1))]


def _scaled_product(floats: FloatValues, node: Node, editor: Editor) -> None:
    if found := scaled_product(node):
        product = found.node
        operands = _operands(floats, editor, product, (found.first_scale, found.second_scale), slice(2, 4))
        kind = product.op.removesuffix("Integer")
        _become(editor, kind, *operands, found.floored_bias, named_as=product, **product.attributes)


def _dynamic_matmul(floats: FloatValues, node: Node, editor: Editor) -> None:
    x, codes, scale = node.present_inputs[:3]
    _become_linear(editor, x, floats.of(editor, codes, scale, node.input(3), -1), node.input(4))


def _integer_matmul_to_float(floats: FloatValues, node: Node, editor: Editor) -> None:
    x, weight = _operands(floats, editor, node, node.present_inputs[2:4], slice(4, 6))
    _become_linear(editor, x, weight, node.input(6))


def _attention(floats: FloatValues, node: Node, editor: Editor) -> None:
    operands = _operands(floats, editor, node, node.present_inputs[3:5], slice(6, 8))
    _replace_keeping_outputs(node, "Attention", [*operands, node.input(2), node.input(5), node.input(8)])


def _fused_embeddings(floats: FloatValues, node: Node, editor: Editor) -> None:
    stored = [[node.input(position) for position in positions] for positions in EMBEDDING_TENSORS]
    tensors = [codes and scale and floats.of(editor, codes, scale, zero_point) for codes, scale, zero_point in stored]
    _replace_keeping_outputs(node, "EmbedLayerNormalization", [*node.inputs[:2], *tensors, node.input(7)])


def _lstm(floats: FloatValues, node: Node, editor: Editor) -> None:
    def weight(codes: Value, scale: Value, zero_point: Value) -> Value:
        def read() -> Tensor:
            parameters = (contents(value).reshape(directions, 1, -1) for value in (scale, zero_point))
            return real_values(contents(codes), *parameters).mT.contiguous()

        directions, inputs, gates = static_shape(codes) or ()
        return floats.leaf(codes, Facts(scale.dtype, (directions, gates, inputs)), read)

    stored = [
        [value for index in each if (value := node.input(index)) and value.data] for each in ((1, 8, 9), (2, 10, 11))
    ]
    if all(len(tensors) == 3 for tensors in stored):
        node.domain, node.opset = "", _QLINEAR_OPSET
        _replace_keeping_outputs(node, "LSTM", [node.inputs[0], *(weight(*each) for each in stored), *node.inputs[3:8]])


def _experts(floats: FloatValues, node: Node, editor: Editor) -> None:
    """QMoE as MoE, which has no input for the router's own weights."""
    get, inputs = node.attributes.get, node.inputs[:2]

    def read(codes: Value, scale: Value, zeros: Value | None, bits: int, block: int) -> Tensor:
        layer = quantized_experts(contents(codes), contents(scale), zeros and contents(zeros), None, bits, block)
        return layer.matrices(contents(scale).dtype)

    if node.input(14) or get("quant_type", "int") != "int" or get("weights_prepacked") == 1:
        return
    for layer in range(3 if node.input(8) else 2):
        (codes, scale, bias), zeros = (node.input(2 + 3 * layer + i) for i in range(3)), node.input(11 + layer)
        bits = get(f"fc{layer + 1}_expert_weight_bits") or get("expert_weight_bits", 4)
        if not (codes and scale and codes.data and scale.data) or (zeros and not zeros.data) or 8 % bits:
            return
        if codes.data.shape[:2] != scale.data.shape[:2]:  # rearranged for CUDA
            return
        facts = Facts(scale.dtype, (*codes.data.shape[:2], codes.data.shape[2] * 8 // bits))
        inputs += [floats.leaf(codes, facts, partial(read, codes, scale, zeros, bits, get("block_size", 0))), bias]
    kept = {name: value for name, value in node.attributes.items() if name.startswith(("activation", "swiglu", "use"))}
    node.attributes = kept | {"k": get("k", 1), "normalize_routing_weights": 1}
    _replace_keeping_outputs(node, "MoE", inputs)


def _replace_keeping_outputs(node: Node, op: str, inputs: list[Value | None]) -> None:
    node.op = op
    node.origins.insert(0, node.origins[0]._replace(name=float_node_name(node.origins[0].name)))
    set_inputs(node, inputs)


def _as_weight(codes: Value | None) -> None:
    """Roles are not assigned yet, and the readers of weights take no constant for one."""
    reshape = produced_by(codes, "Reshape")
    codes = reshape.inputs[0] if reshape else codes
    if codes is not None and codes.data is not None:
        codes.data.role = Role.FROZEN


def _matmul_blocks(floats: FloatValues, node: Node, editor: Editor) -> None:
    _as_weight(node.input(1))
    if weight := matmul_nbits_weight(node) if node.op == "MatMulNBits" else bnb4_weight(node):
        _become_linear(editor, node.inputs[0], floats.matrix(editor, weight.flipped()), node.input(5))


def _gather_blocks(floats: FloatValues, node: Node, editor: Editor) -> None:
    (codes, indices, scale, *_), get = node.present_inputs, node.attributes.get
    if codes.dtype != TensorProto.UINT8:
        table = floats.of(editor, codes, scale, node.input(3), get("quantize_axis", 1), get("block_size", 128))
    else:
        _as_weight(codes)
        if (weight := block_quantized_table(node)) is None:
            return
        table = floats.matrix(editor, weight)
    _become(editor, "Gather", table, indices, axis=get("gather_axis", 0))


RULES: dict[str, Callable[[FloatValues, Node, Editor], None]] = {
    **dict.fromkeys(QUANTIZE, _quantize),
    **dict.fromkeys(DEQUANTIZE, _dequantize),
    **dict.fromkeys(QLINEAR, _qlinear),
    "DequantizePacked": _dequantize_packed,
    "Mul": _scaled_product,
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.DynamicQuantizeMatMul": _dynamic_matmul,
    "com.microsoft.GatherBlockQuantized": _gather_blocks,
    "com.microsoft.MatMulBnb4": _matmul_blocks,
    "com.microsoft.MatMulIntegerToFloat": _integer_matmul_to_float,
    "com.microsoft.MatMulNBits": _matmul_blocks,
    "com.microsoft.QAttention": _attention,
    "com.microsoft.QEmbedLayerNormalization": _fused_embeddings,
    "com.microsoft.QMoE": _experts,
}
