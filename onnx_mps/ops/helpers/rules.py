"""Type and rank rules for operators that have no ONNX schema."""

from __future__ import annotations

from collections.abc import Sequence

from onnx_mps.ir.operators import Attributes, FactRule

Facts = Sequence[int | None]


def like(*positions: int) -> FactRule:
    """A rule under which each output has the type, or the rank, of the input at its entry of `positions`."""
    return lambda facts, attributes: [facts[position] if position < len(facts) else None for position in positions]


def always(*values: int) -> FactRule:
    return lambda facts, attributes: values


def broadcast_rank(*positions: int) -> FactRule:
    def rule(ranks: Facts, attributes: Attributes) -> Facts:
        known = [rank for rank in like(*positions)(ranks, attributes) if rank is not None]
        return [max(known) if len(known) == len(positions) else None]

    return rule


def product_rank(ranks: Facts, attributes: Attributes) -> Facts:
    """The rank of the matrix product of the first two inputs. A vector's axis is summed away."""
    a, b = like(0, 1)(ranks, attributes)
    return [None if a is None or b is None else max(a, b) - (min(a, b) == 1)]
