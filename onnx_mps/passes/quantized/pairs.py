"""Joins a QuantizeLinear and the DequantizeLinear that undoes it into one FakeQuantize, which makes no integers."""

from __future__ import annotations

from onnx import TensorProto

from onnx_mps.analysis.builder import Editor, rewrite
from onnx_mps.analysis.kinds import VIEWS
from onnx_mps.ir import INTERNAL, Graph, Node, Value, produced_by
from onnx_mps.ir.dtypes import CODED_FLOATS
from onnx_mps.ir.quantizers import DEQUANTIZE, QUANTIZE, code_range
from onnx_mps.passes.fuse.matching import number_in
from onnx_mps.passes.quantized.weights import dequantizing_node

FAKE_QUANTIZE = f"{INTERNAL}.FakeQuantize"
# Each element of their result is one of their input's.
_SELECTING = VIEWS | {"MaxPool", "GlobalMaxPool"}


def fold_quantize_pairs(graph: Graph) -> None:
    rewrite(graph, _visit)


def _visit(node: Node, editor: Editor) -> None:
    if node.kind not in DEQUANTIZE:
        return
    selections, codes = [], node.present_inputs[0]
    # Files of QLinear operators pool and reshape their codes.
    while codes.producer and codes.producer.kind in _SELECTING and len(codes.producer.outputs) == 1:
        selections.append(codes.producer)
        codes = codes.producer.present_inputs[0]
    quantize = produced_by(codes, *QUANTIZE)
    if quantize is None or not dequantizing_node(node.output):
        return
    x, steps = quantize.present_inputs[0], _steps(quantize, codes.dtype)
    if x.dtype != TensorProto.FLOAT or quantize.attributes.get("precision", 0) not in (0, TensorProto.FLOAT):
        return
    if steps is None or steps != _steps(node, codes.dtype) or any(each.stack != node.stack for each in selections):
        return
    if _is_rounded(x, steps, node) and not selections:
        editor.forward(x)
    elif not selections:
        editor.become(FAKE_QUANTIZE, x, **steps)
    else:
        y = editor.add(FAKE_QUANTIZE, x, **steps)
        for selection in reversed(selections):
            (y,) = editor.add_copy(selection, [y, *selection.inputs[1:]])
        editor.forward(y)


def _steps(node: Node, code_type: int | None) -> dict[str, float] | None:
    """The attributes of FakeQuantize, if the node has one constant scale and integer codes."""
    scale, zero_point = node.input(1), node.input(2)
    if code_type is None or code_type in CODED_FLOATS or scale is None or scale.dtype != TensorProto.FLOAT:
        return None
    size, zero = number_in(scale), 0 if zero_point is None else number_in(zero_point)
    if size is None or zero is None or not 0 < size < float("inf"):
        return None
    lowest, highest = code_range(code_type)
    return {"scale": size, "lowest": float(lowest - int(zero)), "highest": float(highest - int(zero))}


def _is_rounded(x: Value, steps: dict[str, float], reader: Node) -> bool:
    """Whether `x` already lies on these steps. Another module's result does not count: a hook may change it."""
    node = x.producer
    while node is not None and node.kind in _SELECTING and node.stack == reader.stack:
        node = node.present_inputs[0].producer
    return node is not None and node.kind == FAKE_QUANTIZE and node.attributes == steps and node.stack == reader.stack
