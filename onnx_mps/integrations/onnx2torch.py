"""onnx2torch's entry point, so that changing one import is enough."""

from __future__ import annotations

from typing import NamedTuple

from onnx_mps.api import load
from onnx_mps.importer.files import ModelSource
from onnx_mps.lowering.program import GIVES, PATH, READS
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
    for node in module.onnx_program.nodes() if attach_onnx_mapping else ():
        if node.op == "call_module":
            mapping = OnnxMapping(node.meta[READS], node.meta[GIVES])
            module.get_submodule(node.meta[PATH]).onnx_mapping = mapping  # type: ignore[assignment]
    return module
