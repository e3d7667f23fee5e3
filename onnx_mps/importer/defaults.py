"""Inputs that have a default value: the initializers that a file also lists as inputs.

Such a tensor is held by the module, as a weight or a buffer, and a call that feeds it puts another in its place. So it
must not be folded into the code, as a constant is.
"""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from onnx_mps.analysis.inference import infer
from onnx_mps.analysis.kinds import QUANTIZED
from onnx_mps.ir import Graph, Role, Value
from onnx_mps.ir.names import is_generated

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initializer had to be listed


def listed_initializers(graph: Graph, model: ModelProto) -> list[Value]:
    names = {info.name for info in model.graph.input} & {tensor.name for tensor in model.graph.initializer}
    return [leaf for leaf in graph.leaves() if leaf.name in names and leaf.data and leaf.data.bindings] if names else []


def keep_defaults_open(graph: Graph, model: ModelProto) -> set[int]:
    """Make buffers of the constants that the file lists as inputs, and give their sites.

    Some exporters list everything, down to each Reshape's target. In such a file, only a constant that someone has
    named is taken for an input, since layers are recognised by their constants.
    """
    listed = listed_initializers(graph, model) if model.ir_version >= _FIRST_IR_WITH_DEFAULTS else []
    names = {info.name for info in model.graph.input}
    lists_all = all(tensor.name in names for tensor in model.graph.initializer)
    is_blanket = lists_all and any(not leaf.is_constant for leaf in listed)
    sites = set()
    for leaf in listed:
        is_named = leaf.name.isidentifier() and not is_generated(leaf.name) and leaf.dtype != TensorProto.INT64
        is_scale = any(reader.kind in QUANTIZED for reader in leaf.readers)
        if (
            leaf.data
            and leaf.is_constant
            and leaf.dtype != TensorProto.STRING
            and not is_scale
            and (is_named or not is_blanket)
        ):
            leaf.data.role = Role.FROZEN
            sites.add(leaf.data.bindings[0].site)
    return sites


def forget_default_sizes(graph: Graph, model: ModelProto) -> None:
    """Infer sizes again if a default can be fed. The importer took every stored tensor for a constant."""
    if any(leaf.data and leaf.data.role is Role.FROZEN for leaf in listed_initializers(graph, model)):
        for node in graph.walk():
            if node.outputs:
                infer(node)
