"""Converted models beside their PyTorch originals and beside other converters: `python -m benchmarks.models --help`."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path

import torch
import typer

from benchmarks.models import report, weightless
from benchmarks.models.measuring import Bench
from benchmarks.models.workloads import WORKLOADS
from tests import zoo

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def pack(folder: Path) -> None:
    """Write the graphs without their weights, for `run --graphs`."""
    folder.mkdir(parents=True, exist_ok=True)
    for workload in WORKLOADS.values():
        weightless.strip(zoo.build(workload.file), folder / f"{workload.file}.onnx")


@app.command()
def run(
    results: Path,
    graphs: Path | None = None,
    device: str = "cuda",
    model: list[str] | None = None,
    batch: list[int] | None = None,
    seconds: float = 2.0,
    threads: int = 8,
) -> None:
    """Measure, for at least SECONDS a case, and write RESULTS as JSON. THREADS is for the times on the CPU."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.set_num_threads(threads)
    hardware = torch.cuda.get_device_name() if device == "cuda" else device
    bench, rows = Bench(device, seconds, threads), []
    for name in model or WORKLOADS:
        workload = WORKLOADS[name]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx") if graphs else zoo.build(workload.file)
            if graphs:
                weightless.refill(graphs / f"{workload.file}.onnx", path)
            rows += [{"model": name} | row for row in bench.measure(workload, path, tuple(batch or workload.batches))]
        results.write_text(json.dumps({"title": f"{hardware}, torch {torch.__version__}, float32", "rows": rows}))
    show(results)


@app.command()
def show(results: Path, plot: Path | None = None) -> None:
    """Print the tables of an earlier run, and draw its plot."""
    saved = json.loads(results.read_text())
    print(saved["title"], *report.tables(saved["rows"]), sep="\n")
    if plot:
        report.plot(saved["rows"], saved["title"], plot)


if __name__ == "__main__":
    app()
