"""What the compiler is given: the calls that a block makes, those of the blocks and layers inside it included."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Weight:
    """A parameter or buffer, by its number among those that the guard fetches for each call."""

    index: int


@dataclass(eq=False)
class Node:
    """A call that changes none of its tensors. Its arguments hold other nodes, weights and constants.

    function: None for an input. slot: its number, under which its result is kept while the graph runs.
    keeps_precision: it runs with autocast turned off.
    """

    function: Callable[..., Any] | None = None
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    keeps_precision: bool = False
    slot: int = -1
    users: list[Node] = field(default_factory=list)

    @property
    def inputs(self) -> list[Node]:
        return list(dict.fromkeys(found_in((self.arguments, self.keywords), Node)))


def mapped(arguments: Any, function: Callable[[Any], Any]) -> Any:
    """The arguments with `function` applied to each item of their lists, tuples, slices and dictionaries."""
    if isinstance(arguments, tuple):
        items = [mapped(item, function) for item in arguments]
        return type(arguments)(*items) if hasattr(arguments, "_fields") else tuple(items)
    if isinstance(arguments, list):
        return [mapped(item, function) for item in arguments]
    if isinstance(arguments, dict):
        return {key: mapped(item, function) for key, item in arguments.items()}
    if isinstance(arguments, slice):
        return slice(*mapped((arguments.start, arguments.stop, arguments.step), function))
    return function(arguments)


def found_in(arguments: Any, kind: Any) -> Iterator[Any]:
    """The objects of a kind among the arguments."""
    if isinstance(arguments, list | tuple | dict):
        for item in arguments.values() if isinstance(arguments, dict) else arguments:
            yield from found_in(item, kind)
    elif isinstance(arguments, slice):
        yield from found_in((arguments.start, arguments.stop, arguments.step), kind)
    elif isinstance(arguments, kind):
        yield arguments
