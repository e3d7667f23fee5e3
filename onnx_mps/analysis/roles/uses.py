"""How a graph uses a stored tensor."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from onnx_mps.analysis.kinds import ELEMENTWISE, FLOATS, QUANTIZED
from onnx_mps.ir import Node, Value
from onnx_mps.ir.operators import READ_ON_HOST
from onnx_mps.ir.search import reachable

# Narrower than `kinds.MOVING`: that Gather or Where reads a tensor says something about the tensor.
REARRANGING = {
    "Cast", "Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze", "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
ARITHMETIC = {"Add", "Mul", "Sub", "Div", "Sum"}
PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}

_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
_REPARAMETRISING = ELEMENTWISE | {"Softmax", "LogSoftmax", "LpNormalization", "ReduceL2", "ReduceSum", "Trilu"}
_INTEGER_SOURCES = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_DEEPEST = 8


class Read(NamedTuple):
    """One use of a stored tensor, as input number `position` of `node`. Unless `direct`, it was rearranged first."""

    node: Node
    position: int
    direct: bool

    @property
    def others(self) -> list[Value]:
        return [value for index, value in enumerate(self.node.inputs) if value and index != self.position]

    @property
    def is_weight(self) -> bool:
        operator, parameter = self.node.operator, self.node.formal(self.position)
        return bool(operator and parameter and parameter.name in operator.weights)

    @property
    def is_quantized(self) -> bool:
        """Whether the tensor is codes, a scale or a zero point. Dynamic quantisation applies its scales by Mul."""
        if self.node.kind == "Mul":
            operands = [producer_behind(value, "Cast") for value in self.node.present_inputs]
            return any(node and node.op in _INTEGER_SOURCES for node in operands)
        return self.node.kind in QUANTIZED and not self.is_weight

    @property
    def has_gradient(self) -> bool:
        parameter = self.node.formal(self.position)
        is_ratio = self.node.kind == "Dropout" and self.position > 0
        return not (self.node.kind in _COMPARING or is_ratio or (parameter and parameter.form in READ_ON_HOST))

    @property
    def is_setting(self) -> bool:
        """Whether the tensor steers the node, as a size, an exponent or a bound does. Those are seldom learned."""
        return not self.has_gradient or (self.node.kind in ("Pow", "Clip") and self.position > 0)


def reads_of(value: Value, depth: int = 0) -> Iterator[Read]:
    """The uses of a value, past the operators that only rearrange it."""
    for node in value.readers:
        for position in (index for index, read in enumerate(node.inputs) if read is value):
            passes_on = node.kind in REARRANGING and (position == 0 or node.op == "Concat")
            if not passes_on or value.dtype not in FLOATS or not any(output.users for output in node.outputs):
                yield Read(node, position, depth == 0)
            elif depth < _DEEPEST:
                for output in node.outputs:
                    yield from reads_of(output, depth + 1)


def final_reads(value: Value) -> Iterator[Read]:
    """The uses at which a value meets an activation, past functions of stored tensors such as `exp(w)`."""
    pending, seen = [value], set()
    while pending:
        for read in reads_of(pending.pop()):
            if read.is_setting or read.node in seen:
                continue
            seen.add(read.node)
            if read.node.kind in _REPARAMETRISING and all(map(is_stored, read.others)):
                pending.append(read.node.output)
            else:
                yield read


def is_stored(value: Value, depth: int = 4) -> bool:
    """Whether the value follows from stored tensors alone, within a few steps."""
    if value.producer is None or not depth:
        return value.data is not None
    inputs = value.producer.present_inputs
    return bool(inputs) and not value.producer.subgraphs and all(is_stored(each, depth - 1) for each in inputs)


def producer_behind(value: Value, skipped: str) -> Node | None:
    node = value.producer
    return node.present_inputs[0].producer if node and node.op == skipped else node


def input_behind(value: Value, through: set[str], steps: int) -> Value | None:
    """The graph's input that reaches the value within so many operators of the given kinds."""
    node = value.producer
    if node is None:
        return value if value.data is None else None
    return input_behind(node.present_inputs[0], through, steps - 1) if steps and node.op in through else None


def precedes_layers(value: Value) -> bool:
    """Whether no learned tensor goes into the value, as in a model's own feature extraction."""
    return not any(source.is_learned for source in reachable(value, lambda each: each.operands))


def enters_sine(reads: list[Read]) -> bool:
    """Whether the tensor scales something on its way into Sin or Cos."""
    nodes = {read.node for read in reads if read.node.op in ("Mul", "Div", "MatMul", "Einsum")}
    for _ in range(4):
        nodes = {reader for node in nodes for reader in node.output.readers}
        if any(node.op in ("Sin", "Cos") for node in nodes):
            return True
        nodes = {node for node in nodes if node.op in REARRANGING or node.op == "Mul"}
    return False
