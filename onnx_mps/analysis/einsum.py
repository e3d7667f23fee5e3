"""Reads an Einsum's equation as one label for each axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

# A letter, or for an axis under "..." its position from the end of those.
Labels = tuple[str | int, ...]


def einsum_labels(equation: str, ranks: Sequence[int]) -> tuple[list[Labels], Labels] | None:
    """The labels of each input and of the result. None if the equation does not fit inputs of these ranks."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks):
        return None
    unnamed = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    inputs = [_labels(term, count) for term, count in zip(terms, unnamed)]
    if not arrow:
        counts = Counter(left.replace("...", "").replace(",", ""))
        right = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    result = _labels(right, max(unnamed))
    fits = [len(labels) for labels in inputs] == list(ranks) and set(result) <= set().union(*inputs)
    return (inputs, result) if fits else None


def _labels(term: str, unnamed: int) -> Labels:
    before, dots, after = term.partition("...")
    return (*before, *(range(-unnamed, 0) if dots else ()), *after)
