"""Each kind of whole model beside its original: `python -m benchmarks.folders --help`."""

from __future__ import annotations

import json
import multiprocessing
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from benchmarks.folders.kinds import KINDS, TOY, Sizes
from benchmarks.folders.rows import Settings, measure

HEADER = "| kind | work | original ms | ours ms | ours ÷ original | error |\n|---|---|--:|--:|--:|--:|"
LINE = "| {kind} | {work} | {original:.1f} | {ours:.1f} | {ratio:.2f} | {error:.0e} |"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def run(
    kinds: Annotated[list[str] | None, typer.Argument(help=f"By default all: {', '.join(KINDS)}.")] = None,
    device: str = "cuda",
    seconds: Annotated[float, typer.Option(help="The least time for which a row is timed.")] = 1.0,
    limit: Annotated[float, typer.Option(help="The seconds that a row may take to export, load and compile.")] = 120,
    jobs: Annotated[int, typer.Option(help="How many rows get ready side by side.")] = os.cpu_count() or 1,
    profile: Annotated[int, typer.Option(help="Also list this many of each side's slowest kernels.")] = 0,
    toy: Annotated[bool, typer.Option(help="Tiny models and few calls, to try the benchmark itself.")] = False,
    results: Annotated[Path | None, typer.Option(help="A JSON file, written after every row.")] = None,
) -> None:
    """Time inference and a training step, in float32. The error is that of our result or loss, over the original's."""
    if unknown := set(kinds or ()) - KINDS.keys():
        raise typer.BadParameter(f"there is no kind {unknown.pop()!r}")
    settings = Settings(TOY if toy else Sizes(), device, 0 if toy else seconds, limit, profile)
    wanted = [(name, trains) for name in _available(kinds or list(KINDS)) for trains in (False, True)]
    where = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{where}, torch {torch.__version__}, transformers {transformers.__version__}\n\n{HEADER}", flush=True)
    rows, start = [], time.perf_counter()
    for first in range(0, len(wanted), jobs):
        for row in _measure_in_turn(wanted[first : first + jobs], settings):
            print(LINE.format(**row), flush=True)
            rows.append(row)
            if results:
                results.write_text(json.dumps(rows))
    print(f"\n{len(rows)} of {len(wanted)} rows in {time.perf_counter() - start:.0f} s")
    raise typer.Exit(len(rows) < len(wanted))


def _available(names: list[str]) -> Iterator[str]:
    for name in names:
        if missing := [package for package in KINDS[name].needs if find_spec(package) is None]:
            print(f"{name} is skipped, since {' and '.join(missing)} is not installed")
        else:
            yield name


def _measure_in_turn(wanted: list[tuple[str, bool]], settings: Settings) -> Iterator[dict[str, Any]]:
    """The rows get ready side by side, and are then timed one at a time, while the others are idle.

    A row that fails has printed why, and is left out.
    """
    context, children = multiprocessing.get_context("spawn"), []
    for name, trains in wanted:
        ours, theirs = context.Pipe()
        process = context.Process(target=measure, args=(name, trains, settings, theirs), name=name, daemon=True)
        process.start()
        theirs.close()
        children.append((process, ours))
    for _, connection in children:
        with suppress(EOFError):
            connection.recv()
    for process, connection in children:
        try:
            connection.send("your turn")
            yield connection.recv()
        except (EOFError, ConnectionError):
            print(f"| {process.name} | failed |", flush=True)
        process.join()


if __name__ == "__main__":
    app()
