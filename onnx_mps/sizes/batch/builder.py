"""Builds the nodes that open the batch around one node of the file.

They are operators whose inputs and attributes have not changed since opset 8, so they suit the file's opset.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.editing import remove_if_unused
from onnx_mps.ir.facts import Shape
from onnx_mps.ir.sizes import Size, product, quotient
from onnx_mps.sizes.batch.layout import STACKED, BatchLayout, LaidOutValue
from onnx_mps.sizes.builder import Item, SizeBuilder

if TYPE_CHECKING:
    from onnx_mps.sizes.batch.plan import BatchPlan

HAS_RANGE = 11  # the first opset that has Range, which a few edits need
_FUSIBLE = ELEMENTWISE | {"MatMul", "Softmax", "Transpose"}


class BatchBuilder(SizeBuilder):
    """An editor that moves and repeats the samples around one node."""

    def __init__(self, nodes: list[Node], node: Node, plan: BatchPlan) -> None:
        super().__init__(nodes, node, plan.opset)
        self.plan, self._given = plan, node.present_inputs

    def operand(self, position: int) -> LaidOutValue:
        value = self.current.inputs[position]
        assert value
        return self.plan.operand(value)

    # Sizes

    def size(self, operand: LaidOutValue, axis: int) -> Item:
        """An axis's size for the file's own number of samples. It is read at run time, as a layer may be replaced."""
        value, shape, layout = operand
        holds_batch = layout is not None and layout.axis == axis
        if isinstance(known := shape[axis], int) and (value.is_constant or (holds_batch and self._is_plain(operand))):
            return known
        size = self.real_size(value, axis + (layout == STACKED))
        return self.times(self.divided(size, self.count), self.plan.size) if holds_batch else size

    def sizes(self, operand: LaidOutValue) -> list[Item]:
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
        """The samples' numbers 0, 1, 2 ... along `axis` of a tensor of this rank."""
        count = self.reshape(self.vector([self.count]), [])
        numbers = self.add("Range", constant(0, np.int64), count, constant(1, np.int64))
        return self.reshape(numbers, [-1 if each == axis else 1 for each in range(rank)])

    def _counted_operand(self) -> LaidOutValue:
        """The value from which the number of samples is read.

        Not a value within a pattern, such as attention's scores: one more reader would keep it from being fused.
        """
        values, stack, in_pattern = self._given, self.current.stack, self.current.kind in _FUSIBLE
        fallback = None
        while batched := [self.plan.operand(value) for value in values if value in self.plan.layouts]:
            operand = max(batched, key=lambda each: (self._is_plain(each), _shows_the_count(each)))
            source = operand.value.producer
            is_inside = source is not None and source.stack[: len(stack)] == stack
            in_pattern = in_pattern and is_inside and source is not None and source.kind in _FUSIBLE
            if source is None or (_shows_the_count(operand) and not in_pattern):
                if source is None or self._is_plain(operand):
                    return operand
                # The samples share their axis with a width, which a new layer may change. Look a little further.
                fallback = fallback or operand
            if fallback and not is_inside:
                break
            values = source.present_inputs
        return fallback or self.plan.operand(next(iter(self.plan.inputs)))

    def _is_plain(self, operand: LaidOutValue) -> bool:
        """Whether the samples have an axis to themselves. A vector may be a head of width 1, flattened."""
        return _extent(operand) is None or (_extent(operand) == self.plan.size and len(operand.shape) > 1)

    # Layouts

    def reshape(self, x: Value, sizes: Sequence[Item]) -> Value:
        return self.add("Reshape", x, self.vector(sizes))

    def expand(self, x: Value, rank: int, sizes: dict[int, Item]) -> Value:
        return self.add("Expand", x, self.vector([sizes.get(axis, 1) for axis in range(rank)]))

    def arranged(self, operand: LaidOutValue, layout: BatchLayout, shape: Shape, in_turn: bool = False) -> Value:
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
        inside = BatchLayout(axis) if is_broadcast else layout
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
        sizes[axis] = -1
        return self._noted(self.reshape(x, sizes), shape, layout)

    def _repeated(self, x: Value, rank: int, axis: int, in_turn: bool) -> Value:
        """Repeat a value for each sample along `axis`, which holds the file's samples and nothing else."""
        if in_turn:
            turns = self.add("Mod", self.sample_numbers(1, 0), self.vector([self.plan.size]))
            return self.add("Gather", x, turns, axis=axis - rank)
        source = x.producer.present_inputs[0] if x.producer and x.producer.kind == "Expand" else None
        if source and source.data and x.shape and axis == rank - len(x.shape) and source.shape == (1, *x.shape[1:]):
            # A class token. It has a row for each sample after loading a state in which those have trained apart.
            return self.expand(source, rank, {axis: self.count})
        first = x if self.plan.size == 1 else self.add("Gather", x, self.vector([0]), axis=axis - rank)
        return self.expand(first, rank, {axis: self.count})

    def _before(self, sizes: list[Item], shape: Shape, layout: BatchLayout) -> Item:
        """How many things come before the samples in row-major order."""
        if layout.axis is None:
            return 1
        if isinstance(layout.outer, int):
            return self.times(*sizes[: layout.axis], layout.outer)
        inner = quotient(shape[layout.axis], layout.outer)
        assert isinstance(inner, int)
        return self.times(*sizes[: layout.axis], self.divided(sizes[layout.axis], inner))

    def _moved(self, operand: LaidOutValue, before: Item, known: Any) -> Value:
        """Reorder an operand's elements so that `before` things precede the samples.

        In some shape, with so many things before the samples. `known` is that number as inference has it.
        """
        x, shape, layout = operand
        assert layout
        now = product([*shape[: layout.axis or 0], layout.outer])
        if now != known and now != 1:
            x = self.reshape(x, [self._before(self.sizes(operand), shape, layout), self.count, -1])
            x = self.add("Transpose", x, perm=(1, 0, 2))
        if now != known and known != 1:
            x = self.add("Transpose", self.reshape(x, [self.count, before, -1]), perm=(1, 0, 2))
        return x

    def _noted(self, value: Value, shape: Shape, layout: BatchLayout) -> Value:
        self.plan.note(value, shape, layout)
        return value

    def change_results(self, change: Callable[[Value, Value], Value]) -> None:
        """Pass each output through new nodes. `change` takes what the node now gives, and what its readers get."""
        node = self.current
        results = self.add_copy(node, node.inputs)
        # The readers keep their values, whose layouts the plan holds.
        outputs, node.outputs = node.outputs, [Value("")]
        for result, output in zip(results, outputs):
            changed = change(result, output) if output.users else result
            assert changed.producer and not changed.users
            changed.producer.outputs[changed.producer.outputs.index(changed)] = output
            output.producer = changed.producer
        remove_if_unused(node)


def _extent(operand: LaidOutValue) -> Size | None:
    """The size of the axis that holds the batch, or None if the samples are stacked."""
    axis = operand.layout and operand.layout.axis
    return None if axis is None else operand.shape[axis] if axis < len(operand.shape) else 0


def _shows_the_count(operand: LaidOutValue) -> bool:
    """Whether each sample is known to take up the same number of places on the batch's axis."""
    extent = _extent(operand)
    return extent is None or (isinstance(extent, int) and extent > 0)
