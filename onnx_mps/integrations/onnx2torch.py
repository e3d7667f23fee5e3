"""onnx2torch's entry point, so that changing one import is enough."""

from __future__ import annotations

from typing import NamedTuple

from onnx_mps.api import load
from onnx_mps.importer.files import ModelSource
from onnx_mps.lowering.program import VALUE
from onnx_mps.nn.module import OnnxModule


class OnnxMapping(NamedTuple):
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def convert(
    onnx_model_or_path: ModelSource, save_input_names: bool = False, attach_onnx_mapping: bool = False
) -> OnnxModule:
    """`load`, with the arguments of `onnx2torch.convert`.

    save_input_names: changes nothing, since inputs can always be passed by name.
    attach_onnx_mapping: give each layer an `onnx_mapping` with the names of the values that it reads and gives.
    """
    module = load(onnx_model_or_path)
    for node in module.graph.find_nodes(op="call_module") if attach_onnx_mapping else ():
        reads = tuple(source.meta.get(VALUE, "") for source in node.all_input_nodes)
        gives = [node] if VALUE in node.meta else list(node.users)
        mapping = OnnxMapping(reads, tuple(result.meta.get(VALUE, "") for result in gives))
        module.get_submodule(node.target).onnx_mapping = mapping  # type: ignore[assignment]
    return module
