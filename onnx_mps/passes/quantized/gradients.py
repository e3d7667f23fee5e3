"""Lets gradients cross chains of integer tensors, straight through the rounding. No result changes.

From a QuantizeLinear on, operators that can take their codes with a gradient (see `ops.standard.integer_codes`) get
them so. Every other reader gets plain integers.
"""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import MOVING
from onnx_mps.ir import INTERNAL, Graph, Node, Value, constant, produced_by
from onnx_mps.ir.dtypes import CODED_FLOATS
from onnx_mps.ir.quantizers import BYTES, DEQUANTIZE, QLINEAR, QUANTIZE, code_range

_PLAIN, _TRACKED, _VALUES, _PRODUCT = (
    f"{INTERNAL}.{name}" for name in ("PlainCodes", "CodesWithGradient", "ValuesWithGradient", "ScaledIntegerProduct")
)
_QUANTIZERS = QUANTIZE | {"DynamicQuantizeLinear"}
# The inputs that are codes, and the zero point that tells the result's type. Without that, the result is a float.
_QUANTIZED: dict[str, tuple[slice, int | None]] = {
    **{kind: (form.operands, form.result + 1) for kind, form in QLINEAR.items()},
    "com.microsoft.MatMulIntegerToFloat": (slice(2), None),
    "com.microsoft.QAttention": (slice(1), None),
}

# They only select and rearrange elements, so they do to floats what they do to integers. Each with its data inputs.
_COMPARING = ("Clip", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "Relu", "com.microsoft.NhwcMaxPool")
_SELECTING = {**dict.fromkeys([*MOVING - {"Trilu"}, *_COMPARING, "Resize"], slice(1)), "Concat": slice(None)}


def connect_quantized_gradients(graph: Graph) -> None:
    rewrite(graph, _visit)


def _visit(node: Node, editor: Editor) -> None:
    if node.kind in DEQUANTIZE:
        _dequantize(node, editor)
    elif node.kind == "Cast":
        _cast_product(node, editor)
    elif node.kind == "Mul":
        _scale_product(node, editor)
    elif node.kind == "Resize" and node.attributes.get("mode", "nearest") != "nearest":
        _interpolate(node, editor)
    elif node.kind in _SELECTING and node.output.dtype in BYTES:
        _pass_codes(node, editor, _SELECTING[node.kind])
    elif node.kind in _QUANTIZED:
        codes, zero_point = _QUANTIZED[node.kind]
        if any(value.dtype in CODED_FLOATS for value in node.present_inputs):
            return
        if zero_point is not None and node.input(zero_point) is None and node.output.dtype in BYTES:
            editor.set_input(zero_point, constant(0, "int8" if node.output.dtype == TensorProto.INT8 else "uint8"))
        _pass_codes(node, editor, codes)


def _tracked(value: Value | None, editor: Editor) -> Value | None:
    """The form of `value` that has a gradient, or `value` itself if there is none."""
    source = value.producer if value else None
    if value is None or source is None or value is not source.output or value.dtype is None:
        return value
    if source.kind == _PLAIN:
        return source.inputs[0]
    if source.kind not in _QUANTIZERS:
        return value
    if source.op == "DynamicQuantizeLinear":
        return editor.add(_TRACKED, value, source.inputs[0], source.outputs[1]) if source.outputs[1:] else value
    if value.dtype in CODED_FLOATS:
        return editor.add(_TRACKED, value, *source.inputs[:2], **_granularity(source))
    lowest, highest = map(float, code_range(value.dtype))
    return editor.add(_TRACKED, value, *source.inputs, **_granularity(source), lowest=lowest, highest=highest)


def _granularity(node: Node) -> dict[str, int]:
    return {name: node.attributes[name] for name in ("axis", "block_size") if name in node.attributes}


def _pass_codes(node: Node, editor: Editor, codes: slice) -> None:
    inputs = list(node.inputs)
    inputs[codes] = [_tracked(value, editor) for value in inputs[codes]]
    if inputs == node.inputs:
        return
    results = editor.add_copy(node, inputs)
    results = [editor.add(_PLAIN, value, to=value.dtype) if value.dtype in BYTES else value for value in results]
    for old, new in zip(node.outputs, results):
        new.facts = old.facts
    editor.forward(*results)


def _dequantize(node: Node, editor: Editor) -> None:
    codes = _tracked(node.inputs[0], editor)
    if codes is not node.inputs[0]:
        editor.become(_VALUES, editor.add_copy(node, node.inputs)[0], codes, node.inputs[1], **_granularity(node))


def _interpolate(node: Node, editor: Editor) -> None:
    """Let gradients cross a Resize of codes.

    Resize rounds integers, so the codes come from one Resize and their gradient from another.
    """
    codes = _tracked(node.inputs[0], editor)
    if codes is not node.inputs[0] and node.output.dtype in BYTES:
        exact, smooth = (editor.add_copy(node, [x, *node.inputs[1:]])[0] for x in (node.inputs[0], codes))
        editor.become(_PLAIN, editor.add(_TRACKED, exact, smooth, constant(1, "float32")), to=node.output.dtype)


def _cast_product(node: Node, editor: Editor) -> None:
    """Join an integer product, its bias and its Cast into one operator: an int32 sum fits no float32."""
    if node.attributes.get("to") != TensorProto.FLOAT:
        return
    add = produced_by(node.inputs[0], "Add")
    for total, bias in (add.inputs, add.inputs[::-1]) if add else [(node.inputs[0], None)]:
        if product := produced_by(total, "MatMulInteger", "ConvInteger"):
            operands = [_tracked(value, editor) for value in product.inputs[:2]]
            window = {name: value for name, value in product.attributes.items() if name != "kernel_shape"}
            convolve = int(product.op == "ConvInteger")
            editor.become(_PRODUCT, *operands, product.input(2), product.input(3), bias, convolve=convolve, **window)
            return


def _scale_product(node: Node, editor: Editor) -> None:
    """Join the scales into that operator too.

    After `.half()`, neither the bare sum nor their product would fit the type.
    """
    for total, scale in (node.inputs, node.inputs[::-1]):
        product = produced_by(total, _PRODUCT)
        if product and product.input(5) is None and product.output.only_user is node and scale is not total:
            scales = factors.inputs if (factors := produced_by(scale, "Mul")) else [scale]
            editor.become(_PRODUCT, *map(product.input, range(5)), *scales, **product.attributes)
            return
