"""Marks what `nn/fusion` may join or remember. Only here are the nodes' types and places still known."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import TensorProto
from torch import fx, nn

from onnx_mps.analysis.placement import Location, Placement
from onnx_mps.ir import Node
from onnx_mps.ir.dtypes import CONVERTIBLE_FLOATS
from onnx_mps.ir.operators import CUSTOM
from onnx_mps.lowering import program
from onnx_mps.lowering.builder import DEVICE, SOURCE
from onnx_mps.lowering.layer_specs import LayerSpec, layer_spec
from onnx_mps.passes.fuse.matching import number_in

# Keys of an fx node's `meta`.
PURE = "onnx_pure"  # the `Operator` that it calls, whose result depends on its arguments alone
FITS_SHADER = "onnx_fits_shader"  # that operator has an expression, and a generated shader can read these operands
LAYER_CLASS = "onnx_layer_class"  # the class of the layer that it calls, if a chain may take that layer along
ACTIVATION = "onnx_activation"  # it calls an activation layer: its spec, and its operator's other arguments
FUSED = "onnx_fused"  # `nn/fusion` has put it in the place of a chain

CONVOLUTIONS, NORMS = (nn.Conv1d, nn.Conv2d), (nn.LayerNorm, nn.RMSNorm)
BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)
_RESULTS = {*CONVERTIBLE_FLOATS, TensorProto.BOOL}
_INTEGERS = {TensorProto.INT64, TensorProto.INT32, TensorProto.INT16, TensorProto.INT8, TensorProto.UINT8}
_EXACT_IN_FLOAT32 = 1 << 24


def mark_fusable(calls: Iterable[fx.Node], placement: Placement) -> None:
    for call in calls:
        node = call.meta.get(SOURCE)
        if node is None or (operator := node.operator) is None:
            continue
        is_on_device = call.meta.get(program.PLACE) == DEVICE
        if call.op == "call_module":
            if is_on_device and (kind := _layer_class(node)):
                call.meta[LAYER_CLASS] = kind
        elif call.target is operator.function and not (operator.random or operator.domain.startswith(CUSTOM)):
            call.meta[PURE] = operator
            if is_on_device and operator.expression and _fits_shader(node, placement):
                call.meta[FITS_SHADER] = True


def mark_activation(call: fx.Node, spec: LayerSpec, step: fx.Node) -> None:
    """`call` calls the layer that has taken the place of an operator's `step`."""
    if FITS_SHADER in step.meta and step.all_input_nodes == list(step.args[:1]):
        call.meta[ACTIVATION] = spec, step.args[1:], step.kwargs


def _layer_class(node: Node) -> type[nn.Module] | None:
    if (spec := layer_spec(node)) is None:
        return None
    kind = spec.kind
    if issubclass(kind, nn.Linear):
        product = dict(spec.arguments).get("product")
        can_leave_bias = "bias" in dict(spec.weights) and (product is None or product.format.scheme == "nbits")
        return nn.Linear if can_leave_bias else None
    is_norm = kind in NORMS and node.present_inputs[1].rank == 1
    return kind if is_norm or kind in (*CONVOLUTIONS, *BATCH_NORMS) else None


def _fits_shader(node: Node, placement: Placement) -> bool:
    """The shader computes in float32, so integers can only be compared or cast."""
    operands = node.present_inputs[:1] if node.op == "Pow" else node.present_inputs
    reads_integers = node.output.dtype == TensorProto.BOOL or node.op == "Cast"
    allowed = _RESULTS | _INTEGERS if reads_integers else _RESULTS
    if node.output.dtype not in _RESULTS or any(value.dtype not in allowed for value in operands):
        return False
    for value in node.present_inputs:
        # What the host computes may arrive as a number or as a tensor.
        if not value.is_constant and placement.location(value) is Location.HOST:
            return False
        if value.dtype in _INTEGERS and abs(number_in(value) or 0) >= _EXACT_IN_FLOAT32:
            return False
    return True
