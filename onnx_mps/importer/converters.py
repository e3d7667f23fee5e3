"""Lets a converter that was registered with onnx2torch's `add_converter` serve an operator that we lack."""

from __future__ import annotations

import sys

from onnx import GraphProto, helper, numpy_helper
from torch import nn

from onnx_mps.analysis.inference import infer
from onnx_mps.errors import UnsupportedError
from onnx_mps.ir import Data, Graph, Node, Value
from onnx_mps.ir.editing import prune, set_inputs
from onnx_mps.ir.operators import CUSTOM
from onnx_mps.ir.schemas import type_proto

CONVERTED = "onnx_converted"  # the child that holds the converters' modules


def apply_converters(graph: Graph) -> dict[str, list[int | None]]:
    """Hand the nodes that have an onnx2torch converter to it.

    Returns, by the name of each served node's output, which of the node's inputs its module takes.
    """
    served: dict[str, list[int | None]] = {}
    # Whoever registered a converter has imported onnx2torch.
    if "onnx2torch" not in sys.modules:
        return served
    from onnx2torch.node_converters.registry import get_converter
    from onnx2torch.onnx_graph import OnnxGraph

    for node in list(graph.walk()):
        if served:
            infer(node)
        if node.operator is not None or node.subgraphs:
            continue
        try:
            converter = get_converter(node.op, node.opset, node.domain)
        except NotImplementedError:
            continue
        inputs = {value.name or f"input_{index}": value for index, value in enumerate(node.inputs) if value}
        view = OnnxGraph(_graph_of(node, inputs))
        try:
            module, mapping = converter(next(iter(view.nodes.values())), view)
            served[node.origins[0].output] = [node.inputs.index(inputs[n]) if n else None for n in mapping.inputs]
        except Exception as error:
            raise UnsupportedError([f"the onnx2torch converter of {node.origins[0]} failed: {error!r}"]) from error
        _serve(node, module, served[node.origins[0].output])
    prune(graph)
    return served


def restore_converted(graph: Graph, served: dict[str, list[int | None]]) -> None:
    """Mark again the nodes that converters serve, when a graph is lowered whose converted modules exist already."""
    for node in list(graph.walk()) if served else ():
        infer(node)
        if node.origins[0].output in served:
            _serve(node, nn.Identity(), served[node.origins[0].output])
    prune(graph)


def _serve(node: Node, module: nn.Module, positions: list[int | None]) -> None:
    set_inputs(node, [None if position is None else node.inputs[position] for position in positions])
    node.domain, node.attributes = CUSTOM + node.domain, {"module": module}
    infer(node)


def _graph_of(node: Node, inputs: dict[str, Value]) -> GraphProto:
    """A graph of the node alone, with the stored inputs that a converter may look up."""
    names = {value: name for name, value in inputs.items()}
    outputs = {value.name or f"output_{index}": value for index, value in enumerate(node.outputs)}
    attributes = {
        name: numpy_helper.from_array(value.array) if isinstance(value, Data) else value
        for name, value in node.attributes.items()
        if value != ()
    }
    reads = [names[value] if value else "" for value in node.inputs]
    return helper.make_graph(
        [helper.make_node(node.op, reads, list(outputs), node.origins[0].name, domain=node.domain, **attributes)],
        "node",
        [helper.make_value_info(name, type_proto(value.facts)) for name, value in inputs.items() if not value.data],
        [helper.make_value_info(name, type_proto(value.facts)) for name, value in outputs.items()],
        [numpy_helper.from_array(value.data.array, name) for name, value in inputs.items() if value.data],
    )
