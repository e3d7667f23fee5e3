"""onnxruntime as the reference. Its results are only ever compared with."""

from __future__ import annotations

import copy
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import uses_external_data
from torch import nn

from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.errors import OnnxMpsError, SaveError
from onnx_mps.export import current_model
from onnx_mps.export.writing import store_beside
from onnx_mps.importer.files import ModelSource, open_model
from onnx_mps.importer.protos import all_nodes, in_execution_order, names_read, origin_of, stored_tensors, walk
from onnx_mps.importer.tensors import tensor_bytes
from onnx_mps.ir.arrays import onnx_type_of
from onnx_mps.ir.operators import find
from onnx_mps.onnxruntime_internals import RealSession, quiet_options
from onnx_mps.tools.parity.exact import make_products_exact

_FIRST_WITH_PLAIN_INITIALIZERS = 4  # before this version of the file format, each had to be an input too


class ReferenceFailure(OnnxMpsError):
    """onnxruntime cannot load the model, or cannot run it on these inputs."""


class _WeightStore:
    """A temporary folder with one data file. A proto whose tensors refer to it is small, and can be cut up freely."""

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="onnx_mps-"))
        weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def put(self, tensor: TensorProto, payload: np.ndarray) -> None:
        """Give a tensor these bytes in place of its own."""
        tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
        with (self.folder / "weights").open("ab") as data:
            store_beside(data, tensor, payload)

    def read(self, tensor: TensorProto) -> np.ndarray:
        place = {entry.key: entry.value for entry in tensor.external_data}
        return np.fromfile(self.folder / "weights", np.uint8, int(place["length"]), offset=int(place["offset"]))


class Reference:
    """A model for onnxruntime, any of whose values can be asked for.

    values: by name, each value that the main graph's nodes give, and its node.
    drawn: those that a random node gives. inherit_chance: those that depend on a draw inside a subgraph or function.
    """

    def __init__(self, model: ModelProto, store: _WeightStore) -> None:
        self.model, self.graph, self._store = model, model.graph, store
        self.outputs = [port.name for port in self.graph.output]
        self.values = {name: origin_of(node) for node in self.graph.node for name in node.output if name}
        self.drawn, self.inherit_chance = _seed_random_nodes(model)
        self._latest: tuple[object, RealSession] | None = None

    @classmethod
    def of_module(cls, module: nn.Module) -> Reference:
        """The module's graph with its current weights."""
        store = _WeightStore()
        return cls(current_model(module).fill(store.put), store)

    @classmethod
    def of_file(cls, source: ModelSource) -> Reference:
        file, store = open_model(source), _WeightStore()
        model = copy.deepcopy(file.proto)
        for tensor in filter(uses_external_data, stored_tensors(model)):
            store.put(tensor, tensor_bytes(tensor, file).numpy())
        return cls(model, store)

    def with_floats_changed(self, change: Callable[[np.ndarray], np.ndarray]) -> Reference:
        """A copy in which `change` has been applied to every float tensor."""
        model, store = copy.deepcopy(self.model), _WeightStore()
        for tensor in stored_tensors(model):
            is_external, is_float = uses_external_data(tensor), tensor.data_type in FLOATS
            if is_external or is_float:
                values = self._store.read(tensor) if is_external else numpy_helper.to_array(tensor).ravel()
                if is_float:
                    values = change(values.view(helper.tensor_dtype_to_np_dtype(tensor.data_type)))
                store.put(tensor, values.view(np.uint8))
        return Reference(model, store)

    def subgraph(self, attribute: AttributeProto, feeds: Mapping[str, Any]) -> Reference:
        """A subgraph as a model of its own. `feeds` has a value for each of its inputs and of the outer values."""
        read = outer_names(attribute).difference(feeds)
        graph = GraphProto(
            name="subgraph",
            node=attribute.g.node,
            input=[_declare(name, value, [None] * getattr(value, "ndim", 0)) for name, value in feeds.items()],
            initializer=[*attribute.g.initializer, *(each for each in self.graph.initializer if each.name in read)],
        )
        return Reference(self._model_of(graph), self._store)

    def _model_of(self, graph: GraphProto) -> ModelProto:
        """Another graph, with this model's opsets and functions."""
        return ModelProto(
            ir_version=max(self.model.ir_version, _FIRST_WITH_PLAIN_INITIALIZERS),
            opset_import=self.model.opset_import,
            functions=self.model.functions,
            graph=graph,
        )

    def load(self, names: Iterable[str], optimized: bool = False) -> RealSession:
        """A session that gives the named values. Only the latest is kept, since each may hold a copy of the weights."""
        extra = [name for name in dict.fromkeys(names) if name not in self.outputs]
        if self._latest is None or self._latest[0] != (extra, optimized):
            self._latest = None
            options = quiet_options(optimized)
            # The optimiser makes 8-bit products of its own, which would saturate on x86 without VNNI.
            options.add_session_config_entry("session.x64quantprecision", "1")
            model, path = copy.deepcopy(self.model), self._store.folder / "reference.onnx"
            make_products_exact(model)
            model.graph.output.extend(ValueInfoProto(name=name) for name in extra)
            try:
                path.write_bytes(model.SerializeToString())
                self._latest = (extra, optimized), RealSession(path, options)
            except Exception as error:  # onnxruntime's errors share no base class
                cause = str(error).replace(f"{path.parent}/", "")
                raise ReferenceFailure(f"onnxruntime cannot load the model: {cause}") from error
        return self._latest[1]

    def run(self, names: Sequence[str], feeds: Mapping[str, Any], optimized: bool = False) -> dict[str, Any]:
        session, names = self.load(names, optimized), list(dict.fromkeys(names))
        taken = {*session.input_shapes, *session.default_names}
        if self.drawn:
            self._latest = None  # only a new session draws the same numbers again
        try:
            results = session.run(names, {name: x for name, x in feeds.items() if name in taken and x is not None})
        except Exception as error:
            raise ReferenceFailure(f"onnxruntime cannot run the model: {error}") from error
        return dict(zip(names, results))

    def write_case(self, feeds: Mapping[str, Any], value: str, boundaries: Iterable[str], folder: Path) -> None:
        """Write the nodes that lead to `value` from the inputs and the other `boundaries`, as one of ONNX's tests."""
        ends = {*boundaries, *feeds}
        between = [node for node in self.graph.node if value in node.output or ends.isdisjoint(node.output)]
        nodes = in_execution_order(between, [value])
        read = dict.fromkeys(name for node in nodes for name in names_read(node))
        inputs = [name for name in read if name in ends and not any(name in node.output for node in nodes)]
        known = {**feeds, **self.run([value, *(name for name in inputs if name not in feeds)], feeds)}
        weights = [tensor for tensor in self.graph.initializer if tensor.name in read and tensor.name not in inputs]
        *ports, result = (_declare(name, known[name], getattr(known[name], "shape", ())) for name in (*inputs, value))
        model = self._model_of(helper.make_graph(nodes, "divergence", ports, [result], weights))
        for tensor in filter(uses_external_data, stored_tensors(model)):
            tensor.raw_data, tensor.data_location = self._store.read(tensor).tobytes(), TensorProto.DEFAULT
            tensor.ClearField("external_data")
        files = {f"input_{index}.pb": name for index, name in enumerate(inputs)} | {"output_0.pb": value}
        try:
            if folder.exists() and any(folder.iterdir()):
                raise SaveError(f"{str(folder)!r} is not empty. Name a new folder for the test case.")
            (data := folder / "test_data_set_0").mkdir(parents=True)
            (folder / "model.onnx").write_bytes(model.SerializeToString())
            for file, name in files.items():
                as_proto = numpy_helper.from_list if isinstance(known[name], list) else numpy_helper.from_array
                (data / file).write_bytes(as_proto(known[name], name).SerializeToString())
        except OSError as error:
            raise SaveError(f"Cannot write the test case into {str(folder)!r}: {error.strerror}.") from error


def outer_names(attribute: AttributeProto) -> set[str]:
    """The values of the enclosing graph that a subgraph reads."""
    return set(names_read(NodeProto(attribute=[attribute]))) - {""}


def _declare(name: str, value: Any, shape: Sequence[int | None]) -> ValueInfoProto:
    """An input or output that can hold the value."""
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx_type_of(value[0] if value else np.zeros(0, "f")), None)
    return helper.make_tensor_value_info(name, onnx_type_of(value), shape)


def _seed_random_nodes(model: ModelProto) -> tuple[list[str], set[str]]:
    """Seed the main graph's random nodes, so that every session draws alike.

    Gives the values that those nodes draw, and the values that depend on a draw inside a subgraph or function.
    """
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in all_nodes(model) if node.op_type == "Constant"}
    functions = {(function.domain, function.name): function for function in model.functions}

    def draws(node: NodeProto) -> bool:
        if node.op_type == "Dropout":
            mode = node.input[2] if len(node.input) > 2 else ""
            return bool(mode) and _may_be_true(constants.get(mode))
        operator = find(node.domain, node.op_type, 1 << 30)
        return bool(operator and operator.random)

    def draws_inside(node: NodeProto) -> bool:
        called = [functions[key] for inner in walk([node]) if (key := (inner.domain, inner.op_type)) in functions]
        return any(map(draws, walk([node]))) or any(draws_inside(inner) for each in called for inner in each.node)

    drawn: list[str] = []
    inherit_chance: set[str] = set()
    for node in in_execution_order(model.graph.node):
        if draws(node):
            if all(attribute.name != "seed" for attribute in node.attribute):
                seed = len(drawn) if node.op_type == "Dropout" else float(len(drawn))
                node.attribute.append(helper.make_attribute("seed", seed))
            drawn += filter(None, node.output)
        elif draws_inside(node) or not inherit_chance.isdisjoint(names_read(node)):
            inherit_chance.update(filter(None, node.output))
    return drawn, inherit_chance


def _may_be_true(flag: TensorProto | None) -> bool:
    return flag is None or not flag.data_type or bool(numpy_helper.to_array(flag).any())
