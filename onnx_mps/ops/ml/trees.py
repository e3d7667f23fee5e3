"""Ensembles of decision trees. All samples go down all trees at once, one level at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import torch
from onnx import TensorProto
from torch import Tensor

from onnx_mps.ir import Data, Value, constant
from onnx_mps.mps.workarounds.scatter import scatter_reduce
from onnx_mps.ops.helpers.shapes import always
from onnx_mps.ops.ml.expansion import MOST_ELEMENTS, NodeAdder, as_rows, cast, integers, ml_op, require, step
from onnx_mps.ops.ml.order import order_keys
from onnx_mps.ops.ml.scores import Transform, both_classes, class_labels, label_by_threshold, label_of_best, transformed
from onnx_mps.ops.ml.tree_tables import MODES, Branches, Votes, decision_table, depth_of, vote_tables

# In the order of TreeEnsemble's codes.
Aggregate = Literal["AVERAGE", "SUM", "MIN", "MAX"]


@step(
    "TreeScores",
    types=lambda types, attributes: [attributes["to"]],
    ranks=always(2),
    axes="rows",
    shapes=lambda node, x, *_: [(x[0], node.attributes["targets"])],
)
def tree_scores(
    x: Tensor,
    roots: Tensor,
    decisions: Tensor,
    leaf_targets: Tensor,
    leaf_weights: Tensor,
    *,
    features: int,
    depth: int,
    targets: int,
    unit: float,
    aggregate: Aggregate,
    to: int,
    torch_types: Mapping[int, torch.dtype],
) -> Tensor:
    """An ensemble's scores, [samples, targets], from the tables of `tree_tables.py`."""
    if x.shape[1] < features:
        raise ValueError(f"the trees read {features} features, and the input has {x.shape[1]}")
    keys = order_keys(x)
    keys = torch.stack([keys, keys.masked_fill(x != x, torch.iinfo(keys.dtype).min)], 2).flatten(1)
    parts = []
    for part in keys.split(max(MOST_ELEMENTS // (len(roots) * max(leaf_weights.shape[1], 4)), 1)):
        nodes = roots.expand(len(part), -1)
        for _ in range(depth if len(part) else 0):
            column, threshold, low, high = decisions[nodes].unbind(2)
            nodes = torch.where(part.gather(1, column) > threshold, high, low)
        parts.append(_combine(leaf_targets[nodes].flatten(1), leaf_weights[nodes].flatten(1), targets, aggregate))
    scores = torch.cat(parts).to(torch.float64 if to == TensorProto.DOUBLE else torch.float32) * unit
    return (scores / len(roots) if aggregate == "AVERAGE" else scores).to(torch_types[to])


def _combine(voted_for: Tensor, weights: Tensor, targets: int, aggregate: Aggregate) -> Tensor:
    """Aggregate the leaves' votes into a score for each target, which is 0 if it gets no vote."""
    shape = len(weights), targets + 1
    if aggregate in ("SUM", "AVERAGE"):
        if targets == 1:
            return weights.sum(1, keepdim=True)
        return weights.new_zeros(shape).scatter_add(1, voted_for, weights)[:, :-1]
    limits = torch.iinfo(torch.int64)
    nothing, reduction = (limits.max, "amin") if aggregate == "MIN" else (limits.min, "amax")
    extremes = scatter_reduce(weights.new_full(shape, nothing), 1, voted_for, weights, reduction)[:, :-1]
    return extremes.masked_fill(extremes == nothing, 0)


def _scores(
    graph: NodeAdder,
    x: Value,
    roots: np.ndarray,
    branches: Branches,
    leaves: int,
    votes: Votes,
    **settings: Any,
) -> Value:
    """Add the node that computes an ensemble's scores.

    `settings` are the attributes `targets`, `aggregate` and `to`.
    """
    require(len(roots), "it has no trees")
    require(0 < settings["targets"] <= MOST_ELEMENTS, f"it has {settings['targets']} targets")
    is_double = x.dtype == TensorProto.DOUBLE
    table = decision_table(branches, leaves, np.float64 if is_double else np.float32)
    *leaf_tables, unit = vote_tables(votes, leaves, settings["targets"], len(roots))
    settings |= {"features": int(branches.features.max(initial=-1)) + 1, "depth": depth_of(table, roots, leaves)}
    inputs = as_rows(graph, x if is_double else cast(graph, x)), integers(roots), constant(table)
    return graph.add("onnx_mps.TreeScores", *inputs, *map(integers, leaf_tables), unit=unit, **settings)


@ml_op("TreeEnsemble", since=5)
def tree_ensemble(
    x: Value,
    *,
    tree_roots: Sequence[int],
    nodes_modes: Data,
    nodes_featureids: Sequence[int],
    nodes_splits: Data,
    nodes_truenodeids: Sequence[int],
    nodes_trueleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_falseleafs: Sequence[int],
    leaf_targetids: Sequence[int],
    leaf_weights: Data,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    nodes_hitrates: Data | None = None,
    membership_values: Data | None = None,
    n_targets: int | None = None,
    aggregate_function: Literal[0, 1, 2, 3] = 1,
    post_transform: Literal[0, 1, 2, 3, 4] = 0,
    graph: NodeAdder,
) -> Value:
    leaves, count = len(leaf_targetids), len(nodes_featureids)

    def numbered(positions: Sequence[int], is_leaf: Sequence[int]) -> np.ndarray:
        require(len(positions) == len(is_leaf), "its lists of node attributes differ in length")
        numbers, in_leaves = np.array(positions, np.int64), np.array(is_leaf, bool)
        require(((numbers >= 0) & (numbers < np.where(in_leaves, leaves, count))).all(), "a node has a missing child")
        return np.where(in_leaves, numbers, numbers + leaves)

    # Each set ends with a NaN.
    members = _numbers(membership_values, ())
    branches = Branches(
        _numbers(nodes_modes, ()),
        np.array(nodes_featureids, np.int64),
        _numbers(nodes_splits, ()),
        numbered(nodes_truenodeids, nodes_trueleafs),
        numbered(nodes_falsenodeids, nodes_falseleafs),
        np.array(nodes_missing_value_tracks_true or [0] * count, bool),
        np.split(members, np.flatnonzero(np.isnan(members)) + 1)[:-1],
    )
    votes = Votes(np.arange(leaves), np.array(leaf_targetids, np.int64), _numbers(leaf_weights, ()))
    targets = max(leaf_targetids, default=0) + 1 if n_targets is None else n_targets
    settings = {"aggregate": get_args(Aggregate)[aggregate_function], "to": x.dtype or TensorProto.FLOAT}
    roots = numbered(tree_roots, [0] * len(tree_roots))
    scores = _scores(graph, x, roots, branches, leaves, votes, targets=targets, **settings)
    return transformed(graph, scores, get_args(Transform)[post_transform], targets)


@ml_op("TreeEnsembleRegressor")
def tree_ensemble_regressor(
    x: Value,
    *,
    n_targets: int | None = None,
    aggregate_function: Aggregate = "SUM",
    post_transform: Transform = "NONE",
    graph: NodeAdder,
    **lists: Any,
) -> Value:
    targets = max(lists.get("target_ids", ()), default=0) + 1 if n_targets is None else n_targets
    scores = _scores(
        graph, x, *_read_lists(lists, "target"), targets=targets, aggregate=aggregate_function, to=_float(x)
    )
    return transformed(
        graph, _with_base(graph, scores, _floats_of(lists, "base_values"), targets), post_transform, targets
    )


@ml_op("TreeEnsembleClassifier", outputs=2)
def tree_ensemble_classifier(
    x: Value,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    post_transform: Transform = "NONE",
    graph: NodeAdder,
    **lists: Any,
) -> tuple[Value, Value]:
    """Expand TreeEnsembleClassifier into its label and scores.

    With two classes and votes for one alone, those votes are the second class's, whichever they name.
    """
    labels = class_labels(classlabels_int64s, classlabels_strings)
    classes, base = len(classlabels_strings or classlabels_int64s), _floats_of(lists, "base_values")
    roots, branches, leaves, votes = _read_lists(lists, "class")
    voted_for = set(votes.targets.tolist())
    is_one_score = classes == 2 and voted_for == {0} and len(base) < 2
    targets = 1 if is_one_score else classes
    if len(base) == 1 < targets:
        base = np.pad(base, (0, targets - 1))
    scores = _scores(graph, x, roots, branches, leaves, votes, targets=targets, aggregate="SUM", to=_float(x))
    scores = _with_base(graph, scores, base, targets)
    # Nothing but their signs tells a forest's probabilities from a booster's margins.
    is_probability = bool((votes.weights >= 0).all()) and post_transform != "LOGISTIC"
    if classes == 2 and len(voted_for) == 1:
        score = scores if is_one_score else graph.add("Gather", scores, integers([*voted_for]), axis=1)
        label = label_by_threshold(graph, labels, score, 0.5 if is_probability else 0)
    else:
        label = label_of_best(graph, labels, scores)
    if is_one_score:
        return label, both_classes(graph, scores, post_transform, is_probability)
    return label, transformed(graph, scores, post_transform, targets)


def _float(x: Value) -> int:
    return TensorProto.DOUBLE if x.dtype == TensorProto.DOUBLE else TensorProto.FLOAT


def _with_base(graph: NodeAdder, scores: Value, base: np.ndarray, targets: int) -> Value:
    """The scores plus their base values, in float32 whatever the input's type."""
    require(len(base) in (0, targets), f"it has {len(base)} base values for {targets} scores")
    if len(base):
        dtype = np.float64 if scores.dtype == TensorProto.DOUBLE else np.float32
        scores = graph.add("Add", scores, constant(base, dtype))
    return cast(graph, scores)


def _read_lists(lists: Mapping[str, Any], prefix: str) -> tuple[np.ndarray, Branches, int, Votes]:
    """The roots, the inner nodes, the number of leaves and their votes, from the older operators' attributes.

    There a node is known by its tree's id and its own, and a tree starts with its root.
    """

    def ids(name: str) -> np.ndarray:
        return np.array(lists.get(name, ()), np.int64)

    codes = {name: code for code, name in enumerate(MODES[:-1])} | {"LEAF": -1}
    modes = np.array([codes.get(mode, len(MODES)) for mode in lists.get("nodes_modes", ())], np.int64)
    trees, own, features, if_true, if_false = (
        ids(f"nodes_{name}ids") for name in ("tree", "node", "feature", "truenode", "falsenode")
    )
    thresholds = _floats_of(lists, "nodes_values")
    missing_is_true = np.array(lists.get("nodes_missing_value_tracks_true") or [0] * len(modes), bool)
    lengths = {len(array) for array in (modes, trees, own, features, if_true, if_false, thresholds, missing_is_true)}
    require(len(lengths) == 1, "its lists of node attributes differ in length")

    is_leaf = modes == -1
    leaves, inner = int(is_leaf.sum()), ~is_leaf
    numbers = np.where(is_leaf, is_leaf.cumsum(), leaves + inner.cumsum()) - 1
    known = dict(zip(zip(trees.tolist(), own.tolist()), numbers.tolist()))
    require(len(known) == len(numbers), "two nodes of a tree have the same id")

    def numbered(tree_ids: np.ndarray, node_ids: np.ndarray) -> np.ndarray:
        require(len(tree_ids) == len(node_ids), "its lists of leaf attributes differ in length")
        found = np.array([known.get(key, -1) for key in zip(tree_ids.tolist(), node_ids.tolist())], np.int64)
        require((found >= 0).all(), "it refers to a node that its tree lacks")
        return found

    if_true, if_false = (numbered(trees[inner], side[inner]) for side in (if_true, if_false))
    branches = Branches(modes[inner], features[inner], thresholds[inner], if_true, if_false, missing_is_true[inner], [])
    voters = numbered(ids(f"{prefix}_treeids"), ids(f"{prefix}_nodeids"))
    votes = Votes(voters, ids(f"{prefix}_ids"), _floats_of(lists, f"{prefix}_weights"))
    require(len({len(array) for array in votes}) == 1, "its lists of leaf attributes differ in length")
    # Some old converters give weights to inner nodes too, which no sample ends at.
    votes = Votes(*(array[voters < leaves] for array in votes))
    return numbers[np.unique(trees, return_index=True)[1]], branches, leaves, votes


def _floats_of(lists: Mapping[str, Any], name: str) -> np.ndarray:
    return _numbers(lists.get(f"{name}_as_tensor"), lists.get(name, ()))


def _numbers(tensor: Data | None, otherwise: Sequence[float]) -> np.ndarray:
    require(tensor is None or tensor.array.dtype.kind in "fiu", "a tensor attribute does not hold numbers")
    return np.array(otherwise if tensor is None else tensor.array, np.float64).ravel()
