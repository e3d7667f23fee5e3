"""Fuses attention, which is two matrix products around a Softmax, into one operator."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from onnx import TensorProto

from onnx_mps.analysis.binding import run_on_host
from onnx_mps.analysis.builder import Editor
from onnx_mps.analysis.kinds import ELEMENTWISE, HALVES, VIEWS
from onnx_mps.ir import Node, Value, constant
from onnx_mps.ir.dtypes import TORCH_TYPES
from onnx_mps.passes.fuse.matching import Match, Pattern, anything, maybe_cast, number, number_in, op, rule
from onnx_mps.passes.fuse.scores import Scores, read_scores

# A row of a constant mask whose peak is above this keeps its scores.
_MILD_PENALTY = -100
_MOST_STEPS = 12


def is_over_last_axis(node: Node) -> bool:
    axis = node.attributes.get("axis", -1 if node.opset >= 13 else 1)
    return axis == -1 or axis + 1 == node.output.rank


_SOFTMAX = maybe_cast(op("Softmax", maybe_cast(anything("logits"))).whose_node(is_over_last_axis))
# Exporters guard scaled_dot_product_attention so, since it gives zeros for a row that sees no key.
_GUARDED = maybe_cast(op("Where", op("IsNaN", _SOFTMAX), 0, _SOFTMAX))


@rule(op("MatMul", _SOFTMAX | _GUARDED, anything("v")), crosses_modules=True)
def attention(match: Match, editor: Editor) -> bool:
    logits, v = match.names["logits"], match.names["v"]
    precisions = {v.dtype, TensorProto.FLOAT, TensorProto.BOOL} if v.dtype in HALVES else {v.dtype, TensorProto.BOOL}
    if v.dtype is None or logits.dtype != v.dtype or any(node.output.dtype not in precisions for node in match.nodes):
        return False
    if (v.rank or 0) < 2 or not match.is_private():
        return False
    scores = read_scores(logits, editor)
    if scores is None or not match.keeps_rank(scores.q):
        return False
    if scores.power not in (0, -0.5) or not 0 < scores.scale < math.inf:
        return False
    settings: dict[str, Any] = {"scale": scores.scale}
    if scores.power:
        settings["over_root_of_size"] = 1
    (k, groups), (ungrouped_v, value_groups) = _ungrouped(scores.k), _ungrouped(v)
    if groups == value_groups > 1:
        scores.k, v, settings["groups"] = k, ungrouped_v, groups
    masks = []
    if _is_causal(scores):
        settings["is_causal"] = 1
    elif scores.mask is not None and uniform_number(scores.mask) == 0:
        if _may_broadcast(scores):
            masks, settings["mask_is_zero"] = [zeros_like(scores.mask, editor)], 1
    elif scores.mask is not None:
        masks = _levelled(scores.mask, any(node.op == "IsNaN" for node in match.nodes), editor)
    editor.become("onnx_mps.FusedAttention", scores.q, scores.k, v, *masks, **settings)
    return True


def _may_broadcast(scores: Scores) -> bool:
    """Whether adding the mask might make the scores larger."""
    q, k, mask = scores.q.shape, scores.k.shape, scores.mask.shape if scores.mask else None
    if not q or not k or mask is None or len(mask) > len(q):
        return True
    return any(size not in (1, own) for size, own in zip(mask[::-1], (*q[:-1], k[-2])[::-1]))


_REPEATED = op("Reshape", op("Expand", op("Unsqueeze", anything("x"))))


def _ungrouped(value: Value) -> tuple[Value, int]:
    """The keys or values before each head was repeated, and how often it was."""
    match = _REPEATED.first(value)
    if match is None or match.names["x"].rank != 4:
        return value, 1
    _, expand, unsqueeze = match.nodes
    batch, heads, length, size = match.names["x"].shape
    groups = expand.output.shape[2] if expand.output.rank == 5 and expand.output.shape else None
    if not (isinstance(groups, int) and isinstance(heads, int) and unsqueeze.argument("axes", 1) in ([2], (2,), [-3])):
        return value, 1
    repeats = expand.output.shape == (batch, heads, groups, length, size)
    return (
        (match.names["x"], groups) if repeats and value.shape == (batch, heads * groups, length, size) else (value, 1)
    )


def _filled(fill: float) -> Pattern:
    def has_fill(node: Node) -> bool:
        return bool((node.attributes["value"].array.item() if node.attributes else 0) == fill)

    return op("Expand", fill) | op("ConstantOfShape").whose_node(has_fill)


def _triangle(of: Pattern, upper: int) -> Pattern:
    """The pattern of a triangular part of a matrix. The upper one lacks the diagonal."""

    def has_form(node: Node) -> bool:
        return node.attributes.get("upper", 1) == upper and node.argument("k", 1, 0) in (upper, [upper])

    return op("Trilu", of).whose_node(has_form)


_NOTHING = number(0) | _filled(0)
_SEEN = maybe_cast(_triangle(_filled(1), upper=0))
_HIDDEN = op("Equal", _SEEN, 0) | op("Not", _SEEN) | maybe_cast(_triangle(_filled(1), upper=1))
_CAUSAL = (
    op("Where", _SEEN, _NOTHING, -math.inf)
    | op("Where", _HIDDEN, -math.inf, _NOTHING)
    | _triangle(_filled(-math.inf), upper=1)
)


def _is_causal(scores: Scores) -> bool:
    if scores.mask is None or not (scores.q.shape and scores.k.shape) or not (match := _CAUSAL.first(scores.mask)):
        return False
    shape = scores.q.shape[-2], scores.k.shape[-2]
    return scores.mask.shape == shape and all(node.output.shape == shape for node in match.nodes if node.op == "Trilu")


_ALL_OR_NOTHING = op("Where", anything("seen"), 0, -math.inf) | op("Where", anything("hidden"), -math.inf, 0)


def _levelled(mask: Value, guarded: bool, editor: Editor) -> list[Value]:
    """The operator's mask inputs. The kernels take a mask as it is only if they agree on its fully masked rows."""
    table = mask.constant
    if table is not None and table.size and (np.atleast_1d(table).max(-1) > _MILD_PENALTY).all():
        return [mask]
    if guarded and _ALL_OR_NOTHING.first(mask):
        return [mask]
    return editor.add_many("onnx_mps.LevelMask", [mask], 2, blind_rows_are_zero=int(guarded))


def uniform_number(value: Value, steps: int = _MOST_STEPS) -> Any:
    """The number that every element of a value is, as in a mask that hides nothing. None if there is none."""
    node = value.producer
    if (table := value.constant) is not None:
        return (
            table.flat[0].item()
            if table.size and table.dtype.kind in "biuf" and (table == table.flat[0]).all()
            else None
        )
    if node is None or not steps:
        return None
    if node.kind == "ConstantOfShape":
        return node.attributes["value"].array.item() if node.attributes else 0.0
    if node.kind in VIEWS:
        return uniform_number(node.present_inputs[0], steps - 1)
    if node.kind == "GreaterOrEqual" and number_in(node.inputs[1]) == 0:
        return True if _is_count(node.present_inputs[0].behind(VIEWS).producer) else None
    if node.kind == "Where":
        condition = uniform_number(node.present_inputs[0], steps - 1)
        return None if condition is None else uniform_number(node.present_inputs[1 if condition else 2], steps - 1)
    return _computed(node, steps) if node.kind in ("Add", "And", "Cast", "Equal", "Mul", "Not", "Or", "Sub") else None


def _computed(node: Node, steps: int) -> Any:
    operands = []
    for value in node.present_inputs:
        if value.dtype not in TORCH_TYPES or (number := uniform_number(value, steps - 1)) is None:
            return None
        operands.append(torch.tensor(number, dtype=TORCH_TYPES[value.dtype], device="cpu"))
    return run_on_host(node, operands)[0].item()


def _is_count(node: Node | None) -> bool:
    if node is None or node.kind != "Range" or node.output.dtype != TensorProto.INT64:
        return False
    return (number_in(node.inputs[0]), number_in(node.inputs[2])) == (0, 1)


def zeros_like(value: Value, editor: Editor, steps: int = _MOST_STEPS) -> Value:
    """A view of one zero with the value's shape. It needs no launch, and as little as possible of the value's work."""
    node, zero = value.producer, constant(0, np.float32)
    if node is None or not steps:
        shape = constant(value.data.shape, np.int64) if value.data else editor.add("Shape", value)
        return editor.add("Expand", zero, shape)
    if node.kind == "ConstantOfShape":
        return editor.add("Expand", zero, node.inputs[0])
    if _is_count(node):
        length = editor.add("Max", node.inputs[1], constant(0, np.int64))
        return editor.add("Expand", zero, editor.add("Reshape", length, constant([1], np.int64)))
    if node.kind in ("Expand", "Unsqueeze") and node.input(1):
        return editor.add(node.kind, zeros_like(node.present_inputs[0], editor, steps - 1), node.inputs[1])
    if node.kind not in ELEMENTWISE:
        return zeros_like(value, editor, 0)
    first, *others = [x for x in node.present_inputs if x.rank != 0] or [zero]
    zeros = zeros_like(first, editor, steps - 1)
    for other in others:
        zeros = editor.add("Expand", zeros, editor.add("Shape", zeros_like(other, editor, steps - 1)))
    return zeros


RULES = (attention,)
