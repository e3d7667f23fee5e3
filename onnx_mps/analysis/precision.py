"""Finds the arithmetic that keeps the file's float32 under `.half()`, `.bfloat16()` and autocast.

bfloat16 counts only to 256, so positions, timesteps and the angles made of them must not be rounded to it. And
float16 cannot hold every constant: 1e5 overflows, and an epsilon of 1e-10 becomes 0. Such nodes are *wide*: they take
float32 operands, and their result is narrowed where other nodes read it.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.kinds import ELEMENTWISE, FLOATS, GROWING, MOVING, QUANTIZED, REDUCTIONS
from onnx_mps.ir import Graph, Node, Value
from onnx_mps.ir.operators import CUSTOM

_LARGEST_HALF, _SMALLEST_HALF = float(np.finfo(np.float16).max), float(np.finfo(np.float16).tiny)
# How far float32 lasts after a fragile constant. Enough for `x / sqrt(variance + epsilon)` and its kin.
_FRAGILE_STEPS = 4
# How far from such a constant the logarithm or division that needs it is looked for.
_EXTREME_STEPS = 8
# To these a huge constant means "no limit" or "masked out", which the largest half-precision number means too.
_SATURATING = frozenset({"Where", "Clip", "Min", "Max", "Pad", "Attention", "onnx_mps.FusedAttention"})
# A tiny entry of a table matters to these only beside larger ones.
_SCALING = frozenset({"Mul", "onnx_mps.AddProduct"})


class Precision:
    """Decides which nodes keep float32 when the module is in half precision.

    wide: the nodes that keep float32.
    masks: values that may hold a mask's finite "minus infinity", which must stay finite when it is narrowed.
    learned: the values that depend on a weight.
    """

    def __init__(self, graph: Graph, layers: Container[Node]) -> None:
        self.wide: set[Node] = set()
        self.masks: set[Value] = set()
        self._exact: set[Value] = set()
        self.learned: set[Value] = set()
        self._steps_left: dict[Value, int] = {}
        self._extreme: dict[Value, int] = {}
        self._searched: set[Node] = set()
        self._layers = layers
        nodes = list(graph.walk())
        for node in nodes:
            self._follow(node)
        self._widen_until_tamed(nodes)
        for node in nodes:
            if node.kind in ("Sin", "Cos") or _has_step(node, ("Sin", "Cos")) or self._counts_with_floats(node):
                self._widen_sources(node)
        for node in reversed(nodes):
            only_passes_on = node.kind in MOVING or node.kind in GROWING - {"Range"} or _is_cast_to_float(node)
            if only_passes_on and not any(user in self.wide for value in node.outputs for user in value.users):
                self.wide.discard(node)

    def _can_be_wide(self, node: Node) -> bool:
        operator, values = node.operator, node.present_inputs + node.outputs
        if operator is None or node in self._layers or node.kind in QUANTIZED or node.domain.startswith(CUSTOM):
            return False
        if node.kind == "onnx_mps.LevelMask":  # it suits a mask to the type in which attention will compute
            return False
        return any(value.dtype == TensorProto.FLOAT for value in values) and not any(v.facts.containers for v in values)

    def _follow(self, node: Node) -> None:
        inputs = node.present_inputs
        if node.subgraphs or any(value in self.learned or (value.data and not value.is_constant) for value in inputs):
            self.learned.update(node.outputs)
        if not self._can_be_wide(node):
            return
        is_exact = all(map(self._is_exact, inputs)) and not (node.operator and node.operator.random)
        constants = [array for value in inputs if (array := _floats_of(value)) is not None]
        is_huge = any(_largest(array) > _LARGEST_HALF for array in constants)
        if (is_huge and node.kind != "Div") or not self.masks.isdisjoint(inputs):
            self.masks.update(node.outputs if is_exact or node.kind in ELEMENTWISE else ())
        steps = 0
        if (is_huge and node.kind not in _SATURATING) or any(_vanishes(array, node) for array in constants):
            steps = _FRAGILE_STEPS
            if node.output not in self.masks or node.kind == "Mul":
                self._extreme.update(dict.fromkeys(node.outputs, _EXTREME_STEPS))
        elif node.kind in ELEMENTWISE or node.kind in MOVING:
            near = [value for value in inputs if value.producer and value.producer.stack == node.stack]
            steps = max((self._steps_left.get(value, 0) for value in near), default=0)
        if is_exact:
            self._exact.update(node.outputs)
        if is_exact or steps:
            self.wide.add(node)
        if steps and node.output not in self.masks:
            self._steps_left.update(dict.fromkeys(node.outputs, steps - (node.kind not in MOVING)))

    def _widen_until_tamed(self, nodes: list[Node]) -> None:
        """Widen the way from a value that float16 cannot hold to the logarithm or division that brings it into range.

        The way may lead out of a block, whose result then stays float32.
        """
        ways: list[Node] = []
        for node in nodes:
            steps = max((self._extreme.get(value, 0) for value in node.present_inputs), default=0)
            is_summing = node.kind in REDUCTIONS or node.kind == "MatMul" or node.axis_rule == "pool"
            passes_on = is_summing or node.kind in ELEMENTWISE or node.kind in MOVING
            if steps and passes_on and self._can_be_wide(node):
                ways.append(node)
                reader = node.output.only_user
                if not self._tames(node) or (reader and reader.kind == "Log"):  # the odds of a logit are extreme too
                    for value in node.outputs:
                        self._extreme[value] = max(self._extreme.get(value, 0), steps - (node.kind not in MOVING))
        needed: set[Node] = set()
        for node in reversed(ways):
            if (
                node.kind == "Reciprocal"
                or self._tames(node)
                or any(user in needed for value in node.outputs for user in value.users)
            ):
                needed.add(node)
        self.wide |= needed

    def _tames(self, node: Node) -> bool:
        if node.kind == "Pow":
            exponent = node.present_inputs[1].constant
            return exponent is not None and bool((exponent < 0.5).all())
        if node.kind == "Mul":  # `1 / x` is exported as a reciprocal and a product
            return any(value.producer and value.producer.kind == "Reciprocal" for value in node.present_inputs)
        return node.kind == "Log" or (node.kind == "Div" and bool(self._extreme.get(node.present_inputs[1])))

    def _is_exact(self, value: Value) -> bool:
        is_integer = value.dtype is not None and value.dtype not in FLOATS
        return value.is_constant or value in self._exact or is_integer

    def _counts_with_floats(self, node: Node) -> bool:
        """Whether it makes an integer of a float input, such as a timestep that indexes a table."""
        is_to_integer = node.kind == "Cast" and node.output.dtype in (TensorProto.INT64, TensorProto.INT32)
        return is_to_integer and node.output not in self.learned

    def _widen_sources(self, reader: Node) -> None:
        """Widen everything on the way to `reader`, back to the last learned layer."""
        pending = [reader]
        while pending:
            node = pending.pop()
            if node in self._searched or not self._can_be_wide(node):
                continue
            is_arithmetic = node.kind in ELEMENTWISE or node.kind in MOVING or node is reader
            if node.output in self.learned and not (is_arithmetic and node.stack == reader.stack):
                continue
            self.wide.add(node)
            self._searched.add(node)
            pending += [value.producer for value in node.present_inputs if value.producer and value.dtype in FLOATS]


def _has_step(node: Node, kinds: tuple[str, ...]) -> bool:
    """Whether one of the file's nodes that this one stands for is of those kinds."""
    return node.kind in ELEMENTWISE and any(origin.op in kinds for origin in node.origins)


def _is_cast_to_float(node: Node) -> bool:
    return node.kind == "Cast" and node.output.dtype == TensorProto.FLOAT


def _floats_of(value: Value) -> np.ndarray | None:
    """The finite magnitudes other than zero in a float32 constant."""
    array = value.constant if value.dtype == TensorProto.FLOAT else None
    return None if array is None else np.abs(array[np.isfinite(array) & (array != 0)])


def _largest(magnitudes: np.ndarray) -> float:
    return float(magnitudes.max(initial=0))


def _vanishes(magnitudes: np.ndarray, reader: Node) -> bool:
    """Whether float16 loses numbers of this constant that its reader depends on."""
    if not magnitudes.size:
        return False
    each_counts = reader.kind in ELEMENTWISE and reader.kind not in _SCALING
    return bool((magnitudes.min() if each_counts else magnitudes.max()) < _SMALLEST_HALF)
