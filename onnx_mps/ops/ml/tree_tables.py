"""A tree ensemble's attributes as tables in which every decision has one form: is a key above a threshold?

A key is a feature's value as an integer (see `order.py`). Each feature has two columns of keys, in which NaN is the
greatest and the least, so a decision sends missing values its way by the column that it reads.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from onnx_mps.ops.ml.expansion import require
from onnx_mps.ops.ml.order import order_keys

# In the order of TreeEnsemble's codes.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER = range(len(MODES))


class Branches(NamedTuple):
    """The inner nodes, as arrays. Nodes are numbered with the leaves first; `sets` has one entry a MEMBER node."""

    modes: np.ndarray
    features: np.ndarray
    thresholds: np.ndarray
    if_true: np.ndarray
    if_false: np.ndarray
    missing_is_true: np.ndarray
    sets: list[np.ndarray]


def decision_table(branches: Branches, leaves: int, dtype: type) -> np.ndarray:
    """For each node: the column of keys, the threshold, the next node if not above it, and the next node if above.

    A leaf leads to itself. `dtype` is that of the features.
    """
    modes, features, thresholds, if_true, if_false, missing_is_true, sets = branches
    require(len({len(array) for array in branches[:-1]}) == 1, "its lists of node attributes differ in length")
    require(np.isin(modes, range(len(MODES))).all(), "a node has an unknown mode")
    require(((features >= 0) & (features < 1 << 30)).all(), "a feature's index is out of range")
    require(len(sets) == (modes == MEMBER).sum(), "membership_values does not hold a set for each BRANCH_MEMBER")
    keys, is_exact = _keys_at_or_below(thresholds, dtype)
    if_missing = np.where(missing_is_true | (modes == NEQ), if_true, if_false)
    low, high = (np.where(np.isin(modes, (GTE, GT)), *pair) for pair in ((if_false, if_true), (if_true, if_false)))
    # No number is less or greater than a NaN threshold, whose key is that of infinity: only missing values are above.
    low, high = np.where(np.isnan(thresholds), if_false, low), np.where(np.isnan(thresholds), if_missing, high)
    columns = 2 * features + (if_missing != high)
    inner = np.stack([columns, keys - (is_exact & np.isin(modes, (LT, GTE))), low, high], 1)

    added: list[tuple[int, int, int, int]] = []
    remaining_sets = iter(sets)
    for node in np.flatnonzero(modes >= EQ):
        members, exist = keys[node, None], is_exact[node, None]
        if modes[node] == MEMBER:
            members, exist = _keys_at_or_below(next(remaining_sets), dtype)
        inside, outside = (if_false[node], if_true[node]) if modes[node] == NEQ else (if_true[node], if_false[node])
        # Each member is a stretch of one key, between stretches of others. An empty stretch stands in for no member.
        bounds = [bound for key in np.unique(members[exist]) for bound in (key - 1, key)] or [0, 0]
        outcomes = [outside, inside] * (len(bounds) // 2) + [outside]
        search = _Bisection(
            bounds, outcomes, features[node], outcomes.index(if_missing[node]), leaves + len(inner), added
        )
        inner[node] = search.decision(0, len(bounds))

    own = np.arange(leaves)
    table = np.concatenate([np.stack([0 * own, 0 * own, own, own], 1), inner, np.array(added, np.int64).reshape(-1, 4)])
    return table if dtype == np.float64 else table.astype(np.int32)


class _Bisection(NamedTuple):
    """A test of membership as a binary search. Stretch `i` ends at `bounds[i]` and leads to `outcomes[i]`."""

    bounds: list[int]
    outcomes: list[int]
    feature: int
    stretch_of_missing: int
    first_added: int
    added: list[tuple[int, int, int, int]]

    def decision(self, first: int, last: int) -> tuple[int, int, int, int]:
        middle = (first + last) // 2
        column = 2 * self.feature + (self.stretch_of_missing <= middle)
        return column, self.bounds[middle], self.node(first, middle), self.node(middle + 1, last)

    def node(self, first: int, last: int) -> int:
        if first == last:
            return self.outcomes[first]
        self.added.append(self.decision(first, last))
        return self.first_added + len(self.added) - 1


def _keys_at_or_below(values: np.ndarray, dtype: type) -> tuple[np.ndarray, np.ndarray]:
    """For each value the key of the greatest number of `dtype` that is not above it, and whether the two are equal."""
    with np.errstate(over="ignore"):
        rounded: np.ndarray = values.astype(dtype)
    keys = order_keys(torch.from_numpy(np.where(np.isnan(rounded), np.inf, rounded))).numpy().astype(np.int64)
    return keys - (rounded > values), rounded == values


def depth_of(table: np.ndarray, roots: np.ndarray, leaves: int) -> int:
    """The number of decisions on the longest path."""
    depth, level, seen = 0, roots[roots >= leaves], np.zeros(len(table), bool)
    while len(level):
        seen[level] = True
        depth += 1
        require(depth <= np.count_nonzero(seen), "a tree has a cycle")
        children = np.unique(table[level, 2:])
        level = children[children >= leaves]
    return depth


class Votes(NamedTuple):
    """What the leaves add to the scores, as three arrays of one length."""

    leaves: np.ndarray
    targets: np.ndarray
    weights: np.ndarray


def vote_tables(votes: Votes, leaves: int, targets: int, trees: int) -> tuple[np.ndarray, np.ndarray, float]:
    """For each leaf its targets and its weights, and the value of one unit of those weights.

    Weights are integers, so their sums do not depend on the order, and classes with equal votes tie exactly. Rows are
    filled up with votes for one more target, which is dropped.
    """
    require(len({len(array) for array in votes}) == 1, "its lists of leaf attributes differ in length")
    require(((votes.targets >= 0) & (votes.targets < targets)).all(), f"a leaf votes for none of its {targets} scores")
    require(np.isfinite(votes.weights).all(), "a leaf's weight is not finite")
    order = np.argsort(votes.leaves, kind="stable")
    rows = votes.leaves[order]
    places = np.arange(len(rows)) - np.searchsorted(rows, rows)
    width = places.max(initial=0) + 1
    largest_sum = float(np.abs(votes.weights).max(initial=0)) * trees * width
    unit = 2.0 ** max(np.frexp(largest_sum)[1] - 62, -126)
    target_table, weight_table = np.full((leaves, width), targets), np.zeros((leaves, width), np.int64)
    target_table[rows, places] = votes.targets[order]
    weight_table[rows, places] = np.rint(votes.weights[order].astype(np.float64) / unit)
    return target_table, weight_table, float(unit)
