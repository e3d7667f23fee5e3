"""The roles that format 1 gave to stored tensors. They decided which keys it stored, so never change these rules."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_mps.compat.format1.names import dotted_path, is_generated
from onnx_mps.ir import Data, Graph, Node, Role, Value
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.dtypes import SUB_BYTE_BITS
from onnx_mps.ir.operators import Form

REARRANGING = {
    "Cast", "Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze", "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
ARITHMETIC = {"Add", "Mul", "Sub", "Div", "Sum"}
PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_COMPARING = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Shape", "Size"}
_INTEGER_SOURCES = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_DEEPEST = 8
HUGE = 1e4  # from here on a number stands for infinity
SMALL = 64
_BYTES = (TensorProto.INT8, TensorProto.UINT8, *SUB_BYTE_BITS)
_WEIGHT_WORD = re.compile(
    r"(?i)(?<![a-z])(weights?|bias(es)?|gamma|beta|kernel|token|embed(dings?)?|[wb]_\d+)(_\w{1,8})?$"
)
_BUFFER_WORD = re.compile(
    r"(?i)(?<![a-z])(mask|masked|inv_freq|freqs?|cos|sin|rope|rotary|basis|window|mean|std|var|variance|eps|epsilon"
    r"|anchors?|grid|pe|buffer|filterbank|mel_filters)(?![a-z])"
)
_QUANTIZED = re.compile(r"(?i)quant|qlinear|nbits|integer|qgemm|qattention")
_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_READ_ON_HOST = (Form.LIST, Form.NUMBER, Form.HOST_TENSOR)
_LARGEST_TABLE = 1 << 22  # a bigger tensor is not read just to look at its values


def assign_roles(graph: Graph) -> None:
    for value in graph.leaves():
        if value.data is not None and value.data.bindings and value.data.size:
            value.data.role = role_of(value.data, list(reads_of(value)))


def role_of(data: Data, reads: list[Use]) -> Role:
    reads = [read for read in reads if not read.is_setting]
    if not reads or data.onnx_type == TensorProto.INT64:
        return Role.CONSTANT
    quantized = any(read.is_quantized for read in reads)
    if (quantized and data.size > 1) or (data.onnx_type in _BYTES and data.size > SMALL):
        return Role.FROZEN
    if quantized or data.onnx_type not in _FLOATS:
        return Role.CONSTANT
    if any((read.node.kind == "BatchNormalization" and read.position > 2) or _is_bins(data, read) for read in reads):
        return Role.FROZEN
    return Role.LEARNED if _is_learned(data, reads) else Role.CONSTANT


def last_word(data: Data) -> str:
    """The attribute that held the tensor, or nothing if the exporter made its name up."""
    return "" if is_generated(data.name) else dotted_path(data.name.partition(":")[0]).rpartition(".")[2]


def is_named_as_weight(data: Data) -> bool:
    return bool(_WEIGHT_WORD.search(last_word(data))) or "ReadVariableOp" in data.name


def is_named_as_buffer(data: Data) -> bool:
    return not is_named_as_weight(data) and bool(_BUFFER_WORD.search(last_word(data)))


def is_dense_weight(data: Data, read: Use) -> bool:
    return len(data.shape) > 1 and min(data.shape[:2]) > 1 and read.node.op in PRODUCTS


def _is_learned(data: Data, reads: list[Use]) -> bool:
    if data.provenance in (Provenance.PARAMETER, Provenance.NO_PARAMETER):
        return data.provenance is Provenance.PARAMETER
    if is_named_as_buffer(data):
        return False
    generated, named_as_weight = is_generated(data.name), is_named_as_weight(data)
    named = named_as_weight or (data.provenance is Provenance.MODULE_STATE and not generated)
    as_weight = [read for read in reads if read.is_weight and (read.node.op != "Gather" or len(data.shape) > 1)]
    if as_weight and data.provenance is not Provenance.LITERAL:
        if named_as_weight or is_dense_weight(data, as_weight[0]):
            return True
        return not (_is_placeholder(data, as_weight) or _is_frequencies(data, reads) or _is_table(data))
    if data.provenance is Provenance.LITERAL:
        return (
            bool(as_weight) and data.size > SMALL and len(np.unique(data.array)) > data.size / 2 and not _is_table(data)
        )
    if _is_table(data):
        return generated and is_position_embedding(data, reads)
    if not named_as_weight and all(normalises_image(data, read) for read in reads):
        return False
    return named or (not _is_frequencies(data, reads) and any(_is_affine(data, read) for read in reads))


def _is_placeholder(data: Data, reads: list[Use]) -> bool:
    """Whether the tensor is ones or zeros that only fill an input, as in GroupNorm through InstanceNormalization."""
    first = reads[0].node.inputs[0]
    grouped = (
        reads[0].node.op == "InstanceNormalization" and first and first.producer and first.producer.op == "Reshape"
    )
    if not grouped and any(read.direct for read in reads):
        return False
    return data.size <= _LARGEST_TABLE and is_uniform(data.array)


def _is_frequencies(data: Data, reads: list[Use]) -> bool:
    return data.size == max(data.shape, default=1) and enters_sine(reads)


def _is_table(data: Data) -> bool:
    """Whether the tensor is a mask, a grid of coordinates, or sines of positions."""
    if data.size > _LARGEST_TABLE:
        return False
    array = data.array.astype(np.float32).squeeze()
    if not np.abs(array).max() < HUGE:
        return True
    if array.ndim < 2 or is_uniform(array):
        return False
    rows = array.reshape(-1, array.shape[-1])
    first_steps = [(0, math.sin(1)), (1, math.cos(1))]
    return bool((array % 0.5 == 0).all() or any(np.allclose(rows[:2, 0], steps, atol=1e-3) for steps in first_steps))


def is_position_embedding(data: Data, reads: list[Use]) -> bool:
    """Whether the tensor is the table of sines and then cosines that Whisper and Marian hold in an `nn.Embedding`."""
    if data.provenance is not Provenance.MODULE_STATE or len(data.shape) < 2 or reads[0].node.op != "Add":
        return False
    first, second = np.array_split(data.array.reshape(-1, data.shape[-1])[0], 2)
    return bool((first == 0).all() and (second == 1).all() and np.isclose(data.array, math.sin(1), atol=1e-3).any())


def _is_bins(data: Data, read: Use) -> bool:
    """Whether the kernel is the 0, 1, 2 ... with which a detector takes the mean of a distribution."""
    if read.node.op != "Conv" or data.shape[:2] != (1, data.size):
        return False
    source = producer_behind(read.node.present_inputs[0], "Transpose")
    return bool(source and source.op == "Softmax" and (data.array.ravel() == np.arange(data.size)).all())


def normalises_image(data: Data, read: Use) -> bool:
    if not 1 < data.size <= 4 or read.node.kind not in ARITHMETIC:
        return False
    sources = [input_behind(value, REARRANGING | ARITHMETIC, 3) for value in read.others]
    return any(source and source.rank == 4 for source in sources)


def _is_affine(data: Data, read: Use) -> bool:
    """Whether a tensor without a telling name is a scale, a bias or a position embedding."""
    if read.node.kind not in ARITHMETIC:
        return False
    follows_product = any(value.producer and value.producer.op in PRODUCTS for value in read.others)
    if read.node.op == "Add" and data.shape and follows_product:
        return data.size > 1 or any(value.shape and value.shape[-1] == 1 for value in read.others)
    if data.size == 1 or not (read.direct or not is_uniform(data.array)):
        return False
    # A few values that are subtracted or divided by are a normalisation.
    if data.size <= 4 and read.node.op in ("Sub", "Div"):
        return False
    return is_uniform(data.array) or bool((data.array.astype(np.float32) % 0.5).any())


class Use(NamedTuple):
    """One use of a stored tensor, as input number `position` of `node`. Unless `direct`, it was rearranged first."""

    node: Node
    position: int
    direct: bool

    @property
    def others(self) -> list[Value]:
        return [value for index, value in enumerate(self.node.inputs) if value and index != self.position]

    @property
    def is_weight(self) -> bool:
        operator = self.node.operator
        parameter = operator and operator.signature.input_at(self.position)
        return bool(operator and parameter and parameter.name in operator.weights)

    @property
    def is_quantized(self) -> bool:
        """Whether the tensor is codes, a scale or a zero point. Dynamic quantisation applies its scales by Mul."""
        if self.node.kind == "Mul":
            operands = [producer_behind(value, "Cast") for value in self.node.present_inputs]
            return any(node and node.op in _INTEGER_SOURCES for node in operands)
        return bool(_QUANTIZED.search(self.node.op)) and not self.is_weight

    @property
    def is_setting(self) -> bool:
        """Whether the tensor steers the node, as a size, an exponent or a bound does. Those are seldom learned."""
        operator = self.node.operator
        parameter = operator and operator.signature.input_at(self.position)
        is_bound = self.node.kind in ("Dropout", "Pow", "Clip") and self.position > 0
        return self.node.kind in _COMPARING or is_bound or bool(parameter and parameter.form in _READ_ON_HOST)


def reads_of(value: Value, depth: int = 0) -> Iterator[Use]:
    """The uses of a value, past the operators that only rearrange it."""
    for node in value.users:
        if not isinstance(node, Node):
            continue
        for position in (index for index, read in enumerate(node.inputs) if read is value):
            passes_on = node.kind in REARRANGING and (position == 0 or node.op == "Concat")
            if not passes_on or value.dtype not in _FLOATS or not any(output.users for output in node.outputs):
                yield Use(node, position, depth == 0)
            elif depth < _DEEPEST:
                for output in node.outputs:
                    yield from reads_of(output, depth + 1)


def producer_behind(value: Value, skipped: str) -> Node | None:
    node = value.producer
    return node.present_inputs[0].producer if node and node.op == skipped else node


def input_behind(value: Value, through: set[str], steps: int) -> Value | None:
    """The graph's input that reaches the value within so many operators of the given kinds."""
    node = value.producer
    if node is None:
        return value if value.data is None else None
    return input_behind(node.present_inputs[0], through, steps - 1) if steps and node.op in through else None


def enters_sine(reads: list[Use]) -> bool:
    """Whether the tensor scales something on its way into Sin or Cos."""
    nodes = {read.node for read in reads if read.node.op in ("Mul", "Div", "MatMul", "Einsum")}
    for _ in range(4):
        nodes = {user for node in nodes for user in node.output.users if isinstance(user, Node)}
        if any(node.op in ("Sin", "Cos") for node in nodes):
            return True
        nodes = {node for node in nodes if node.op in REARRANGING or node.op == "Mul"}
    return False


def is_uniform(array: np.ndarray) -> bool:
    return bool((array == array.flat[0]).all())
