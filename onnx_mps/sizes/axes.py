"""Which axes of a node's operands stand for each other, written as an Einsum writes it: one label for each axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from onnx_mps.ir import Node, Value
from onnx_mps.ops.helpers.shapes import Labels, einsum_labels


class Alignment(NamedTuple):
    """The labels of a node's operands and of its result.

    A label that the result lacks is summed over or joined along. An int counts broadcast axes from the end.

    operands: by input position, its labels.
    broadcasts: whether an operand of size 1 stands for any size.
    """

    operands: dict[int, Labels]
    result: Labels
    broadcasts: bool = True


def alignment(node: Node, rank_of: Callable[[Value], int | None]) -> Alignment | None:
    """The labels of a node that broadcasts, multiplies or joins its operands. None for others, or an unknown rank."""
    rule = node.axis_rule
    if rule not in ("broadcast", "concat", "einsum", "matmul"):
        return None
    found = {position: rank_of(value) for position in node.operand_positions if (value := node.inputs[position])}
    ranks = {position: rank for position, rank in found.items() if rank is not None}
    if not ranks or len(ranks) < len(found):
        return None
    if rule == "einsum":
        labels = einsum_labels(node.attributes.get("equation", ""), list(ranks.values()))
        return labels and Alignment(dict(zip(ranks, labels[0])), labels[1])
    if rule == "concat":
        return _concat(node, ranks)
    if rule == "matmul":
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
