"""The two searches that all stages use, on values, nodes, sizes or protos."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from graphlib import CycleError
from typing import TypeVar

T = TypeVar("T")


def reachable(start: T, neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`start` and all that `neighbours` leads to, each once, the nearest first."""
    found, seen = [start], {start}
    for item in found:
        yield item
        for neighbour in neighbours(item):
            if neighbour not in seen:
                seen.add(neighbour)
                found.append(neighbour)


def in_order(items: Iterable[T], needs: Callable[[T], Iterable[T]]) -> list[T]:
    """The items and all that they need, each after what it needs. Unlike `graphlib`, this otherwise keeps the order.

    Raises a `CycleError` with an item that needs itself.
    """
    done: dict[T, None] = {}
    started, pending = set(), list(items)[::-1]
    while pending:
        item = pending.pop()
        missing = [] if item in started else [other for other in needs(item) if other not in done]
        started.add(item)
        if not missing:
            done[item] = None
        elif started.intersection(missing):
            raise CycleError(item)
        else:
            pending += [item, *reversed(missing)]
    return list(done)
