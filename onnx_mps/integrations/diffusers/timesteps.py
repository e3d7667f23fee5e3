"""Lets a denoiser that was exported for one timestep take one for each sample, as training needs.

The original repeats a single timestep for the batch before it does anything else with it. So the graph takes a vector
as well, once its input is declared as one. A saved file gets the old declaration back.
"""

from __future__ import annotations

from pathlib import Path

import onnx
from onnx import NodeProto, TensorProto, helper

from onnx_mps.importer.files import ModelFile
from onnx_mps.importer.protos import names_read
from onnx_mps.text import unique

TIMESTEP, _VECTOR_SHAPE = "timestep", "timestep_as_vector"


def open_timestep(file: ModelFile) -> tuple[int, ...] | None:
    """Declare a single timestep as one for each sample, and return its old shape. None if the graph stays as it is."""
    graph = file.proto.graph
    shapes = {info.name: info.type.tensor_type.shape for info in graph.input if info.type.tensor_type.HasField("shape")}
    first = next(iter(shapes.values()), None)
    if TIMESTEP not in shapes or not (first and first.dim and first.dim[0].dim_param):
        return None
    declared = tuple(size.dim_value for size in shapes[TIMESTEP].dim)
    if declared not in ((), (1,)) or (steps := _way_to_batch(list(graph.node))) is None:
        return None
    if sum(map(_adds_axis, steps)) != 1 - len(declared):
        return None

    taken = {name for node in graph.node for name in (*node.input, *node.output)}
    for node in (node for node in steps if node.op_type == "Unsqueeze"):  # a Reshape does for both ranks
        vector = unique(_VECTOR_SHAPE, taken.__contains__)
        graph.initializer.append(helper.make_tensor(vector, TensorProto.INT64, [1], [-1]))
        node.op_type, node.input[1:] = "Reshape", [vector]
        node.ClearField("attribute")
    on_the_way = {TIMESTEP, *(node.output[0] for node in steps)}
    for info in [info for info in graph.value_info if info.name in on_the_way]:
        graph.value_info.remove(info)
    shapes[TIMESTEP].ClearField("dim")
    shapes[TIMESTEP].dim.add(dim_param=first.dim[0].dim_param)
    return declared


def _adds_axis(node: NodeProto) -> bool:
    """Whether it is the exporter's Unsqueeze, or the Reshape that stands for it in a file that we have saved."""
    return node.op_type == "Unsqueeze" or (node.op_type == "Reshape" and node.input[1].startswith(_VECTOR_SHAPE))


def _way_to_batch(nodes: list[NodeProto]) -> list[NodeProto] | None:
    """The nodes between the timestep and the one that repeats it. None if anything else reads it first."""
    producers = {name: node for node in nodes for name in node.output}
    steps: list[NodeProto] = []
    name = TIMESTEP
    while len(readers := [node for node in nodes if name in names_read(node)]) == 1 and readers[0].input[0] == name:
        node = readers[0]
        if node.op_type not in ("Cast", "Identity") and not _adds_axis(node):
            # diffusers writes either `timesteps.expand(batch)` or `timesteps * torch.ones(batch)`.
            other = producers.get(node.input[-1])
            is_times_ones = node.op_type == "Mul" and other and other.op_type in ("ConstantOfShape", "Expand")
            return steps if node.op_type == "Expand" or is_times_ones else None
        steps.append(node)
        name = node.output[0]
    return None


def declare_timestep(path: Path, shape: tuple[int, ...]) -> None:
    """Give a saved file's timestep the shape that its runtimes pass."""
    model = onnx.load(path, load_external_data=False)
    info = next(info for info in model.graph.input if info.name == TIMESTEP)
    info.type.CopyFrom(helper.make_tensor_type_proto(info.type.tensor_type.elem_type, shape))
    onnx.save(model, path)
