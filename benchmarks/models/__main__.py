"""Converted models beside their PyTorch originals and beside other converters: `python -m benchmarks.models --help`."""

from __future__ import annotations

import json
import multiprocessing
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch
import typer

from benchmarks.kernels.mac_path import take_mac_path
from benchmarks.models import decoding, report, weightless
from benchmarks.models.contenders import FROZEN, OURS
from benchmarks.models.launching import measure_launches
from benchmarks.models.measuring import Bench
from benchmarks.models.starting import measure_start
from benchmarks.models.timing import Row
from benchmarks.models.workloads import WORKLOADS
from onnx_mps import ShaderFallbackWarning
from tests.support import zoo

DECODER = "SmolLM2"
FILES = {name: [each.file, *each.quantized] for name, each in WORKLOADS.items()} | {DECODER: [decoding.FILE]}
Job = Callable[[], Iterable[Row]]

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def pack(folder: Path) -> None:
    """Write the graphs without their weights, for `run --graphs`."""
    for files in FILES.values():
        for file in files:
            weightless.strip(zoo.build(file).parent, folder / file)


@app.command()
def run(
    results: Path,
    graphs: Path | None = None,
    device: str = "cuda",
    model: list[str] | None = None,
    batch: list[int] | None = None,
    seconds: float = 2.0,
    rivals: bool = True,
    start: bool = True,
    profile: bool = False,
) -> None:
    """Measure, for at least SECONDS a case, and write RESULTS as JSON.

    RIVALS adds torch.compile and the other converters, START the times of load and of the first call.
    """
    bench, rows = (
        Bench(device, seconds, rivals, profile),
        _in_own_process(partial(measure_launches, device, seconds), device),
    )
    for name in model or FILES:
        with tempfile.TemporaryDirectory() as folder:
            for file in FILES[name] if graphs else ():
                weightless.refill(graphs / file, Path(folder, file))
            paths = {file: Path(folder, file, "model.onnx") if graphs else zoo.build(file) for file in FILES[name]}
            for label, job in _jobs(name, paths, bench, tuple(batch or ()), start):
                rows += [{"model": label} | row for row in _in_own_process(job, device)]
        results.write_text(json.dumps(rows))
    show(results)


@app.command()
def show(results: Path, plot: Path | None = None) -> None:
    """Print the tables of an earlier run, and draw its plot."""
    rows = json.loads(results.read_text())
    title = next(row["machine"] for row in rows if "machine" in row)
    print(title, *report.tables(rows), sep="\n")
    if plot:
        report.plot(rows, title, plot)


def _jobs(
    name: str, paths: dict[str, Path], bench: Bench, batches: tuple[int, ...], start: bool
) -> Iterator[tuple[str, Job]]:
    if name == DECODER:
        yield name, partial(decoding.measure_decoding, paths[decoding.FILE], bench.device, bench.seconds, bench.profile)
        arrays = list(zoo.feeds(decoding.FILE).values())
    else:
        yield name, partial(bench.measure, WORKLOADS[name], paths, batches or WORKLOADS[name].batches)
        arrays = WORKLOADS[name].inputs(1)
    for file, path in paths.items() if start else ():
        for contender in (OURS, FROZEN) if file == WORKLOADS["MiniLM"].file else (FROZEN,):
            yield file, partial(measure_start, path, arrays, contender, bench.device)


def _in_own_process(job: Job, device: str) -> list[Row]:
    """A fork has the imports done, but no shader compiled and no memory taken on the GPU. A failure becomes a row."""

    def work() -> None:
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        warnings.simplefilter("error", ShaderFallbackWarning)
        if device == "cuda":
            take_mac_path()
        machine = f"{torch.cuda.get_device_name() if device == 'cuda' else device}, torch {torch.__version__}"
        queue.put([{"machine": machine}, *job()])

    forking = multiprocessing.get_context("fork")
    queue, process = forking.SimpleQueue(), forking.Process(target=work)
    process.start()
    process.join()
    return [{"contender": OURS, "failure": "it raised; see above"}] if queue.empty() else queue.get()


if __name__ == "__main__":
    app()
