"""The edit of the file itself. What a module keeps, pickles and saves afterwards is simply a float model."""

from __future__ import annotations

from onnx import NodeProto

from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.errors import UnsupportedError
from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.importer import import_model
from onnx_mps.importer.protos import all_nodes, origin_of
from onnx_mps.importer.rewriting import rewrite_file
from onnx_mps.ir import Node
from onnx_mps.ir.editing import prune
from onnx_mps.ir.quantizers import DEQUANTIZE, QUANTIZE
from onnx_mps.passes.dequantize.operators import RULES
from onnx_mps.passes.dequantize.values import FloatValues
from onnx_mps.passes.editor import Editor, rewrite

_NO_FLOAT_FORM = (
    "dequantize=True finds no float operator for it: its tensors are not stored, laid out or scaled as quantisers "
    "leave them. Load the model without that option"
)


def dequantize_file(file: ModelFile) -> None:
    """A file without quantised operators is left alone."""
    if not any(origin_of(node).op in QUANTIZED for node in all_nodes(file.proto)):
        return
    model = import_model(file, inline=bool(file.proto.functions))
    floats = FloatValues(model.graph)

    def visit(node: Node, editor: Editor) -> None:
        if rule := RULES.get(node.kind):
            rule(floats, node, editor)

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
    """Conversions stay where the graph's own inputs or outputs are integers."""
    if node.kind in DEQUANTIZE:
        return node.present_inputs[0].data is not None
    return node.kind in QUANTIZED and node.kind not in QUANTIZE and node.op != "DynamicQuantizeLinear"
