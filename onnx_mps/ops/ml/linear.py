"""Linear models."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_mps.ir import Value
from onnx_mps.ops.ml.expansion import NodeAdder, as_rows, cast, floats, matrix, ml_op, require
from onnx_mps.ops.ml.scores import Transform, both_classes, class_labels, label_by_threshold, label_of_best, transformed


def linear_scores(
    graph: NodeAdder, x: Value, coefficients: Sequence[float], intercepts: Sequence[float], columns: int
) -> Value:
    require(len(intercepts) in (0, 1, columns), f"it has {len(intercepts)} intercepts for {columns} scores")
    weight, bias = floats(matrix(coefficients, columns, "coefficients")), floats(intercepts) if intercepts else None
    return graph.add("Gemm", as_rows(graph, cast(graph, x)), weight, bias, transB=1)


@ml_op("LinearRegressor")
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    targets: int = 1,
    post_transform: Transform = "NONE",
    graph: NodeAdder,
) -> Value:
    return transformed(graph, linear_scores(graph, x, coefficients, intercepts, targets), post_transform, targets)


@ml_op("LinearClassifier", outputs=2)
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
    graph: NodeAdder,
) -> tuple[Value, Value]:
    """Expand LinearClassifier into its label and scores. `multi_class` only records how the model was fitted."""
    labels, classes = class_labels(classlabels_ints, classlabels_strings), len(classlabels_strings or classlabels_ints)
    columns = len(intercepts) or classes
    require(columns == classes or (columns, classes) == (1, 2), f"it has {columns} scores for {classes} labels")
    scores = linear_scores(graph, x, coefficients, intercepts, columns)
    if columns < classes:
        return label_by_threshold(graph, labels, scores, 0), both_classes(graph, scores, post_transform, True)
    return label_of_best(graph, labels, scores), transformed(graph, scores, post_transform, columns)
