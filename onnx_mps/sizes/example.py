"""A graph's sizes when its inputs have the sizes that the file declares: those of the example that was exported."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto, helper

from onnx_mps.analysis.binding import run_on_constants
from onnx_mps.analysis.inference import infer
from onnx_mps.analysis.kinds import GROWING, SIZE_KEEPING
from onnx_mps.ir import Data, Graph, Node, Value
from onnx_mps.ir.facts import Declared, Shape, Symbol
from onnx_mps.ir.sizes import SMALL, Size, static_size
from onnx_mps.ops.helpers.shapes import listed

# What a rule raises on a node whose inputs do not fit its operator. If that node runs, it fails under its own name.
MALFORMED = (ArithmeticError, LookupError, TypeError, ValueError)
_PLAIN_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


class ExampleSizes:
    """The sizes of a graph's values when its inputs have their declared sizes.

    Inference runs again on copies of the values, in which arithmetic on sizes becomes constants.
    """

    def __init__(self, graph: Graph) -> None:
        self._copies: dict[Value, Value] = {}
        for value in graph.inputs:
            if any(isinstance(size, Declared) for size in value.shape or ()):
                shape = tuple(size.number if isinstance(size, Declared) else size for size in value.shape or ())
                self._copy(value).facts = value.facts._replace(shape=shape)
        for node in graph.walk():
            if node.subgraphs:
                self._take_branch(node)
            elif node.outputs and self._may_differ(node):
                self._infer(node)

    def value(self, value: Value) -> Value:
        """The value with the example's facts. It has `data` if it is small and follows from sizes and constants."""
        return self._copies.get(value, value)

    def shape(self, value: Value) -> Shape | None:
        return self.value(value).shape

    def listed(self, value: Value | None) -> list[Size] | None:
        return listed(value and self.value(value))

    def node(self, node: Node) -> Node:
        """A copy of a node that reads the example's values. It is no part of the graph."""
        twin = copy.copy(node)
        twin.inputs = [value and self.value(value) for value in node.inputs]
        twin.outputs = [self.value(value) for value in node.outputs]
        return twin

    def branch_taken(self, node: Node) -> Graph | None:
        """The branch that the example takes, if the node is an If whose condition follows from sizes."""
        condition = self.value(node.present_inputs[0]).constant if node.kind == "If" else None
        return None if condition is None else node.subgraphs.get("then_branch" if condition.any() else "else_branch")

    def _copy(self, value: Value) -> Value:
        twin = self._copies[value] = copy.copy(value)
        return twin

    def _may_differ(self, node: Node) -> bool:
        inputs = node.present_inputs
        if node.kind in ("Shape", "Size") or any(value in self._copies for value in inputs):
            return True
        return node.output.facts.contents is not None or all(value.is_constant for value in inputs)

    def _take_branch(self, node: Node) -> None:
        if branch := self.branch_taken(node):
            self._copies.update((value, self.value(result)) for value, result in zip(node.outputs, branch.outputs))

    def _infer(self, node: Node) -> None:
        for value in node.outputs:
            self._copy(value)
        twin = self.node(node)
        infer(twin)
        arrays: Sequence[np.ndarray | None] = [_known_contents(value) for value in twin.outputs]
        if arrays[0] is None:
            arrays = _evaluate(twin) or arrays
        for value, result, array in zip(node.outputs, twin.outputs, arrays):
            if array is not None:
                result.data = Data.of(array)
            elif result.facts.contents is None and result.shape == value.shape:
                del self._copies[value]


def _known_contents(value: Value) -> np.ndarray | None:
    contents = value.facts.contents
    if contents is None or value.dtype is None or any(isinstance(item, Symbol) for item in contents.flat):
        return None
    return contents.astype(helper.tensor_dtype_to_np_dtype(value.dtype))


def _evaluate(node: Node) -> list[np.ndarray] | None:
    """Run a small node on constants. Sizes are also scaled and rounded as floats, which symbols do not follow."""
    inputs = node.present_inputs
    if node.kind == "Size" and inputs and (count := static_size(inputs[0].shape)) is not None:
        return [np.array(count, np.int64)] if count < 2**63 else None
    if not all(value.is_constant for value in inputs) or not (node.kind in SIZE_KEEPING or node.kind in GROWING):
        return None
    sizes = [static_size(value.shape) if value.dtype in _PLAIN_TYPES else None for value in inputs + node.outputs]
    if any(size is None or size > SMALL for size in sizes):
        return None
    return run_on_constants(node)
