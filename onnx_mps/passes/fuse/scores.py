"""Reads the input of a Softmax as scaled products of queries and keys under one additive mask."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import torch
from onnx import TensorProto, helper

from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import HALVES
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.ir.sizes import contents_of
from onnx_mps.mps.workarounds.attention import DROWNING
from onnx_mps.passes.fuse.matching import anything, is_number, number_in, op
from onnx_mps.passes.fuse.no_ops import swap_last_axes, transposed

_MOST_STEPS = 8
# Such a penalty also drowns the usual finite masks that it is combined with.
_DROWNS_MASKS = -1e30
_ROOT_OF_SIZE = op("Sqrt", op("Cast", anything("size")))
_INVERSE_ROOT = op("Div", 1, _ROOT_OF_SIZE) | op("Reciprocal", _ROOT_OF_SIZE)
_POWERS_OF_SIZE = ((_ROOT_OF_SIZE, 0.5), (_INVERSE_ROOT, -0.5), (op("Sqrt", _INVERSE_ROOT), -0.25))


@dataclass
class Scores:
    """Attention's scores, as `q @ k.mT * scale * head_size ** power + mask`."""

    q: Value
    k: Value
    scale: float = 1.0
    power: float = 0.0
    mask: Value | None = None

    def take_factor(self, node: Node) -> Value | None:
        """Take over the node's factor, if that is a known positive number. Gives the other operand."""
        if node.kind not in ("Mul", "Div"):
            return None
        exponent = 1 if node.op == "Mul" else -1
        for x, factor in (node.present_inputs, node.present_inputs[::-1])[: 2 if node.op == "Mul" else 1]:
            if factor.rank is None or factor.rank > (x.rank or 0):
                continue
            if (number := number_in(factor)) is not None and 0 < number < math.inf:
                self.scale *= number**exponent
                return x
            if power := self._power_of_size(factor):
                self.power += power * exponent
                return x
        return None

    def widen(self, editor: Editor) -> None:
        self.q, self.k = (editor.add("Cast", x, to=TensorProto.FLOAT) for x in (self.q, self.k))
        self.mask = self.mask and editor.add("Cast", self.mask, to=TensorProto.FLOAT)

    def _power_of_size(self, factor: Value) -> float | None:
        for pattern, power in _POWERS_OF_SIZE:
            sizes = (match := pattern.first(factor)) and contents_of(match.names["size"])
            if sizes is not None and sizes.size == 1 and sizes.item() == (self.q.shape or ())[-1]:
                return power
        return None


def read_scores(value: Value, editor: Editor, steps: int = _MOST_STEPS) -> Scores | None:
    """Read a value as attention's scores.

    Gives None if it is anything else, or if another node reads a step on the way. Unused additions are dropped.
    """
    node = value.producer
    if node is None or value.only_user is None or not steps:
        return None
    if node.kind == "MatMul":
        return _product(node.present_inputs[0], node.present_inputs[1], editor)
    if node.kind == "Cast" and node.present_inputs[0].dtype in HALVES and value.dtype == TensorProto.FLOAT:
        if scores := read_scores(node.present_inputs[0], editor, steps - 1):
            scores.widen(editor)
        return scores
    if node.kind not in ("Mul", "Div", "Add", "Sub", "Where", "Max") or len(node.inputs) != 2 + (node.op == "Where"):
        return None
    operands = node.present_inputs[-2:]
    for inner, other in (operands, operands[::-1])[: 1 if node.op in ("Div", "Sub") else 2]:
        scores = None if inner is other else read_scores(inner, editor, steps - 1)
        if scores and _extend(scores, node, inner, other, editor):
            return scores
    return None


def _product(q: Value, keys: Value, editor: Editor) -> Scores | None:
    if (q.rank or 0) < 2 or (keys.rank or 0) < 2:
        return None
    scores = Scores(q, keys)
    scores.q = _unscaled(q, scores, editor)
    scores.k = swap_last_axes(_unscaled(keys, scores, editor), editor)
    return scores


def _unscaled(x: Value, scores: Scores, editor: Editor) -> Value:
    for _ in range(_MOST_STEPS):
        node = x.producer
        if node is None:
            break
        if node.kind == "Add" and is_number(node.inputs[1], 0) and node.present_inputs[0].rank == x.rank:
            x = node.present_inputs[0]  # Paddle scales with a bias
        elif inner := scores.take_factor(node):
            x = inner
        elif node.kind == "Transpose" and "perm" in node.attributes and (source := node.present_inputs[0].producer):
            inner = scores.take_factor(source)
            return transposed(inner, node.attributes["perm"], editor) if inner else x
        else:
            break
    return x


def _extend(scores: Scores, node: Node, inner: Value, other: Value, editor: Editor) -> bool:
    """Extend the scores `inner` by what the node does to them."""
    if node.op in ("Mul", "Div"):
        return scores.mask is None and scores.take_factor(node) is inner
    if node.op in ("Add", "Sub"):
        if not (is_number(other, 0) and (other.rank or 0) <= (inner.rank or 0)):
            term = other if node.op == "Add" else editor.add("Neg", other)
            scores.mask = term if scores.mask is None else editor.add("Add", scores.mask, term)
        return True
    # What is left replaces scores. That equals adding to them only where nothing remains of them.
    fill = number_in(other)
    if fill is None or other.dtype is None:
        return False
    lowest, dtype = torch.finfo(TORCH_TYPES[other.dtype]).min, helper.tensor_dtype_to_np_dtype(other.dtype)
    if not fill <= max(_DROWNS_MASKS, lowest):
        is_last = node.output.only_user is not None and node.output.only_user.op in ("Softmax", "Cast")
        if not (node.op == "Where" and fill <= DROWNING and scores.mask is None and is_last):
            return False
        other = constant(np.full([1] * (other.rank or 0), lowest), dtype)
    kept = scores.mask or constant(0, dtype)
    scores.mask = editor.add(node.op, *node.inputs[:-2], *(kept if x is inner else other for x in node.inputs[-2:]))
    return True
