"""Tells learned weights from the other tensors in a file: exponents, masks, tables, statistics.

Only the dynamo exporter records the difference. Otherwise it follows from who reads a tensor, its name and its values.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnx_mps.analysis.binding import READ_ON_HOST
from onnx_mps.analysis.kinds import FLOATS
from onnx_mps.analysis.symbols import SMALL
from onnx_mps.ir import Data, Graph, Node, Role, Value
from onnx_mps.ir.data import Provenance
from onnx_mps.ir.dtypes import SUB_BYTE_BITS
from onnx_mps.ir.names import dotted_path, is_generated

_BYTES = (TensorProto.INT8, TensorProto.UINT8, *SUB_BYTE_BITS)
_PASS_ON = {
    "Cast", "Concat", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile",
    "Transpose", "Unsqueeze", "QuantizeLinear", "DequantizeLinear",
}  # fmt: skip
_ARITHMETIC = {"Add", "Mul", "Sub", "Div", "Sum"}
_PRODUCTS = {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum"}
_NEVER_LEARNED = {"Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Dropout", "Shape", "Size"}
_QUANTIZED = re.compile(r"(?i)quant|qlinear|nbits|integer|qgemm|qattention")
_INTEGER_SOURCES = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_WEIGHT_WORD = re.compile(
    r"(?i)(?<![a-z])(weights?|bias(es)?|gamma|beta|kernel|token|embed(dings?)?|[wb]_\d+)(_\w{1,8})?$"
)
_BUFFER_WORD = re.compile(
    r"(?i)(?<![a-z])(mask|masked|inv_freq|freqs?|cos|sin|rope|rotary|basis|window|mean|std|var|variance|eps|epsilon"
    r"|anchors?|grid|pe|buffer|filterbank|mel_filters)(?![a-z])"
)
_LARGEST_TABLE = 1 << 22  # a bigger tensor is not read just to look at its values


class _Read(NamedTuple):
    node: Node
    position: int
    direct: bool

    @property
    def is_weight(self) -> bool:
        operator = self.node.operator
        parameter = operator and operator.signature.input_at(self.position)
        return bool(operator and parameter and parameter.name in operator.weights)

    @property
    def is_quantized(self) -> bool:
        """Whether the tensor is codes, a scale or a zero point. Dynamic quantisation applies its scales by Mul."""
        if self.node.kind == "Mul":
            operands = [_behind(value, "Cast") for value in self.node.present_inputs]
            return any(node and node.op in _INTEGER_SOURCES for node in operands)
        return bool(_QUANTIZED.search(self.node.op)) and not self.is_weight

    @property
    def is_setting(self) -> bool:
        operator = self.node.operator
        parameter = operator and operator.signature.input_at(self.position)
        is_exponent = self.node.kind == "Pow" and self.position == 1
        is_bound = self.node.kind in _NEVER_LEARNED and (self.position or self.node.kind not in ("Clip", "Dropout"))
        return bool(is_exponent or is_bound or (parameter and parameter.form in READ_ON_HOST))


def assign_roles(graph: Graph) -> None:
    for value in graph.leaves():
        data = value.data
        if data is not None and data.bindings and data.size and data.onnx_type != TensorProto.INT64:
            data.role = _role(data, [read for read in _reads(value) if not read.is_setting])


def _reads(value: Value, depth: int = 0) -> Iterator[_Read]:
    """Who reads the value in the end, past operators that only rearrange it."""
    for node in value.users:
        if not isinstance(node, Node):
            continue
        for position in (index for index, read in enumerate(node.inputs) if read is value):
            passes_on = node.kind in _PASS_ON and (position == 0 or node.op == "Concat")
            if not passes_on or value.dtype not in FLOATS or not any(output.users for output in node.outputs):
                yield _Read(node, position, depth == 0)
            elif depth < 8:
                for output in node.outputs:
                    yield from _reads(output, depth + 1)


def _role(data: Data, reads: list[_Read]) -> Role:
    if not reads:
        return Role.CONSTANT
    quantized = any(read.is_quantized for read in reads)
    if (quantized and data.size > 1) or (data.onnx_type in _BYTES and data.size > SMALL):
        return Role.FROZEN
    if quantized or data.onnx_type not in FLOATS:
        return Role.CONSTANT
    if any((read.node.kind == "BatchNormalization" and read.position > 2) or _is_bins(data, read) for read in reads):
        return Role.FROZEN
    return Role.LEARNED if _is_learned(data, reads) else Role.CONSTANT


def _is_learned(data: Data, reads: list[_Read]) -> bool:
    if data.provenance in (Provenance.PARAMETER, Provenance.NO_PARAMETER):
        return data.provenance is Provenance.PARAMETER
    generated = is_generated(data.name)
    last_word = "" if generated else dotted_path(data.name.partition(":")[0]).rpartition(".")[2]
    named_as_weight = bool(_WEIGHT_WORD.search(last_word)) or "ReadVariableOp" in data.name
    if not named_as_weight and _BUFFER_WORD.search(last_word):
        return False
    named = named_as_weight or (data.provenance is Provenance.MODULE_STATE and not generated)
    as_weight = [read for read in reads if read.is_weight and (read.node.op != "Gather" or len(data.shape) > 1)]
    if as_weight and data.provenance is not Provenance.LITERAL:
        if named_as_weight or (len(data.shape) > 1 and min(data.shape[:2]) > 1 and as_weight[0].node.op in _PRODUCTS):
            return True
        return not (_is_placeholder(data, as_weight) or _is_frequencies(data, reads) or _is_table(data))
    if data.provenance is Provenance.LITERAL:
        return (
            bool(as_weight) and data.size > SMALL and len(np.unique(data.array)) > data.size / 2 and not _is_table(data)
        )
    if _is_table(data):
        return generated and _is_position_embedding(data, reads)
    if not named_as_weight and all(_normalises_image(data, read) for read in reads):
        return False
    return named or (not _is_frequencies(data, reads) and any(_is_affine(data, read) for read in reads))


def _is_uniform(data: Data) -> bool:
    array = data.array
    return bool((array == array.flat[0]).all())


def _is_placeholder(data: Data, reads: list[_Read]) -> bool:
    """Ones and zeros that only fill an input, as in GroupNorm through InstanceNormalization."""
    first = reads[0].node.inputs[0]
    grouped = (
        reads[0].node.op == "InstanceNormalization" and first and first.producer and first.producer.op == "Reshape"
    )
    if not grouped and any(read.direct for read in reads):
        return False
    return data.size <= _LARGEST_TABLE and _is_uniform(data)


def _is_frequencies(data: Data, reads: list[_Read]) -> bool:
    """A vector that scales positions on their way into Sin or Cos."""
    nodes = {read.node for read in reads if read.node.op in ("Mul", "Div", "MatMul", "Einsum")}
    for _ in range(4 if data.size == max(data.shape, default=1) else 0):
        nodes = {user for node in nodes for user in node.output.users if isinstance(user, Node)}
        if any(node.op in ("Sin", "Cos") for node in nodes):
            return True
        nodes = {node for node in nodes if node.op in _PASS_ON or node.op == "Mul"}
    return False


def _is_table(data: Data) -> bool:
    """A mask, a grid of coordinates, or sines of positions."""
    if data.size > _LARGEST_TABLE:
        return False
    array = data.array.astype(np.float32).squeeze()
    if not np.abs(array).max() < 1e4:
        return True
    if array.ndim < 2 or (array == array.flat[0]).all():
        return False
    rows = array.reshape(-1, array.shape[-1])
    first_steps = [(0, math.sin(1)), (1, math.cos(1))]
    return bool((array % 0.5 == 0).all() or any(np.allclose(rows[:2, 0], steps, atol=1e-3) for steps in first_steps))


def _is_position_embedding(data: Data, reads: list[_Read]) -> bool:
    """All sines and then all cosines: Whisper, Marian and their kin hold that table in an `nn.Embedding`."""
    if data.provenance is not Provenance.MODULE_STATE or len(data.shape) < 2 or reads[0].node.op != "Add":
        return False
    first, second = np.array_split(data.array.reshape(-1, data.shape[-1])[0], 2)
    return bool((first == 0).all() and (second == 1).all() and np.isclose(data.array, math.sin(1), atol=1e-3).any())


def _is_bins(data: Data, read: _Read) -> bool:
    """The 0, 1, 2 ... with which detectors take the mean of a distribution, stored like a learned kernel."""
    if read.node.op != "Conv" or data.shape[:2] != (1, data.size):
        return False
    source = _behind(read.node.present_inputs[0], "Transpose")
    return bool(source and source.op == "Softmax" and (data.array.ravel() == np.arange(data.size)).all())


def _behind(value: Value, skipped: str) -> Node | None:
    node = value.producer
    return node.present_inputs[0].producer if node and node.op == skipped else node


def _normalises_image(data: Data, read: _Read) -> bool:
    others = [value for index, value in enumerate(read.node.inputs) if value and index != read.position]
    return 1 < data.size <= 4 and read.node.kind in _ARITHMETIC and any(_is_raw_input(value) for value in others)


def _is_affine(data: Data, read: _Read) -> bool:
    """Whether a tensor without a telling name is a scale, a bias or a position embedding."""
    if read.node.kind not in _ARITHMETIC:
        return False
    others = [value for index, value in enumerate(read.node.present_inputs) if index != read.position]
    if (
        read.node.op == "Add"
        and data.shape
        and any(value.producer and value.producer.op in _PRODUCTS for value in others)
    ):
        return data.size > 1 or any(value.shape and value.shape[-1] == 1 for value in others)
    if data.size == 1 or not (read.direct or not _is_uniform(data)):
        return False
    # A few values that are subtracted or divided by are a normalisation.
    if data.size <= 4 and read.node.op in ("Sub", "Div"):
        return False
    return _is_uniform(data) or bool((data.array.astype(np.float32) % 0.5).any())


def _is_raw_input(value: Value, steps: int = 3) -> bool:
    node = value.producer
    if node is None:
        return value.data is None and value.rank == 4
    passes = node.op in _PASS_ON or node.op in _ARITHMETIC
    return passes and steps > 0 and _is_raw_input(node.present_inputs[0], steps - 1)
