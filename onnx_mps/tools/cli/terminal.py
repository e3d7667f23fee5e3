"""What a command writes. Results go to standard output; progress and errors to standard error."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from onnx_mps.errors import OnnxMpsError
from onnx_mps.text import printable
from onnx_mps.tools.reports import to_json

AGREE, DISAGREE, CANNOT_RUN = 0, 1, 2


def show(report: Any, as_json: bool = False) -> None:
    if as_json:
        print(to_json(report.to_dict()))
    else:
        Console().print(report, crop=False)


@contextmanager
def working(as_json: bool = False, quiet: bool = False) -> Iterator[Callable[..., None]]:
    """A context for a command's work, which turns our errors into a message and an exit code.

    It gives the function `progress(stage, done, total)`.

    quiet: draw no progress bar, for a command that writes while it works.
    """
    console = Console(stderr=True)
    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    try:
        with Progress(
            *columns, console=console, transient=True, disable=quiet or not console.is_terminal, redirect_stdout=False
        ) as bar:
            task = bar.add_task("starting", total=None)

            def progress(stage: str, done: int = 0, total: int | None = None) -> None:
                bar.tasks[task].total = total
                bar.update(task, description=printable(stage), completed=done)

            yield progress
    except OnnxMpsError as error:
        message = "\n".join(map(printable, str(error).split("\n")))
        console.print(Text.assemble(("error: ", "bold red"), message), soft_wrap=True)
        if as_json:
            print(json.dumps({"ok": False, "status": "error", "error": str(error)}))
        raise typer.Exit(CANNOT_RUN) from None
