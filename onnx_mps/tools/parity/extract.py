"""One step of a model as a test case, in the layout of ONNX's own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from onnx import ModelProto, helper, numpy_helper

from onnx_mps.errors import SaveError
from onnx_mps.importer.protos import in_execution_order, names_read
from onnx_mps.tools.parity.reference import Reference, declare


class DivergenceCase(NamedTuple):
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


def extract_case(
    reference: Reference, feeds: Mapping[str, Any], value: str, boundaries: Iterable[str]
) -> DivergenceCase:
    """A test case of the nodes that lead to `value` from the graph's inputs and the other `boundaries`."""
    graph, ends = reference.graph, {*boundaries, *feeds}
    between = [node for node in graph.node if value in node.output or ends.isdisjoint(node.output)]
    nodes = in_execution_order(between, [value])
    read = dict.fromkeys(name for node in nodes for name in names_read(node))
    inputs = [name for name in read if name in ends and not any(name in node.output for node in nodes)]
    known = {**feeds, **reference.run([value, *(name for name in inputs if name not in feeds)], feeds)}
    weights = [tensor for tensor in graph.initializer if tensor.name in read and tensor.name not in inputs]
    *ports, result = (declare(name, known[name], getattr(known[name], "shape", ())) for name in (*inputs, value))
    model = reference.model_of(helper.make_graph(nodes, "divergence", ports, [result], weights))
    reference.store.embed(model)
    return DivergenceCase(model, [known[name] for name in inputs], known[value])


def _serialized(value: Any, name: str) -> bytes:
    proto = numpy_helper.from_list(value, name) if isinstance(value, list) else numpy_helper.from_array(value, name)
    return proto.SerializeToString()
