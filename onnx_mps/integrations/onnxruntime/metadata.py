"""A model's inputs, outputs and metadata, as onnxruntime describes them."""

from __future__ import annotations

from dataclasses import dataclass

from onnx import ModelProto, TensorProto, TypeProto, ValueInfoProto

from onnx_mps.ir.facts import Facts
from onnx_mps.nn.calling import Port


@dataclass(frozen=True)
class NodeArg:
    """An input or output. `type` reads like "tensor(float)" or "seq(map(int64,tensor(float)))"."""

    name: str
    type: str
    shape: list[int | str | None]

    @classmethod
    def of(cls, declared: ValueInfoProto, port: Port | None = None) -> NodeArg:
        """Describe a graph's input or output. `port` holds what was inferred where the file declares nothing."""
        port = port or Port.read(declared, Facts())
        if declared.type.WhichOneof("value"):
            kind = _type_text(declared.type)
        else:
            kind = tensor_type_text(port.onnx_type or 0)
            for container in reversed(port.containers):
                kind = f"{container.replace('sequence', 'seq')}({kind})"
        return cls(port.name, kind, list(port.shape or ()) if kind.startswith(("tensor", "optional(tensor")) else [])


def tensor_type_text(onnx_type: int) -> str:
    return f"tensor({_element_text(onnx_type)})"


def _element_text(onnx_type: int) -> str:
    return TensorProto.DataType.Name(onnx_type).lower()


def _type_text(kind: TypeProto) -> str:
    if kind.HasField("sequence_type"):
        return f"seq({_type_text(kind.sequence_type.elem_type)})"
    if kind.HasField("optional_type"):
        return f"optional({_type_text(kind.optional_type.elem_type)})"
    if kind.HasField("map_type"):
        return f"map({_element_text(kind.map_type.key_type)},{_type_text(kind.map_type.value_type)})"
    return tensor_type_text(kind.tensor_type.elem_type)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]

    @classmethod
    def of(cls, model: ModelProto) -> ModelMetadata:
        return cls(
            model.producer_name,
            model.graph.name,
            model.graph.doc_string,
            model.domain,
            model.doc_string,
            model.model_version,
            {entry.key: entry.value for entry in model.metadata_props},
        )
