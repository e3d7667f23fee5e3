"""Times one model: every contender in turn, round after round, so that all meet the same machine."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from benchmarks.models.contenders import CONVERTERS, FROZEN, ORIGINAL, OURS
from benchmarks.models.workloads import Workload

Row = dict[str, Any]
Step = Callable[[], object]
PARITY_LIMIT = 1e-3
_CALLS, _FEWEST_CALLS = 4, 12  # timed in a row, and in all


class Bench:
    def __init__(self, device: str, seconds: float, threads: int) -> None:
        self.device, self.seconds, self.threads = torch.device(device), seconds, threads

    def measure(self, workload: Workload, path: Path, batches: tuple[int, ...]) -> Iterator[Row]:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 3
        session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        modules, failures = {ORIGINAL: workload.original().eval()}, dict[str, str]()
        for name, convert in CONVERTERS.items():
            with _recording(failures, name):
                modules[name] = convert(path).eval()
        yield from self._on_cpu(session, modules, workload.inputs(1))

        resident = {}
        for name, module in modules.items():
            before = self._allocated()
            module.to(self.device)
            resident[name] = self._allocated() - before
        errors = {}
        for name in modules.keys() - {ORIGINAL}:
            with _recording(failures, name):
                errors[name] = max(self._error(session, modules[name], workload.inputs(n)) for n in (1, 2))
                if not errors[name] <= PARITY_LIMIT:
                    raise ValueError(f"differs from onnxruntime by {errors[name]:.1e}")
        yield from ({"contender": name, "error": error} for name, error in errors.items())
        yield from ({"contender": name, "failure": failure} for name, failure in failures.items())
        working = {name: module for name, module in modules.items() if name not in failures}
        for task in ("inference", "training"):
            for batch in batches:
                for row in self._case(workload, working, task, batch):
                    if "peak_bytes" in row:
                        row["peak_bytes"] += resident[row["contender"]]
                    yield {"task": task, "batch": batch} | row

    def _on_cpu(self, session: Any, modules: dict[str, nn.Module], arrays: list[np.ndarray]) -> Iterator[Row]:
        """One after the other: the idle threads of each keep spinning for a while."""
        steps = {name: partial(_infer, modules[name], [torch.from_numpy(x) for x in arrays]) for name in (OURS, FROZEN)}
        for name, step in (steps | {"onnxruntime": partial(_reference, session, arrays)}).items():
            time.sleep(self.seconds / 10)
            times = self._rounds({name: step}, self.seconds / 3)[name]
            yield {"task": "cpu", "batch": 1, "contender": name} | _summary(times)

    def _case(self, workload: Workload, modules: dict[str, nn.Module], task: str, batch: int) -> Iterator[Row]:
        inputs = self._tensors(workload.inputs(batch))
        steps, rows, failures = dict[str, Step](), dict[str, Row](), dict[str, str]()
        for name, module in modules.items():
            if task == "training" and name == FROZEN:
                continue
            with _recording(failures, name):
                module.train(task == "training" and workload.has_batch_norm)
                step = partial(_infer, module, inputs) if task == "inference" else _training_step(module, inputs)
                step()
                rows[name] = {"contender": name} | self._peak(step)
                if task == "training":
                    rows[name]["trained"] = _trained(module, inputs)
                steps[name] = step
        yield from ({"contender": name, "failure": failure} for name, failure in failures.items())
        yield from (rows[name] | _summary(times) for name, times in self._rounds(steps, self.seconds).items())

    def _rounds(self, steps: dict[str, Step], seconds: float) -> dict[str, list[float]]:
        times: dict[str, list[float]] = {name: [] for name in steps}
        order, generator, end = list(steps), np.random.default_rng(0), time.perf_counter() + seconds
        while time.perf_counter() < end or len(times[order[0]]) < _FEWEST_CALLS:
            generator.shuffle(order)
            for name in order:
                # The first call refills the caches that the previous contender emptied.
                times[name] += [self._time(steps[name]) for _ in range(1 + _CALLS)][1:]
        return times

    def _time(self, step: Step) -> float:
        start = time.perf_counter()
        step()
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter() - start

    def _peak(self, step: Step) -> Row:
        if self.device.type != "cuda":
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = self._allocated()
        step()
        return {"peak_bytes": torch.cuda.max_memory_allocated() - before}

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated() if self.device.type == "cuda" else 0

    def _tensors(self, arrays: list[np.ndarray]) -> list[Tensor]:
        return [torch.from_numpy(x).to(self.device) for x in arrays]

    def _error(self, session: Any, module: nn.Module, arrays: list[np.ndarray]) -> float:
        expected = _reference(session, arrays)
        with torch.no_grad():
            found = module(*self._tensors(arrays)).cpu().numpy()
        return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


@contextmanager
def _recording(failures: dict[str, str], name: str) -> Iterator[None]:
    """Other converters may fail; we may not."""
    try:
        yield
    except Exception as error:
        if name in (OURS, FROZEN, ORIGINAL):
            raise
        failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]


def _reference(session: Any, arrays: list[np.ndarray]) -> np.ndarray:
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays)})[0]


def _infer(module: nn.Module, inputs: list[Tensor]) -> None:
    with torch.no_grad():
        module(*inputs)


def _training_step(module: nn.Module, inputs: list[Tensor]) -> Step:
    """Forward, backward and SGD. The rate is zero, so that every round computes the same."""
    optimizer = torch.optim.SGD(module.parameters(), lr=0)

    def step() -> None:
        module(*inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _trained(module: nn.Module, inputs: list[Tensor]) -> int:
    """How many weights get a gradient."""
    module(*inputs).square().mean().backward()
    count = sum(parameter.numel() for parameter in module.parameters() if parameter.grad is not None)
    module.zero_grad()
    return count


def _summary(times: list[float]) -> Row:
    low, median, high = (1e3 * seconds for seconds in statistics.quantiles(times))
    return {"ms": median, "quartiles": [low, high], "calls": len(times)}
