"""`load(path, dequantize=True)`: edits a quantised file into the float model that it was made from.

What a module keeps, pickles and saves afterwards is simply a float model.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnx import NodeProto, TensorProto, helper
from torch import Tensor

from onnx_mps.analysis.binding import run_on_host
from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.errors import UnsupportedError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.protos import all_nodes, origin_of
from onnx_mps.importer.writer import rewrite_file
from onnx_mps.ir import Node, Role, Value, constant, produced_by
from onnx_mps.ir.editing import prune, set_inputs
from onnx_mps.ir.facts import Facts
from onnx_mps.ir.quantizers import DEQUANTIZE, QUANTIZE, float_name, float_node_name
from onnx_mps.ir.sizes import static_shape
from onnx_mps.ops.contrib.mixtures import quantized_experts
from onnx_mps.ops.standard.integer_codes import real_values
from onnx_mps.passes.quantized.dropped_activations import restore_activation
from onnx_mps.passes.quantized.floats import FloatValues, contents
from onnx_mps.passes.quantized.forms import ATTENTION, EMBEDDINGS, QLINEAR_OPSET, Codes, FloatForm, float_form

_NO_FLOAT_FORM = (
    "dequantize=True finds no float operator for it: its tensors are not stored, laid out or scaled as quantisers "
    "leave them. Load the model without that option"
)


def dequantize_file(file: ModelFile) -> None:
    """Put the float model in place of the file's contents. A file without quantised operators is left alone."""
    if not any(origin_of(node).op in QUANTIZED for node in all_nodes(file.proto)):
        return
    model = import_model(file, inline=bool(file.proto.functions))
    floats = FloatValues(model.graph)

    def visit(node: Node, editor: Editor) -> None:
        _mark_packed_weight(node)
        if node.kind in QUANTIZE:
            restore_activation(node, editor)
        elif rule := _RULES.get(node.kind):
            rule(floats, node, editor)
        elif form := float_form(node):
            _become_float(floats, form, editor)

    rewrite(model.graph, visit)
    prune(model.graph)
    if left := [node for node in model.graph.walk() if _is_still_quantized(node)]:
        raise UnsupportedError([f"{node.origins[0]}: {_NO_FLOAT_FORM}" for node in left])
    rewrite_file(file, model)
    # A quantiser signs the file in place of the exporter, whose habits tell the weights' roles and ties.
    if any(node.name.startswith("/") or _has_pytorch_metadata(node) for node in file.proto.graph.node):
        file.proto.producer_name, file.proto.producer_version = "pytorch", ""


def _has_pytorch_metadata(node: NodeProto) -> bool:
    return any(entry.key.startswith("pkg.torch") for entry in node.metadata_props)


def _is_still_quantized(node: Node) -> bool:
    """Whether the node should have become a float one.

    Conversions stay where the graph's own inputs or outputs are integers.
    """
    if node.kind in DEQUANTIZE:
        return node.present_inputs[0].data is not None
    return node.kind in QUANTIZED and node.kind not in QUANTIZE and node.op != "DynamicQuantizeLinear"


def _mark_packed_weight(node: Node) -> None:
    """Give a weight in blocks its role ahead of the others, since it is recognised by that."""
    is_table = node.op == "GatherBlockQuantized" and node.input_types[0] == TensorProto.UINT8
    if is_table or node.op in ("MatMulNBits", "MatMulBnb4"):
        codes = node.present_inputs[0 if is_table else 1]
        reshape = produced_by(codes, "Reshape")
        if data := (reshape.present_inputs[0] if reshape else codes).data:
            data.role = Role.FROZEN


def _become_float(floats: FloatValues, form: FloatForm, editor: Editor) -> None:
    """Make the current node the float operator."""
    node, bias, name = editor.current, form.bias, float_node_name(form.node.origins[0].name)
    if bias and bias.dtype == TensorProto.INT32:
        tensors = bias, form.inputs[0].scale, form.inputs[1].scale
        if not all(value.data for value in tensors):
            return
        bias = floats.leaf(bias, Facts(TensorProto.FLOAT, bias.shape), partial(_integer_bias, *tensors))
    inputs = [floats.of(editor, operand) for operand in form.inputs]
    if form.kind in ("Conv", "Gemm", ATTENTION):
        inputs.insert(2, bias)

    if form.kind in (ATTENTION, EMBEDDINGS):
        _replace_keeping_outputs(node, form.kind.rpartition(".")[2], inputs)
    elif form.result_scale:
        _round_again(form, editor.add_named(name, form.kind, *inputs, **form.attributes), editor)
    else:
        if form.kind == "MatMul" and bias:
            editor.become("Add", editor.add_named(name, "MatMul", *inputs), bias)
        else:
            editor.become(form.kind, *inputs, **form.attributes)
        node.origins.insert(0, form.node.origins[0]._replace(name=name))


def _round_again(form: FloatForm, y: Value, editor: Editor) -> None:
    """Quantise a QLinear operator's float result. Its readers look behind that, so it stays only for an output."""
    node, scale = form.node, form.result_scale
    assert y.producer and scale
    y.name, y.facts = float_name(node.output.name), Facts(scale.dtype, node.output.shape)
    y.producer.opset = node.attributes.get("opset", QLINEAR_OPSET)
    code_type = helper.tensor_dtype_to_np_dtype(node.output.dtype or TensorProto.UINT8)
    editor.become("QuantizeLinear", y, scale, form.result_zero_point or constant(0, code_type))
    restore_activation(node, editor)


def _dequantize(floats: FloatValues, node: Node, editor: Editor) -> None:
    (codes, scale, *_), get = node.present_inputs, node.attributes.get
    y = floats.of_codes(editor, Codes(codes, scale, node.input(2), get("axis", 1), get("block_size", 0)))
    if y.producer is not None and y.producer.op == "DequantizeLinear" and y.producer.inputs[0] is codes:
        return
    editor.forward(y if node.output.dtype in (None, y.dtype) else editor.add("Cast", y, to=node.output.dtype))


def _dequantize_packed(floats: FloatValues, node: Node, editor: Editor) -> None:
    codes = node.present_inputs[0]
    if codes.data is not None:
        facts = Facts(node.attributes.get("output_dtype", TensorProto.FLOAT), tuple(node.attributes["shape"]))
        editor.forward(floats.leaf(codes, facts, lambda: run_on_host(node, [contents(codes)])[0]))


def _integer_bias(bias: Value, input_scale: Value, weight_scale: Value) -> Tensor:
    return real_values(contents(bias), contents(input_scale).flatten() * contents(weight_scale), None)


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
        node.domain, node.opset = "", QLINEAR_OPSET
        _replace_keeping_outputs(node, "LSTM", [node.inputs[0], *(weight(*each) for each in stored), *node.inputs[3:8]])


def _experts(floats: FloatValues, node: Node, editor: Editor) -> None:
    """Make a QMoE a MoE, which has no input for the router's own weights."""
    get, inputs = node.attributes.get, node.inputs[:2]

    def read(codes: Value, scale: Value, zeros: Value | None, bits: int, block: int) -> Tensor:
        zero_points = contents(zeros) if zeros else None
        layer = quantized_experts(contents(codes), contents(scale), zero_points, None, bits, block)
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


# The operators that have no float form, since their weights are no layer's.
_RULES: dict[str, Callable[[FloatValues, Node, Editor], None]] = {
    **dict.fromkeys(DEQUANTIZE, _dequantize),
    "DequantizePacked": _dequantize_packed,
    "com.microsoft.DynamicQuantizeLSTM": _lstm,
    "com.microsoft.QMoE": _experts,
}
