"""Adds the node of a quantised layer to a graph, and gives it the float model's names."""

from __future__ import annotations

from collections import Counter
from typing import Any

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import scale_inputs
from onnx_mps.ir import INTERNAL, Graph, Node, Role, Value
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.dtypes import CODED_FLOATS, CONVERTIBLE_FLOATS, SUB_BYTE_BITS
from onnx_mps.ir.quantizers import DEQUANTIZE, QUANTIZE, float_names
from onnx_mps.ops.helpers.quantized_products import Window
from onnx_mps.passes.layers import even_pads, padded_input
from onnx_mps.passes.quantized.weights import QuantizedWeight, dequantizing_node, fits_dequantize

LINEAR, CONV, EMBEDDING = (f"{INTERNAL}.Quantized{name}" for name in ("Linear", "Conv", "Embedding"))
LAYERS = (LINEAR, CONV, EMBEDDING)

# A layer's inputs 4 to 6: floats, or integers with their scale and zero point.
Bias = tuple[Value | None, Value | None, Value | None]
NO_BIAS: Bias = (None, None, None)


def bias_inputs(value: Value | None, features: int) -> Bias | None:
    """A layer's inputs for this bias. None unless it is absent, or a stored vector of floats or codes."""
    if value is None:
        return NO_BIAS
    if value.shape != (features,):
        return None
    if value.data is not None:
        return (value, None, None) if value.dtype in CONVERTIBLE_FLOATS else None
    if (node := dequantizing_node(value)) is None:
        return None
    codes, scale, zero_point = node.present_inputs[0], node.input(1), node.input(2)
    is_integer = codes.dtype not in CODED_FLOATS and codes.dtype not in SUB_BYTE_BITS
    if node.attributes.get("block_size") or not is_integer or not fits_dequantize(codes, scale, zero_point, 0, 0):
        return None
    return codes, scale, zero_point


def add_linear(
    editor: Editor, x: Value | None, weight: QuantizedWeight, bias: Bias = NO_BIAS, **settings: Any
) -> Value | None:
    """Add a quantised Linear, if torch has one like it. `weight` has a row for each feature."""
    if x is None or len(weight.format.shape) != 2 or x.rank == 0:
        return None
    return editor.add(LINEAR, x, *weight.tensors, *bias, weight.groups, format=weight.format, **settings)


def add_conv(
    editor: Editor, conv: Node, x: Value | None, weight: QuantizedWeight, bias: Bias, **settings: Any
) -> Value | None:
    """Add a quantised convolution, if torch has one like it. `conv` is the file's node, with the geometry."""
    shape, get = weight.format.shape, conv.attributes.get
    kernel, rank, groups = shape[2:], len(shape) - 2, get("group", 1)
    if not 1 <= rank <= 3 or (get("kernel_shape") or kernel) != kernel or groups < 1 or shape[0] % groups:
        return None
    strides, dilations = (get(name) or (1,) * rank for name in ("strides", "dilations"))
    pads, output_padding = even_pads(conv, kernel), None
    if conv.op == "ConvTranspose":
        output_padding = get("output_padding") or (0,) * rank
        is_plain = pads and not get("auto_pad", "").startswith("SAME") and not get("output_shape")
        if not is_plain or any(extra >= stride for extra, stride in zip(output_padding, strides)):
            return None
    x = x if pads else padded_input(editor, conv, x, kernel)
    window = Window(tuple(strides), pads or (0,) * rank, tuple(dilations), groups, output_padding)
    return editor.add(CONV, x, *weight.tensors, *bias, format=weight.format, window=window, **settings)


def add_embedding(editor: Editor, indices: Value, table: QuantizedWeight) -> Value | None:
    format = table.format
    is_blocked_by_rows = format.scheme == "linear" and format.block_size and format.axis == 0
    # One fixed row is a token that the model's code picks, and no look-up.
    if len(format.shape) != 2 or format.transposed or is_blocked_by_rows or (indices.is_constant and indices.rank == 0):
        return None
    return editor.add(EMBEDDING, indices, *table.tensors, format=format, to=table.scale.dtype)


def replace_by_layer(editor: Editor, layer: Value | None, original: Node | None = None) -> None:
    """The current node becomes the layer that was just added, in the module of `original` if that is given."""
    if layer is None:
        return
    node = editor.current
    if original is not None:
        node.scope, node.stack = original.scope, original.stack
        node.origins[:0] = original.origins
    editor.become_as(layer)
    if node.output.shape is None:
        node.output.facts = layer.facts


def name_after_float_model(graph: Graph) -> None:
    """Give each layer's weight and bias the names that they had in the float model.

    Layers are named from their tensors. Scales and zero points must have no say, since files share equal ones.
    """
    layers = [node for node in graph.walk() if node.kind in LAYERS]
    naming = {value.data for node in layers for value in (node.input(1), node.input(4)) if value and value.data}
    names = float_names(data.name for data in naming)
    for data in {value.data for node in layers for value in node.present_inputs[1:] if value.data}:
        if data.role is not Role.CONSTANT:
            data.name, data.provenance = names[data.name] if data in naming else "", Provenance.UNKNOWN
    # A scale that only meets another in a Mul looks like any other learned factor.
    for value in (value for node in layers for value in scale_inputs(node) if value.data and value.is_learned):
        value.data.role = Role.FROZEN  # type: ignore[union-attr]


def place_rounding(graph: Graph) -> None:
    """Move each QuantizeLinear and DequantizeLinear into the module that it serves.

    Quantisers name these nodes after their input, which puts them inside a ReLU or a pool. They go to its caller.
    """
    rounding = [node for node in graph.walk() if node.kind in QUANTIZE or node.kind in DEQUANTIZE]
    if not rounding:
        return
    others = set(graph.walk()).difference(rounding)
    sizes = Counter(scope for node in others if node.output.facts.contents is None for scope in node.stack)
    for node in rounding:
        if node.present_inputs[0].data is not None:
            reader = next(iter(node.output.users), None)
            node.stack = reader.stack if isinstance(reader, Node) else ()
        while node.stack and sizes[node.stack[-1]] == 1 and node.present_inputs[0].data is None:
            node.stack = node.stack[:-1]
