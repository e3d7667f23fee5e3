"""Puts back the Relu and Clip nodes that static quantisers drop.

Rounding to codes saturates. A quantiser chooses the range of a Relu's result so that it starts at zero, and then has no
need of the node. Without the rounding, the float model needs it again.
"""

from __future__ import annotations

import math
import re

from onnx import TensorProto, helper

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.dtypes import CODED_FLOATS
from onnx_mps.ir.editing import set_inputs
from onnx_mps.ir.quantizers import QUANTIZE, code_range
from onnx_mps.passes.fuse.matching import number_in

_NEVER_NEGATIVE = {"Abs", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softmax", "Softplus", "Sqrt"}
_KEEP_THE_SIGN = {"AveragePool", "GlobalAveragePool", "GlobalMaxPool", "MaxPool", "ReduceMean", "Resize"}
_NAMED_CLIP = re.compile(r"(?i)(^|/)(clip|clamp|hardtanh|relu6)[\w:]*$")
_NAMED_BY_NODE = re.compile(r"(/.+)_output_0")
_RELU6 = 6.0
_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def restore_activation(quantize: Node, editor: Editor) -> None:
    """Insert the activation, if there was one, in front of a QuantizeLinear."""
    x = quantize.present_inputs[0]
    source, readers = x.producer, [reader for reader in x.readers if reader.kind in QUANTIZE]
    if source is None or len(readers) < len(x.users) or (bounds := _dropped_bounds(quantize, x, source)) is None:
        return
    if bounds == (0, math.inf):
        y = editor.add_named(_node_name("Relu", x, source), "Relu", x)
    else:
        dtype = helper.tensor_dtype_to_np_dtype(x.dtype or TensorProto.FLOAT)
        y = editor.add_named(_node_name("Clip", x, source), "Clip", x, *(constant(bound, dtype) for bound in bounds))
    if source.source is not None and source.source.proto.op_type == source.op:
        # The quantiser gave the activation's name to its input.
        x.name, y.name = "", x.name
    for reader in readers:
        set_inputs(reader, [y, *reader.inputs[1:]])


def _dropped_bounds(quantize: Node, x: Value, source: Node) -> tuple[float, float] | None:
    scale, zero_point, code_type = number_in(quantize.input(1)), quantize.input(2), quantize.output.dtype
    zero = 0 if zero_point is None else number_in(zero_point)
    if scale is None or zero is None or code_type is None or code_type in CODED_FLOATS or _has_own_name(x, source):
        return None
    low, high = (float(scale) * (code - int(zero)) for code in code_range(code_type))
    was_clip = bool(_NAMED_CLIP.search(x.name)) and source.op != "Clip"
    if low != 0:
        return (low, high) if was_clip else None
    if not was_clip and _is_never_negative(x):
        return None
    # The range is that of the calibration data, which reaches the upper bound exactly or not at all.
    reached = round(high) if math.isclose(high, round(high), rel_tol=1e-4) else None
    if was_clip:
        return 0, reached or (_RELU6 if high < _RELU6 else math.inf)
    return 0, _RELU6 if reached == _RELU6 else math.inf


def _has_own_name(x: Value, source: Node) -> bool:
    """Whether the value still has the name of its own node.

    PyTorch names a value after its node. A value that replaced an activation's has that one's name.
    """
    proto = source.source and source.source.proto
    if not proto or proto.op_type != source.op:
        return False
    return x.name in (f"{proto.name}_output_0", proto.name.removeprefix("node_"))


def _is_never_negative(value: Value, steps: int = 8) -> bool:
    """Whether the value needs no Relu to keep it from being negative.

    A graph's input counts as such: no activation can have stood in front of it.
    """
    node = value.producer
    if node is None:
        return value.data is None
    if node.kind == "Clip":
        low = node.argument("min", 1)
        return isinstance(low, float) and low >= 0
    if node.operator and node.operator.moves:
        operands = [moved for position in node.positions(node.operator.moves) if (moved := node.inputs[position])]
    elif node.kind in ("Add", "Mul"):
        operands = [operand for operand in node.present_inputs if operand.producer]
        if len(operands) < 2:
            return False
    elif node.kind in _KEEP_THE_SIGN or node.op == "DequantizeLinear":
        operands = node.present_inputs[:1]
    else:
        return node.kind in _NEVER_NEGATIVE
    return steps > 0 and all(_is_never_negative(operand, steps - 1) for operand in operands)


def _node_name(op: str, x: Value, source: Node) -> str:
    """The name for a restored activation.

    The name puts the node into its module: the one that the value's name tells, or else the caller of the layer.
    """
    name = source.origins[0].name
    if (match := _NAMED_BY_NODE.fullmatch(x.name)) and match[1] != name:
        return match[1]
    if not name.startswith("/"):
        return ""
    scope = name.rpartition("/")[0]
    return f"{scope.rpartition('/')[0] if source.op in _LAYERS else scope}/{op}"
