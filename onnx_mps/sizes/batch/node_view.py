"""One node, as the rule for its operator sees it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

from onnx_mps.ir import Node, Value
from onnx_mps.ir.facts import Shape
from onnx_mps.ir.graph import COMPUTED
from onnx_mps.ir.sizes import Size, product, quotient
from onnx_mps.sizes.batch.builder import HAS_RANGE, BatchBuilder
from onnx_mps.sizes.batch.copies import continued, counts_samples, same_for_all_samples
from onnx_mps.sizes.batch.layout import LEADING, MIXES, STACKED, UNKNOWN_SIZES, BatchLayout, LaidOutValue, LostError
from onnx_mps.sizes.batch.plan import BatchPlan, Edit


class NodeView:
    """One node as a rule for following the batch sees it.

    A rule reads the layouts of the node's inputs, asks for edits, and gives the layouts of its outputs.

    With one sample in the file, any node can be made to work sample by sample, by moving the batch to an axis that the
    node leaves alone. With several, a node that works along their axis mixes them, and the batch is lost.
    """

    def __init__(self, plan: BatchPlan, node: Node) -> None:
        self.plan, self.node = plan, node
        self.layouts = {i: plan.layouts[value] for i, value in enumerate(node.inputs) if value in plan.layouts}

    def shape(self, position: int) -> Shape:
        return self._shape_of(self.node.input(position))

    @property
    def result_shape(self) -> Shape:
        return self._shape_of(self.node.output)

    def _shape_of(self, value: Value | None) -> Shape:
        if value is None or (shape := self.plan.shape(value)) is None:
            raise LostError(UNKNOWN_SIZES)
        return shape

    def argument(self, name: str, position: int, default: Any = None) -> Any:
        """A setting of the node. The batch is lost unless that is the same in every call."""
        found = self.plan.example.node(self.node).argument(name, position, default)
        if found is COMPUTED or not self.plan.dependence.of_contents(self.node.input(position)) <= self.plan.fixed:
            raise LostError(f"learns its {name} only when it runs")
        return found

    def axes(self, numbers: Iterable[int], rank: int | None = None) -> list[int]:
        """Axis numbers counted from the front, by default of the first input."""
        rank, numbers = len(self.shape(0)) if rank is None else rank, list(numbers)
        if not all(-rank <= number < rank for number in numbers):
            raise LostError("names an axis that does not exist")
        return [number % rank for number in numbers]

    def is_plain(self, position: int) -> bool:
        """Whether the input has an axis that holds the samples and nothing else."""
        axis = self.layouts[position].axis
        return axis is not None and self.shape(position)[axis] == self.plan.size

    def only(self, *positions: int) -> None:
        """Give up the batch unless these are the only inputs that differ between samples."""
        if not set(self.layouts) <= set(positions):
            raise LostError("takes a setting or a weight that depends on the sample")

    def edit(self, edit: Edit) -> None:
        self.plan.edits[self.node].append(edit)

    def set_argument(self, name: str, position: int, numbers: int | list[int]) -> None:
        self.edit(lambda builder: builder.set_argument(name, position, numbers))

    def arrange(self, position: int, layout: BatchLayout, rank: int = 0, extent: Size | None = None) -> None:
        """Bring an input to a layout, adding leading axes up to `rank`, and broadcasting a 1 to the axis's `extent`."""
        value, current = self.node.inputs[position], self.layouts.get(position)
        if current == layout and not rank and extent is None:
            return
        own = self.shape(position)
        shape = [*[1] * (rank - len(own)), *own]
        if layout.axis is not None and extent is not None and shape[layout.axis] == 1:
            shape[layout.axis] = extent
        if current == layout and tuple(shape) == own:
            return
        check_movable(own, current)
        check_movable(tuple(shape), layout)
        if self.plan.size > 1 and (current or not self._holds_the_samples(tuple(shape), layout)):
            raise LostError(MIXES)
        self.plan.repeats |= current is None
        self.layouts[position] = layout
        if current and current.axis is not None:
            self.plan.moves.append(self.node)
        in_turn = False
        if value and self.plan.size > 1 and not same_for_all_samples(self.plan, value, layout, len(shape)):
            if counts_samples(self.plan, self.node, position, layout, len(shape)):
                return self.edit(lambda new: continued(new, position, (layout.axis or 0) - len(shape)))
            in_turn = self.plan.opset >= HAS_RANGE and same_for_all_samples(self.plan, value, layout, len(shape), True)
            if not in_turn:
                raise LostError("takes something that differs between the samples of the file")
        self.edit(lambda new: new.set_input(position, new.arranged(new.operand(position), layout, (*shape,), in_turn)))

    def _holds_the_samples(self, shape: Shape, layout: BatchLayout) -> bool:
        taken = product([layout.outer, self.plan.size])
        return layout.axis is not None and quotient(shape[layout.axis], taken) is not None

    def settle(self, position: int, axes: Collection[int]) -> BatchLayout:
        """Have the batch of an input on one of these axes."""
        layout = self.layouts.get(position)
        if layout is None or layout.axis not in axes:
            if not axes:
                raise LostError(MIXES)
            layout = BatchLayout(min(axes, key=lambda axis: (self.shape(position)[axis] != self.plan.size, axis)))
            self.arrange(position, layout)
        return layout

    def unstacked(self, keep: bool, layout: BatchLayout = LEADING) -> BatchLayout:
        """Bring the stacked results that the node now gives to `layout`, unless they are to be kept stacked."""
        shapes = [self._shape_of(value) for value in self.node.outputs if value.users]
        if keep or not all(shapes):
            return STACKED

        def change(builder: BatchBuilder) -> None:
            def merged(stacked: Value, output: Value) -> Value:
                shape = self._shape_of(output)
                return builder.arranged(LaidOutValue(stacked, shape, STACKED), layout, shape)

            builder.change_results(merged)

        self.edit(change)
        return layout


def check_movable(shape: Shape, layout: BatchLayout | None) -> None:
    """Raise unless a batch can be moved: what lies before it on its axis must be a number, or a known part of it."""
    if 0 in shape:
        raise LostError("has an empty operand")
    if layout is None or layout.axis is None:
        return
    inner = quotient(shape[layout.axis], layout.outer) if layout.axis < len(shape) else None
    if inner is None or not (isinstance(layout.outer, int) or isinstance(inner, int)):
        raise LostError(UNKNOWN_SIZES)
