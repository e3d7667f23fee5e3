"""Text from a model, made safe to show or to use as a Python name."""

from __future__ import annotations

import keyword
import re
from collections.abc import Callable


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a name cannot break a line or steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def attribute_name(text: str) -> str:
    """A Python name made of the text, which is safe in generated code after a dot or between quotes."""
    # Two leading underscores would clash with Python's own attributes.
    name = re.sub(r"^__+", "_", re.sub(r"\W", "_", text, flags=re.ASCII)) or "_"
    return name + "_" if keyword.iskeyword(name) else name


def unique(name: str, taken: Callable[[str], bool]) -> str:
    candidate, count = name, 0
    while taken(candidate):
        count += 1
        candidate = f"{name}_{count}"
    return candidate


def first_few(items: list[str], separator: str = ", ", most: int = 6) -> str:
    """The first items of a list for a message, with the number of the others."""
    return separator.join(items[:most]) + (f" and {len(items) - most} more" if items[most:] else "")
