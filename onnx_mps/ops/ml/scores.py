"""What the classifiers and regressors share: the transform of their scores, and the choice of a label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir import Value, constant
from onnx_mps.ops.helpers.shapes import first_shape, like
from onnx_mps.ops.ml.expansion import NodeAdder, cast, floats, integers, require, step

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]

_AS_GOOD_AS_ZERO = 1e-7


@step("SoftmaxZero", shapes=first_shape, axes="rows")
def softmax_zero(scores: Tensor) -> Tensor:
    """Softmax over the scores that are not zero."""
    powers = (scores - scores.amax(-1, keepdim=True)).exp().masked_fill(scores.abs() <= _AS_GOOD_AS_ZERO, 0)
    return powers / powers.sum(-1, keepdim=True)


@step("Probit", ranks=like(0), axes="broadcast")
def probit(p: Tensor) -> Tensor:
    """The inverse of the normal distribution function.

    It uses Winitzki's approximation of the inverse error function, as onnxruntime and `onnx.reference` do.
    """
    x, a = 2 * p - 1, 0.147
    logarithm = ((1 - x) * (1 + x)).log()
    middle = 2 / (math.pi * a) + logarithm / 2
    return math.sqrt(2) * torch.copysign(((middle.square() - logarithm / a).sqrt() - middle).sqrt(), x)


def transformed(graph: NodeAdder, scores: Value, transform: Transform, columns: int) -> Value:
    """The scores after the node's `post_transform`.

    A softmax over a single column would always give 1, and is left out.
    """
    if transform == "NONE" or (columns == 1 and transform.startswith("SOFTMAX")):
        return scores
    kinds = {"LOGISTIC": "Sigmoid", "SOFTMAX_ZERO": "onnx_mps.SoftmaxZero", "PROBIT": "onnx_mps.Probit"}
    return graph.add(kinds.get(transform, "Softmax"), scores)


def both_classes(graph: NodeAdder, score: Value, transform: Transform, is_probability: bool) -> Value:
    """Two columns from the second class's score: the first gets its complement or, for a margin, its negative."""
    if is_probability and transform != "LOGISTIC":
        other = graph.add("Sub", floats(1), score)
    else:
        other = graph.add("Neg", score)
    pair = graph.add("Concat", other, score, axis=1)
    return pair if transform.startswith("SOFTMAX") else transformed(graph, pair, transform, 2)


def class_labels(numbers: Sequence[int], strings: Sequence[str]) -> Value:
    require(numbers or strings, "it has no class labels")
    return constant(strings, object) if strings else integers(numbers)


def label_of_best(graph: NodeAdder, labels: Value, scores: Value) -> Value:
    """The label of each row's highest score. Of equal scores, the first wins."""
    return graph.add("onnx_mps.TakeEntries", labels, graph.add("ArgMax", scores, axis=1, keepdims=0))


def label_by_threshold(graph: NodeAdder, labels: Value, score: Value, threshold: float) -> Value:
    """The second label where the one column of `score` is above the threshold, and otherwise the first."""
    is_second = graph.add("Greater", graph.add("Squeeze", score, integers([1])), floats(threshold))
    return graph.add("onnx_mps.TakeEntries", labels, cast(graph, is_second, TensorProto.INT64))
