"""Builds the nodes that open the batch around one node of the file.

They are operators whose inputs and attributes have not changed since opset 8, so they suit the file's opset.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.inference import infer
from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.analysis.sizes import product
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.editing import remove_if_unused, set_inputs
from onnx_mps.ir.facts import Shape
from onnx_mps.ir.schemas import find_schema
from onnx_mps.sizes.batch.layout import STACKED, Layout, Operand

if TYPE_CHECKING:
    from onnx_mps.sizes.batch.plan import Plan

# A size: a number, or a vector of one int64 that is computed when the model runs.
Item = int | Value
HAS_RANGE = 11  # the first opset that has Range, which a few edits need
_FUSIBLE = ELEMENTWISE | {"MatMul", "Softmax", "Transpose"}


class Builder:
    """nodes: those that run in the place of `node`, in order, and that node among them once it is `placed`."""

    def __init__(self, plan: Plan, node: Node, given: Sequence[Value]) -> None:
        self.plan, self.node, self._given = plan, node, list(given)
        self.nodes: list[Node] = []
        self.placed = False
        self._shapes: dict[Value, Value] = {}

    def operand(self, position: int) -> Operand:
        value = self.node.inputs[position]
        assert value
        return self.plan.operand(value)

    def add(self, op: str, *inputs: Value | None, **attributes: Any) -> Value:
        served = self.node
        node = Node(op, inputs, [Value("")], attributes, "", self.plan.opset, served.origins[:1], served.scope)
        node.stack = served.stack
        infer(node)
        self.nodes.append(node)
        return node.output

    # Sizes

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

    def divided(self, a: Item, b: Item) -> Item:
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        return a if b == 1 else self.add("Div", self.vector([a]), self.vector([b]))

    def real_size(self, value: Value, axis: int) -> Item:
        if value not in self._shapes:
            self._shapes[value] = self.add("Shape", value)
        return self.item(self._shapes[value], axis)

    def size(self, operand: Operand, axis: int) -> Item:
        """As the file has it, for its own number of samples."""
        value, shape, layout = operand
        if isinstance(known := shape[axis], int):
            return known
        size = self.real_size(value, axis + (layout == STACKED))
        return self.times(self.divided(size, self.count), self.plan.size) if layout and layout.axis == axis else size

    def sizes(self, operand: Operand) -> list[Item]:
        return [self.size(operand, axis) for axis in range(len(operand.shape))]

    def opened(self, size: Item) -> Item:
        """The size of an axis that holds the batch, from the one that it has in the file."""
        return self.times(self.count, self.divided(size, self.plan.size))

    @cached_property
    def count(self) -> Item:
        """The number of samples, read from the node's own inputs, or from what its block made those of."""
        operand = self._counted_operand()
        axis = operand.layout and operand.layout.axis
        extent = self.plan.size if axis is None else operand.shape[axis]
        assert isinstance(extent, int)
        return self.divided(self.real_size(operand.value, axis or 0), extent // self.plan.size)

    def sample_numbers(self, rank: int, axis: int) -> Value:
        """0, 1, 2 ... along `axis`."""
        count = self.reshape(self.vector([self.count]), [])
        numbers = self.add("Range", constant(0, np.int64), count, constant(1, np.int64))
        return self.reshape(numbers, [-1 if each == axis else 1 for each in range(rank)])

    def _counted_operand(self) -> Operand:
        """Not a value within a pattern, such as attention's scores: one more reader would keep it from being fused."""
        values, stack, in_pattern = self._given, self.node.stack, self.node.kind in _FUSIBLE
        while batched := [self.plan.operand(value) for value in values if value in self.plan.layouts]:
            operand = max(batched, key=_shows_the_count)
            source = operand.value.producer
            in_pattern = in_pattern and bool(source and source.kind in _FUSIBLE and source.stack[: len(stack)] == stack)
            if source is None or (_shows_the_count(operand) and not in_pattern):
                return operand
            values = source.present_inputs
        return self.plan.operand(next(iter(self.plan.inputs)))

    # Layouts

    def reshape(self, x: Value, sizes: Sequence[Item]) -> Value:
        return self.add("Reshape", x, self.vector(sizes))

    def expand(self, x: Value, rank: int, sizes: dict[int, Item]) -> Value:
        return self.add("Expand", x, self.vector([sizes.get(axis, 1) for axis in range(rank)]))

    def arranged(self, operand: Operand, layout: Layout, shape: Shape, in_turn: bool = False) -> Value:
        """The operand in another layout. One without a batch is repeated for each sample.

        shape: the operand's own, or that with leading ones added and the batch's axis broadcast.
        in_turn: repeat the parts for all of the file's samples in turn, and not only the first.
        """
        padding = len(shape) - len(operand.shape)
        own: Shape = (*(1,) * padding, *operand.shape)
        sizes: list[Item] = [*[1] * padding, *self.sizes(operand)]
        x, axis = operand.value, layout.axis
        if axis is None:
            x = self._moved(operand, 1, 1) if operand.layout else self.expand(x, len(own) + 1, {0: self.count})
            return self._noted(self.reshape(x, [self.count, *sizes]) if operand.layout else x, shape, layout)

        is_broadcast = own[axis] != shape[axis]
        inside = Layout(axis) if is_broadcast else layout
        before = self._before(sizes, own, inside)
        if operand.layout is None and own[axis] == self.plan.size:
            return self._noted(self._repeated(x, len(own), axis, in_turn), shape, layout)
        if operand.layout is None:
            x = self._repeated(self.reshape(x, [before, self.plan.size, -1]), 3, 1, in_turn)
        else:
            x = self._moved(operand, before, product([*own[:axis], inside.outer]))
        if is_broadcast:
            extent, outer = shape[axis], layout.outer
            assert isinstance(extent, int) and isinstance(outer, int)
            x = self.expand(self.reshape(x, [before, 1, self.count, 1, -1]), 5, {1: outer, 3: extent // outer})
            sizes[axis] = extent
        sizes[axis] = self.opened(sizes[axis])
        return self._noted(self.reshape(x, sizes), shape, layout)

    def _repeated(self, x: Value, rank: int, axis: int, in_turn: bool) -> Value:
        """`axis` holds the file's samples, and nothing else."""
        if in_turn:
            turns = self.add("Mod", self.sample_numbers(1, 0), self.vector([self.plan.size]))
            return self.add("Gather", x, turns, axis=axis - rank)
        source = x.producer.present_inputs[0] if x.producer and x.producer.kind == "Expand" else None
        if source and source.data and x.shape and axis == rank - len(x.shape) and source.shape == (1, *x.shape[1:]):
            # A class token. It has a row for each sample after loading a state in which those have trained apart.
            return self.expand(source, rank, {axis: self.count})
        first = x if self.plan.size == 1 else self.add("Gather", x, self.vector([0]), axis=axis - rank)
        return self.expand(first, rank, {axis: self.count})

    def _before(self, sizes: list[Item], shape: Shape, layout: Layout) -> Item:
        """How many things come before the samples in row-major order."""
        if layout.axis is None:
            return 1
        outer = layout.outer if isinstance(layout.outer, int) else sizes[layout.axis]
        return self.times(*sizes[: layout.axis], outer)

    def _moved(self, operand: Operand, before: Item, known: Any) -> Value:
        """In some shape, with so many things before the samples. `known` is that number as inference has it."""
        x, shape, layout = operand
        assert layout
        now = product([*shape[: layout.axis or 0], layout.outer])
        if now != known and now != 1:
            x = self.reshape(x, [self._before(self.sizes(operand), shape, layout), self.count, -1])
            x = self.add("Transpose", x, perm=(1, 0, 2))
        if now != known and known != 1:
            x = self.add("Transpose", self.reshape(x, [self.count, before, -1]), perm=(1, 0, 2))
        return x

    def _noted(self, value: Value, shape: Shape, layout: Layout) -> Value:
        self.plan.note(value, shape, layout)
        return value

    # The node itself

    def set_input(self, position: int, value: Value) -> None:
        inputs = self.node.inputs + [None] * (position + 1 - len(self.node.inputs))
        inputs[position] = value
        set_inputs(self.node, inputs)

    def set_item(self, position: int, length: int, index: int, item: Item) -> None:
        """Of an input that is a vector of sizes."""
        vector = self.operand(position).value
        self.set_input(position, self.vector([item if i == index else self.item(vector, i) for i in range(length)]))

    def set_argument(self, name: str, position: int, numbers: int | list[int]) -> None:
        """What is an attribute in old opsets and an input in new ones."""
        node = self.node
        schema = find_schema(node.domain, node.op, node.opset)
        if schema is None or name in schema.attributes:
            node.attributes = node.attributes | {name: tuple(numbers) if isinstance(numbers, list) else numbers}
        else:
            peer = node.input(position) or (node.input(1) if node.op == "Slice" else None)
            is_narrow = peer is not None and peer.dtype == TensorProto.INT32
            self.set_input(position, constant(numbers, np.int32 if is_narrow else np.int64))

    def replace(self, result: Value) -> None:
        """Drop the node: the last node that was added, which gives `result`, gives its output."""
        output, self.node.outputs = self.node.output, [Value("")]
        _give(result, output)
        assert output.producer
        output.producer.origins = self.node.origins
        remove_if_unused(self.node)

    def change_results(self, change: Callable[[Value, Value], Value]) -> None:
        """Pass each output through new nodes. `change` takes what the node now gives, and what its readers get."""
        outputs = self.node.outputs
        self.node.outputs = [Value("") if output.users else output for output in outputs]
        for value in self.node.outputs:
            value.producer = self.node
        infer(self.node)
        self.nodes.append(self.node)
        self.placed = True
        for value, output in zip(self.node.outputs, outputs):
            if value is not output:
                _give(change(value, output), output)


def _give(result: Value, output: Value) -> None:
    node = result.producer
    assert node and not result.users
    node.outputs, output.producer = [output], node


def _shows_the_count(operand: Operand) -> bool:
    """Whether each sample is known to take up the same number of places on the batch's axis."""
    axis = operand.layout and operand.layout.axis
    return axis is None or any(isinstance(size, int) and size > 0 for size in operand.shape[axis : axis + 1])
