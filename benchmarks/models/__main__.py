"""Our modules beside their PyTorch originals: `python -m benchmarks.models --help`."""

from __future__ import annotations

import json
import multiprocessing
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

import onnx_mps
from benchmarks.kernels.mac_path import take_mac_path
from benchmarks.models import weightless
from benchmarks.models.measuring import Bench, Figures
from benchmarks.models.rows import GROUPS, MODELS, ROWS
from benchmarks.models.tasks import COMPILED, FROZEN, ORIGINAL, OURS

Results = dict[str, dict[str, Figures]]
# Each column's title, figure and format.
COLUMNS = [
    ("wall ÷", "wall_ratio", ".2f"), ("busy ÷", "busy_ratio", ".2f"), ("memory ÷", "memory_ratio", ".2f"),
    ("spread", "spread", ".0%"), ("wall ms", "wall_ms", ".2f"), ("busy ms", "busy_ms", ".2f"),
    ("peak MB", "peak_mb", ".0f"), ("launches", "launches", ".0f"), ("load s", "load_s", ".1f"),
    ("compile s", "compile_s", ".1f"), ("shaders", "shaders", ".0f"), ("their s", "shaders_s", ".1f"),
    ("error", "error", ".0e"), ("in half", "half_error", ".0e"),
]  # fmt: skip
HEADER = f"| row | contender | {' | '.join(title for title, *_ in COLUMNS)} |\n|---|---|{'--:|' * len(COLUMNS)}"

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
Names = Annotated[list[str], typer.Argument(help=f"Groups ({', '.join(GROUPS)}) or rows ({', '.join(ROWS)}).")]


@app.command()
def pack(folder: Path, rows: Names) -> None:
    """Write the graphs of these rows without their weights, for `run --graphs`."""
    for model in dict.fromkeys(ROWS[name].model for name in _chosen(rows)):
        with tempfile.TemporaryDirectory() as whole:
            MODELS[model].write(Path(whole))
            weightless.strip(Path(whole), folder / model)


@app.command()
def run(
    rows: Names,
    graphs: Annotated[Path | None, typer.Option(help="A folder that `pack` wrote.")] = None,
    device: str = "cuda",
    seconds: Annotated[float, typer.Option(help="The least time for which a row is timed.")] = 2.0,
    compile: Annotated[bool, typer.Option(help="Add torch.compile of the original, which takes minutes.")] = False,
    only: Annotated[list[str] | None, typer.Option(help="Choose the contenders. Repeatable.")] = None,
    check: Annotated[bool, typer.Option(help="Compare our values with those on the CPU.")] = True,
    profile: Annotated[int, typer.Option(help="List this many of our kernels and Python functions.")] = 0,
    toy: Annotated[bool, typer.Option(help="Tiny batches and two steps, to try the benchmark itself.")] = False,
    limit: Annotated[float, typer.Option(help="The seconds after which a row is given up.")] = 300,
    results: Annotated[Path | None, typer.Option(help="A JSON file, written after every row.")] = None,
) -> None:
    """Measure each row in a process of its own. A ratio (÷) is over the original's.

    Compile is the time that the warm-up takes beyond ordinary steps, without that of the shaders' compiler.
    """
    sys.stdout.reconfigure(line_buffering=True)
    contenders = tuple(only or (ORIGINAL, OURS, FROZEN, *[COMPILED] * compile))
    bench, found = Bench(device, 0 if toy else seconds, contenders, check, profile, toy), Results()
    # A fork has these imports done, but no shader compiled and no memory taken on the GPU.
    _ = onnx_mps.from_pretrained, onnx_mps.InferenceSession, transformers.LlamaForCausalLM, transformers.BertModel
    context = multiprocessing.get_context("fork" if _can_fork(device) else "spawn")
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}\n\n{HEADER}")
    with tempfile.TemporaryDirectory() as scratch:
        for name in _chosen(rows):
            start, report = time.perf_counter(), Path(scratch, f"{name}.json")
            process = context.Process(target=_measure, args=(bench, name, graphs, report))
            process.start()
            process.join(limit)
            process.kill()
            found[name] = json.loads(report.read_text()) if report.exists() else {}
            print(*_lines(name, found[name]), f"({name} took {time.perf_counter() - start:.0f} s)", sep="\n")
            if results:
                results.write_text(json.dumps(found))
    if profile:
        print(HEADER, *(line for name in found for line in _lines(name, found[name])), sep="\n")
    raise typer.Exit(any(set(contenders) & set(ROWS[name].ours) - found[name].keys() for name in found))


def _chosen(names: list[str]) -> list[str]:
    if unknown := set(names) - GROUPS.keys() - ROWS.keys():
        raise typer.BadParameter(f"there is no row or group {unknown.pop()!r}")
    return [row for name in names for row in GROUPS.get(name, [name])]


def _can_fork(device: str) -> bool:
    """A fork cannot use the GPU if any import has started the driver."""
    if device != "cuda":
        return device == "cpu"
    process = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    process.start()
    process.join()
    return process.exitcode == 0


def _measure(bench: Bench, name: str, graphs: Path | None, report: Path) -> None:
    sys.stdout.reconfigure(line_buffering=True)
    model = ROWS[name].model
    if not (folder := report.with_name(model)).exists():
        draft = Path(tempfile.mkdtemp(dir=report.parent), model)
        if graphs:
            weightless.refill(graphs / model, draft)
        else:
            draft.mkdir()
            MODELS[model].write(draft)
        draft.rename(folder)
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", module="torch.profiler")
    warnings.simplefilter("error", onnx_mps.ShaderFallbackWarning)
    if bench.device == "cuda":
        take_mac_path()
        print(f"({name} on an {torch.cuda.get_device_name()})")
    report.write_text(json.dumps(bench.measure(ROWS[name], folder)))


def _lines(row: str, found: dict[str, Figures]) -> Iterator[str]:
    if not found:
        yield f"| {row} | failed |"
    for name, figures in found.items():
        cells = (format(figures[key], style) if key in figures else "" for _, key, style in COLUMNS)
        yield f"| {row} | {name} | {' | '.join(cells)} |"


if __name__ == "__main__":
    app()
