"""Builds the nodes that compute a size when the model runs, and hands it to a node in place of a constant."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.builder import Editor
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.schemas import find_schema

# A size: a number, or a vector of one int64 that is computed when the model runs.
Item = int | Value


class SizeBuilder(Editor):
    """An editor that does arithmetic on sizes for one node."""

    def __init__(self, nodes: list[Node], node: Node, opset: int) -> None:
        super().__init__(nodes, node, opset)
        self._shapes: dict[Value, Value] = {}

    def vector(self, items: Sequence[Item]) -> Value:
        if not any(isinstance(item, Value) for item in items):
            return constant(items, np.int64)
        parts = [item if isinstance(item, Value) else constant([item], np.int64) for item in items]
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=0)

    def item(self, vector: Value, index: int) -> Item:
        known = vector.constant
        return int(known[index]) if known is not None else self.add("Gather", vector, self.vector([index]), axis=0)

    def times(self, *items: Item) -> Item:
        number = math.prod(item for item in items if isinstance(item, int))
        values = [item for item in items if isinstance(item, Value)]
        if not values:
            return number
        return reduce(lambda a, b: self.add("Mul", a, b), values + [self.vector([number])] * (number != 1))

    def plus(self, *items: Item) -> Item:
        number = sum(item for item in items if isinstance(item, int))
        values = [item for item in items if isinstance(item, Value)]
        if not values:
            return number
        return reduce(lambda a, b: self.add("Add", a, b), values + [self.vector([number])] * (number != 0))

    def divided(self, a: Item, b: Item) -> Item:
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        return a if b == 1 else self.add("Div", self.vector([a]), self.vector([b]))

    def real_size(self, value: Value, axis: int) -> Item:
        if value not in self._shapes:
            self._shapes[value] = self.add("Shape", value)
        return self.item(self._shapes[value], axis)

    def set_item(self, position: int, length: int, index: int, item: Item) -> None:
        """Replace one item of an input that is a vector of sizes."""
        vector = self.current.inputs[position]
        assert vector
        self.set_input(position, self.vector([item if i == index else self.item(vector, i) for i in range(length)]))

    def set_argument(self, name: str, position: int, numbers: int | list[int]) -> None:
        """Set an argument that is an attribute in old opsets and an input in new ones."""
        node = self.current
        schema = find_schema(node.domain, node.op, node.opset)
        if schema is None or name in schema.attributes:
            node.attributes = node.attributes | {name: tuple(numbers) if isinstance(numbers, list) else numbers}
        else:
            peer = node.input(position) or (node.input(1) if node.op == "Slice" else None)
            is_narrow = peer is not None and peer.dtype == TensorProto.INT32
            self.set_input(position, constant(numbers, np.int32 if is_narrow else np.int64))
