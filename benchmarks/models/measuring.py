"""Checks and times one model in all its forms: inference and a training step, at a small and a large batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.kernels.mac_path import as_cuda
from benchmarks.models.checking import FLOAT_LIMIT, checked_error, first_output, reference_session
from benchmarks.models.contenders import COMPILED, CONVERTERS, FLOOR, FROZEN, ORIGINAL, OURS, PEERS
from benchmarks.models.profiling import print_profile
from benchmarks.models.timing import Row, Step, take_turns
from benchmarks.models.workloads import Workload
from onnx_mps.nn.replay.replayer import FIRST_REPLAYED_CALL
from tests.support import zoo


@dataclass
class Bench:
    """rivals: also time `torch.compile` and the other converters. profile: print where our time goes."""

    device: str
    seconds: float
    rivals: bool
    profile: bool

    def measure(self, workload: Workload, paths: Mapping[str, Path], batches: tuple[int, ...]) -> Iterator[Row]:
        """`paths` are the files, by their names in the zoo."""
        modules, resident, failures = dict[str, nn.Module](), dict[str, int](), dict[str, str]()

        def enter(name: str, module: nn.Module) -> None:
            before = self._allocated()
            modules[name] = module.eval().to(self.device)
            resident[name] = self._allocated() - before

        enter(ORIGINAL, workload.original())
        ways = {name: convert for name, convert in CONVERTERS.items() if self.rivals or name not in PEERS}
        files = [(workload.file, FLOAT_LIMIT, ways)]
        files += [(file, limit, {file: CONVERTERS[FROZEN]}) for file, limit in workload.quantized.items()]
        for file, limit, converters in files:
            session, samples = reference_session(paths[file]), [workload.inputs(batch) for batch in (1, 2)]
            if limit > FLOAT_LIMIT:
                # That limit holds for the zoo's inputs. On 128 random tokens, onnxruntime's own optimisation levels
                # differ by up to 13% on the 8-bit MiniLM.
                samples = [list(zoo.feeds(file, variant).values()) for variant in (0, 1)]
            expected = [first_output(session, arrays) for arrays in samples]
            for name, convert in converters.items():
                with _recording(failures, name):
                    enter(name, convert(paths[file]))
                    found = [_repeated(modules[name], self._tensors(arrays)).cpu().numpy() for arrays in samples]
                    # One flipped rounding step spreads through an 8-bit model, so its excess is reported, not fatal.
                    check = partial(checked_error, limit=limit if limit <= FLOAT_LIMIT else 1.0)
                    yield {"contender": name, "error": max(map(check, found, expected)), "limit": limit}
        yield from ({"contender": name, "failure": failure} for name, failure in failures.items())

        working = {name: module for name, module in modules.items() if name not in failures}
        trainable = {name: module for name, module in working.items() if name not in (FROZEN, *workload.quantized)}
        for task, contenders in (("inference", working), ("training", trainable)):
            for batch in batches:
                for row in self._case(workload, contenders, task, batch):
                    if "peak_bytes" in row:
                        row["peak_bytes"] += resident[row["contender"]]
                    yield {"task": task, "batch": batch} | row
        # Last, since the profiler slows every launch that follows it.
        for name, batch in product((OURS, FROZEN, *workload.quantized), batches) if self.profile else ():
            step = partial(_infer, modules[name].eval(), self._tensors(workload.inputs(batch)))
            print_profile(f"{workload.file}, {name}, batch {batch}", step, on_host=batch == 1)

    def _case(self, workload: Workload, modules: dict[str, nn.Module], task: str, batch: int) -> Iterator[Row]:
        inputs = self._tensors(workload.inputs(batch))
        steps, rows, failures = dict[str, Step](), dict[str, Row](), dict[str, str]()
        for name, module in modules.items():
            with _recording(failures, name):
                module.train(task == "training" and workload.has_batch_norm)
                step = partial(_infer, module, inputs) if task == "inference" else _training_step(module, inputs)
                for _ in range(1 if name in (ORIGINAL, *PEERS) else FIRST_REPLAYED_CALL):
                    step()
                rows[name] = self._peak(step)
                if task == "training":
                    rows[name]["trained"] = _trained(module, inputs)
                steps[name] = step
        if task == "inference" and batch == 1 and self.device == "cuda":
            steps[FLOOR] = _as_cuda_graph(steps[FROZEN])
            if self.rivals and workload.compiled:
                steps[COMPILED] = partial(_infer, torch.compile(modules[ORIGINAL]), inputs)
                with as_cuda():
                    steps[COMPILED]()
        yield from ({"contender": name, "failure": failure} for name, failure in failures.items())
        # At batch 1 the host sets the time, and it is much noisier than the GPU.
        for name, times in take_turns(steps, self.seconds, fewest=120 if batch == 1 else 12).items():
            yield {"contender": name} | rows.get(name, {}) | times

    def _peak(self, step: Step) -> Row:
        if self.device != "cuda":
            return {}
        torch.cuda.reset_peak_memory_stats()
        before = self._allocated()
        step()
        return {"peak_bytes": torch.cuda.max_memory_allocated() - before}

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated() if self.device == "cuda" else 0

    def _tensors(self, arrays: list[np.ndarray]) -> list[Tensor]:
        return [torch.from_numpy(x).to(self.device) for x in arrays]


@contextmanager
def _recording(failures: dict[str, str], name: str) -> Iterator[None]:
    """Other converters may fail; we may not."""
    try:
        yield
    except Exception as error:
        if name not in PEERS:
            raise
        failures[name] = f"{type(error).__name__}: {error}".splitlines()[0][:160]


def _infer(module: nn.Module, inputs: list[Tensor]) -> Tensor:
    with torch.no_grad():
        return module(*inputs)


def _repeated(module: nn.Module, inputs: list[Tensor]) -> Tensor:
    """The result of the code that is timed, which a module only runs once a call has come often enough."""
    return [_infer(module, inputs) for _ in range(FIRST_REPLAYED_CALL)][-1]


def _as_cuda_graph(step: Step) -> Step:
    """The same launches without the host's work, which torch cannot do on a Mac."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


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
