"""What following a batch through a graph finds out. Nothing is changed until the whole graph has been followed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Declared, Shape, Symbol
from onnx_mps.ir.search import reachable
from onnx_mps.ir.sizes import Size, SizeProduct, product
from onnx_mps.sizes.batch.layout import BatchLayout, LaidOutValue

if TYPE_CHECKING:
    from onnx_mps.sizes.batch.builder import BatchBuilder
    from onnx_mps.sizes.batch.search import Search

Edit = Callable[["BatchBuilder"], object]


class BatchPlan:
    """Where the batch lies in each value of a graph, and the edits that open it.

    size: the number of samples that the file was exported for.
    inputs: the graph's inputs that have a batch, each with its axis.
    fixed: the input axes that have their declared sizes in every call, counting one batch of `size`.
    layouts: of each value that depends on the samples.
    edits: what must be done around each node.
    results: the layouts that a graph's outputs must be brought to, by position.
    moves: the nodes for which the batch must go to another axis, which hints that an input's axis was misjudged.
    repeats: whether something without a batch must be repeated for each sample.
    numbered: the nodes whose indices count the samples; see `counts_samples`.
    obstacle: the first node that the batch cannot be followed through, and why; `progress` counts the nodes before it.
    relates_samples: whether the obstacle also rules out running the samples in turn.
    pairings: the nodes that combine every sample of one operand with every sample of the other.
    is_one_of_two: whether other inputs have a batch of their own, which another plan opens.
    wider: the plan that gave more inputs a batch, and met an obstacle.
    """

    def __init__(self, search: Search, size: int, inputs: dict[Value, int], is_one_of_two: bool) -> None:
        self.graph, self.example, self.dependence = search.graph, search.example, search.dependence
        self.size, self.inputs, self.opset = size, inputs, search.opset
        sizes = [value.shape[axis] for value, axis in inputs.items() if value.shape]
        self.fixed = frozenset(search.baked.exact).union(each for each in sizes if isinstance(each, Declared))
        self.layouts = {value: BatchLayout(axis) for value, axis in inputs.items()}
        self.edits: dict[Node, list[Edit]] = defaultdict(list)
        self.results: dict[Graph, dict[int, BatchLayout]] = defaultdict(dict)
        self.moves: list[Node] = []
        self.progress = 0
        self.repeats = False
        self.numbered: set[Node] = set()
        self.obstacle: tuple[Node, str] | None = None
        self.relates_samples = size > 1 or is_one_of_two
        self.pairings: list[Node] = []
        self.is_one_of_two = is_one_of_two
        self.wider: BatchPlan | None = None
        self._shapes: dict[Value, Shape | None] = {}

    def shape(self, value: Value) -> Shape | None:
        """The example's shape, with symbols for the sizes that a call may change."""
        if value not in self._shapes:
            shape = self.example.shape(value)
            if shape is not None and shape != value.shape:
                symbols = value.shape or [Symbol() for _ in shape]
                triples = zip(shape, symbols, self.dependence.of_axes(value))
                shape = tuple(size if axes <= self.fixed else self._pinned(symbol) for size, symbol, axes in triples)
            self._shapes[value] = shape
        return self._shapes[value]

    def _pinned(self, size: Size) -> Size:
        """A size with numbers in place of the factors that no call changes."""
        if isinstance(size, SizeProduct):
            return product([size.coefficient, *map(self._pinned, size.parts)])
        return size.number if isinstance(size, Declared) and size in self.fixed else size

    @property
    def reason(self) -> str | None:
        """The obstacle, as a clause."""
        return self.obstacle and f"{self.obstacle[0].origins[0]} {self.obstacle[1]}"

    def sources(self, value: Value) -> set[Value]:
        """The inputs whose samples a value is computed from."""
        found = reachable(value, lambda result: [each for each in result.operands if each in self.layouts])
        return self.inputs.keys() & found

    def operand(self, value: Value) -> LaidOutValue:
        return LaidOutValue(value, self.shape(value) or (), self.layouts.get(value))

    def note(self, value: Value, shape: Shape, layout: BatchLayout) -> None:
        """Record the shape and the layout of a value that an edit adds."""
        self._shapes[value], self.layouts[value] = shape, layout
