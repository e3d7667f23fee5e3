"""Which axes of a node's operands stand for each other, written as an Einsum writes it: one label for each axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx_mps.analysis.einsum import Labels, einsum_labels
from onnx_mps.analysis.kinds import ELEMENTWISE
from onnx_mps.ir import Node, Value

# The positions of the operands, where other inputs are scales and the like.
_BROADCASTING = {
    "CastLike": (0,),
    "Dropout": (0,),
    "RandomNormalLike": (0,),
    "RandomUniformLike": (0,),
    "Bernoulli": (0,),
    "Identity": (0,),
    "com.microsoft.GatedAdd": (0, 1, 2),
    "com.microsoft.QLinearAdd": (0, 3),
    "com.microsoft.QLinearLeakyRelu": (0,),
    "com.microsoft.QLinearMul": (0, 3),
    "com.microsoft.QLinearSigmoid": (0,),
    "com.microsoft.QLinearWhere": (0, 1, 4),
    "onnx_mps.FusedActivation": (0,),
    "onnx_mps.FindKeys": (0,),
    "onnx_mps.NumbersAsText": (0,),
    "onnx_mps.Probit": (0,),
    "onnx_mps.RequireCategory": (0,),
    "onnx_mps.TakeEntries": (1,),
}
_MATMULS = {
    "MatMul": (0, 1),
    "MatMulInteger": (0, 1),
    "QLinearMatMul": (0, 3),
    "com.microsoft.DynamicQuantizeMatMul": (0, 1),
    "com.microsoft.FusedMatMul": (0, 1),
    "com.microsoft.GemmFastGelu": (0, 1),
    "com.microsoft.MatMulIntegerToFloat": (0, 1),
    "com.microsoft.TransposeMatMul": (0, 1),
}
_GEMMS = {"Gemm": (0, 1, 2), "com.microsoft.FusedGemm": (0, 1, 2), "com.microsoft.QGemm": (0, 3, 6)}
_CONCATS = {"Concat": slice(None), "com.microsoft.QLinearConcat": slice(2, None, 3)}


class Alignment(NamedTuple):
    """A label that the result lacks is summed over or joined along. An int counts broadcast axes from the end.

    operands: by input position, its labels.
    broadcasts: whether an operand of size 1 stands for any size.
    """

    operands: dict[int, Labels]
    result: Labels
    broadcasts: bool = True


def alignment(node: Node, rank_of: Callable[[Value], int | None]) -> Alignment | None:
    """None for other operators, and where a rank is unknown."""
    kind, count = node.kind, len(node.inputs)
    if kind in ELEMENTWISE or kind == "Einsum":
        positions = tuple(range(count))
    elif kind in _CONCATS:
        positions = tuple(range(count)[_CONCATS[kind]])
    else:
        positions = _BROADCASTING.get(kind) or _MATMULS.get(kind) or _GEMMS.get(kind) or ()
    found = {position: rank_of(value) for position in positions if (value := node.input(position))}
    ranks = {position: rank for position, rank in found.items() if rank is not None}
    if not ranks or len(ranks) < len(found):
        return None
    if kind == "Einsum":
        labels = einsum_labels(node.attributes.get("equation", ""), list(ranks.values()))
        return labels and Alignment(dict(zip(ranks, labels[0])), labels[1])
    if kind in _CONCATS:
        return _concat(node, ranks)
    if kind in _MATMULS or kind in _GEMMS:
        return _product(node, ranks)
    if "axis" in node.attributes:  # before opset 7, it said where the second operand lies
        return None
    return Alignment({position: _trailing(rank) for position, rank in ranks.items()}, _trailing(max(ranks.values())))


def _trailing(rank: int) -> Labels:
    return tuple(range(-rank, 0))


def _concat(node: Node, ranks: dict[int, int]) -> Alignment | None:
    rank, axis = max(ranks.values()), node.attributes.get("axis", 0)
    if min(ranks.values()) < rank or not -rank <= axis < rank:
        return None

    def labels(joined: str) -> Labels:
        return tuple(joined if label % rank == axis % rank else label for label in _trailing(rank))

    return Alignment({position: labels(f"part {position}") for position in ranks}, labels("whole"), broadcasts=False)


def _product(node: Node, ranks: dict[int, int]) -> Alignment | None:
    get = node.attributes.get
    if len(ranks) < 2 or get("transBatchA") or get("transBatchB"):
        return None
    (first, a), (second, b), *bias = ranks.items()
    if not a or not b:
        return None
    left = (*_trailing(a - 2), *("km" if get("transA") else "mk")) if a > 1 else ("k",)
    right = (*_trailing(b - 2), *("nk" if get("transB") else "kn")) if b > 1 else ("k",)
    result = (*_trailing(max(a, b) - 2), *"m" * (a > 1), *"n" * (b > 1))
    operands = {first: left, second: right} | {position: result[len(result) - rank :] for position, rank in bias}
    return Alignment(operands, result)
