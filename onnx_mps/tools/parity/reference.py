"""onnxruntime as the reference. Its results are only ever compared with."""

from __future__ import annotations

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from onnx_mps.errors import OnnxMpsError
from onnx_mps.export import Draft, write_model
from onnx_mps.importer.files import ModelFile, ModelSource, open_model
from onnx_mps.importer.protos import all_nodes, in_execution_order, names_read, stored_tensors, walk
from onnx_mps.importer.tensors import tensor_bytes, tensor_data
from onnx_mps.integrations.onnxruntime.real import RealSession, quiet_options
from onnx_mps.ir.operators import find

WINDOW_BYTES = 1 << 30


class ReferenceFailure(OnnxMpsError):
    """onnxruntime cannot load the model, or cannot run it on these inputs."""


def draft_of_file(source: ModelSource) -> Draft:
    file, skeleton = open_model(source), ModelProto()
    skeleton.CopyFrom(file.proto)
    payloads = {}
    for site, (original, tensor) in enumerate(zip(stored_tensors(file.proto), stored_tensors(skeleton))):
        if tensor.data_location == TensorProto.EXTERNAL:
            payloads[site] = partial(_payload, original, file)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return Draft(skeleton, payloads)  # type: ignore[arg-type]


def _payload(tensor: TensorProto, file: ModelFile) -> np.ndarray:
    return tensor_bytes(tensor, file).numpy()


class Reference:
    """values: the names of the values that the main graph's nodes give.

    drawn: those that a random node gives. inherit_chance: those that depend on a draw inside a subgraph or function.
    """

    def __init__(self, draft: Draft) -> None:
        self.draft, self.graph = draft, draft.skeleton.graph
        self.outputs = [port.name for port in self.graph.output]
        self.values = {name for node in self.graph.node for name in node.output if name}
        self.drawn: list[str] = []
        self.inherit_chance: set[str] = set()
        self._find_chance()
        for attribute in (attribute for node in all_nodes(draft.skeleton) for attribute in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 1  # above that, onnxruntime rounds activations for speed

    def _find_chance(self) -> None:
        model = self.draft.skeleton
        constants = {tensor.name: tensor for tensor in self.graph.initializer}
        constants |= {n.output[0]: n.attribute[0].t for n in all_nodes(model) if n.op_type == "Constant"}
        functions = {(function.domain, function.name): function for function in model.functions}

        def draws(node: NodeProto) -> bool:
            if node.op_type == "Dropout":
                mode = node.input[2] if len(node.input) > 2 else ""
                stored = constants.get(mode)
                return bool(mode) and (
                    stored is None or not stored.data_type or bool(tensor_data(stored, ModelFile()).array.any())
                )
            operator = find(node.domain, node.op_type, 1 << 30)
            return bool(operator and operator.random)

        def draws_inside(node: NodeProto) -> bool:
            called = (functions[key] for inner in walk([node]) if (key := (inner.domain, inner.op_type)) in functions)
            return any(map(draws, walk([node]))) or any(
                draws_inside(inner) for function in called for inner in function.node
            )

        for node in in_execution_order(self.graph.node):
            if draws(node):
                if all(attribute.name != "seed" for attribute in node.attribute):  # so that every session draws alike
                    node.attribute.append(
                        helper.make_attribute("seed", (int if node.op_type == "Dropout" else float)(len(self.drawn)))
                    )
                self.drawn += filter(None, node.output)
            elif draws_inside(node) or not self.inherit_chance.isdisjoint(names_read(node)):
                self.inherit_chance.update(filter(None, node.output))

    def session(self, extra: Iterable[str] = (), optimized: bool = False) -> Session:
        """One that also gives the `extra` values."""
        options = quiet_options(optimized)
        # Without this, 8-bit products saturate on x86 processors that lack VNNI.
        options.add_session_config_entry("session.x64quantprecision", "1")
        skeleton = ModelProto()
        skeleton.CopyFrom(self.draft.skeleton)
        skeleton.graph.output.extend(
            ValueInfoProto(name=name) for name in dict.fromkeys(extra) if name not in self.outputs
        )
        with tempfile.TemporaryDirectory() as folder:
            write_model(self.draft._replace(skeleton=skeleton), path := Path(folder, "reference.onnx"))
            try:
                return Session(RealSession(path, options))
            except Exception as error:  # onnxruntime's errors share no base class
                raise ReferenceFailure(
                    f"onnxruntime cannot load the model: {str(error).replace(str(path), 'it')}"
                ) from error


class Session:
    def __init__(self, session: Any) -> None:
        self._session = session

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        names = self._session.output_names
        taken = self._session.input_shapes
        try:
            return dict(
                zip(names, self._session.run(names, {n: x for n, x in feeds.items() if n in taken and x is not None}))
            )
        except Exception as error:
            raise ReferenceFailure(f"onnxruntime cannot run the model: {error}") from error


class Intermediates(Mapping[str, Any]):
    """The reference's inner values, computed a window at a time: together they can be many times the memory.

    sizes: the bytes of each, in the order in which they are read.
    """

    def __init__(self, reference: Reference, feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        self._reference, self._feeds = reference, feeds
        self._windows = {name: total // WINDOW_BYTES for name, total in zip(sizes, accumulate(sizes.values()))}
        self._held: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._held:
            names = [other for other, window in self._windows.items() if window == self._windows[name]]
            self._held = {}
            self._held = self._reference.session(names).run(self._feeds)
        return self._held[name]

    def __contains__(self, name: object) -> bool:
        return name in self._windows

    def __iter__(self) -> Iterator[str]:
        return iter(self._windows)

    def __len__(self) -> int:
        return len(self._windows)
