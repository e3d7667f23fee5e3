"""Support vector machines, in the layout of libsvm."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir import Value
from onnx_mps.ops.helpers.shapes import always
from onnx_mps.ops.ml.expansion import NodeAdder, as_rows, cast, floats, matrix, ml_op, require, step
from onnx_mps.ops.ml.linear import linear_scores
from onnx_mps.ops.ml.scores import Transform, both_classes, class_labels, label_of_best, transformed

Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

_LEAST_PROBABILITY = 1e-7
_MOST_SWEEPS = 100


def _kernel_values(graph: NodeAdder, x: Value, vectors: np.ndarray, kernel: Kernel, settings: Sequence[float]) -> Value:
    """The kernel function of each sample with each support vector, as [samples, support vectors]."""
    require(len(settings) in (0, 3), "kernel_params must hold gamma, coef0 and the degree")
    gamma, offset, degree = map(floats, settings or (0, 0, 0))
    x = as_rows(graph, cast(graph, x))
    if kernel == "RBF":
        distances = graph.add("com.microsoft.CDist", x, floats(vectors), metric="sqeuclidean")
        return graph.add("Exp", graph.add("Mul", distances, graph.add("Neg", gamma)))
    products = graph.add("Gemm", x, floats(vectors), transB=1)
    if kernel == "LINEAR":
        return products
    shifted = graph.add("Add", graph.add("Mul", products, gamma), offset)
    return graph.add("Pow", shifted, degree) if kernel == "POLY" else graph.add("Tanh", shifted)


@ml_op("SVMRegressor")
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    n_supports: int = 0,
    kernel_type: Kernel = "LINEAR",
    kernel_params: Sequence[float] = (),
    one_class: int = 0,
    post_transform: Transform = "NONE",
    graph: NodeAdder,
) -> Value:
    if n_supports:
        require(len(coefficients) == n_supports, f"it has {len(coefficients)} coefficients for {n_supports} vectors")
        vectors = matrix(support_vectors, n_supports, "support_vectors")
        x = _kernel_values(graph, x, vectors, kernel_type, kernel_params)
    score = linear_scores(graph, x, coefficients, rho[:1], 1)
    if one_class:
        return graph.add("Where", graph.add("Greater", score, floats(0)), floats(1), floats(-1))
    return transformed(graph, score, post_transform, 1)


@ml_op("SVMClassifier", outputs=2)
def svm_classifier(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
    kernel_type: Kernel = "LINEAR",
    kernel_params: Sequence[float] = (),
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: Transform = "NONE",
    graph: NodeAdder,
) -> tuple[Value, Value]:
    """Expand SVMClassifier into its label and scores.

    There is a machine for each pair of classes, and the class that wins most pairs gives the label.
    """
    labels, classes = class_labels(classlabels_ints, classlabels_strings), len(classlabels_strings or classlabels_ints)
    if not any(vectors_per_class):  # liblinear's layout: one linear score for each class
        scores = linear_scores(graph, x, coefficients, rho[:1], classes)
        return label_of_best(graph, labels, scores), transformed(graph, scores, post_transform, classes)

    pairs, count = classes * (classes - 1) // 2, sum(vectors_per_class)
    require(len(vectors_per_class) == classes > 1 and min(vectors_per_class) >= 0, "vectors_per_class does not fit")
    require(len(coefficients) == (classes - 1) * count, f"it has {len(coefficients)} coefficients for {count} vectors")
    require(len(rho) == pairs and len(prob_a) == len(prob_b) in (0, pairs), "rho and prob_a need one value a pair")
    kernels = _kernel_values(graph, x, matrix(support_vectors, count, "support_vectors"), kernel_type, kernel_params)
    weights = _weights_by_pair(matrix(coefficients, classes - 1, "coefficients"), vectors_per_class)
    margins = graph.add("Gemm", kernels, floats(weights), floats(rho), transB=1)

    first, second = (np.eye(classes)[side] for side in np.triu_indices(classes, 1))
    first_wins = cast(graph, graph.add("Greater", margins, floats(0)), TensorProto.FLOAT)
    label = label_of_best(graph, labels, graph.add("Gemm", first_wins, floats(first - second), floats(second.sum(0))))
    if prob_a:
        logits = graph.add("Sub", graph.add("Mul", margins, floats(np.negative(prob_a))), floats(prob_b))
        coupled = graph.add("onnx_mps.CouplePairs", graph.add("Sigmoid", logits), classes=classes)
        return label, transformed(graph, coupled, post_transform, classes)
    if classes == 2:
        return label, both_classes(graph, margins, post_transform, post_transform != "NONE")
    return label, transformed(graph, margins, post_transform, pairs)


def _weights_by_pair(coefficients: np.ndarray, vectors_per_class: Sequence[int]) -> np.ndarray:
    """The coefficients as [pairs of classes, support vectors].

    libsvm gives each vector one coefficient for every class but its own.
    """
    bounds = np.cumsum([0, *vectors_per_class])
    of_class = [slice(*span) for span in itertools.pairwise(bounds)]
    pairs = list(itertools.combinations(range(len(of_class)), 2))
    weights = np.zeros((len(pairs), bounds[-1]), np.float32)
    for row, (i, j) in zip(weights, pairs):
        row[of_class[i]], row[of_class[j]] = coefficients[j - 1, of_class[i]], coefficients[i, of_class[j]]
    return weights


@step(
    "CouplePairs",
    ranks=always(2),
    waits="it iterates until every sample's probabilities have settled",
    axes="rows",
    shapes=lambda node, x: [(x[0], node.attributes["classes"])],
)
def couple_pairs(first_wins: Tensor, *, classes: int) -> Tensor:
    """Each class's probability from those within pairs, by the second method of Wu, Lin and Weng (2004).

    The iteration and its loose stopping rule are libsvm's, because the results differ by 1e-3 from the exact solution.
    """
    pairwise = first_wins.float().clamp(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    rows, columns = torch.triu_indices(classes, classes, 1, device=pairwise.device)
    beats = pairwise.new_zeros(len(pairwise), classes, classes)
    beats[:, rows, columns], beats[:, columns, rows] = pairwise, 1 - pairwise
    # The probabilities minimise pᵀQp and sum to 1.
    q = torch.diag_embed(beats.square().sum(1)) - beats * beats.mT
    p, unit = q.new_full(q.shape[:2], 1 / classes), torch.eye(classes, device=q.device)

    def gaps(p: Tensor) -> Tensor:
        slopes = (q * p[:, None]).sum(2)
        return (p * slopes).sum(1, keepdim=True) - slopes

    for _ in range(_MOST_SWEEPS):
        is_moving = (gaps(p).abs() >= 0.005 / classes).any(1, keepdim=True)
        if not is_moving.any():
            break
        for i in range(classes):
            change = is_moving * gaps(p)[:, i, None] / q[:, i, i, None]
            p = (p + change * unit[i]) / (1 + change)
    return p.to(first_wins.dtype)
