"""The reference's inner values on given inputs, in its main graph and inside its subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto, ValueInfoProto, helper

from onnx_mps.importer.protos import origin_of
from onnx_mps.ir.arrays import to_numpy
from onnx_mps.tools.parity.reference import Reference, ReferenceFailure, outer_names

WINDOW_BYTES = 1 << 30


def subgraph_name(op: str, index: int) -> str:
    """The attribute that holds a node's first or second subgraph."""
    return ("then_branch", "else_branch")[index] if op == "If" else "body"


class Intermediates:
    """The values of one graph, computed a window at a time: together they can be many times the memory.

    sizes: the bytes of each value that will be read, in that order. It may name values of other graphs too.
    """

    def __init__(self, reference: Reference, feeds: Mapping[str, Any], sizes: Mapping[str, int]) -> None:
        self.reference, self.feeds, self._sizes = reference, feeds, sizes
        own = {name: size for name, size in sizes.items() if name in reference.values}
        self._windows = {name: total // WINDOW_BYTES for name, total in zip(own, accumulate(own.values()))}
        self._held: dict[str, Any] = {}
        # For each subgraph entered so far: it as a model, and the outer values that it reads.
        self._subgraphs: dict[tuple[str, int], tuple[Reference, dict[str, Any]]] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._held:
            names = [other for other, window in self._windows.items() if window == self._windows[name]]
            self._held = {}
            self._held = self.reference.run(names, self.feeds)
        return self._held[name]

    def __contains__(self, name: object) -> bool:
        return name in self._windows

    def case_writer(self, name: str) -> Callable[[Path], None]:
        """A function that writes the step which gives this value into a folder, as a test case."""
        return partial(self.reference.write_case, self.feeds, name, self._windows)

    def inside(self, output: str, index: int, arguments: Sequence[Any]) -> Intermediates | None:
        """The values of one run of a subgraph, or None where onnxruntime cannot run it alone.

        output, index: the first output of the node that holds the subgraph, and which of that node's it is.
        arguments: its inputs in this run, as the module holds them.
        """
        node = next((node for node in self.reference.graph.node if origin_of(node).output == output), None)
        name = node and subgraph_name(node.op_type, index)
        attribute = node and next((each for each in node.attribute if each.name == name), None)
        if attribute is None:
            return None
        given = {port.name: _as_declared(value, port) for port, value in zip(attribute.g.input, arguments)}
        try:
            if (output, index) not in self._subgraphs:
                outer = self._outer_values(attribute)
                if not all(isinstance(value, np.ndarray | list) for value in (outer | given).values()):
                    return None
                self._subgraphs[output, index] = self.reference.subgraph(attribute, outer | given), outer
            reference, outer = self._subgraphs[output, index]
            values = Intermediates(reference, outer | given, self._sizes)
            if values._windows:
                values[next(iter(values._windows))]  # so that a failure shows here
        except ReferenceFailure:
            return None
        return values

    def _outer_values(self, attribute: AttributeProto) -> dict[str, Any]:
        names = sorted(outer_names(attribute))
        computed = [name for name in names if name in self.reference.values]
        fed = {name: self.feeds[name] for name in names if name in self.feeds}
        return fed | (self.reference.run(computed, self.feeds) if computed else {})


def _as_declared(value: Any, port: ValueInfoProto) -> Any:
    """A subgraph's argument as an array of its declared type.

    The module may hold a float in half precision, and holds a loop's counter and condition as Python numbers.
    """
    declared = port.type.tensor_type
    value = np.full([1] * len(declared.shape.dim), value) if isinstance(value, int) else to_numpy(value)
    if isinstance(value, np.ndarray) and declared.elem_type:
        return value.astype(helper.tensor_dtype_to_np_dtype(declared.elem_type))
    return value
