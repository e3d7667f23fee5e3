"""Which version of each operator set a model is under."""

from __future__ import annotations

from onnx import ModelProto
from onnx.defs import onnx_opset_version

from onnx_mps.errors import ModelFileError, UnsupportedError
from onnx_mps.ir.schemas import find_schema


def read_opsets(model: ModelProto) -> dict[str, int]:
    opsets = {entry.domain.removesuffix("ai.onnx"): entry.version for entry in model.opset_import}
    if not opsets:
        # The opsets come after the graph, so they are the first thing that a cut-off download loses.
        raise ModelFileError(
            "The model names no opset: it is truncated or was built without one. Download or export it again."
        )
    if opsets.get("", 0) > onnx_opset_version():
        newest = f"opset {opsets['']} is newer than {onnx_opset_version()}, the newest that is known here"
        raise UnsupportedError([f"{newest}; upgrade onnx and onnx-mps, or export with an older opset"])
    return {"": onnx_opset_version()} | {domain: min(version, 1 << 30) for domain, version in opsets.items()}


def effective_opset(domain: str, op: str, version: int) -> int:
    """onnxruntime's optimiser writes operators, such as LayerNormalization, under opsets older than they are."""
    if domain or find_schema(domain, op, version):
        return version
    return next(
        (later for later in range(version, onnx_opset_version() + 1) if find_schema(domain, op, later)), version
    )
