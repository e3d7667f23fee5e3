"""Measures one row: each contender's start, memory, wall time and time on the GPU."""

from __future__ import annotations

import gc
import random
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks.kernels import mac_path
from benchmarks.models.profiling import kernels_of, print_host, print_kernels
from benchmarks.models.rows import MODELS, Row
from benchmarks.models.tasks import COMPILED, ORIGINAL, Batch, Contender, Runner
from benchmarks.models.timing import seconds_of, take_turns

# A contender's figures, by name. Those that end in `_ratio` are over the original's.
Figures = dict[str, float]
_PROFILED_STEPS, _CHECKED_LENGTH = 3, 48


@dataclass(frozen=True)
class Bench:
    """The options of a run. `profile` is a number of lines, and `toy` shrinks the batches and the steps."""

    device: str
    seconds: float
    contenders: tuple[str, ...]
    check: bool
    profile: int
    toy: bool

    def measure(self, row: Row, folder: Path) -> dict[str, Figures]:
        """The figures of each contender that did not fail."""
        names = [ORIGINAL, *([COMPILED] if row.task.can_compile else []), *row.ours]
        contenders = [Contender(name, MODELS[row.model].original, folder, self.device) for name in names]
        lengths, batches = zip(*self._batches(row))
        longest = batches[lengths.index(max(lengths))]
        self._start_libraries()
        runners, found = dict[str, Runner](), dict[str, Figures]()
        for contender in (each for each in contenders if each.name in self.contenders):
            with _surviving(contender.name):
                runners[contender.name], found[contender.name] = self._start(row, contender, batches[::-1], longest)
        if not runners:
            return {}
        steps = {name: runner.step for name, runner in runners.items()}
        times = take_turns(steps, batches, 2 if self.toy else row.steps, self.seconds)
        for name, figures in found.items():
            figures["wall_ms"] = 1e3 * float(np.median(times[name]))
            figures["compile_s"] = max(figures.pop("warm_up_s") - figures.pop("warm_ups") * figures["wall_ms"] / 1e3, 0)
            if ORIGINAL in times:  # within each pair of steps, which have the same length
                low, figures["wall_ratio"], high = np.quantile(times[name] / times[ORIGINAL], [0.25, 0.5, 0.75])
                figures["spread"] = (high - low) / figures["wall_ratio"]
        for contender in (each for each in contenders if each.is_ours and each.name in runners):
            with _surviving(f"the check of {contender.name}"):
                found[contender.name] |= self._error(row, contender, runners[contender.name])
        # Last, since the profiler slows every launch that follows it.
        few = batches[: 1 if row.steps < 10 else _PROFILED_STEPS]
        for contender in (each for each in contenders if each.name in runners):
            with _surviving(f"the profile of {contender.name}"):
                found[contender.name] |= self._profile(contender, runners[contender.name], few)
        for figures in found.values():
            for key, ratio in (("busy_ms", "busy_ratio"), ("peak_mb", "memory_ratio")):
                if key in figures and found.get(ORIGINAL, {}).get(key):
                    figures[ratio] = figures[key] / found[ORIGINAL][key]
        return found

    def _batches(self, row: Row) -> list[tuple[int, Batch]]:
        """One batch of each length, in a random order."""
        lengths = random.Random(0).sample(row.lengths, len(row.lengths))
        if self.toy and len(lengths) > 1:
            lengths = [24, 18, 21, 27]
        return [(length, self._placed(row, row.batch(self._rows(row), length), self.device)) for length in lengths]

    def _rows(self, row: Row) -> int:
        return min(row.rows, 2) if self.toy else row.rows

    def _placed(self, row: Row, batch: Batch, device: str) -> Batch:
        return batch if row.task.on_host else {key: x.to(device) for key, x in batch.items()}

    def _start(
        self, row: Row, contender: Contender, batches: tuple[Batch, ...], longest: Batch
    ) -> tuple[Runner, Figures]:
        """Build a contender and warm it up. Its memory is all that it holds, plus the peak of its longest step."""
        gc.collect()
        others = torch.cuda.memory_allocated() if self.device == "cuda" else 0
        shaders, start = len(mac_path.compile_seconds), time.perf_counter()
        runner = row.task.runner(contender)
        figures = {"load_s": time.perf_counter() - start, "warm_ups": min(row.task.warm_up, 2 if self.toy else 99)}
        seconds = sum(seconds_of(runner.step, batches[i % len(batches)]) for i in range(int(figures["warm_ups"])))
        compiled = mac_path.compile_seconds[shaders:]
        figures |= {"warm_up_s": seconds - sum(compiled), "shaders": len(compiled), "shaders_s": sum(compiled)}
        if self.device == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats()
            runner.step(longest)
            figures["peak_mb"] = (torch.cuda.max_memory_allocated() - others) / 1e6
        return runner, figures

    def _start_libraries(self) -> None:
        """The GPU's libraries start, and take their workspaces, at their first use on each thread."""
        x = torch.ones(8, 8, 8, 8, device=self.device, requires_grad=True)
        F.linear(F.conv2d(x, x, padding=3), x[0, 0, :, :7].contiguous(), x[0, 0, 0]).sum().backward()

    def _error(self, row: Row, contender: Contender, runner: Runner) -> Figures:
        """How far the results or gradients are from those of the same module on the CPU in float32."""
        if not (self.check and runner.values):
            return {}
        batch = row.batch(min(row.rows, 2), row.lengths[0] if len(row.lengths) == 1 else _CHECKED_LENGTH)
        exact, placed = row.task.in_float32(), self._placed(row, batch, self.device)
        expected = exact.runner(contender._replace(device="cpu")).values(batch)

        def error(runner: Runner) -> float:
            found = [runner.values(placed) for _ in range(3)][-1]  # a first call may take another path
            return float((found.float().cpu() - expected).norm() / expected.norm())

        if exact == row.task:
            return {"error": error(runner)}
        # Random weights amplify half precision's rounding, which would hide a fault.
        return {"error": error(exact.runner(contender)), "half_error": error(runner)}

    def _profile(self, contender: Contender, runner: Runner, batches: tuple[Batch, ...]) -> Figures:
        shown = self.profile if contender.is_ours or len(self.contenders) == 1 else 0
        if not (shown or self.device == "cuda"):
            return {}
        if shown:
            print(f"-- {contender.name}, in a mean step")
            print_host(runner.step, batches, shown)
        kernels = kernels_of(runner.step, batches, self.device)
        if shown:
            print_kernels(kernels, shown)
        return {"busy_ms": kernels.ms.total(), "launches": kernels.launches.total()} if self.device == "cuda" else {}


@contextmanager
def _surviving(what: str) -> Iterator[None]:
    """Print a failure and go on, so that the others are still measured."""
    try:
        yield
    except Exception:
        print(f"FAILED: {what}\n{traceback.format_exc(-8)[-2500:]}")
