"""What all reports share: one description, shown in a terminal, a notebook or as JSON. Model text stays text."""

from __future__ import annotations

import html
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from onnx_mps.text import printable

_COLOURS = {"green": "#2e9e4f", "red": "#d64040", "yellow": "#c78a00"}


class Line(NamedTuple):
    text: str
    colour: str | None = None


class Grid(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]


class Markup(NamedTuple):
    """Ready HTML, which only notebooks show."""

    html: str


class Report(ABC):
    @abstractmethod
    def blocks(self) -> Iterator[Line | Grid | Markup]: ...

    @abstractmethod
    def to_dict(self) -> dict[str, Any]: ...

    def to_json(self) -> str:
        return to_json(self.to_dict())

    def __rich__(self) -> Group:
        return Group(*(_for_terminal(block) for block in self.blocks() if not isinstance(block, Markup)))

    def __repr__(self) -> str:
        console = Console(color_system=None, force_jupyter=False, width=120)
        with console.capture() as capture:
            console.print(self, crop=False)
        return capture.get().rstrip()

    def _repr_html_(self) -> str:
        return f'<div style="font-family:sans-serif;font-size:14px">{"".join(map(_for_notebook, self.blocks()))}</div>'


def to_json(value: Any) -> str:
    """A report's data as JSON, with null for infinity and NaN."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=2)


def escaped(text: str) -> str:
    return html.escape(printable(text))


def _for_terminal(block: Line | Grid) -> Text | Table:
    if isinstance(block, Line):
        # Left to the terminal to wrap, so that a long name can be copied whole.
        style = f"bold {block.colour}" if block.colour else ""
        return Text(printable(block.text), style, no_wrap=True, overflow="ignore")
    table = Table(box=box.SIMPLE_HEAD)
    for header in block.headers:
        table.add_column(header, overflow="fold")
    for row in block.rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _for_notebook(block: Line | Grid | Markup) -> str:
    if isinstance(block, Markup):
        return block.html
    if isinstance(block, Line):
        style = f"color:{_COLOURS[block.colour]};font-weight:bold" if block.colour else ""
        return f'<p style="margin:6px 0;{style}">{escaped(block.text)}</p>'

    def row(cells: Sequence[str], tag: str) -> str:
        inside = "".join(f'<{tag} style="text-align:left;padding:2px 12px 2px 0">{escaped(c)}</{tag}>' for c in cells)
        return f"<tr>{inside}</tr>"

    rows = row(block.headers, "th") + "".join(row(cells, "td") for cells in block.rows)
    return f'<div style="max-height:24em;overflow:auto;margin:8px 0"><table>{rows}</table></div>'
