"""What a command writes. Results go to standard output; progress and errors to standard error."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.text import Text

from onnx_mps.errors import OnnxMpsError
from onnx_mps.text import printable
from onnx_mps.tools.reports import Line, Report, to_json

AGREE, DISAGREE, CANNOT_RUN = 0, 1, 2


@dataclass
class Failure(Report):
    """Stands for the report on one of several graphs, so that an error there does not hide the others' reports."""

    error: str

    def blocks(self) -> Iterator[Line]:
        yield from (Line(line, "red") for line in f"error: {self.error}".splitlines())

    def to_dict(self) -> dict[str, Any]:
        return {"ok": False, "status": "error", "error": self.error}


def show(report: Any, as_json: bool = False) -> None:
    if as_json:
        print(to_json(report.to_dict()))
    else:
        Console().print(report, crop=False)


def report_on_each(files: dict[str, Path], work: Callable[[Path], Any]) -> dict[str, Any]:
    """What `work` gives for each file. Among several files, an error becomes that file's `Failure`."""
    reports = {}
    for name, path in files.items():
        try:
            reports[name] = work(path)
        except OnnxMpsError as error:
            if len(files) == 1:
                raise
            reports[name] = Failure(str(error))
    return reports


def show_each(reports: dict[str, Any], as_json: bool, exit_code: Callable[[Any], int]) -> NoReturn:
    """Show one report as it is, or several under the names of their files, and exit with the worst of their codes."""
    if len(reports) == 1:
        show(next(iter(reports.values())), as_json)
    elif as_json:
        print(to_json({"files": {name: report.to_dict() for name, report in reports.items()}}))
    else:
        for name, report in reports.items():
            print(f"\n{printable(name)}")
            show(report)
    raise typer.Exit(max(CANNOT_RUN if isinstance(each, Failure) else exit_code(each) for each in reports.values()))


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
            print(json.dumps(Failure(str(error)).to_dict()))
        raise typer.Exit(CANNOT_RUN) from None
