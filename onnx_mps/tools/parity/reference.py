"""onnxruntime as the reference. Its results are only ever compared with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from onnx_mps.errors import OnnxMpsError
from onnx_mps.export import Draft
from onnx_mps.importer.protos import all_nodes, in_execution_order, names_read, origin_of, walk
from onnx_mps.ir.arrays import onnx_type_of
from onnx_mps.ir.operators import find
from onnx_mps.onnxruntime_internals import RealSession, quiet_options
from onnx_mps.tools.parity.exact import make_products_exact
from onnx_mps.tools.parity.stored import WeightStore

_FIRST_WITH_PLAIN_INITIALIZERS = 4  # before this version of the file format, each had to be an input too


class ReferenceFailure(OnnxMpsError):
    """onnxruntime cannot load the model, or cannot run it on these inputs."""


class Reference:
    """A model for onnxruntime, any of whose values can be asked for.

    values: by name, each value that the main graph's nodes give, and its node.
    drawn: those that a random node gives. inherit_chance: those that depend on a draw inside a subgraph or function.
    """

    def __init__(self, model: ModelProto, store: WeightStore) -> None:
        self.model, self.graph, self.store = model, model.graph, store
        self.outputs = [port.name for port in self.graph.output]
        self.values = {name: origin_of(node) for node in self.graph.node for name in node.output if name}
        self.drawn, self.inherit_chance = seed_random_nodes(model)
        self._latest: tuple[object, RealSession] | None = None

    @classmethod
    def of(cls, draft: Draft) -> Reference:
        store = WeightStore()
        return cls(draft.fill(store.put), store)

    def with_floats_changed(self, change: Callable[[np.ndarray], np.ndarray]) -> Reference:
        return Reference(*self.store.with_floats_changed(self.model, change))

    def subgraph(self, attribute: AttributeProto, feeds: Mapping[str, Any]) -> Reference:
        """A subgraph as a model of its own. `feeds` has a value for each of its inputs and of the outer values."""
        read = outer_names(attribute).difference(feeds)
        graph = GraphProto(
            name="subgraph",
            node=attribute.g.node,
            input=[declare(name, value, [None] * getattr(value, "ndim", 0)) for name, value in feeds.items()],
            initializer=[*attribute.g.initializer, *(each for each in self.graph.initializer if each.name in read)],
        )
        return Reference(self.model_of(graph), self.store)

    def model_of(self, graph: GraphProto) -> ModelProto:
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
            model = ModelProto()
            model.CopyFrom(self.model)
            make_products_exact(model)
            model.graph.output.extend(ValueInfoProto(name=name) for name in extra)
            try:
                self._latest = (extra, optimized), self.store.open(model, options)
            except Exception as error:  # onnxruntime's errors share no base class
                cause = str(error).replace(f"{self.store.folder}/", "")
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


def outer_names(attribute: AttributeProto) -> set[str]:
    """The values of the enclosing graph that a subgraph reads."""
    return set(names_read(NodeProto(attribute=[attribute]))) - {""}


def declare(name: str, value: Any, shape: Sequence[int | None]) -> ValueInfoProto:
    """An input or output that can hold the value."""
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, onnx_type_of(value[0] if value else np.zeros(0, "f")), None)
    return helper.make_tensor_value_info(name, onnx_type_of(value), shape)


def seed_random_nodes(model: ModelProto) -> tuple[list[str], set[str]]:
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
