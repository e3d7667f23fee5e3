"""Recognises the numbers in a graph's arithmetic that an exporter may have computed from its example's sizes.

`x / x.size(1)` is exported as a division by 10 if the example had 10 rows, and nothing else remains of the size.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from onnx_mps.analysis.kinds import ELEMENTWISE, VIEWS
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.facts import Declared, Shape
from onnx_mps.sizes.dependence import NO_AXES, Axes, Dependence, union
from onnx_mps.sizes.example import ExampleSizes

_MOST_NUMBERS = 4  # as in `boxes / [width, height, width, height]`
_MOST_ELEMENTS = 4096
_LARGEST_FACTOR = 16
_CUSTOMARY_SIZES = (224, 256, 512, 1024)  # to which programs relate the size at hand
# The ranges of pixels and of 16-bit sound.
_WELL_KNOWN = (127.5, 255, 32767, 32768)
# The constants of hard-swish and GELU, each with the operators that show it to be part of one.
_IN_ACTIVATIONS = {3: ("Clip",), 6: ("Clip",), 2: ("Erf",), math.sqrt(2): ("Erf",)}
_PASSING = ELEMENTWISE | VIEWS | {"MatMul", "QuantizeLinear", "DequantizeLinear"}


class ExampleCounts:
    """The sizes and the numbers of elements in the example that would change with an input's axis."""

    def __init__(self, graph: Graph, example: ExampleSizes, dependence: Dependence) -> None:
        self._example, self._dependence = example, dependence
        self._declared = [size for value in graph.inputs for size in value.shape or () if isinstance(size, Declared)]
        # Pictures are scaled by all sorts of small numbers, none of which counts their colours.
        pictures = [size for value in graph.inputs if value.rank == 4 for size in value.shape or ()]
        measured = [axis for axis in self._declared if axis.number != 3 or axis not in pictures]
        self._formulas = [(frozenset([axis]), _formulas(axis.number)) for axis in measured]
        self._factors = [(frozenset([axis]), _factors(axis.number)) for axis in measured]
        for shape in (value.shape or () for value in graph.inputs if value.rank == 4):
            if len(sides := [side for side in shape[2:] if isinstance(side, Declared) and side.number > 3]) == 2:
                self._formulas.append((frozenset(sides), _formulas_of_two(*(side.number for side in sides))))
        self._counts: dict[int, Axes] = {}
        self._seen: set[Shape] = set()
        for value in graph.inputs:
            self.note(value)

    def note(self, value: Value) -> None:
        """Add a value's sizes, and the products of its leading axes, its trailing axes and its open axes."""
        if value.shape is None or value.shape in self._seen:
            return
        self._seen.add(value.shape)
        pairs = zip(self._example.shape(value) or (), self._dependence.of_axes(value))
        sizes = [(size, axes) for size, axes in pairs if isinstance(size, int) and size > 1]
        groups = [group for i in range(len(sizes)) for group in (sizes[i : i + 1], sizes[i:], sizes[:i])]
        for group in (*groups, [each for each in sizes if each[1]]):
            if axes := union(axes for _, axes in group):
                count = math.prod(size for size, _ in group)
                self._counts[count] = self._counts.get(count, NO_AXES) | axes

    def axes_of_size(self, size: int) -> Axes:
        """The axes that a fixed size may have been copied from. A 2 is too common to tell, unless an input has it."""
        if size > 2:
            return self._counts.get(size, NO_AXES)
        return frozenset(axis for axis in self._declared if axis.number == size == 2)

    def axes_of_number(self, node: Node, number: float, tolerance: float) -> Axes:
        """The axes that a node's number may have been computed from, as `n`, `n - 1` and `sqrt(n)` are from `n`."""
        found, is_factor, reader = NO_AXES, node.op in ("Mul", "Div"), node.output.only_user
        if node.op == "Mul" and reader is not None and reader.op == "Add" and round(number, 3) in (5, 10):
            # Residual branches are customarily scaled by 0.2 or 0.1.
            return frozenset(axis for axis in self._declared if axis.number == round(number))
        for guess in (number, number + 1, number**2, number / (number - 1)) if number != 2 else ():
            count = round(guess)
            formulas = (count, count - 1, math.sqrt(count), count / (count - 1)) if count > 4 else (count,)
            if count > 2 and any(math.isclose(number, n, rel_tol=tolerance) for n in formulas):
                found |= self._counts.get(count, NO_AXES)
        # An input's own sizes are few, so they can be tried in many more formulas without false alarms.
        for axes, numbers in self._formulas + self._factors * is_factor:
            if any(math.isclose(number, each, rel_tol=tolerance) for each in numbers):
                found |= axes
        return found

    def axes_of_a_one(self, node: Node) -> Axes:
        """The axes that a 1 may have been computed from, as `n` or as `n - 1`: a divisor, or a position to match."""
        source = node.present_inputs[0].producer if node.kind == "Equal" else None
        is_suspect = node.kind == "Div" or (source is not None and source.kind in ("ArgMax", "ArgMin"))
        number = self._example.value(node.present_inputs[1]).constant if is_suspect else None
        is_one = number is not None and number.size == 1 and number.item() == 1
        return frozenset(
            axis for axis in self._declared if is_one and axis.number <= 2 and not self._dependence.is_first(axis)
        )

    def operands(self, node: Node) -> Iterator[tuple[float, float]]:
        """The constants of an elementwise node that are not plainly the model's own, each with its precision.

        A number and its reciprocal are given as the one that is above 1.
        """
        if node.kind == "Gemm" and (alpha := abs(node.attributes.get("alpha", 1))) not in (0, 1):
            yield max(alpha, 1 / alpha), 1e-6
        if node.kind not in ELEMENTWISE:
            return
        is_on_sizes = self._dependence.is_measure(node.output) and not self._dependence.of_shape(node.output)
        for value in () if is_on_sizes else node.present_inputs:
            array = None if self._dependence.of_contents(value) else self._example.value(value).constant
            if array is None or array.size > _MOST_ELEMENTS or array.dtype.kind not in "fi":
                continue
            magnitudes = set(map(abs, array.ravel().tolist())) - {0, 1}
            tolerance = 4 * float(np.finfo(np.float16 if array.dtype == np.float16 else np.float32).eps)
            for magnitude in magnitudes if len(magnitudes) <= _MOST_NUMBERS else ():
                number = max(magnitude, 1 / magnitude)
                if number < 2**40 and not self._is_the_models_own(node, magnitude, number, tolerance):
                    yield number, tolerance

    def _is_the_models_own(self, node: Node, magnitude: float, number: float, tolerance: float) -> bool:
        def is_among(numbers: Collection[float]) -> bool:
            return any(math.isclose(number, each, rel_tol=tolerance) for each in numbers)

        is_epsilon = magnitude < 1 and node.op not in ("Mul", "Div") and is_among([10**n for n in range(3, 13)])
        if is_epsilon or is_among(_WELL_KNOWN) or (node.op == "Pow" and magnitude in (0.5, 2, 3, 4)):
            return True
        if any(is_among([each]) and is_near(node, kinds) for each, kinds in _IN_ACTIVATIONS.items()):
            return True
        if number == 2 and self._is_shifted_by_one(node):
            return True
        # Attention scales its scores by the root of a head's width, or both operands by its fourth root.
        scaled = [value for value in node.present_inputs if not value.is_constant]
        scaled += [value for each in scaled if each.producer for value in each.producer.present_inputs]
        pairs = (pair for x in scaled for pair in zip(self._example.shape(x) or (), self._dependence.of_axes(x)))
        widths = [size for size, axes in pairs if isinstance(size, int) and not axes]
        return is_among([size**power for size in widths for power in (0.5, 0.25)]) and is_near(node, ("Softmax",), 8)

    def _is_shifted_by_one(self, node: Node) -> bool:
        """Whether a node is half of `x * 2 - 1` or `(x + 1) / 2`, which change the range of pixels."""
        neighbours = (node.output.only_user, *(value.producer for value in node.present_inputs))
        shifts = [each for each in neighbours if each and each.kind in ("Add", "Sub")]
        numbers = (self._example.value(value).constant for each in shifts for value in each.present_inputs)
        return any(each is not None and each.size == 1 and abs(each.item()) == 1 for each in numbers)


def _formulas(n: int) -> list[float]:
    """What programs compute from a size `n`, as numbers of at least 1."""
    if n == 1:
        return []
    numbers = [n, n - 1, n + 1, n * n, n // 2, n / 2, (n - 1) / 2, n / 10, n / math.pi, n / math.tau, (n + 1) / n]
    numbers += [math.sqrt(each) for each in (n, n - 1, 2 * n, n / 2, math.sqrt(n))] + [math.log(n), math.log(n + 1)]
    numbers += [n - 2, n + 2, math.log2(n)] * (n > 4)
    return [max(number, 1 / number) for number in numbers]


def _factors(n: int) -> list[float]:
    """What programs compute from a size `n` only to multiply or divide by it. A 2 is too common to tell."""
    ratios = {max(n / size, size / n) for size in _CUSTOMARY_SIZES} - {2}
    return [*(n * factor for factor in range(2, _LARGEST_FACTOR + 1)), *ratios] if n > 3 else []


def _formulas_of_two(height: int, width: int) -> list[float]:
    """What programs compute from both sides of a picture, as numbers of at least 1."""
    short, long = sorted((height, width))
    return [short, long, short + long, (short + long) / 2, math.hypot(short, long), *{long / short} - {2}]


def is_near(node: Node, kinds: Collection[str], steps: int = 4) -> bool:
    """Whether the node, or one that is a few steps of arithmetic or views before or after it, is of one of `kinds`."""
    before, after = [node], [node]
    for _ in range(steps + 1):
        if any(_kind_of(each) in kinds for each in before + after):
            return True
        sources = (value.producer for each in before if each.kind in _PASSING for value in each.present_inputs)
        readers = (reader for each in after if each.kind in _PASSING for reader in each.output.readers)
        before, after = list(set(filter(None, sources))), list(set(readers))
    return False


def _kind_of(node: Node) -> str:
    """The node's kind, except that the Tanh which approximates GELU counts as an Erf."""
    scaling = node.present_inputs[0].producer if node.kind == "Tanh" else None
    factors = [value.constant for value in scaling.present_inputs] if scaling else []
    is_gelu = any(x is not None and x.size == 1 and abs(x.item() - math.sqrt(2 / math.pi)) < 1e-3 for x in factors)
    return "Erf" if is_gelu else node.kind
