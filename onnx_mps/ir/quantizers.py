"""What quantisers do to a float graph: how they rename its parts, and which operators they put in place of its own."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from onnx import TensorProto

from onnx_mps.ir.dtypes import SUB_BYTE_BITS, TORCH_TYPES

BYTES = (TensorProto.INT8, TensorProto.UINT8)
QUANTIZE = frozenset({"QuantizeLinear", "com.microsoft.QuantizeLinear"})
DEQUANTIZE = frozenset({"DequantizeLinear", "com.microsoft.DequantizeLinear"})

_TRANSPOSED = re.compile(r"_[Tt]ransposed(_\d+)?(?=_|$)")
_TENSOR_SUFFIX = re.compile(r"(_quantized(_token_\d+)?|(_DQ)?_Q\d+(G\d+)?|_Bnb4)$")
# onnxruntime-genai names a weight after its node: `mlp.up_proj.MatMul.weight`, `q_proj.Add.bias`.
_NODE_IN_NAME = re.compile(r"\.(MatMul|Add)\.(q?weight|bias)$")
_NODE_SUFFIX = re.compile(r"(_quant|(_matmul)?_Q\d+|_Bnb4)$")


class QLinearForm(NamedTuple):
    """A QLinear operator as the float operator that it stands for.

    operands: where each quantised input is. Its scale and its zero point follow it.
    result: where the result's scale is. Its zero point follows it.
    """

    op: str
    operands: slice
    result: int


_UNARY, _BINARY = slice(0, 1), slice(0, 4, 3)
QLINEAR = {
    "QLinearConv": QLinearForm("Conv", _BINARY, 6),
    "QLinearMatMul": QLinearForm("MatMul", _BINARY, 6),
    "com.microsoft.QGemm": QLinearForm("Gemm", _BINARY, 7),
    "com.microsoft.QLinearAdd": QLinearForm("Add", _BINARY, 6),
    "com.microsoft.QLinearAveragePool": QLinearForm("AveragePool", _UNARY, 3),
    "com.microsoft.QLinearConcat": QLinearForm("Concat", slice(2, None, 3), 0),
    "com.microsoft.QLinearConv": QLinearForm("Conv", _BINARY, 6),
    "com.microsoft.QLinearGlobalAveragePool": QLinearForm("GlobalAveragePool", _UNARY, 3),
    "com.microsoft.QLinearLeakyRelu": QLinearForm("LeakyRelu", _UNARY, 3),
    "com.microsoft.QLinearMul": QLinearForm("Mul", _BINARY, 6),
    "com.microsoft.QLinearReduceMean": QLinearForm("ReduceMean", _UNARY, 3),
    "com.microsoft.QLinearSigmoid": QLinearForm("Sigmoid", _UNARY, 3),
    "com.microsoft.QLinearSoftmax": QLinearForm("Softmax", _UNARY, 3),
    "com.microsoft.QLinearWhere": QLinearForm("Where", slice(1, 5, 3), 7),
}


def float_name(name: str) -> str:
    """What a quantised tensor was called in the float model: `fc.weight_quantized` was `fc.weight`."""
    name = _TRANSPOSED.sub("", _TENSOR_SUFFIX.sub("", name))
    return _NODE_IN_NAME.sub(r".\2", name).replace(".qweight", ".weight")


def is_transposed_copy(name: str) -> bool:
    """Whether a quantiser made the tensor from another, whose name it then shares."""
    return bool(_TRANSPOSED.search(name))


def float_node_name(name: str) -> str:
    """What a quantised node was called in the float model: `/fc/MatMul_quant` was `/fc/MatMul`."""
    return _NODE_SUFFIX.sub("", name)


def code_range(onnx_type: int) -> tuple[int, int]:
    """The lowest and the highest value of an integer type."""
    held = TORCH_TYPES[onnx_type]
    count = 2 ** SUB_BYTE_BITS.get(onnx_type, 8 * held.itemsize)
    return (-count // 2, count // 2 - 1) if held.is_signed else (0, count - 1)


def float_names(names: Iterable[str]) -> dict[str, str]:
    """The name that each tensor had in the float model.

    A head that was tied to an embedding is stored as a transposed copy. That gets no name, since it has none.
    """
    found = {name: float_name(name) for name in names}
    counts = Counter(found.values())
    return {name: "" if counts[old] > 1 and is_transposed_copy(name) else old for name, old in found.items()}
