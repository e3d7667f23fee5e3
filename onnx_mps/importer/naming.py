"""Gives tensors and modules the names that they had in the original model, and no name that they do not deserve.

An exporter may fold arithmetic into a parameter: Gemma's norms are stored as `1 + weight`. Such a tensor is called
`weight_folded`, so that nobody takes it for the original's `weight`, or loads that into it.
"""

from __future__ import annotations

import math
import re

from onnx import ModelProto, TensorProto

from onnx_mps.importer.exporters import ExportRecord
from onnx_mps.importer.module_paths import complete_module_paths
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.names import FOLDED, dotted_path, is_generated
from onnx_mps.ir.quantizers import float_name

_MERGED = re.compile(r"_merged(_\d+)+$")  # optimum's mark on a weight that both branches of a merged decoder read
_FOLDED_SCALE = re.compile(r"onnx::(Mul|LayerNormalization)_\d+")


def restore_names(graph: Graph, model: ModelProto) -> None:
    """Give the graph's weights and scopes the original's names. Its tensors must have their roles."""
    weights = [(value, value.data) for value in graph.leaves() if value.data and value.data.bindings]
    for _, data in weights:
        data.name = _MERGED.sub("", data.name)
    complete_module_paths(graph)
    record, offsets_norms = ExportRecord(model), _offsets_norms(model, graph)
    for value, data in weights:
        if not value.is_learned:
            data.name = _quantized_parameter(value.name, record) or data.name
            continue
        if record.is_changed(value.name, len(data.shape)) or (offsets_norms and re.search(r"norm\.weight$", data.name)):
            data.name += FOLDED
        elif data.provenance is Provenance.LITERAL and data.name.endswith("/Gather_output_0"):
            data.name = f"{dotted_path(data.name.rpartition('/')[0])}.weight{FOLDED}"  # rows of a table, looked up
        elif _FOLDED_SCALE.fullmatch(data.name) and (scope := _scope_of_changed_scale(value)):
            data.name = f"{scope}.weight{FOLDED}"


def _quantized_parameter(name: str, record: ExportRecord) -> str:
    """The name of the parameter that a quantised tensor was made from, or nothing.

    A quantiser renames the dynamo exporter's `val_12`, but leaves the note of what that was folded from.
    """
    folded = float_name(name)
    if folded == name or not is_generated(folded):
        return ""
    parameter, provenance = record.describe(folded, TensorProto())
    return f"{parameter}_quantized" if provenance is Provenance.PARAMETER and parameter != folded else ""


def _scope_of_changed_scale(value: Value) -> str:
    """The scope of a norm whose scale the TorchScript exporter has computed from its parameter, or nothing.

    TorchScript drops the name of whatever it folds. A vector was neither transposed nor reshaped, but computed.
    """
    reader = next(user for user in value.users)
    if not isinstance(reader, Node) or value.rank != 1 or (reader.op == "Mul" and value.shape == (1,)):
        return ""
    # A norm whose bias has lost its name too has only had its weights cast.
    bias = reader.input(2) if reader.op == "LayerNormalization" else None
    return "" if bias and bias.name.startswith("onnx::") else reader.scope


def _offsets_norms(model: ModelProto, graph: Graph) -> bool:
    """Whether the file stores its norms' scales as `1 + weight`.

    onnxruntime's model builder adds Gemma's 1 into its norms. Only Gemma scales embeddings by their width's root.
    """
    nodes = graph.nodes if model.producer_name == "onnxruntime-genai" else []
    scaling = next((node for node in nodes if node.origins[0].name == "/model/embed_tokens/Mul"), None)
    factor = scaling.present_inputs[1].constant if scaling else None
    widths = [value.shape[0] for value in graph.leaves() if value.name.endswith("norm.weight") and value.shape]
    if factor is None or factor.size != 1:
        return False
    return any(
        math.isclose(float(factor.item()) ** 2, width, rel_tol=0.02) for width in widths if isinstance(width, int)
    )
