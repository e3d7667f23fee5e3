"""One step of a model as a test case, in the layout of ONNX's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from onnx_mps.errors import SaveError
from onnx_mps.export.draft import embed
from onnx_mps.importer.protos import in_execution_order, names_read, stored_tensors
from onnx_mps.ir.arrays import onnx_type_of
from onnx_mps.tools.parity.reference import Reference


class Case(NamedTuple):
    model: ModelProto
    inputs: list[Any]
    output: Any

    def write(self, folder: Path) -> None:
        try:
            if folder.exists() and any(folder.iterdir()):
                raise SaveError(f"{str(folder)!r} is not empty. Name a new folder for the test case.")
            (data := folder / "test_data_set_0").mkdir(parents=True)
            (folder / "model.onnx").write_bytes(self.model.SerializeToString())
            for index, (port, value) in enumerate(zip(self.model.graph.input, self.inputs)):
                (data / f"input_{index}.pb").write_bytes(_serialized(value, port.name))
            (data / "output_0.pb").write_bytes(_serialized(self.output, self.model.graph.output[0].name))
        except OSError as error:
            raise SaveError(f"Cannot write the test case into {str(folder)!r}: {error.strerror}.") from error


def extract_case(reference: Reference, feeds: Mapping[str, Any], value: str, boundaries: Iterable[str]) -> Case:
    """The nodes that lead to `value` from the graph's inputs and the other `boundaries`."""
    draft, graph, ends = reference.draft, reference.graph, {*boundaries, *feeds}
    between = [node for node in graph.node if value in node.output or ends.isdisjoint(node.output)]
    nodes = in_execution_order(between, [value])
    read = dict.fromkeys(name for node in nodes for name in names_read(node))
    inputs = [name for name in read if name in ends and not any(name in node.output for node in nodes)]
    known = {**feeds, **reference.session([value, *(name for name in inputs if name not in feeds)]).run(feeds)}
    weights = [tensor for tensor in graph.initializer if tensor.name in read]

    # Copying loses a tensor's site, so only what is needed is filled, in place, and then emptied again.
    holder = ModelProto(opset_import=draft.skeleton.opset_import, ir_version=max(draft.skeleton.ir_version, 4))
    everything = stored_tensors(draft.skeleton)
    skipped = {id(tensor) for tensor in graph.initializer if tensor.name not in read}
    filled = [everything[site] for site in draft.payloads if id(everything[site]) not in skipped]
    for site, payload in draft.payloads.items():
        if id(everything[site]) not in skipped:
            embed(everything[site], payload())
    ports = {"input": [_port(name, known[name]) for name in inputs], "output": [_port(value, known[value])]}
    holder.graph.CopyFrom(GraphProto(name="divergence", node=nodes, initializer=weights, **ports))  # type: ignore[arg-type]
    holder.functions.extend(draft.skeleton.functions)
    for tensor in filled:
        tensor.ClearField("raw_data")
    return Case(holder, [known[name] for name in inputs], known[value])


def _port(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx_type_of(value[0] if value else np.zeros(0, "f")), None)
    return helper.make_tensor_value_info(name, onnx_type_of(value), value.shape)


def _serialized(value: Any, name: str) -> bytes:
    proto = numpy_helper.from_list(value, name) if isinstance(value, list) else numpy_helper.from_array(value, name)
    return proto.SerializeToString()
