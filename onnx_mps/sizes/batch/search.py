"""Finds which axes of a graph's inputs are its batch. A file does not mark them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from onnx.defs import onnx_opset_version

from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Declared
from onnx_mps.ir.search import reachable
from onnx_mps.sizes.baked import BakedAxes
from onnx_mps.sizes.batch.following import follow
from onnx_mps.sizes.batch.plan import BatchPlan
from onnx_mps.sizes.dependence import Dependence
from onnx_mps.sizes.example import ExampleSizes

_RECURRENT = ("GRU", "LSTM", "RNN")
_KEEPING_AXES = ELEMENTWISE | {"Transpose", "Softmax", "LogSoftmax", "Identity"}
_HAS_EXPAND = 8  # the first opset that has every operator that the edits use


def _declared(value: Value, axis: int) -> int | None:
    size = value.shape[axis] if value.shape and axis < len(value.shape) else None
    return size.number if isinstance(size, Declared) else None


def _is_exact(plan: BatchPlan | None) -> bool:
    """Whether the plan runs a batch in one pass, without moving the batch axis anywhere."""
    return plan is not None and not plan.obstacle and not plan.moves


def _reaches_a_result(table: Node) -> bool:
    """Whether the graph returns a node's result with its axes, perhaps scaled or normalised."""
    forms = reachable(table.output, lambda value: [each.output for each in value.readers if each.kind in _KEEPING_AXES])
    return any(isinstance(user, Graph) for value in forms for user in value.users)


class Search:
    """Tries the likely axes in turn, and follows each through the graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.example = ExampleSizes(graph)
        self.dependence = Dependence(graph, self.example)
        self.baked = BakedAxes(graph, self.example, self.dependence)
        self.inputs = [value for value in graph.inputs if value.shape and value.users]
        standard = [node.opset for node in graph.walk() if not node.domain]
        self.opset = max(min(standard, default=onnx_opset_version()), _HAS_EXPAND)

    def plans(self) -> Iterator[BatchPlan]:
        """The plan of each batch. The caller carries out one before it asks for the next.

        Most graphs have one batch or none. One that scores every image against every text has two.
        """
        plan = self.best_plan()
        if plan is None:
            return
        tables = plan.pairings if plan.size == 1 else []
        sides = ([plan.sources(value) for value in node.present_inputs[:2]] for node in tables)
        second = next((right for left, right in sides if left and right and left.isdisjoint(right)), None)
        if second is None:
            if table := next(filter(_reaches_a_result, tables), None):
                plan.obstacle, plan.relates_samples = (table, "compares every sample with every other"), True
            yield plan
            return
        for is_second in (False, True):
            inputs = {value: axis for value, axis in plan.inputs.items() if (value in second) == is_second}
            yield (Search(self.graph) if is_second else self).follow(inputs, size=1, is_one_of_two=True)

    def follow(self, inputs: dict[Value, int], size: int, is_one_of_two: bool = False) -> BatchPlan:
        """The plan in which these axes of these inputs hold the batch."""
        plan = BatchPlan(self, size, inputs, is_one_of_two)
        follow(plan, self.graph, past_obstacles=size == 1)
        for value, axis in inputs.items():
            if node := self.baked.factors.get(cast(Declared, (value.shape or ())[axis])):
                plan.obstacle = plan.obstacle or (node, "may scale by the number of samples")
        return plan

    def best_plan(self) -> BatchPlan | None:
        """The likeliest plan, which may have met an obstacle, or None if the graph has no fixed batch."""
        tensors = [value for value in self.inputs if value.rank != 1] or self.inputs
        if not tensors:
            return None
        return self._fixed(tensors) if all(_declared(value, 0) for value in tensors) else self._with_open_axis(tensors)

    def is_needed(self, plan: BatchPlan) -> bool:
        """Whether another number of samples would go wrong in the graph as it is."""
        return plan.repeats or self.is_baked(plan)

    def is_baked(self, plan: BatchPlan) -> bool:
        return any(value.shape and value.shape[axis] in self.baked.exact for value, axis in plan.inputs.items())

    def _fixed(self, tensors: list[Value]) -> BatchPlan | None:
        """The best plan for a graph whose inputs all have a fixed first axis. These axes are tried in turn.

        The first axis of the first input; else its second, as in `[time, batch, features]`; else another's first.
        """
        main = tensors[0]
        first = self._plan(main, 0)
        if _is_exact(first):
            return first
        size = _declared(main, 1)
        # A first axis of 1 is time only if a recurrent layer takes it so, as in a model that is fed step by step.
        may_be_time = first.size > 1 or (size == 1 and any(node.op in _RECURRENT for node in first.moves[:1]))
        if size and main.rank != 2 and may_be_time:
            second = self._plan(main, 1)
            if _is_exact(second) or (first.size > size == 1 and not second.moves and second.progress > first.progress):
                return second
        single = next((value for value in tensors if _declared(value, 0) == 1), None)
        if first.obstacle and first.size > 1 and single and not (third := self._plan(single, 0)).obstacle:
            return third
        return first

    def _with_open_axis(self, tensors: list[Value]) -> BatchPlan | None:
        """The plan for a fixed batch behind an open first axis, if that axis is time.

        An open first axis is the batch itself, unless it is time, and the 1 that follows it is tied or recurs.
        """
        sequences = [value for value in tensors if not _declared(value, 0)]
        if not all(value.rank != 2 and _declared(value, 1) == 1 for value in sequences):
            return None
        plan = self._plan(sequences[0], 1)
        recurs = any(node.op in _RECURRENT for node in self.graph.nodes)
        return plan if _is_exact(plan) and (self.is_needed(plan) or recurs) else None

    def _plan(self, main: Value, axis: int) -> BatchPlan:
        """The best plan in which the batch is this axis of this input."""
        size = _declared(main, axis)
        assert size
        plans: list[BatchPlan] = []
        for inputs in self._assignments(main, axis, size):
            if any(plan.inputs == inputs for plan in plans):
                continue
            plans.append(self.follow(inputs, size))
            if _is_exact(plans[-1]):
                break
        # An input is taken to have no batch only if that is what lets the others through.
        best = min(plans, key=lambda plan: (1, 0, 0) if plan.obstacle else (0, -len(plan.inputs), len(plan.moves)))
        if len(best.inputs) < len(plans[0].inputs):
            best.wider = plans[0]
        return best

    def _assignments(self, main: Value, axis: int, size: int) -> Iterator[dict[Value, int]]:
        """The ways to give the other inputs a batch axis: like the main input's, their second, or none."""
        fitting = {value: [at for at in (0, 1) if _declared(value, at) == size] for value in self.inputs}
        others = {value: axes for value, axes in fitting.items() if axes and value is not main}
        yield {main: axis} | {value: axis if axis in axes else axes[0] for value, axes in others.items()}
        yield {main: axis} | {value: axes[-1] if value.rank == 3 else axes[0] for value, axes in others.items()}
        yield {main: axis} | {value: axes[0] for value, axes in others.items() if value.rank != 1}
        yield {main: axis} | {value: axis for value, axes in others.items() if axis in axes and value.rank == main.rank}
