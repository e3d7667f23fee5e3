"""Gives a quantised model's tensors the names, and its rounding the places, that the float model suggests."""

from __future__ import annotations

from collections import Counter

from onnx_mps.analysis.kinds import scale_inputs
from onnx_mps.ir import Graph, Node, Role
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.quantizers import DEQUANTIZE, QUANTIZE, float_names
from onnx_mps.passes.quantized.building import LAYERS


def name_after_float_model(graph: Graph) -> None:
    """Layers are named from their tensors. Scales and zero points must have no say, since files share equal ones."""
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
    """Quantisers name these nodes after their input, which puts them inside a ReLU or a pool. They go to its caller."""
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
