"""Check and time the Metal kernels on an NVIDIA GPU: `python -m benchmarks.kernels`. These are not Apple figures."""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.kernels.cuda_library import ENTRY_PREFIX, CudaShaders
from benchmarks.kernels.workloads import Workload, workloads
from onnx_mps.mps.kernels import Library, MetalKernel, all_kernels
from onnx_mps.mps.kernels.kernel import TOLERANCES, Arguments, as_tuple, moved

REPEATS = 15
CALLS = 32
# Several times any GPU's cache, so that a large input comes from memory, as it does in a model.
ROTATED_BYTES = 256 * 2**20


def launcher(kernel: MetalKernel, dtype: torch.dtype) -> Callable[..., Any]:
    return partial(kernel.launch, Library(CudaShaders(kernel.source_for(dtype))))


def check_probes() -> None:
    for kernel in all_kernels():
        for dtype in kernel.dtypes:
            kernel.check(launcher(kernel, dtype), kernel.cases(dtype), "cuda")
    print("Every kernel agrees with its twin on its probe, at every dtype.")


def sanitize(tool: str) -> None:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", "--kernel-name", f"kns={ENTRY_PREFIX}"]
    # At import, cuda.bindings asks for entry points that an older driver lacks. Our own calls check their status.
    command += ["--report-api-errors", "no"]
    # With torch's allocator, an overrun would stay inside a cached block.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run([*command, sys.executable, "-m", __package__, "probe"], env=environment, check=True)


def copies_of(arguments: Arguments) -> list[Arguments]:
    size = sum(a.nbytes for a in arguments if isinstance(a, Tensor))
    count = min(CALLS, -(-ROTATED_BYTES // size))
    return [tuple(a.clone() if isinstance(a, Tensor) else a for a in arguments) for _ in range(count)]


def microseconds(function: Callable[..., Any], copies: Sequence[Arguments], waits: bool = False) -> float:
    """The median time of a call: replayed from a CUDA graph, which leaves Python out, unless the function waits."""
    calls = 1 if waits else CALLS

    def run() -> None:
        for call in range(calls):
            function(*copies[call % len(copies)])

    run()
    replay = run
    if not waits:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        replay = graph.replay
    times = []
    for _ in range(REPEATS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times) * 1e3 / calls


def compare(kernel: MetalKernel, workload: Workload, dtype: torch.dtype) -> tuple[float, float]:
    shader, copies = launcher(kernel, dtype), copies_of(moved(workload.arguments, "cuda"))
    for got, expected in zip(as_tuple(shader(*copies[0])), as_tuple(kernel.twin(*copies[0])), strict=True):
        limit = TOLERANCES.get(expected.dtype, 0.0)
        torch.testing.assert_close(got, expected, rtol=limit, atol=limit)
    return microseconds(shader, copies, workload.twin_waits), microseconds(kernel.twin, copies, workload.twin_waits)


def time_kernels() -> None:
    kernels = {kernel.name: kernel for kernel in all_kernels()}
    rows: dict[tuple[str, str], list[str]] = {}
    for dtype in torch.float32, torch.float16:
        for workload in (each for each in workloads(dtype) if dtype in kernels[each.kernel].dtypes):
            shader, twin = compare(kernels[workload.kernel], workload, dtype)
            rows.setdefault(workload[:2], []).extend([f"{shader:,.1f}", f"{twin:,.1f}", f"{twin / shader:.1f}×"])
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Kernel | Workload | float32 µs | Twin µs | Ratio | float16 µs | Twin µs | Ratio |")
    print("|---|---|" + "--:|" * 6)
    for (name, description), cells in rows.items():
        print(f"| `{name}` | {description} | {' | '.join(cells)} |" + " |" * (6 - len(cells)))
    dense = tuple(torch.randn(rows, 4096, device="cuda", dtype=torch.float16) for rows in (1, 14336))
    print(f"\nA float16 matmul of 1 row × 14336×4096 takes {microseconds(F.linear, copies_of(dense)):.1f} µs.")


STEPS = {
    "probe": check_probes,
    "time": time_kernels,
    "memcheck": partial(sanitize, "memcheck"),
    "racecheck": partial(sanitize, "racecheck"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", nargs="?", choices=STEPS, help="one step alone; by default all")
    chosen = parser.parse_args().step
    for name in [chosen] if chosen else STEPS:
        STEPS[name]()
